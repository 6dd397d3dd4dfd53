//! From a tile's offsets to the pixels and weights of its samples. The arrays are a structure of
//! arrays and the loop has no branches, so that the compiler vectorises it.

use crate::cpu::simd::MAX_LANES;
use crate::dtype::Real;
use crate::geometry::convolution::{OUTSIDE, Sample, SampleUse};

/// The most pixels in a tile; a multiple of every vector's lanes.
pub(crate) const MAX_TILE: usize = 128;

/// The [`Origin`](crate::geometry::convolution::Origin) of each pixel of a tile.
pub(crate) struct TileOrigins {
    pub image: [usize; MAX_TILE],
    pub at: [[isize; MAX_TILE]; 2],
}

impl TileOrigins {
    pub const EMPTY: Self = Self { image: [0; _], at: [[0; _]; _] };
}

/// One tap's [`Sample`] for each of the `len` pixels of a tile.
pub(crate) struct Samples<R> {
    pub len: usize,
    pub corners: [[usize; MAX_TILE]; 4],
    pub row: [u32; MAX_TILE],
    /// The offsets in y and x before [`locate`], and the samples' fractions after it.
    pub fraction: [[R; MAX_TILE]; 2],
    pub mask: [R; MAX_TILE],
    pub weights: [[R; MAX_TILE]; 4],
}

impl<R: Real> Samples<R> {
    pub const EMPTY: Self = Self {
        len: 0,
        corners: [[OUTSIDE; _]; _],
        row: [0; _],
        fraction: [[R::ZERO; _]; _],
        mask: [R::ONE; _],
        weights: [[R::ZERO; _]; _],
    };

    /// `len`, in a form from which the compiler can tell that it indexes the arrays.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.len.min(MAX_TILE)
    }
}

/// Which tap is located, and in what map.
#[derive(Clone, Copy)]
pub(crate) struct TapPlace {
    /// How far the tap is from the first one.
    pub shift: [isize; 2],
    pub map_size: [usize; 2],
    pub usage: SampleUse,
}

/// Completes `samples`, given their offsets and masks.
#[inline(always)]
pub(crate) fn locate<R: Real>(origins: &TileOrigins, tap: TapPlace, samples: &mut Samples<R>) {
    // Whole vectors leave no scalar remainder. The spare samples are never used.
    for i in 0..samples.count().next_multiple_of(MAX_LANES).min(MAX_TILE) {
        let coordinate = |axis: usize| {
            let whole = origins.at[axis][i].wrapping_add(tap.shift[axis]);
            R::of(whole as i64) + samples.fraction[axis][i]
        };
        let at = [coordinate(0), coordinate(1)];
        let sample = Sample::new(origins.image[i], at, tap.map_size, tap.usage);
        let weights = sample.weights(samples.mask[i]);
        for (which, weight) in weights.into_iter().enumerate() {
            samples.corners[which][i] = sample.corners[which];
            samples.weights[which][i] = weight;
        }
        samples.row[i] = sample.row;
        samples.fraction[0][i] = sample.fraction[0];
        samples.fraction[1][i] = sample.fraction[1];
    }
}
