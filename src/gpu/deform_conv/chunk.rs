//! The output pixels whose columns are in the workspace at once.

use std::ops::Range;

use super::launcher::Launcher;
use super::layout::PART_GRAIN;
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::convolution::input::{DATA, MASK, OFFSET};
use crate::gpu::abi::{self, ConvBias, DeformConvArgs, Divisor, Kernel, View, kernels};
use crate::gpu::blas::Matrices;
use crate::gpu::engines::{team_blocks, team_lanes};
use crate::gpu::packing;
use crate::tensor::Tensor;

/// Some whole images, or a part of one. Only [`Launcher::chunks`] makes one, so it lies within the
/// call's tensors and fits the layout's arrays.
pub(super) struct Chunk<'a> {
    launcher: &'a Launcher<'a>,
    images: Range<usize>,
    /// The output pixels of each of those.
    part: Range<usize>,
}

impl Launcher<'_> {
    pub fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        cut(self.conv.images, self.at.images, 1).flat_map(move |images| {
            let parts = cut(self.conv.output_pixels(), self.at.part, PART_GRAIN);
            parts.map(move |part| Chunk { launcher: self, images: images.clone(), part })
        })
    }
}

/// As few runs of at most `most` as cover `0..count`, of about equal lengths in whole `grain`s.
fn cut(count: usize, most: usize, grain: usize) -> impl Iterator<Item = Range<usize>> {
    let length = count.div_ceil(count.div_ceil(most).max(1)).next_multiple_of(grain).clamp(1, most);
    (0..count).step_by(length).map(move |start| start..count.min(start + length))
}

