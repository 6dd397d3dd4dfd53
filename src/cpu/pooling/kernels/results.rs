//! Storing a bin's results from the registers.

use super::channel_blocks::without_repeats;
use crate::cpu::memory::block::BlockMut;
use crate::cpu::simd::Lanes;
use crate::dtype::Element;

/// Some rows of a patch's bins, in the output or in a tile.
pub(super) struct Results {
    pub bins: BlockMut,
    pub accumulates: bool,
}

impl Results {
    /// Stores `N` vectors of one bin's channels, from `first` on. The first `repeated` have been stored.
    ///
    /// # Safety
    /// The bins hold `O`, have this one and these channels, and have them adjacent unless there is one lane.
    /// No other thread uses them.
    #[inline(always)]
    pub unsafe fn store<L: Lanes, O: Element, const N: usize>(
        &self,
        l: L,
        [row, col]: [usize; 2],
        first: usize,
        repeated: usize,
        results: [L::V; N],
    ) {
        for (n, result) in results.into_iter().enumerate() {
            let at = self.bins.at_mut::<O>(first + n * L::LANES, row, col);
            // SAFETY: this is a vector of the bin's channels.
            unsafe {
                match self.accumulates {
                    true => l.store(at, l.add(l.load(at), without_repeats(l, result, repeated))),
                    false => l.store(at, result),
                }
            }
        }
    }
}
