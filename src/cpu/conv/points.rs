//! Where one tap samples the map, for a tile of output pixels.

use std::ops::Range;

use super::Engine;
use super::kernel::Convolve;
use crate::dtype::Real;
use crate::geometry::deform_conv::{Origin, Sample};

/// The most pixels in a tile; a multiple of every vector's lanes.
pub(super) const MAX_TILE: usize = 192;

pub(super) struct Points<R> {
    pub pixels: Range<usize>,
    pub map_size: [usize; 2],
    bounds: [R; 2],
    origins: [Origin; MAX_TILE],
    /// Of the chosen tap: its place in the kernel, its offsets in y and in x, and its mask.
    shift: [isize; 2],
    offsets: [[R; MAX_TILE]; 2],
    mask: [R; MAX_TILE],
}

impl<R: Real> Points<R> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.pixels.len().min(MAX_TILE)
    }

    /// The first pixel of a point's image, its sample and its mask.
    #[inline(always)]
    pub fn get<const SLOPE: bool>(&self, index: usize) -> (usize, Sample<R>, R) {
        let Origin { image, at } = self.origins[index];
        let place =
            |axis: usize| R::of((at[axis] + self.shift[axis]) as i64) + self.offsets[axis][index];
        (image, Sample::at::<SLOPE>([place(0), place(1)], self.bounds), self.mask[index])
    }

    /// Whether any point lies next to one of these pixels of the map.
    pub fn touch(&self, pixels: &Range<usize>) -> bool {
        (0..self.len()).map(|index| self.get::<false>(index)).any(|(image, sample, _)| {
            let mut around = (0..4).filter_map(|which| sample.pixel(which, self.map_size));
            around.any(|pixel| pixels.contains(&(image + pixel)))
        })
    }
}

impl<R: Convolve> Engine<'_, R> {
    /// The points of a tile, with no tap chosen yet.
    pub(super) fn points(&self, pixels: Range<usize>) -> Points<R> {
        assert!(pixels.len() <= MAX_TILE);
        assert!(pixels.end <= self.conv.images * self.conv.output_pixels());
        let mut origins = [Origin::default(); MAX_TILE];
        for (to, origin) in origins[..pixels.len()].iter_mut().zip(self.conv.origins(pixels.start))
        {
            *to = origin;
        }
        let map_size = self.conv.map_size;
        let bounds = map_size.map(|side| R::of(side as u64));
        let (offsets, mask) = ([[R::ZERO; MAX_TILE]; 2], [R::ONE; MAX_TILE]);
        Points { pixels, map_size, bounds, origins, shift: [0; 2], offsets, mask }
    }

    /// Moves the points to one tap of one offset group.
    pub(super) fn choose(&self, points: &mut Points<R>, offset_group: usize, tap: usize) {
        assert!(offset_group < self.conv.offset_groups && tap < self.conv.taps());
        let (index, [ys, xs]) = (offset_group * self.conv.taps() + tap, &mut points.offsets);
        let offsets = [(&self.offset, 2 * index, ys), (&self.offset, 2 * index + 1, xs)];
        let mask = self.mask.as_ref().map(|mask| (mask, index, &mut points.mask));
        for (port, channel, to) in offsets.into_iter().chain(mask) {
            // SAFETY: the channel and the pixels were checked, and `to` has room for a tile.
            unsafe { port.read(points.pixels.clone(), channel..channel + 1, (to.as_mut_ptr(), 1)) };
        }
        points.shift = self.conv.shift(tap);
    }
}
