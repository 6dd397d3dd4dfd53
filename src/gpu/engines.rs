//! Launch plans for the gather and scatter engines, whatever the operator. Every kernel loops over
//! its own tasks, so a plan decides speed and never a result.

use super::abi::{self, Field, Kernel, Pooling, View, kernels};
use super::driver::Queue;
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::tensor::{Tensor, TensorMut};

/// Kernels count pixels in 32 bits, with room to add a tile.
const MAX_MAP_SIDE: usize = 1 << 30;
/// Blocks wanted for each multiprocessor. Three run at once, so the last wave is a small part.
const BLOCKS_PER_MULTIPROCESSOR: usize = 16;

impl View {
    pub(super) fn input(tensor: &Tensor) -> Self {
        let dtype = match tensor.dtype() {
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
        Self {
            data: tensor.address(&[]).expose_provenance() as u64,
            size: tensor.dims().map(|size| size as i64),
            stride: tensor.steps().map(|stride| stride as i64),
            dtype: dtype as i32,
            accumulate: 0,
        }
    }

    pub(super) fn output(tensor: &TensorMut) -> Self {
        Self { accumulate: tensor.accumulates().into(), ..Self::input(tensor.view()) }
    }

    fn dims(&self) -> [usize; 4] {
        self.size.map(|size| size as usize)
    }

    /// Whether every pixel's channels are whole, aligned vectors.
    fn is_vectors(&self, dtype: DType) -> bool {
        let width = (abi::VECTOR_BYTES / dtype.size()) as i64;
        let [image, channel, row, column] = self.stride;
        channel == 1
            && self.data.is_multiple_of(abi::VECTOR_BYTES as u64)
            && [self.size[1], image, row, column].iter().all(|count| count % width == 0)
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
pub(super) struct Plan {
    pooling: Pooling,
    num_maps: usize,
    dtype: DType,
}

impl Plan {
    /// `maps` hold `dtype`, and have `phases` channels for each of `pooled`'s.
    pub fn new(maps: &[View], pooled: View, phases: usize, dtype: DType) -> Result<Self> {
        let mut pooling = Pooling { pooled, phases: phases as i32, ..Pooling::default() };
        pooling.maps[..maps.len()].copy_from_slice(maps);
        for [_, _, height, width] in maps.iter().map(View::dims) {
            if height.max(width) > MAX_MAP_SIDE {
                fail!(
                    Unsupported,
                    "data: is {height}x{width}, expected sides of at most 2^30 on a GPU"
                );
            }
        }
        Ok(Self { pooling, num_maps: maps.len(), dtype })
    }

    /// With `true`, the map is the first of as many dense images as the boxes name.
    pub fn open_batch(mut self, open: bool) -> Self {
        if open {
            let map = &mut self.pooling.maps[0];
            map.stride[0] = map.size[1..].iter().product();
            map.size[0] = i32::MAX.into();
            self.pooling.open_batch = 1;
        }
        self
    }

    fn maps(&self) -> &[View] {
        &self.pooling.maps[..self.num_maps]
    }

    /// How many slabs of this many bytes of sums the channels make.
    fn slabs(&self, bytes: usize) -> usize {
        self.pooling.pooled.dims()[1].div_ceil(bytes / self.dtype.size().max(size_of::<f32>()))
    }

    /// Runs the forward engine, by whichever of an operator's two kernels suits the strides.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn gather<Args: Field>(
        self,
        queue: &Queue,
        [by_vectors, by_quads]: [Kernel<Args>; 2],
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        let slabs = self.slabs(abi::GATHER_SLAB_BYTES);
        let [rois, _, down, across] = self.pooling.pooled.dims();
        if rois == 0 || slabs == 0 {
            return Ok(());
        }
        // A block lists its taps once for all of its slabs, so split only to fill the GPU.
        let runs = rois * (down * across).div_ceil(abi::SLOTS);
        let wanted = (queue.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR).div_ceil(runs);
        let splits = slabs.div_ceil(slabs.div_ceil(wanted));
        let vectors =
            self.pooling.phases == 1 && self.maps().iter().all(|map| map.is_vectors(self.dtype));
        let kernel = if vectors { by_vectors } else { by_quads };
        let args = args(Pooling { splits: splits as i32, ..self.pooling });
        // SAFETY: the caller's promise, and vectors are loaded only where they are aligned.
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
        // SAFETY: the caller's promise.
        unsafe { queue.launch(kernel, self.dtype, [rois * splits, 1], args) }
    }

    /// Makes `grad`, the gradient by boxes or offsets. The plan is of the forward call's map and
    /// the output's gradient.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn contract<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        grad: &TensorMut,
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
        // SAFETY: the caller's promise.
        unsafe { queue.launch(kernel, self.dtype, [tasks, 1], args) }
    }

    /// Runs the backward engine, with a row of the grid for each map.
    ///
    /// # Safety
    /// As for [`Queue::launch`].
    pub unsafe fn scatter<Args: Field>(
        self,
        queue: &Queue,
        kernel: Kernel<Args>,
        args: impl FnOnce(Pooling) -> Args,
    ) -> Result<()> {
        let slabs = self.slabs(abi::SCATTER_SLAB_BYTES) * self.pooling.phases as usize;
        let tasks = self.maps().iter().map(View::dims).map(|[images, _, height, width]| {
            let images = if self.pooling.open_batch == 0 { images } else { 1 };
            let factors =
                [images, slabs, height.div_ceil(abi::TILE_SIDE), width.div_ceil(abi::TILE_SIDE)];
            factors.into_iter().fold(1, usize::saturating_mul)
        });
        let grid = [tasks.max().unwrap_or(0), self.num_maps];
        // SAFETY: the caller's promise.
        unsafe { queue.launch(kernel, self.dtype, grid, args(self.pooling)) }
    }
}

/// Makes `output`, which is on the queue's device, the gradient of a constant.
pub(crate) fn store_zeros(queue: &Queue, output: &TensorMut) -> Result<()> {
    let view = output.view();
    let tasks = if output.accumulates() { 0 } else { view.len().div_ceil(abi::THREADS) };
    // SAFETY: the kernel writes each element of one output, whatever its shape.
    unsafe { queue.launch(kernels::store_zeros, view.dtype(), [tasks, 1], View::output(output)) }
}
