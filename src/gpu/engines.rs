//! What the launch plans of the pooling engines share, whatever the operator. Those for the output
//! are in `gather.rs`, and those for the map's gradient in `scatter.rs`.

use std::array::from_fn;

use super::abi::{self, Divisor, Field, Kernel, Number, Pooling, View, kernels};
use super::driver::Queue;
use super::packing;
use crate::checker::{Backward, Checked, FEATURES, Forward, Output};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// Kernels count pixels in 32 bits, with room to add a tile.
const MAX_MAP_SIDE: usize = 1 << 30;
/// Blocks wanted for each multiprocessor. Three or four run at once, so the last wave is a small part.
pub(super) const BLOCKS_PER_MULTIPROCESSOR: usize = 16;

impl From<f64> for Number {
    fn from(wide: f64) -> Self {
        Self { wide, narrow: wide as f32 }
    }
}

impl Divisor {
    /// `value` is from 1 to 2^30.
    pub(super) fn new(value: usize) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        let multiplier = (1u64 << shift).div_ceil(value as u64);
        Self { multiplier, value: value as i32, shift: shift as i32 }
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
    pub(super) fn has_small_planes(&self) -> bool {
        let span =
            |dim: usize| i128::from(self.size[dim] - 1).max(0) * i128::from(self.stride[dim]).abs();
        span(2) + span(3) <= i32::MAX.into()
    }

    /// Whether every pixel's channels are whole, aligned vectors of `width`, in runs of `channels`.
    pub(super) fn is_vectors(&self, dtype: DType, channels: usize, width: usize) -> bool {
        let [image, channel, row, column] = self.stride;
        channel == 1
            && self.data.is_multiple_of((width * dtype.size()) as u64)
            && [channels as i64, image, row, column].iter().all(|count| count % width as i64 == 0)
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

/// One call of an engine.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(super) pooling: Pooling,
    pub(super) deformable: bool,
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
            num_maps: maps.len() as i32,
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
        Ok(Self { pooling, deformable: false, dtype })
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

    /// Reads the map from a copy with adjacent channels, if the call has a workspace for one.
    pub fn packed(mut self, queue: &Queue, call: &Checked) -> Result<Self> {
        // The channels of a narrow class would be no vectors in the copy either.
        if (self.pooling.channels as usize * self.dtype.size()).is_multiple_of(abi::VECTOR_BYTES) {
            self.pooling.maps[0] = packing::sampled_map(queue, call, self.pooling.pooled.dims())?;
        }
        Ok(self)
    }

    /// For an operator that moves each bin, with offsets for `classes` equal runs of channels.
    pub fn deformable(mut self, classes: usize) -> Self {
        self.deformable = true;
        self.pooling.classes = classes as i64;
        self.pooling.channels /= classes as i64;
        self
    }

    pub(super) fn maps(&self) -> &[View] {
        &self.pooling.maps[..self.pooling.num_maps as usize]
    }

    /// Whether the channels of a bin are whole, aligned vectors of `width` in every map that has any.
    pub(super) fn maps_are_vectors(&self, width: usize) -> bool {
        let channels = self.pooling.channels as usize;
        let suits =
            |map: &View| map.size.contains(&0) || map.is_vectors(self.dtype, channels, width);
        self.pooling.phases == 1 && channels.is_multiple_of(width) && self.maps().iter().all(suits)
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
        let [_, _, down, across] = self.pooling.pooled.dims();
        // A box's coordinates move all its bins. A pair of offsets moves those of its part.
        let (sets, bins) = match *grad.view().shape() {
            [_, _, height, width] => {
                (grad.view().len() / 2, down * across / (height * width).max(1))
            }
            _ => (grad.view().dims()[0], down * across),
        };
        let lanes = team_lanes(self.pooling.channels as usize, abi::STRIP);
        let crew = (lanes as usize * bins.next_power_of_two()).min(abi::CREW_THREADS);
        let tasks = sets.div_ceil(abi::CREW_THREADS / crew);
        let args = args(Pooling {
            grad_coordinates: View::output(grad),
            tasks: sets as i64,
            lanes,
            crew: crew as i32,
            ..self.pooling
        });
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
