//! Borrowed, strided views of memory on the CPU or a GPU.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::dtype::{DType, Element, Real};
use crate::error::{Result, fail};

/// No operator takes more dimensions than (N, C, H, W).
pub(crate) const MAX_RANK: usize = 4;

/// Where a tensor's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Ordinary memory.
    Cpu,
    /// The CUDA device with this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// An input: a read-only view of up to four dimensions, with any strides.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    data: *mut u8,
    dtype: DType,
    device: Device,
    rank: usize,
    /// Dimensions past `rank` have size 1.
    shape: [usize; MAX_RANK],
    /// In elements. Zero for each dimension that is never stepped along.
    strides: [isize; MAX_RANK],
    life: PhantomData<&'a [u8]>,
}

// SAFETY: a view is a borrow of plain numbers, shared like `&[T]`.
unsafe impl Send for Tensor<'_> {}
// SAFETY: as above.
unsafe impl Sync for Tensor<'_> {}

impl<'a> Tensor<'a> {
    /// A dense row-major view of all of `data`.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::whole(std::ptr::from_ref(data).cast_mut(), shape, None)
    }

    /// A view of `data` that is stored as (N, H, W, C). Its own dimensions are (N, C, H, W).
    pub fn nhwc<T: Element>(data: &'a [T], [n, h, w, c]: [usize; 4]) -> Result<Self> {
        let shape = [n, c, h, w];
        Self::whole(std::ptr::from_ref(data).cast_mut(), &shape, Some(&nhwc_strides(shape)))
    }

    /// A view whose first element is `data[offset]`. Strides are in elements, and may be zero or
    /// negative.
    pub fn strided<T: Element>(
        data: &'a [T],
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let data = std::ptr::from_ref(data).cast_mut();
        Self::within(data, offset, shape, Some(strides))
    }

    /// A view of foreign memory. `strides` are in elements; `None` means dense row-major.
    ///
    /// # Safety
    /// For `'a`, each element is initialised, readable on `device`, and written by no one. All
    /// of them lie in one allocation. An empty view may have any pointer.
    pub unsafe fn from_raw(
        data: *const u8,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: Option<&[isize]>,
    ) -> Result<Self> {
        let rank = shape.len();
        if rank > MAX_RANK {
            fail!(InvalidArgument, "has {rank} dimensions, expected at most {MAX_RANK}");
        }
        if let Some(strides) = strides.filter(|strides| strides.len() != rank) {
            fail!(InvalidArgument, "has shape {shape:?} but strides {strides:?}");
        }
        let mut view = Self {
            data: data.cast_mut(),
            dtype,
            device,
            rank,
            shape: [1; MAX_RANK],
            strides: [0; MAX_RANK],
            life: PhantomData,
        };
        view.shape[..rank].copy_from_slice(shape);
        if view.is_empty() {
            return Ok(view);
        }
        let (mut count, mut reach) = (1isize, 1usize);
        for axis in (0..rank).rev().filter(|&axis| shape[axis] > 1) {
            let stride = strides.map_or(count, |strides| strides[axis]);
            view.strides[axis] = stride;
            reach = reach.saturating_add(stride.unsigned_abs().saturating_mul(shape[axis] - 1));
            count = count.saturating_mul(shape[axis].try_into().unwrap_or(isize::MAX));
        }
        // Afterwards any count of elements or offset in bytes fits an `isize`.
        if reach.max(count as usize) > isize::MAX as usize / size_of::<f64>() {
            fail!(InvalidArgument, "shape {shape:?} with its strides is too large to address");
        }
        if data.is_null() {
            fail!(InvalidArgument, "the data pointer is null, but the shape is {shape:?}");
        }
        if !data.addr().is_multiple_of(dtype.size()) {
            let size = dtype.size();
            fail!(
                InvalidArgument,
                "address {data:p} is not aligned to the {size} bytes of {dtype}"
            );
        }
        Ok(view)
    }

    fn whole<T: Element>(
        data: *mut [T],
        shape: &[usize],
        strides: Option<&[isize]>,
    ) -> Result<Self> {
        let view = Self::within(data, 0, shape, strides)?;
        if view.len() != data.len() {
            let (needed, given) = (view.len(), data.len());
            fail!(InvalidArgument, "shape {shape:?} has {needed} elements, the slice {given}");
        }
        Ok(view)
    }

    fn within<T: Element>(
        data: *mut [T],
        offset: usize,
        shape: &[usize],
        strides: Option<&[isize]>,
    ) -> Result<Self> {
        let (start, len) = (data.cast::<T>(), data.len());
        let first = start.wrapping_add(offset.min(len)).cast();
        // SAFETY: the callers borrow `data` for `'a`, and the view is returned only if inside it.
        let view = unsafe { Self::from_raw(first, T::DTYPE, Device::Cpu, shape, strides) }?;
        let bytes = view.bytes();
        let inside = start.addr() <= bytes.start && bytes.end <= start.wrapping_add(len).addr();
        if !view.is_empty() && !inside {
            let strides = view.strides();
            fail!(
                InvalidArgument,
                "shape {shape:?} with strides {strides:?} at offset {offset} reaches outside a \
                 slice of {len} elements"
            );
        }
        Ok(view)
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The step of each dimension in elements; 0 where there is no second element to step to.
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        if self.is_empty() { 0 } else { self.shape.iter().product() }
    }

    /// Whether any dimension is zero.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The size of a dense copy.
    pub(crate) fn size_in_bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The shape, padded to four dimensions with ones.
    pub(crate) fn dims(&self) -> [usize; MAX_RANK] {
        self.shape
    }

    /// The strides, padded to four dimensions with zeros.
    pub(crate) fn steps(&self) -> [isize; MAX_RANK] {
        self.strides
    }

    /// The address of an element; missing indices are 0.
    #[inline]
    pub(crate) fn address(&self, index: &[usize]) -> *mut u8 {
        let steps = index.iter().zip(self.strides);
        let offset: isize = steps.map(|(&i, stride)| i as isize * stride).sum();
        self.data.wrapping_offset(offset * self.dtype.size() as isize)
    }

    #[inline]
    fn assert_holds(&self, index: &[usize]) {
        let inside = (0..MAX_RANK).all(|axis| *index.get(axis).unwrap_or(&0) < self.shape[axis]);
        assert!(inside && self.device == Device::Cpu);
    }

    /// One element of a view on the CPU.
    #[inline]
    pub(crate) fn get<const N: usize>(&self, index: [usize; N]) -> f64 {
        self.assert_holds(&index);
        // SAFETY: an element of the view, which is aligned and readable.
        unsafe { self.dtype.read(self.address(&index)) }
    }

    /// The addresses from the lowest element to the end of the highest.
    fn bytes(&self) -> Range<usize> {
        let size = self.dtype.size();
        let mut bytes = self.data.addr()..self.data.addr().saturating_add(size);
        for (len, stride) in self.shape.into_iter().zip(self.strides) {
            let reach = len.saturating_sub(1) * stride.unsigned_abs() * size;
            if stride < 0 {
                bytes.start = bytes.start.saturating_sub(reach);
            } else {
                bytes.end = bytes.end.saturating_add(reach);
            }
        }
        bytes
    }

    /// Whether the two views' ranges of addresses meet.
    pub(crate) fn overlaps(&self, other: &Tensor) -> bool {
        let (a, b) = (self.bytes(), other.bytes());
        !self.is_empty() && !other.is_empty() && a.start < b.end && b.start < a.end
    }

    /// False only if each stride steps over all that the smaller strides reach.
    fn may_overlap_itself(&self) -> bool {
        let mut axes: [_; MAX_RANK] =
            std::array::from_fn(|axis| (self.strides[axis].unsigned_abs(), self.shape[axis]));
        axes.sort_unstable();
        let mut reach = 0;
        !self.is_empty()
            && axes.into_iter().filter(|&(_, len)| len > 1).any(|(stride, len)| {
                let clash = stride <= reach;
                reach += stride * (len - 1);
                clash
            })
    }
}

