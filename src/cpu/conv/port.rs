//! Runs of a tensor's pixels, to and from scratch where channels are adjacent.

use std::ops::Range;

use crate::cpu::kernel::{Backlog, Compute, Kernels, Staging};
use crate::cpu::view::{Block, Store};
use crate::dtype::{DType, Element, Real};
use crate::options::Isa;
use crate::tensor::{Tensor, TensorMut};

/// A tensor as a list of pixels, numbered in the order (image, row, column).
#[derive(Clone, Copy)]
pub(super) struct Port<R: 'static> {
    /// The first image, after merging the axes that continue each other.
    image: Block,
    /// Bytes from one image to the next.
    image_step: isize,
    dtype: DType,
    /// There are none between f64 and the other types.
    kernels: Option<&'static dyn Kernels<R>>,
    store: Store,
}

impl<R: Compute> Port<R> {
    pub fn input(isa: Isa, tensor: &Tensor) -> Self {
        Self::along(isa, tensor, 1)
    }

    pub fn output(isa: Isa, tensor: &TensorMut) -> Self {
        Self::output_along(isa, tensor, 1)
    }

    /// With the channels along `axis`, 0 or 1, and the images along the other.
    pub fn along(isa: Isa, tensor: &Tensor, axis: usize) -> Self {
        let (dims, steps, dtype) = (tensor.dims(), tensor.steps(), tensor.dtype());
        let (images, step) = (dims[1 - axis], steps[1 - axis]);
        let mut image = Block::of(tensor, 0);
        (image.shape[0], image.strides[0]) = (dims[axis], steps[axis]);
        image = image.flatten();
        if image.shape[1] == 1 {
            (image.shape[1], image.strides[1]) = (images, step);
            image = image.flatten();
        }
        let native = (dtype == DType::F64) == (R::DTYPE == DType::F64);
        let kernels = native.then(|| R::kernels(isa, dtype));
        let image_step = step * dtype.size() as isize;
        Self { image, image_step, dtype, kernels, store: Store::Write }
    }

    pub fn output_along(isa: Isa, tensor: &TensorMut, axis: usize) -> Self {
        let store = if tensor.accumulates() { Store::Add } else { Store::Write };
        Self { store, ..Self::along(isa, tensor.view(), axis) }
    }

    /// The rectangles that make up a run of pixels, each with the count of those before it.
    fn blocks(
        &self,
        pixels: Range<usize>,
        channels: Range<usize>,
    ) -> impl Iterator<Item = (usize, Block)> {
        let [_, rows, cols] = self.image.shape;
        let mut next = pixels.start;
        std::iter::from_fn(move || {
            let left = pixels.end.checked_sub(next).filter(|&n| n > 0 && !channels.is_empty())?;
            let (image, row, col) = (next / cols / rows, next / cols % rows, next % cols);
            let height = if col == 0 { (left / cols).clamp(1, rows - row) } else { 1 };
            let width = left.min(cols - col);
            let data = self.image.data.wrapping_offset(image as isize * self.image_step);
            let block = Block { data, ..self.image }.channels(channels.clone());
            next += height * width;
            let before = next - height * width - pixels.start;
            Some((before, block.rows(row..row + height).cols(col..col + width)))
        })
    }

    /// Copies to `[pixel][pitch]` at `to`. What follows a pixel's channels may be overwritten.
    ///
    /// # Safety
    /// The ranges are the tensor's own, it is alive, and `to` has room.
    pub unsafe fn read(&self, pixels: Range<usize>, channels: Range<usize>, to: (*mut R, usize)) {
        let (to, pitch) = to;
        for (before, block) in self.blocks(pixels, channels) {
            // SAFETY: the caller's promise.
            unsafe {
                let to = to.add(before * pitch);
                match self.kernels {
                    Some(kernels) => kernels.read(block, to, [block.shape[2] * pitch, pitch]),
                    None => each_element(block, pitch, |at, index| {
                        *to.add(index) = R::of(self.dtype.read(at));
                    }),
                }
            }
        }
    }

    /// Stores `[pixel][pitch]` at `from`.
    ///
    /// # Safety
    /// As for [`read`](Self::read). This is an output, no other thread uses these elements, and
    /// `staging` is a region of [`STAGING`](crate::cpu::kernel::STAGING) elements.
    pub unsafe fn write(
        &self,
        (from, pitch): (*const R, usize),
        pixels: Range<usize>,
        channels: Range<usize>,
        staging: *mut R,
    ) {
        // Nothing is streamed, so nothing is left in the backlog.
        let staging = Staging { data: staging, backlog: &Backlog::default() };
        for (before, block) in self.blocks(pixels, channels) {
            // SAFETY: the caller's promise.
            unsafe {
                let from = from.add(before * pitch);
                match self.kernels {
                    Some(kernels) => kernels.write((from, pitch), block, self.store, staging),
                    None => each_element(block, pitch, |at, index| self.put(at, *from.add(index))),
                }
            }
        }
    }

    /// # Safety
    /// `at` is an element of this output.
    unsafe fn put(&self, at: *mut u8, value: R) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut value = f64::of(value);
            if self.store == Store::Add {
                value += self.dtype.read(at);
            }
            match self.dtype {
                DType::F64 => put_as::<f64>(at, value),
                DType::F32 => put_as::<f32>(at, value),
                DType::F16 => put_as::<half::f16>(at, value),
                _ => put_as::<half::bf16>(at, value),
            }
        }
    }
}

/// # Safety
/// `at` is writable as `T`.
unsafe fn put_as<T: Element>(at: *mut u8, value: f64) {
    // SAFETY: the caller's promise.
    unsafe { *at.cast::<T>() = value.round_to() }
}

/// Calls `visit` with the address of each element and its index in `[pixel][pitch]`.
fn each_element(block: Block, pitch: usize, mut visit: impl FnMut(*mut u8, usize)) {
    let [channels, rows, cols] = block.shape;
    for (y, x) in (0..rows).flat_map(|y| (0..cols).map(move |x| (y, x))) {
        let pixel = block.rows(y..y + 1).cols(x..x + 1);
        for channel in 0..channels {
            visit(pixel.channels(channel..channel + 1).data, (y * cols + x) * pitch + channel);
        }
    }
}
