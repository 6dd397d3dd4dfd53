//! Deformable convolution: sampling kernels around cuBLAS's products, a chunk of output pixels at a
//! time. Every tensor is copied to or from the workspace, so neither strides nor element types
//! reach the sums.

mod layout;

use std::ops::Range;

use self::layout::{Layout, cells};
use super::abi::{
    self, BiasSums, DeformConvArgs, Field, Filling, Kernel, Merging, Packing, View, kernels,
};
use super::blas::{Blas, Matrices};
use super::driver::Queue;
use super::engines::{team_blocks, team_lanes};
use crate::checker::{Backward, Checked, Forward, Output};
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::convolution::DeformConv;
use crate::geometry::convolution::input::{BIAS, DATA, MASK, OFFSET, WEIGHT};

/// The bytes of workspace that one direction needs for features of `dtype`.
pub(crate) fn workspace_size(conv: &DeformConv, dtype: DType, backward: bool) -> Result<usize> {
    Layout::size(conv, dtype, backward)
}

pub(crate) fn forward(conv: &DeformConv, call: &Forward, ordinal: u32) -> Result<()> {
    Launcher::open(ordinal, conv, call, false)?.forward(call.output())
}

pub(crate) fn backward(conv: &DeformConv, call: &Backward, ordinal: u32) -> Result<()> {
    Launcher::open(ordinal, conv, call, true)?.backward(call)
}

/// What a GEMM computes for a chunk.
#[derive(Clone, Copy)]
enum Product {
    Output,
    GradWeights,
    GradColumns,
}

/// Queues one direction of one convolution.
struct Launcher<'a> {
    conv: &'a DeformConv,
    call: &'a Checked<'a>,
    real: DType,
    at: Layout,
    blas: Blas,
    queue: Queue,
}

impl<'a> Launcher<'a> {
    /// Queues nothing, so that what is missing is found before anything is written.
    fn open(
        ordinal: u32,
        conv: &'a DeformConv,
        call: &'a Checked<'a>,
        backward: bool,
    ) -> Result<Self> {
        let queue = Queue::open(ordinal, call.options())?;
        let dtype = call.input(DATA).dtype();
        let at = Layout::new(conv, dtype, backward, call.options())?;
        let blas = Blas::open(&queue, at.blas.clone(), call.options().allow_tf32)?;
        Ok(Self { conv, call, real: dtype.accumulator(), at, blas, queue })
    }

    fn forward(&self, output: Output) -> Result<()> {
        let at = &self.at;
        let output = View::output(output);
        // The bias of every output pixel.
        let bias = self.call.optional(BIAS).map(View::input).map(|bias| View {
            size: output.size,
            stride: [0, bias.stride[0], 0, 0],
            ..bias
        });
        self.pack_weights()?;
        for images in self.batches() {
            self.pack_map(&images)?;
            for (pixels, args) in self.chunks(&images) {
                self.for_samples(kernels::deform_conv_locate, 1, args)?;
                self.for_samples(kernels::deform_conv_columns, args.lanes, args)?;
                if let Some(bias) = bias {
                    self.copy(kernels::pack_pixels, bias, &pixels, at.products)?;
                }
                self.multiply(Product::Output, &pixels, bias.is_some())?;
                self.copy(kernels::unpack_pixels, output, &pixels, at.products)?;
            }
        }
        Ok(())
    }

