//! Launch plans for the forward pooling engines. They decide speed, and never a result.

use super::abi::{self, Divisor, Field, Grid, Kernel, Pooling, Runs, View};
use super::driver::Queue;
use super::engines::{BLOCKS_PER_MULTIPROCESSOR, Plan, team_lanes};
use crate::error::Result;

/// The most that a block's table of taps takes: two lists of the most samples, in f64.
const TABLE_BYTES: usize = 16 << 10;
/// The most room that is kept for each list of a box whose size decides their length. With no more,
/// the table holds 7x7 bins in f32. Longer lists are summed too, but slowly.
const ADAPTIVE_TAPS: usize = 128;
/// The most channels in a task, so that its items can be counted in 31 bits.
const MAX_SPAN: usize = 1 << 16;
/// A small team takes its bin in up to this many steps of channels, which repays finding its taps.
const MAX_STEPS: usize = 8;

/// An operator's forward kernels.
pub(crate) struct GatherKernels<Args> {
    /// For floating-point channels that are contiguous and aligned.
    pub by_vectors: Kernel<Args>,
    /// For any channels.
    pub by_elements: Kernel<Args>,
    /// For a strip or more of floating-point channels that lie apart.
    pub by_quads: Kernel<Args>,
}

impl Plan {
    /// The lists of taps for a run of bins.
    fn lists(&self, [height, width]: [usize; 2]) -> usize {
        if self.deformable { 2 * height * width } else { height + width }
    }

    /// The taps that a list needs room for. A sample makes at most two, and an adaptive bin of a box
    /// that is within the map has one for each of its pixels.
    fn most_taps(&self, samples: usize) -> usize {
        if samples != 0 {
            return 2 * samples;
        }
        let [_, _, down, across] = self.pooling.pooled.dims();
        let sides = self.maps().iter().map(View::dims);
        let longest = sides.map(|[_, _, height, width]| (height / down).max(width / across)).max();
        (longest.unwrap_or(0) + 3).min(ADAPTIVE_TAPS)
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
        let Pooling { classes, pooled, .. } = self.pooling;
        let channels = self.pooling.channels as usize;
        let [rois, _, down, across] = pooled.dims();
        if rois == 0 || channels == 0 {
            return Ok(());
        }
        let vector = abi::VECTOR_BYTES / self.dtype.size();
        let is_float = self.dtype.is_float();
        let is_planar =
            self.pooling.phases != 1 || self.maps().iter().any(|map| map.stride[1] != 1);
        let (kernel, lanes, step) = if is_float && self.maps_are_vectors(vector) {
            // Teams of four give a warp eight bins, which are adjacent in an NCHW output.
            let most = if pooled.stride[1] == 1 { 32 } else { 4 };
            let lanes = team_lanes(channels, vector).min(most) as usize;
            (kernels.by_vectors, lanes, lanes * vector)
        } else if is_float && is_planar && channels >= abi::STRIP {
            (kernels.by_quads, abi::GROUP_TAPS, abi::STRIP)
        } else {
            let lanes =
                if is_planar { 1 } else { team_lanes(channels, abi::LANE_CHANNELS) as usize };
            (kernels.by_elements, lanes, lanes * abi::LANE_CHANNELS)
        };
        let teams = abi::THREADS / lanes;

        // A block has a thread for each list.
        let group_bytes = abi::GROUP_TAPS * 2 * self.dtype.accumulator().size();
        let groups = self.most_taps(samples).div_ceil(abi::GROUP_TAPS);
        let most_lists = (TABLE_BYTES / group_bytes / groups).min(abi::THREADS);
        let mut run = [down, across];
        while self.lists(run) > most_lists {
            let longer = usize::from(run[1] > run[0]);
            run[longer] = run[longer].div_ceil(2);
        }

        // A block lists its taps once for all its work, so split that only to fill the GPU, and only
        // while each team has some.
        let wanted = queue.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR;
        let runs = |run: [usize; 2]| down.div_ceil(run[0]) * across.div_ceil(run[1]);
        let tasks = |run, steps: usize| {
            rois * classes as usize * runs(run) * channels.div_ceil(steps * step)
        };
        let mut steps = channels.min(MAX_SPAN).div_ceil(step);
        while tasks(run, steps) < wanted / 2 && run[0] * run[1] * steps > teams {
            match run {
                _ if steps > 1 => steps = steps.div_ceil(2),
                [1, width] => run[1] = width.div_ceil(2),
                [height, _] => run[0] = height.div_ceil(2),
            }
        }
        let bins = run[0] * run[1];
        let item_steps =
            (bins * steps / (4 * teams)).clamp(1, MAX_STEPS.min(steps).min(32 / lanes));

        let list_groups = match samples {
            _ if !self.maps().iter().all(View::has_small_planes) => 0,
            // An odd length avoids bank conflicts between neighbouring lists.
            0 => ((TABLE_BYTES / group_bytes / self.lists(run) - 1) | 1).max(groups),
            _ => groups,
        };
        let grid = Grid {
            blocks: [tasks(run, steps), 1],
            shared_bytes: self.lists(run) * list_groups * group_bytes,
        };
        let args = args(Pooling {
            runs: Runs {
                spans: channels.div_ceil(steps * step) as i64,
                span: (steps * step) as i32,
                count: runs(run) as i32,
                across: Divisor::new(across.div_ceil(run[1])),
                width: Divisor::new(run[1]),
                bins: Divisor::new(bins),
                height: run[0] as i32,
                capacity: (list_groups * abi::GROUP_TAPS) as i32,
                item_channels: (item_steps * step) as i32,
                items: (bins * steps.div_ceil(item_steps)) as i32,
            },
            tasks: tasks(run, steps) as i64,
            lanes: lanes as i32,
            pooled_is_vectors: pooled.is_vectors(self.dtype, channels, vector).into(),
            ..self.pooling
        });
        // SAFETY: `args` describes live tensors, as this function requires. Vectors are asked for
        // only where they are aligned, and the shared memory holds every list.
        unsafe { queue.launch(kernel, self.dtype, grid, args) }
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
        let spans = most.min(wanted);
        let runs = Runs { spans: spans as i64, ..Runs::default() };
        let args = args(Pooling { runs, ..self.pooling });
        // SAFETY: `args` describes live tensors, as this function requires. The kernel loops over
        // its own tasks, so no grid takes it outside them.
        unsafe { queue.launch(kernel, self.dtype, [rois * spans, 1], args) }
    }
}
