//! The five gradients. For each chunk:
//!
//! ```text
//! bias     += the output's gradient, in f64
//! weights  += columns x the output's gradient, in f32 or f64
//! columns   = weights x the output's gradient
//! the engine for points turns those into the map's gradient and each sample's slopes
//! ```

use std::mem::offset_of;

use super::chunk::Chunk;
use super::launcher::Launcher;
use super::layout::{BackwardArrays, point_shape};
use crate::checker::Backward;
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::convolution::DeformConv;
use crate::geometry::convolution::input::{BIAS, DATA, MASK, OFFSET, WEIGHT};
use crate::gpu::abi::{self, Bounding, ConvBias, ConvScaling, DeformConvArgs, Rows, View, kernels};
use crate::gpu::blas::Update;
use crate::gpu::engines::team_blocks;
use crate::gpu::packing;
use crate::gpu::points::{self, Tensors};

pub(crate) fn backward(conv: &DeformConv, call: &Backward, ordinal: u32) -> Result<()> {
    let launcher = &Launcher::open(ordinal, conv, call, true)?;
    let arrays = launcher.at.backward.as_ref().expect("the layout is for the backward pass");
    Gradients { launcher, arrays, call }.queue_all()
}

struct Gradients<'a> {
    launcher: &'a Launcher<'a>,
    arrays: &'a BackwardArrays,
    call: &'a Backward<'a>,
}