    fn backward(&self, call: &Backward) -> Result<()> {
        let conv = self.conv;
        let at = &self.at;
        let [data, offset, weight, bias, mask] =
            [DATA, OFFSET, WEIGHT, BIAS, MASK].map(|input| call.gradient(input).map(View::output));
        let by_samples = offset.is_some() || mask.is_some();
        let through_columns = by_samples || data.is_some();
        if through_columns {
            self.pack_weights()?;
        }
        if weight.is_some() {
            self.fill(at.grad_weights, self.call.input(WEIGHT).len(), 0.0)?;
        }
        let bias_slices = abi::BIAS_SLICES * conv.outputs;
        let bias_sums = BiasSums {
            chunk: at.products,
            slices: at.bias_slices,
            grad_bias: at.grad_bias,
            pixels: 0,
            outputs: conv.outputs as i64,
        };
        if bias.is_some() {
            self.fill(at.bias_slices, bias_slices * size_of::<f64>() / self.real.size(), 0.0)?;
        }
        for images in self.batches() {
            let map_pixels = self.map_pixels(&images);
            if by_samples || weight.is_some() {
                self.pack_map(&images)?;
            }
            if data.is_some() {
                self.fill(at.grad_map, map_pixels.len() * conv.channels, 0.0)?;
            }
            for (pixels, mut args) in self.chunks(&images) {
                (args.grad_offset, args.grad_mask) =
                    (offset.unwrap_or_default(), mask.unwrap_or_default());
                args.keys = data.map_or(0, |_| at.keys[0]);
                self.copy(
                    kernels::pack_pixels,
                    View::input(call.grad_output()),
                    &pixels,
                    at.products,
                )?;
                if bias.is_some() {
                    let chunk = BiasSums { pixels: pixels.len() as i64, ..bias_sums };
                    let blocks = team_blocks(bias_slices, 1);
                    self.launch(kernels::deform_conv_add_bias_slices, blocks, chunk)?;
                }
                if through_columns || weight.is_some() {
                    self.for_samples(kernels::deform_conv_locate, 1, args)?;
                }
                if weight.is_some() {
                    self.for_samples(kernels::deform_conv_columns, args.lanes, args)?;
                    self.multiply(Product::GradWeights, &pixels, true)?;
                }
                if through_columns {
                    self.multiply(Product::GradColumns, &pixels, false)?;
                }
                if by_samples {
                    self.for_samples(kernels::deform_conv_grad_samples, args.lanes, args)?;
                }
                if data.is_some() {
                    self.add_to_grad_map(args)?;
                }
            }
            if let Some(data) = data {
                self.copy(kernels::unpack_pixels, data, &map_pixels, at.grad_map)?;
            }
        }
        if bias.is_some() {
            let blocks = team_blocks(conv.outputs, 1);
            self.launch(kernels::deform_conv_join_bias_slices, blocks, bias_sums)?;
        }
        let sums = [
            (weight, conv.outputs * conv.taps(), at.grad_weights),
            (bias, conv.outputs, at.grad_bias),
        ];
        for (grad, pixels, packed) in sums {
            grad.map(|grad| self.copy(kernels::unpack_pixels, grad, &(0..pixels), packed))
                .transpose()?;
        }
        Ok(())
    }

    /// Offsets can point anywhere, so samples are sorted by where they fall, and each pixel of the
    /// map then collects its own.
    fn add_to_grad_map(&self, args: DeformConvArgs) -> Result<()> {
        let count = self.samples(&args);
        let [mut from, mut to] = self.at.keys;
        let mut run = 1;
        while run < count {
            let merging = Merging { from, to, count: count as i64, run: run as i64 };
            self.launch(kernels::merge_keys, team_blocks(count, 1), merging)?;
            (from, to, run) = (to, from, run * abi::MERGE_WAYS);
        }
        let args = DeformConvArgs { keys: from, map: self.at.grad_map, ..args };
        let conv = self.conv;
        let images = args.images as usize;
        let cells = images * cells(conv) as usize;
        self.launch(kernels::deform_conv_index_cells, team_blocks(cells + 1, 1), args)?;
        let pixels = images * conv.offset_groups * conv.map_pixels();
        self.launch(kernels::deform_conv_grad_map, team_blocks(pixels, args.lanes), args)
    }

    fn batches(&self) -> impl Iterator<Item = Range<usize>> {
        cut(0..self.conv.images, self.at.images)
    }

    fn map_pixels(&self, images: &Range<usize>) -> Range<usize> {
        images.start * self.conv.map_pixels()..images.end * self.conv.map_pixels()
    }

    /// The output pixels of each chunk of a batch, and the arguments that every kernel needs.
    fn chunks(
        &self,
        images: &Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, DeformConvArgs)> {
        let conv = self.conv;
        let at = &self.at;
        let moved_channels = conv.moved_by(0).len();
        let args = DeformConvArgs {
            offset: View::input(self.call.input(OFFSET)),
            mask: self.call.optional(MASK).map(View::input).unwrap_or_default(),
            map: at.map,
            columns: at.columns,
            samples: at.samples,
            starts: at.starts,
            first_image: images.start as i64,
            images: images.len() as i32,
            height: conv.map_size[0] as i32,
            width: conv.map_size[1] as i32,
            channels: conv.channels as i32,
            group_channels: conv.group_channels() as i32,
            moved_channels: moved_channels as i32,
            offset_groups: conv.offset_groups as i32,
            taps: conv.taps() as i32,
            kernel_width: conv.kernel[1] as i32,
            stride: conv.stride.map(|step| step as i32),
            padding: conv.padding.map(|step| step as i32),
            dilation: conv.dilation.map(|step| step as i32),
            lanes: team_lanes(moved_channels, abi::TEAM_DEPTH),
            ..DeformConvArgs::default()
        };
        let all = images.start * conv.output_pixels()..images.end * conv.output_pixels();
        cut(all, at.pixels).map(move |chunk| {
            let first = chunk.start as i64;
            let pixels = chunk.len() as i32;
            (chunk, DeformConvArgs { first, pixels, ..args })
        })
    }

