//! Launch plans for the pooling engines, whatever the operator. Those for the map's gradient are in
//! `scatter.rs`. Every kernel loops over its own tasks, so a plan here decides speed and never a
//! result.

use std::array::from_fn;

use super::abi::{self, Field, Kernel, Number, Pooling, View, kernels};
use super::driver::Queue;
use crate::checker::{Backward, Checked, FEATURES, Forward, Output};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// Kernels count pixels in 32 bits, with room to add a tile.
const MAX_MAP_SIDE: usize = 1 << 30;
/// Blocks wanted for each multiprocessor. Three run at once, so the last wave is a small part.
pub(super) const BLOCKS_PER_MULTIPROCESSOR: usize = 16;
/// With no more samples than this along a bin's side, a few channels do not repay a tap table.
const FEW_SAMPLES: usize = 4;

impl From<f64> for Number {
    fn from(wide: f64) -> Self {
        Self { wide, narrow: wide as f32 }
    }
}

impl View {
    /// The value of the field `dtype`.
    pub(super) fn code_of(dtype: DType) -> i32 {
        let code = match dtype {
            DType::F32 => abi::FLOAT32,
            DType::F64 => abi::FLOAT64,
            DType::F16 => abi::FLOAT16,
            DType::BF16 => abi::BFLOAT16,
            DType::I8 => abi::INT8,
            DType::I16 => abi::INT16,
            DType::I32 => abi::INT32,
            DType::I64 => abi::INT64,
            DType::U8 => abi::UINT8,
            DType::U16 => abi::UINT16,
            DType::U32 => abi::UINT32,
            DType::U64 => abi::UINT64,
        };
        code as i32
    }

    /// The first four dimensions of a tensor.
    pub(crate) fn input(tensor: &Tensor) -> Self {
        Self {
            data: tensor.address(&[]).expose_provenance() as u64,
            size: from_fn(|axis| tensor.shape().get(axis).map_or(1, |&size| size as i64)),
            stride: from_fn(|axis| tensor.strides().get(axis).map_or(0, |&stride| stride as i64)),
            dtype: Self::code_of(tensor.dtype()),
            accumulate: 0,
        }
    }

    pub(crate) fn output(tensor: Output) -> Self {
        Self { accumulate: tensor.accumulates().into(), ..Self::input(tensor.view()) }
    }

    pub(super) fn dims(&self) -> [usize; 4] {
        self.size.map(|size| size as usize)
    }

    /// Whether the offset of each pixel from the first of its plane fits 32 bits.
    fn has_small_planes(&self) -> bool {
        let span =
            |dim: usize| i128::from(self.size[dim] - 1).max(0) * i128::from(self.stride[dim]).abs();
        span(2) + span(3) <= i32::MAX.into()
    }

    /// Whether every pixel's channels are whole, aligned vectors, in runs of `channels`.
    fn is_vectors(&self, dtype: DType, channels: i64) -> bool {
        let width = (abi::VECTOR_BYTES / dtype.size()) as i64;
        let [image, channel, row, column] = self.stride;
        channel == 1
            && self.data.is_multiple_of(abi::VECTOR_BYTES as u64)
            && [channels, image, row, column].iter().all(|count| count % width == 0)
    }
}

/// The lanes of a team that shares `channels`, for each to have about `each`: at most a warp.
pub(super) fn team_lanes(channels: usize, each: usize) -> i32 {
    channels.div_ceil(each).min(32).next_power_of_two() as i32
}

/// The blocks that give each item a team.
pub(super) fn team_blocks(items: usize, lanes: i32) -> usize {
    items.div_ceil(abi::THREADS / lanes as usize)
}

/// An operator's forward kernels.
pub(crate) struct GatherKernels<Args> {
    /// For channels that are contiguous and aligned.
    pub by_vectors: Kernel<Args>,
    /// For any strides.
    pub by_quads: Kernel<Args>,
    /// For any strides, without a table of taps.
    pub untabled: Kernel<Args>,
}

/// One call of an engine.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(super) pooling: Pooling,
    num_maps: usize,
    deformable: bool,
    pub(super) dtype: DType,
}

impl Plan {
    /// `maps` hold `dtype`, and have `phases` channels for each of `pooled`'s.
    pub fn new(
        call: &Checked,
        maps: &[View],
        pooled: View,
        phases: usize,
        dtype: DType,
    ) -> Result<Self> {
        let mut pooling = Pooling {
            pooled,
            classes: 1,
            channels: pooled.size[1],
            phases: phases as i32,
            ..Pooling::default()
        };
        pooling.maps[..maps.len()].copy_from_slice(maps);
        for [_, _, height, width] in maps.iter().map(View::dims) {
            if height.max(width) > MAX_MAP_SIDE {
                fail!(
                    Unsupported,
                    "data: is {height}x{width}, expected sides of at most 2^30 on a GPU"
                );
            }
        }
        pooling.truncate_image_index = call.options().truncate_image_index.into();
        if call.options().open_batch {
            let map = &mut pooling.maps[0];
            map.stride[0] = map.size[1..].iter().product();
            map.size[0] = i32::MAX.into();
            pooling.open_batch = 1;
        }
        Ok(Self { pooling, num_maps: maps.len(), deformable: false, dtype })
    }

    pub fn forward(call: &Forward, phases: usize) -> Result<Self> {
        let map = call.input(FEATURES);
        Self::new(call, &[View::input(map)], View::output(call.output()), phases, map.dtype())
    }

    /// For the gradient of the one map.
    pub fn backward(call: &Backward, grad_map: Output, phases: usize) -> Result<Self> {
        let source = call.grad_output();
        Self::new(call, &[View::output(grad_map)], View::input(source), phases, source.dtype())
    }