impl Gradients<'_> {
    fn wanted(&self, input: usize) -> Option<View> {
        self.call.gradient(input).map(View::output)
    }

    fn wants_any(&self, inputs: &[usize]) -> bool {
        inputs.iter().any(|&input| self.call.gradient(input).is_some())
    }

    fn queue_all(&self) -> Result<()> {
        let launcher @ Launcher { conv, dtype, at, queue, .. } = self.launcher;
        let real = dtype.accumulator();
        let through_columns = self.wants_any(&[DATA, OFFSET, MASK]);
        // SAFETY: these are whole arrays of the layout.
        unsafe { launcher.clear(self.arrays.sums.clone()) }?;
        if through_columns {
            launcher.pack_weights()?;
            let count = self.call.input(WEIGHT).len();
            // SAFETY: the layout's array has all the weights.
            unsafe { self.bound(at.weights, count, offset_of!(ConvScaling, largest_weight)) }?;
        }
        for chunk in launcher.chunks() {
            if self.wants_any(&[OFFSET, MASK, WEIGHT]) {
                chunk.pack_map()?;
            }
            self.pack_grad_output(&chunk)?;
            let grad_output = self.grad_output(&chunk);
            if self.wants_any(&[BIAS]) {
                let kernel = kernels::deform_conv_add_bias_slices;
                // SAFETY: that is the chunk's gradient, and a backward layout has the sums.
                unsafe { chunk.by_slices(kernel, View::default(), grad_output) }?;
            }
            if self.wants_any(&[WEIGHT]) {
                chunk.sample_columns()?;
                let grad_output = chunk.products(grad_output).transpose();
                let sums = launcher.weights(self.arrays.grad_weights, real);
                // SAFETY: the factors are the chunk's, and a backward layout has these sums.
                unsafe { launcher.multiply([chunk.columns(), grad_output, sums], Update::Add) }?;
            }
            if through_columns {
                self.through_columns(&chunk)?;
            }
        }
        if let Some(tensor) = self.wanted(WEIGHT) {
            let kernel = kernels::deform_conv_unpack_weights;
            // SAFETY: the checked gradient has the weights' shape, as have the layout's sums.
            unsafe { launcher.reorder(kernel, real, tensor, self.arrays.grad_weights) }?;
        }
        if let Some(tensor) = self.wanted(BIAS) {
            let kernel = kernels::deform_conv_join_bias_slices;
            let grid = [team_blocks(conv.outputs, 32), 1];
            // SAFETY: the checked gradient has `outputs` elements, as has each slice of the sums.
            unsafe { queue.launch(kernel, DType::U32, grid, ConvBias { tensor, ..at.bias }) }?;
        }
        Ok(())
    }

    /// A chunk of the output's gradient as `[pixel][output]`, in place or in the workspace.
    fn grad_output(&self, chunk: &Chunk) -> u64 {
        let tensor = View::input(self.call.grad_output());
        let in_place = self.launcher.matrix_in_place(tensor, chunk.output_pixels().start);
        in_place.unwrap_or(self.launcher.at.products)
    }

    fn pack_grad_output(&self, chunk: &Chunk) -> Result<()> {
        let launcher @ Launcher { dtype, at, .. } = self.launcher;
        if self.grad_output(chunk) != at.products {
            return Ok(());
        }
        let tensor = View::input(self.call.grad_output());
        // SAFETY: the gradient has the chunk's pixels, and the layout has room for as many.
        unsafe {
            packing::copy(
                &launcher.queue,
                kernels::pack_pixels,
                *dtype,
                tensor,
                chunk.output_pixels(),
                at.products,
            )
        }
    }

    /// If the columns' gradient is scaled, raises one of the bounds that its scale follows from.
    ///
    /// # Safety
    /// `address` is aligned and has `count` features, and `field` is the offset of a bound.
    unsafe fn bound(&self, address: u64, count: usize, field: usize) -> Result<()> {
        let Launcher { dtype, queue, .. } = self.launcher;
        let Some(scaling) = self.arrays.scaling else { return Ok(()) };
        // Each warp ends with an atomic on the same word, so there are only enough to fill the GPU.
        let vectors = count.div_ceil(abi::VECTOR_BYTES / dtype.size());
        let blocks = team_blocks(vectors, 1).min(2 * queue.multiprocessors());
        let args = Bounding { from: address, count: count as i64, largest: scaling + field as u64 };
        // SAFETY: the kernel reads those features, and writes that bound.
        unsafe { queue.launch(kernels::largest_magnitude, *dtype, [blocks, 1], args) }
    }

    /// The gradients of the map, the offsets and the mask.
    fn through_columns(&self, chunk: &Chunk) -> Result<()> {
        let launcher @ Launcher { conv, dtype, at, .. } = self.launcher;
        let real = dtype.accumulator();
        let [grad_offset, grad_mask] = [OFFSET, MASK].map(|input| {
            let grad = self.call.gradient(input);
            grad.map(|grad| chunk.own_images(View::output(grad), grad.view())).unwrap_or_default()
        });
        let (list, scaling) = (self.arrays.points.list, self.arrays.scaling.unwrap_or(0));
        let args = DeformConvArgs { grad_offset, grad_mask, list, scaling, ..chunk.args() };
        let grad_output = self.grad_output(chunk);
        let count = chunk.output_pixels().len() * conv.outputs;
        let weights = launcher.weights(at.weights, *dtype);
        let update = match self.arrays.scaling {
            Some(scaling) => Update::Scale(scaling + offset_of!(ConvScaling, alpha) as u64),
            None => Update::Write,
        };
        // SAFETY: `grad_output` is aligned, with `count` elements. `args` are the chunk's, with the
        // checked gradients, and the layout's list and scaling, in which beta follows alpha.
        unsafe {
            self.bound(grad_output, count, offset_of!(ConvScaling, largest_gradient))?;
            chunk.for_samples(kernels::deform_conv_list_points, real, args)?;
            // A GEMM without terms writes nothing.
            if conv.outputs == 0 {
                launcher.clear(at.columns.clone())?;
            }
            launcher.multiply([weights, chunk.products(grad_output), chunk.columns()], update)?;
        }
        if conv.channels != 0 {
            // SAFETY: the points have just been listed.
            unsafe { self.sum_points(chunk) }?;
        }
        if self.wants_any(&[OFFSET, MASK]) {
            // SAFETY: `args` are as above.
            unsafe { chunk.for_samples(kernels::deform_conv_store_slopes, real, args) }?;
        }
        Ok(())
    }

    /// Runs the engine on the points that were just listed, and on the columns' gradient.
    ///
    /// # Safety
    /// Work that is already queued lists the chunk's points.
    unsafe fn sum_points(&self, chunk: &Chunk) -> Result<()> {
        let launcher @ Launcher { conv, dtype, at, queue, .. } = self.launcher;
        let real = dtype.accumulator();
        let (part, map_pixels) = (chunk.part(), chunk.map_pixels());
        let shape = point_shape(conv, *dtype, chunk.images().len(), part.len());
        let size = [shape.images, shape.pixels, shape.heads, shape.channels].map(|n| n as i64);
        let [channels, run, taps] = [conv.channels, at.run, conv.taps()].map(|n| n as i64);
        let planes = |data, dtype, accumulate| View {
            data,
            size,
            stride: [size[1] * channels, channels, size[3], 1],
            dtype: View::code_of(dtype),
            accumulate,
        };
        // A point's row is counted through the whole chunk.
        let rows = Rows {
            data: at.columns.start,
            image_stride: 0,
            row_stride: run,
            channel_stride: 1,
            run,
            run_stride: taps * run,
        };
        let map = self.wants_any(&[OFFSET, MASK]).then(|| planes(chunk.map(), *dtype, 0));

        // The parts of an image meet in the workspace, so that its gradient is rounded once.
        let grad_data = self.wanted(DATA);
        let is_whole = part.len() == conv.output_pixels();
        let in_place = grad_data.filter(|_| is_whole).and_then(|grad| {
            Some(planes(launcher.map_in_place(grad, map_pixels.start)?, *dtype, grad.accumulate))
        });
        let sums = planes(self.arrays.grad_map, real, (part.start != 0).into());
        let grad_map = grad_data.map(|_| in_place.unwrap_or(sums));
        let tensors = Tensors { dtype: *dtype, rows, map, grad_map };
        // SAFETY: the points are listed, with rows of the chunk's columns. The maps are dense and hold
        // the chunk's images, and the engine's arrays were made for the largest chunk.
        unsafe { points::backward(queue, &shape, &self.arrays.points, tensors) }?;
        match grad_data {
            // SAFETY: the checked gradient has the chunk's images, as have the layout's sums.
            Some(grad) if in_place.is_none() && part.end == conv.output_pixels() => unsafe {
                packing::copy(
                    &launcher.queue,
                    kernels::unpack_pixels,
                    real,
                    grad,
                    map_pixels,
                    sums.data,
                )
            },
            _ => Ok(()),
        }
    }
}