    fn samples(&self, args: &DeformConvArgs) -> usize {
        args.pixels as usize * self.conv.offset_groups * self.conv.taps()
    }

    /// The weights or their gradients, with a column for each output.
    fn weights(&self, address: u64) -> Matrices {
        let size @ [rows, outputs] =
            [self.conv.taps() * self.conv.group_channels(), self.conv.group_outputs()];
        Matrices { address, size, steps: [rows, rows * outputs], transposed: false }
    }

    /// A chunk's columns and products, each with a column for each pixel.
    fn matrices(&self, pixels: &Range<usize>) -> (Matrices, Matrices) {
        let interleaved = |address, rows| Matrices {
            address,
            size: [rows, pixels.len()],
            steps: [rows * self.conv.groups, rows],
            transposed: false,
        };
        let [rows, outputs] = self.weights(0).size;
        (interleaved(self.at.columns, rows), interleaved(self.at.products, outputs))
    }

    fn multiply(&self, product: Product, pixels: &Range<usize>, add: bool) -> Result<()> {
        assert!(pixels.len() <= self.at.pixels);
        let (columns, products) = self.matrices(pixels);
        let matrices @ [a, _, c] = match product {
            Product::Output => [self.weights(self.at.weights).transpose(), columns, products],
            Product::GradWeights => {
                [columns, products.transpose(), self.weights(self.at.grad_weights)]
            }
            Product::GradColumns => [self.weights(self.at.weights), products, columns],
        };
        if a.columns() == 0 && !add {
            return self.fill(c.address, c.size[0] * c.size[1] * self.conv.groups, 0.0);
        }
        // SAFETY: the matrices were just made from the layout, which has room for this many pixels
        // and has checked that their sizes fit an `int`. Each arm's shapes agree.
        unsafe { self.blas.multiply(self.real, self.conv.groups, matrices, add) }
    }

    fn pack_weights(&self) -> Result<()> {
        let weight = View::input(self.call.input(WEIGHT));
        let taps = 0..self.conv.outputs * self.conv.taps();
        self.copy(kernels::pack_pixels, weight, &taps, self.at.weights)
    }

    fn pack_map(&self, images: &Range<usize>) -> Result<()> {
        let data = View::input(self.call.input(DATA));
        self.copy(kernels::pack_pixels, data, &self.map_pixels(images), self.at.map)
    }

    fn copy(
        &self,
        kernel: Kernel<Packing>,
        tensor: View,
        pixels: &Range<usize>,
        packed: u64,
    ) -> Result<()> {
        let slabs = (tensor.size[1] as usize).div_ceil(abi::PACK_SLAB_BYTES / self.real.size());
        let args =
            Packing { tensor, packed, first: pixels.start as i64, count: pixels.len() as i64 };
        self.launch(kernel, pixels.len().div_ceil(abi::SLOTS) * slabs, args)
    }

    fn fill(&self, to: u64, count: usize, value: f64) -> Result<()> {
        let blocks = team_blocks(count.div_ceil(abi::TEAM_DEPTH), 1);
        self.launch(kernels::fill_reals, blocks, Filling { to, count: count as i64, value })
    }

    fn for_samples(
        &self,
        kernel: Kernel<DeformConvArgs>,
        lanes: i32,
        args: DeformConvArgs,
    ) -> Result<()> {
        self.launch(kernel, team_blocks(self.samples(&args), lanes), args)
    }

    fn launch<Args: Field>(&self, kernel: Kernel<Args>, blocks: usize, args: Args) -> Result<()> {
        // SAFETY: the tensors were checked, and every other address is of an array in the layout.
        unsafe { self.queue.launch(kernel, self.real, [blocks, 1], args) }
    }
}

/// Runs of `most` that cover `all`.
fn cut(all: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let end = all.end;
    all.step_by(most.max(1)).map(move |start| start..end.min(start + most))
}