impl Chunk<'_> {
    pub fn images(&self) -> Range<usize> {
        self.images.clone()
    }

    pub fn part(&self) -> Range<usize> {
        self.part.clone()
    }

    /// Counted through the whole batch.
    pub fn output_pixels(&self) -> Range<usize> {
        let first = self.images.start * self.launcher.conv.output_pixels() + self.part.start;
        first..first + self.images.len() * self.part.len()
    }

    /// Those of its images, counted through the whole batch.
    pub fn map_pixels(&self) -> Range<usize> {
        let each = self.launcher.conv.map_pixels();
        self.images.start * each..self.images.end * each
    }

    /// Its images' map as `[image][y][x][channel]`, in the caller's tensor or in the workspace.
    pub fn map(&self) -> u64 {
        let launcher = self.launcher;
        let data = View::input(launcher.call.input(DATA));
        launcher.map_in_place(data, self.map_pixels().start).unwrap_or(launcher.at.map)
    }

    /// Fills [`map`](Self::map), unless that is in place or an earlier part of the image has.
    pub fn pack_map(&self) -> Result<()> {
        let launcher @ Launcher { call, dtype, at, .. } = self.launcher;
        if self.map() != at.map || self.part.start != 0 {
            return Ok(());
        }
        let data = View::input(call.input(DATA));
        // SAFETY: the map has the chunk's images, and the layout has room for as many.
        unsafe {
            packing::copy(
                &launcher.queue,
                kernels::pack_pixels,
                *dtype,
                data,
                self.map_pixels(),
                at.map,
            )
        }
    }

    /// The sampled values or their gradients, with a column for each pixel.
    pub fn columns(&self) -> Matrices {
        let conv = self.launcher.conv;
        self.by_pixel(self.launcher.at.columns.start, conv.taps() * conv.group_channels())
    }

    /// The output or its gradient, with a column for each pixel.
    pub fn products(&self, address: u64) -> Matrices {
        self.by_pixel(address, self.launcher.conv.group_outputs())
    }

    fn by_pixel(&self, address: u64, rows: usize) -> Matrices {
        let Launcher { conv, dtype, .. } = *self.launcher;
        let size = [rows, self.output_pixels().len()];
        Matrices { address, dtype, size, steps: [rows * conv.groups, rows], transposed: false }
    }

    /// `view` of `tensor`, from the chunk's first image on.
    pub fn own_images(&self, view: View, tensor: &Tensor) -> View {
        View { data: tensor.address(&[self.images.start]).expose_provenance() as u64, ..view }
    }

    /// What every kernel that samples needs.
    pub fn args(&self) -> DeformConvArgs {
        let Launcher { conv, call, at, .. } = self.launcher;
        let input = |tensor| self.own_images(View::input(tensor), tensor);
        DeformConvArgs {
            offset: input(call.input(OFFSET)),
            mask: call.optional(MASK).map(input).unwrap_or_default(),
            map: self.map(),
            columns: at.columns.start,
            image_pixels: Divisor::new(self.part.len()),
            output_width: Divisor::new(conv.output_size[1]),
            taps: Divisor::new(conv.taps()),
            kernel_width: Divisor::new(conv.kernel[1]),
            offset_groups: Divisor::new(conv.offset_groups),
            run: Divisor::new(at.run),
            runs: (conv.channels / at.run) as i32,
            first_pixel: self.part.start as i32,
            pixels: self.output_pixels().len() as i32,
            height: conv.map_size[0] as i32,
            width: conv.map_size[1] as i32,
            channels: conv.channels as i32,
            moved_channels: conv.moved_by(0).len() as i32,
            group_outputs: conv.group_outputs() as i32,
            stride: conv.stride.map(|step| step as i32),
            padding: conv.padding.map(|step| step as i32),
            dilation: conv.dilation.map(|step| step as i32),
            ..DeformConvArgs::default()
        }
    }

    /// The deformable im2col.
    pub fn sample_columns(&self) -> Result<()> {
        let Launcher { conv, dtype, at, .. } = self.launcher;
        if conv.channels == 0 {
            return Ok(());
        }
        let (kernel, width) = match abi::VECTOR_BYTES / dtype.size() {
            width if at.run.is_multiple_of(width) => {
                (kernels::deform_conv_columns_by_vectors, width)
            }
            _ => (kernels::deform_conv_columns_by_elements, 1),
        };
        let lanes = team_lanes(conv.moved_by(0).len(), width);
        // SAFETY: the arguments are the chunk's. The map and the columns start on vectors, and
        // vectors are used only if each run of channels is whole ones.
        unsafe { self.for_samples(kernel, *dtype, DeformConvArgs { lanes, ..self.args() }) }
    }

    /// # Safety
    /// `args` are [the chunk's](Self::args), with whatever else the kernel uses.
    pub unsafe fn for_samples(
        &self,
        kernel: Kernel<DeformConvArgs>,
        dtype: DType,
        args: DeformConvArgs,
    ) -> Result<()> {
        let Launcher { conv, queue, .. } = self.launcher;
        let tiles = team_blocks(self.output_pixels().len() * conv.taps(), 1);
        // SAFETY: `args` describes the checked tensors and the layout's arrays.
        unsafe { queue.launch(kernel, dtype, [tiles * conv.offset_groups, 1], args) }
    }

    /// Runs a kernel of the bias, with a thread for each slice of each output.
    ///
    /// # Safety
    /// `products` has `outputs` elements for each of the chunk's pixels, `bias` is absent or has
    /// `outputs`, and the layout has the sums if the kernel uses them.
    pub unsafe fn by_slices(
        &self,
        kernel: Kernel<ConvBias>,
        bias: View,
        products: u64,
    ) -> Result<()> {
        let Launcher { conv, dtype, at, queue, .. } = self.launcher;
        let pixels = self.output_pixels().len() as i64;
        let args = ConvBias { tensor: bias, chunk: products, pixels, ..at.bias };
        let blocks = team_blocks(args.slices as usize * conv.outputs, 1);
        // SAFETY: the kernel touches only what this function requires to exist.
        unsafe { queue.launch(kernel, *dtype, [blocks, 1], args) }
    }
}
