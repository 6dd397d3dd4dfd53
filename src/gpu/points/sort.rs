//! Launches the radix sort of cuda/engines/sort.cu.

use crate::dtype::DType;
use crate::error::Result;
use crate::gpu::abi::{Grid, SORT_DIGITS, SORT_TILE, Sorting, kernels};
use crate::gpu::driver::Queue;
use crate::gpu::engines::team_blocks;

const WORD: usize = size_of::<u32>();

/// The addresses of the keys, and of what else their sort needs.
#[derive(Clone, Copy)]
pub(in crate::gpu) struct Sort {
    /// The keys start in the first, and each pass moves them to the other.
    pub keys: [u64; 2],
    places: [u64; 2],
    counts: u64,
    totals: u64,
}

/// Within each segment, the keys in ascending order, and the place that each first had among all.
pub(in crate::gpu) struct Sorted {
    pub keys: u64,
    pub places: u64,
}

impl Sort {
    /// With room for up to `segments` of up to `count` keys.
    pub fn new(segments: usize, count: usize, mut take: impl FnMut(u128) -> u64) -> Self {
        let mut words = |each: usize| take(segments as u128 * each as u128 * WORD as u128);
        let tiles = count.div_ceil(SORT_TILE);
        let digits = if tiles > 1 { SORT_DIGITS } else { 0 };
        Self {
            keys: [count; 2].map(&mut words),
            places: [count; 2].map(&mut words),
            counts: words(digits * tiles),
            totals: words(digits),
        }
    }

    /// Sorts keys that are at most `largest`.
    ///
    /// # Safety
    /// The arrays are on the queue's device, and have room for these keys, of which there are at most
    /// 2^30.
    pub unsafe fn run(
        self,
        queue: &Queue,
        [segments, count]: [usize; 2],
        largest: usize,
    ) -> Result<Sorted> {
        let Self { keys, places, counts, totals } = self;
        let tiles = count.div_ceil(SORT_TILE);
        let mut args = Sorting {
            keys,
            places,
            counts,
            totals,
            segments: segments as i32,
            count: count as i32,
            tiles: tiles as i32,
            shift: 0,
        };
        let each_tile = Grid::from([segments * tiles, 1]);
        for shift in (0..=largest.max(1).ilog2()).step_by(SORT_DIGITS.ilog2() as usize) {
            args.shift = shift as i32;
            // SAFETY: the arrays have room, as this function requires. A key's new place comes from
            // counts of its digit, and so is in its segment whatever the key is.
            let launch =
                |kernel, grid: Grid| unsafe { queue.launch(kernel, DType::U32, grid, args) };
            if tiles > 1 {
                launch(kernels::sort_count_digits, each_tile)?;
                let each_digit = [team_blocks(segments * SORT_DIGITS, 32), 1];
                launch(kernels::sort_scan_counts, each_digit.into())?;
            }
            let shared_bytes = 2 * WORD * count.min(SORT_TILE);
            launch(kernels::sort_move_keys, Grid { shared_bytes, ..each_tile })?;
            args.keys.reverse();
            args.places.reverse();
        }
        Ok(Sorted { keys: args.keys[0], places: args.places[0] })
    }
}
