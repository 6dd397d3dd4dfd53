//! An array laid out in memory, with canaries around it and in every gap.

use std::ops::Range;

use roikit::{DType, Device, Result, Tensor, TensorMut};

use super::array::{Array, decode, encode};

/// A NaN in every floating-point type, so that a stray read shows as well as a stray write.
pub(super) const CANARY: u8 = 0xff;
/// Elements before and after the data: more than the widest vector.
const MARGIN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Nchw,
    Nhwc,
    /// A slice of a larger array: the last axis is dense, every other has an odd gap.
    SlicedNchw,
    SlicedNhwc,
    /// No axis is dense.
    Sparse,
    /// Every stride is negative.
    Reversed,
    /// Every stride but the dense one is negative.
    FlippedNchw,
    FlippedNhwc,
    /// The first axis is the dense one.
    Transposed,
    /// Inputs only: NCHW with a stride of 0 on this axis.
    Broadcast(usize),
    /// Each array runs from the innermost axis outwards. A gap comes before that axis's step.
    Any {
        order: [usize; 4],
        gaps: [usize; 4],
        flipped: [bool; 4],
        shift: usize,
    },
}

impl Layout {
    /// The layouts that an output can have.
    pub const DISTINCT: [Self; 9] = [
        Self::Nchw,
        Self::Nhwc,
        Self::SlicedNchw,
        Self::SlicedNhwc,
        Self::Sparse,
        Self::Reversed,
        Self::FlippedNchw,
        Self::FlippedNhwc,
        Self::Transposed,
    ];

    /// The strides, the index of the first element and the length of the storage.
    fn arrange(self, shape: &[usize]) -> (Vec<isize>, usize, usize) {
        let innermost_first = match self {
            Self::Nhwc | Self::SlicedNhwc | Self::FlippedNhwc => [1, 3, 2, 0],
            Self::Transposed => [0, 2, 3, 1],
            Self::Any { order, .. } => order,
            _ => [3, 2, 1, 0],
        };
        let gaps = matches!(self, Self::SlicedNchw | Self::SlicedNhwc | Self::Sparse);
        let mut strides = vec![0; shape.len()];
        let mut first = MARGIN + usize::from(gaps);
        let mut step = if self == Self::Sparse { 3 } else { 1 };
        let stored = |&axis: &usize| axis < shape.len() && self != Self::Broadcast(axis);
        // Axes past the fourth lie just inside it.
        let axes = innermost_first
            .into_iter()
            .flat_map(|axis| (axis..if axis == 3 { shape.len() } else { axis + 1 }).rev());
        for (depth, axis) in axes.filter(stored).enumerate() {
            let mut flipped = depth > 0 && matches!(self, Self::FlippedNchw | Self::FlippedNhwc);
            if let Self::Any { gaps, flipped: flips, .. } = self {
                (step, flipped) = (step + gaps[depth % 4], flips[depth % 4]);
            }
            strides[axis] = step as isize;
            if flipped || self == Self::Reversed {
                strides[axis] *= -1;
                first += step * shape[axis].saturating_sub(1);
            }
            step *= shape[axis].max(1);
            if gaps {
                step = (step + 1) | 1;
            }
        }
        let shift = if let Self::Any { shift, .. } = self { shift } else { 0 };
        (strides, first + shift, step + shift + 2 * MARGIN + 1)
    }
}

/// One cache line, so that dense layouts start aligned and reach the non-temporal stores.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

#[derive(Clone)]
pub struct Buffer {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    /// The index in the storage of the first element.
    pub first: usize,
    lines: Vec<Line>,
}

impl Buffer {
    pub fn new(array: &Array, layout: Layout) -> Self {
        let dtype = array.dtype;
        let size = array.dtype.size();
        let (strides, first, len) = layout.arrange(&array.shape);
        let lines = vec![Line([CANARY; 64]); (len * size).div_ceil(64)];
        let mut buffer = Self { dtype, shape: array.shape.clone(), strides, first, lines };
        let places = buffer.places();
        let bytes = buffer.bytes_mut();
        for (at, &value) in places.into_iter().zip(&array.values) {
            bytes[at..at + size].copy_from_slice(&encode(dtype, value).to_le_bytes()[..size]);
        }
        buffer
    }

    /// The byte offset of each element, in row-major order.
    fn places(&self) -> Vec<usize> {
        let size = self.dtype.size();
        let mut places = vec![self.first * size];
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            let step = stride * size as isize;
            let along =
                |&at: &usize| (0..len as isize).map(move |i| (at as isize + i * step) as usize);
            places = places.iter().flat_map(along).collect();
        }
        places
    }

    /// The bytes of the storage from the lowest element to the highest.
    pub fn span(&self) -> Range<usize> {
        let mut low = self.first;
        let mut high = self.first + 1;
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = len.saturating_sub(1) * stride.unsigned_abs();
            (low, high) = if stride < 0 { (low - reach, high) } else { (low, high + reach) };
        }
        let high = if self.shape.contains(&0) { low } else { high };
        low * self.dtype.size()..high * self.dtype.size()
    }

    /// The whole storage, canaries included: what a device copies in and out.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = size_of_val(&self.lines[..]);
        // SAFETY: a `Line` is 64 initialised bytes with no padding.
        unsafe { std::slice::from_raw_parts_mut(self.lines.as_mut_ptr().cast(), len) }
    }

    /// # Safety
    /// For `'a`, `storage` is `bytes_mut()` or a copy of it on `device`.
    pub unsafe fn input<'a>(&self, storage: *mut u8, device: Device) -> Result<Tensor<'a>> {
        let first = storage.wrapping_add(self.first * self.dtype.size());
        // SAFETY: `arrange` keeps every element inside the storage.
        unsafe { Tensor::from_raw(first, self.dtype, device, &self.shape, Some(&self.strides)) }
    }

    /// # Safety
    /// For `'a`, `storage` is `bytes_mut()` or a copy of it on `device`, and nothing else uses it.
    pub unsafe fn output<'a>(&self, storage: *mut u8, device: Device) -> Result<TensorMut<'a>> {
        let first = storage.wrapping_add(self.first * self.dtype.size());
        // SAFETY: `arrange` keeps every element inside the storage.
        unsafe { TensorMut::from_raw(first, self.dtype, device, &self.shape, Some(&self.strides)) }
    }

    /// The elements. Panics if a byte outside them has changed.
    pub fn into_array(mut self, context: &dyn std::fmt::Debug) -> Array {
        let dtype = self.dtype;
        let size = self.dtype.size();
        let places = self.places();
        let bytes = self.bytes_mut();
        let take = |at: usize| {
            let mut bits = [0; 8];
            bits[..size].copy_from_slice(&bytes[at..at + size]);
            bytes[at..at + size].fill(CANARY);
            decode(dtype, u64::from_le_bytes(bits))
        };
        let values = places.into_iter().map(take).collect();
        let stray = bytes.iter().position(|&byte| byte != CANARY);
        assert_eq!(stray, None, "a write outside the output, at this byte\n{context:?}");
        Array { dtype, shape: self.shape, values }
    }
}
