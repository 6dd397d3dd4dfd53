//! Borrowed, strided views of memory on the CPU or a GPU.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::dtype::{DType, Element};
use crate::error::{Result, fail};

/// The most dimensions of any operator's tensor.
pub(crate) const MAX_RANK: usize = 6;
/// With no more than this many elements of any type, an offset in bytes fits an `isize`.
const MAX_ELEMENTS: usize = isize::MAX as usize / size_of::<f64>();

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

/// An input: a read-only view of up to six dimensions, with any strides.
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

// SAFETY: a `Tensor` can only read, and its elements are plain numbers that no one writes for `'a`,
// so it is as `&[T]`. The one inside a `TensorMut` is as `&mut [T]`, which is `Send` too.
unsafe impl Send for Tensor<'_> {}
// SAFETY: sharing a view shares only reads. Writes go through a checked call's `Output`, in unsafe
// code that gives each element to one thread and never reads it through the view meanwhile.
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
        let mut count = 1isize;
        let mut reach = 1usize;
        for axis in (0..rank).rev().filter(|&axis| shape[axis] > 1) {
            let stride = strides.map_or(count, |strides| strides[axis]);
            view.strides[axis] = stride;
            reach = reach.saturating_add(stride.unsigned_abs().saturating_mul(shape[axis] - 1));
            count = count.saturating_mul(shape[axis].try_into().unwrap_or(isize::MAX));
        }
        // Afterwards any count of elements or offset in bytes fits an `isize`.
        if reach.max(count as usize) > MAX_ELEMENTS {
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
            let needed = view.len();
            let given = data.len();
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
        let start = data.cast::<T>();
        let len = data.len();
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

    /// The shape of a view of up to four dimensions, padded to four with ones.
    #[inline]
    pub(crate) fn dims(&self) -> [usize; 4] {
        debug_assert!(self.rank <= 4);
        std::array::from_fn(|axis| self.shape[axis])
    }

    /// The strides of such a view, padded with zeros.
    #[inline]
    pub(crate) fn steps(&self) -> [isize; 4] {
        debug_assert!(self.rank <= 4);
        std::array::from_fn(|axis| self.strides[axis])
    }

    /// The address of an element; missing indices are 0.
    #[inline]
    pub(crate) fn address(&self, index: &[usize]) -> *const u8 {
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
    #[inline(always)]
    pub(crate) fn get<const N: usize>(&self, index: [usize; N]) -> f64 {
        self.assert_holds(&index);
        // SAFETY: an element of the view, which is aligned and readable.
        unsafe { self.dtype.read(self.address(&index)) }
    }

    /// `N` adjacent columns of a matrix on the CPU, if it is of f32. Nearly all boxes are, so they are read
    /// without a choice of dtype for each element.
    #[inline(always)]
    pub(crate) fn get_f32<const N: usize>(&self, row: usize, first: usize) -> Option<[f32; N]> {
        if self.dtype != DType::F32 {
            return None;
        }
        assert!(
            self.rank == 2
                && row < self.shape[0]
                && first + N <= self.shape[1]
                && self.device == Device::Cpu
        );
        let mut values = [0.0; N];
        for (column, value) in values.iter_mut().enumerate() {
            let offset =
                row as isize * self.strides[0] + (first + column) as isize * self.strides[1];
            // SAFETY: this is an element of a view of f32 on the CPU, as was just asserted.
            *value = unsafe { *self.data.cast::<f32>().offset(offset) };
        }
        Some(values)
    }

    /// A row of a matrix on the CPU.
    #[inline(always)]
    pub(crate) fn get_row<const N: usize>(&self, row: usize) -> [f64; N] {
        match self.get_f32::<N>(row, 0) {
            Some(values) => values.map(f64::from),
            None => std::array::from_fn(|column| self.get([row, column])),
        }
    }

    /// One element of a vector of integers on the CPU, in 64 bits, which an f64 would not hold.
    #[inline(always)]
    pub(crate) fn get_integer(&self, index: usize) -> u64 {
        if !matches!(self.dtype, DType::I64 | DType::U64) {
            return self.get([index]) as i64 as u64;
        }
        self.assert_holds(&[index]);
        // SAFETY: an element of the view, which has 64 bits and is aligned and readable.
        unsafe { *self.address(&[index]).cast() }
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
        let a = self.bytes();
        let b = other.bytes();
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
        // SAFETY: the view is never handed out as an input. Its elements are read only if they are to
        // be added to, and the caller has then initialised them.
        Self::distinct(unsafe { Tensor::from_raw(data, dtype, device, shape, strides) }?)
    }

    /// Takes `view` as an output.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    #[cfg(feature = "capi")]
    pub(crate) unsafe fn from_view(view: Tensor<'a>) -> Result<Self> {
        Self::distinct(view)
    }

    fn distinct(view: Tensor<'a>) -> Result<Self> {
        if view.may_overlap_itself() {
            let shape = view.shape();
            let strides = view.strides();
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

/// Whether a tensor can have this shape.
pub(crate) fn is_addressable(shape: &[usize]) -> bool {
    shape.iter().copied().fold(1, usize::saturating_mul) <= MAX_ELEMENTS
}