    /// For the gradient of boxes or offsets, which reads the map and the output's gradient.
    pub fn coordinates(call: &Backward, phases: usize) -> Result<Self> {
        let map = call.input(FEATURES);
        Self::new(call, &[View::input(map)], View::input(call.grad_output()), phases, map.dtype())
    }

    /// For an operator that moves each bin, with offsets for `classes` equal runs of channels.
    pub fn deformable(mut self, classes: usize) -> Self {
        self.deformable = true;
        self.pooling.classes = classes as i64;
        self.pooling.channels /= classes as i64;
        self
    }

    pub(super) fn maps(&self) -> &[View] {
        &self.pooling.maps[..self.num_maps]
    }

    /// How many slabs of this many bytes of sums the channels of a class make.
    pub(super) fn slabs(&self, bytes: usize) -> usize {
        (self.pooling.channels as usize).div_ceil(bytes / self.dtype.accumulator().size())
    }

    /// How many bins a forward block can take. Those of a deformable operator each have two lists
    /// of taps, and its kernels rely on the table holding them all.
    fn tabled_bins(&self, samples: usize) -> usize {
        if !self.deformable {
            return abi::SLOTS;
        }
        let taps = abi::TAP_TABLE_BYTES / (2 * self.dtype.accumulator().size());
        // A sample makes at most two taps, and a list's capacity is rounded down to an odd number.
        (taps / (2 * (2 * samples + 1))).min(abi::SLOTS)
    }

    /// Runs the forward engine, by whichever of an operator's kernels suits the tensors. A bin
    /// has `samples` along each side, or 0 if that depends on its box.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn gather<Args: Field>(
        self,
        queue: &Queue,
        kernels: GatherKernels<Args>,
        samples: usize,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        let Pooling { classes, channels, phases, pooled, .. } = self.pooling;
        let slabs = self.slabs(abi::GATHER_SLAB_BYTES);
        let [rois, _, down, across] = pooled.dims();
        if rois == 0 || slabs == 0 {
            return Ok(());
        }
        let few_sums =
            channels as usize <= abi::NARROW_STRIP && (1..=FEW_SAMPLES).contains(&samples);
        let tabled_bins = self.tabled_bins(samples);
        // The table holds offsets in 32 bits.
        let untabled =
            few_sums || tabled_bins == 0 || !self.maps().iter().all(View::has_small_planes);
        let bins = down * across;
        let run = bins.div_ceil(bins.div_ceil(if untabled { abi::THREADS } else { tabled_bins }));
        let runs = rois * classes as usize * bins.div_ceil(run);
        // A block lists its taps once for all of its slabs, so split only to fill the GPU.
        let wanted = (queue.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR).div_ceil(runs);
        let splits = slabs.div_ceil(slabs.div_ceil(wanted));
        let vectors =
            phases == 1 && self.maps().iter().all(|map| map.is_vectors(self.dtype, channels));
        let kernel = match (untabled, vectors) {
            (true, _) => kernels.untabled,
            (false, true) => kernels.by_vectors,
            (false, false) => kernels.by_quads,
        };
        let args = args(Pooling {
            splits: splits as i32,
            run: run as i32,
            tasks: (runs * splits) as i64,
            ..self.pooling
        });
        // SAFETY: `args` describes live tensors, as this function requires. The kernel that loads
        // vectors is chosen only where they are aligned.
        unsafe { queue.launch(kernel, self.dtype, [runs * splits, 1], args) }
    }

    /// Runs the forward engine for bins that are sampled point by point.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn gather_points<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        let [rois, channels, down, across] = self.pooling.pooled.dims();
        let most = (channels.div_ceil(abi::STRIP) * down * across).div_ceil(abi::THREADS);
        // A thread reads its box once for all of its strips, so split only to fill the GPU.
        let wanted = (queue.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR).div_ceil(rois.max(1));
        let splits = most.min(wanted);
        let args = args(Pooling { splits: splits as i32, ..self.pooling });
        // SAFETY: `args` describes live tensors, as this function requires. The kernel loops over
        // its own tasks, so no grid takes it outside them.
        unsafe { queue.launch(kernel, self.dtype, [rois * splits, 1], args) }
    }

    /// Makes `grad`, the gradient by boxes or offsets. The plan is of the forward call's map and
    /// the output's gradient.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn coordinate_gradient<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        grad: Output,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        let [_, channels, down, across] = self.pooling.pooled.dims();
        // Offsets have a pair for each class and part, and those share out the channels and bins.
        let shares = match *grad.view().shape() {
            [_, pairs, height, width] => (pairs / 2 * height * width).max(1),
            _ => 1,
        };
        let lanes = team_lanes(channels * down * across / shares, abi::STRIP);
        let tasks = team_blocks(grad.view().len(), lanes);
        let args = args(Pooling { grad_coordinates: View::output(grad), lanes, ..self.pooling });
        // SAFETY: `args` describes live tensors, as this function requires. The kernel loops over
        // its own tasks, so no grid takes it outside them.
        unsafe { queue.launch(kernel, self.dtype, [tasks, 1], args) }
    }
}

/// Makes `output`, which is on the queue's device, the gradient of a constant.
pub(crate) fn store_zeros(queue: &Queue, output: Output) -> Result<()> {
    let view = output.view();
    let tasks = if output.accumulates() { 0 } else { view.len().div_ceil(abi::THREADS) };
    // SAFETY: the kernel writes each element of one output, whatever its shape.
    unsafe { queue.launch(kernels::store_zeros, view.dtype(), [tasks, 1], View::output(output)) }
}
