//! Packing and unpacking runs of a tensor's pixels, to and from channels-last scratch.

use std::ops::Range;

use super::matrix::{Matrix, MatrixSpan};
use crate::checker::Output;
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::non_temporal::{Backlog, Store};
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::unpack::Staging;
use crate::cpu::memory::window::{Pitches, Pixels};
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::cpu::simd::{LINE, MAX_LANES, prefetch};
use crate::dtype::{DType, Element, Real};
use crate::options::Isa;
use crate::tensor::Tensor;

/// A tensor of a checked call, as a matrix with a column for each channel and a row for each pixel,
/// in the order (image, y, x). It must not outlive the call.
#[derive(Clone, Copy)]
pub(crate) struct PixelMatrix<R: 'static, const WRITABLE: bool = false> {
    /// The first image, after merging the axes that continue each other.
    image: Block<WRITABLE>,
    /// Bytes from one image to the next.
    image_step: isize,
    pixels: usize,
    dtype: DType,
    /// `None` for conversions between f64 and the other types, which go element by element.
    kernels: Option<&'static dyn Transfers<R>>,
    store: Store,
}

pub(crate) type PixelMatrixMut<R> = PixelMatrix<R, true>;

impl<R: Compute, const WRITABLE: bool> PixelMatrix<R, WRITABLE> {
    /// `image` is the tensor's first. The channels are along `axis`, 0 or 1, and the images along the
    /// other.
    fn new(isa: Isa, tensor: &Tensor, mut image: Block<WRITABLE>, axis: usize) -> Self {
        let dims = tensor.dims();
        let steps = tensor.steps();
        let dtype = tensor.dtype();
        let images = dims[1 - axis];
        let step = steps[1 - axis];
        image.shape[0] = dims[axis];
        image.strides[0] = steps[axis];
        image = image.flatten();
        if image.shape[1] == 1 {
            image.shape[1] = images;
            image.strides[1] = step;
            image = image.flatten();
        }
        let kernels =
            (dtype.accumulator() == R::DTYPE).then(|| table::<R, dyn Transfers<R>>(isa, dtype));
        let image_step = step * dtype.size() as isize;
        let pixels = images.saturating_mul(dims[2]).saturating_mul(dims[3]);
        Self { image, image_step, pixels, dtype, kernels, store: Store::Write }
    }

    /// Asserts that the tensor has these pixels and channels, and that `scratch` has room for them.
    /// A transpose rounds the channels up to whole vectors, which it does only within the pitch.
    fn span_for(
        &self,
        pixels: &Range<usize>,
        channels: &Range<usize>,
        scratch: Matrix<R>,
    ) -> MatrixSpan<R> {
        assert!(pixels.end <= self.pixels && channels.end <= self.image.shape[0]);
        assert!(channels.len() <= scratch.pitch);
        scratch.span(pixels.len(), channels.len().next_multiple_of(MAX_LANES).min(scratch.pitch))
    }

    /// Prefetches some channels of a run of pixels, if each channel is a plane of its own.
    pub fn prefetch(&self, pixels: Range<usize>, channels: Range<usize>) {
        if self.image.strides[2] != 1 {
            return;
        }
        for (_, block) in self.blocks(pixels, channels).filter(|(_, block)| block.shape[1] == 1) {
            let bytes = block.shape[2] * block.element_size;
            for channel in 0..block.shape[0] {
                let start = block.channels(channel..channel + 1).start();
                (0..bytes + LINE).step_by(LINE).for_each(|at| prefetch(start.wrapping_add(at)));
            }
        }
    }

    /// The rectangles that make up a run of pixels, each with the count of pixels before it.
    fn blocks(
        &self,
        pixels: Range<usize>,
        channels: Range<usize>,
    ) -> impl Iterator<Item = (usize, Block<WRITABLE>)> {
        let [_, rows, cols] = self.image.shape;
        let mut next = pixels.start;
        std::iter::from_fn(move || {
            let left = pixels.end.checked_sub(next).filter(|&n| n > 0 && !channels.is_empty())?;
            let image = next / cols / rows;
            let row = next / cols % rows;
            let col = next % cols;
            let height = if col == 0 { (left / cols).clamp(1, rows - row) } else { 1 };
            let width = left.min(cols - col);
            let block =
                self.image.moved_by(image as isize * self.image_step).channels(channels.clone());
            next += height * width;
            let before = next - height * width - pixels.start;
            Some((before, block.rows(row..row + height).cols(col..col + width)))
        })
    }
}