/// An output: a view whose elements are all distinct. An operator overwrites it, or adds to it
/// after [`accumulate`](Self::accumulate). To skip an output, pass `None`.
#[derive(Debug)]
pub struct TensorMut<'a> {
    view: Tensor<'a>,
    accumulate: bool,
}

impl<'a> TensorMut<'a> {
    /// A dense row-major view of all of `data`.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Self::distinct(Tensor::whole(data, shape, None)?)
    }

    /// A view of `data` that is stored as (N, H, W, C). Its own dimensions are (N, C, H, W).
    pub fn nhwc<T: Element>(data: &'a mut [T], [n, h, w, c]: [usize; 4]) -> Result<Self> {
        let shape = [n, c, h, w];
        Self::distinct(Tensor::whole(data, &shape, Some(&nhwc_strides(shape)))?)
    }

    /// A view whose first element is `data[offset]`. Strides are in elements.
    pub fn strided<T: Element>(
        data: &'a mut [T],
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        Self::distinct(Tensor::within(data, offset, shape, Some(strides))?)
    }

    /// A view of foreign memory. `strides` are in elements; `None` means dense row-major.
    ///
    /// # Safety
    /// For `'a`, each element is writable on `device` and used by no one else. All of them lie in
    /// one allocation, and are initialised if they are to be added to.
    pub unsafe fn from_raw(
        data: *mut u8,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: Option<&[isize]>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise; an output is read only to be added to.
        Self::distinct(unsafe { Tensor::from_raw(data, dtype, device, shape, strides) }?)
    }

    /// Takes `view` as an output.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub(crate) unsafe fn from_view(view: Tensor<'a>) -> Result<Self> {
        Self::distinct(view)
    }

    fn distinct(view: Tensor<'a>) -> Result<Self> {
        if view.may_overlap_itself() {
            let (shape, strides) = (view.shape(), view.strides());
            fail!(
                InvalidArgument,
                "shape {shape:?} with strides {strides:?} overlaps itself; an output needs \
                 distinct elements"
            );
        }
        let accumulate = false;
        Ok(Self { view, accumulate })
    }

    /// With `true`, the result is added to what the view holds.
    #[must_use]
    pub fn accumulate(self, accumulate: bool) -> Self {
        Self { accumulate, ..self }
    }

    pub(crate) fn accumulates(&self) -> bool {
        self.accumulate
    }

    /// Writes or adds one element of a floating-point view on the CPU.
    pub(crate) fn put(&self, index: [usize; MAX_RANK], value: f64) {
        fn put<R: Real, T: Element>(at: *mut u8, before: Option<f64>, value: f64) {
            let sum = before.map_or(R::of(value), |before| R::of(before) + R::of(value));
            // SAFETY: an element of the output, of type `T`.
            unsafe { *at.cast::<T>() = sum.round_to() }
        }
        self.view.assert_holds(&index);
        let (at, before) =
            (self.view.address(&index), self.accumulate.then(|| self.view.get(index)));
        match self.view.dtype {
            DType::F64 => put::<f64, f64>(at, before, value),
            DType::F32 => put::<f32, f32>(at, before, value),
            DType::F16 => put::<f32, half::f16>(at, before, value),
            DType::BF16 => put::<f32, half::bf16>(at, before, value),
            other => unreachable!("no output is {other}"),
        }
    }

    /// Not public: a copy of the view would outlive the borrow of `self`.
    pub(crate) fn view(&self) -> &Tensor<'a> {
        &self.view
    }
}

/// The strides of NHWC storage for dimensions (N, C, H, W). A shape that saturates them is
/// refused for its size.
pub(crate) fn nhwc_strides([_, channels, height, width]: [usize; 4]) -> [isize; 4] {
    let row = channels.saturating_mul(width);
    [row.saturating_mul(height), 1, row, channels]
        .map(|step| step.min(isize::MAX as usize) as isize)
}