impl<R: Compute> PixelMatrix<R> {
    pub fn input(isa: Isa, tensor: &Tensor) -> Self {
        Self::input_along(isa, tensor, 1)
    }

    /// With the channels along `axis`.
    pub fn input_along(isa: Isa, tensor: &Tensor, axis: usize) -> Self {
        Self::new(isa, tensor, Block::of(tensor, 0), axis)
    }

    /// Copies each pixel's channels to a row of `to`. The rest of a row's last vector may be
    /// overwritten, if the pitch is a whole number of vectors.
    ///
    /// # Safety
    /// No other thread uses these rows of `to`.
    pub unsafe fn read(&self, pixels: Range<usize>, channels: Range<usize>, to: Matrix<R>) {
        let pitch = to.pitch;
        let rows = self.span_for(&pixels, &channels, to);
        for (before, block) in self.blocks(pixels, channels) {
            let to = rows.row(before, block.shape[0]);
            // SAFETY: `span_for` has checked that the block is in the tensor, which is readable
            // throughout the call, and that its rows are in scratch. They are this thread's.
            unsafe {
                match self.kernels {
                    Some(kernels) => kernels.pack(block, to, Pitches::dense(block.shape[2], pitch)),
                    None => each_element(block, pitch, |at, index| {
                        *to.add(index) = R::of(self.dtype.read(at));
                    }),
                }
            }
        }
    }
}

impl<R: Compute> PixelMatrixMut<R> {
    pub fn output(isa: Isa, output: Output) -> Self {
        Self::output_along(isa, output, 1)
    }

    pub fn output_along(isa: Isa, output: Output, axis: usize) -> Self {
        let store = Store::cached(output);
        Self { store, ..Self::new(isa, output.view(), BlockMut::of_output(output, 0), axis) }
    }

    /// Stores each row of `from` to a pixel's channels, or adds it if the output accumulates.
    ///
    /// # Safety
    /// No thread writes these rows of `from`, and no other thread uses these elements of the tensor
    /// or `staging`, which has [`STAGING`](crate::cpu::memory::unpack::STAGING) elements.
    pub unsafe fn write(
        &self,
        from: Matrix<R>,
        pixels: Range<usize>,
        channels: Range<usize>,
        staging: Region<R>,
    ) {
        let pitch = from.pitch;
        let rows = self.span_for(&pixels, &channels, from);
        // There are no non-temporal stores here, so nothing is left in the backlog.
        let staging = Staging { region: staging, backlog: &Backlog::default() };
        for (before, block) in self.blocks(pixels, channels) {
            let from = rows.row(before, block.shape[0]).cast_const();
            // SAFETY: `span_for` has checked that the rows are in scratch and that the block is in
            // the tensor. That is an output, and these elements of it are this thread's.
            unsafe {
                match self.kernels {
                    Some(kernels) => {
                        kernels.unpack(Pixels { start: from, pitch }, block, self.store, staging)
                    }
                    None => each_element(block.read_only(), pitch, |at, index| {
                        self.put(at.cast_mut(), *from.add(index))
                    }),
                }
            }
        }
    }

    /// # Safety
    /// `at` is an element of this output that no other thread uses.
    unsafe fn put(&self, at: *mut u8, value: R) {
        // SAFETY: `at` is an element of the output, so it is aligned and writable as `self.dtype`,
        // and initialised if the output accumulates.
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
    // SAFETY: `at` is aligned and writable as `T`, by this function's precondition.
    unsafe { *at.cast::<T>() = value.round_to() }
}

/// Calls `visit` with the address of each element and its index in `[pixel][pitch]`.
fn each_element(block: Block, pitch: usize, mut visit: impl FnMut(*const u8, usize)) {
    let [channels, rows, cols] = block.shape;
    for (y, x) in (0..rows).flat_map(|y| (0..cols).map(move |x| (y, x))) {
        let pixel = block.rows(y..y + 1).cols(x..x + 1);
        for channel in 0..channels {
            visit(pixel.channels(channel..channel + 1).start(), (y * cols + x) * pitch + channel);
        }
    }
}
