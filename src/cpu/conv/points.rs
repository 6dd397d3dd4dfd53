//! Where the taps sample the map, for a tile of output pixels.

use std::ops::Range;

use super::Engine;
use super::kernel::Convolve;
use super::port::Port;
use crate::geometry::deform_conv::{DeformConv, Origin, Sample};

/// The most pixels in a tile; a multiple of every vector's lanes.
pub(super) const MAX_TILE: usize = 128;
/// Taps that are remembered, for the next group of channels that has the same offsets.
const SLOTS: usize = 9;

pub(super) struct Points<'a, R: 'static> {
    pub pixels: Range<usize>,
    conv: &'a DeformConv,
    offset: &'a Port<R>,
    mask: Option<&'a Port<R>>,
    /// Whether the samples are for the gradients of offsets and masks.
    slope: bool,
    origins: [Origin; MAX_TILE],
    /// The channel of the mask that each slot holds the samples of.
    held: [Option<usize>; SLOTS],
    slots: [[Sample<R>; MAX_TILE]; SLOTS],
}

impl<R: Convolve> Engine<'_, R> {
    /// Points with no pixels yet. They are large, so a task moves them from tile to tile.
    pub(super) fn points(&self, slope: bool) -> Points<'_, R> {
        Points {
            pixels: 0..0,
            conv: self.conv,
            offset: &self.offset,
            mask: self.mask.as_ref(),
            slope,
            origins: [Origin::default(); MAX_TILE],
            held: [None; SLOTS],
            slots: [[Sample::default(); MAX_TILE]; SLOTS],
        }
    }
}

impl<R: Convolve> Points<'_, R> {
    pub fn len(&self) -> usize {
        self.pixels.len()
    }

    pub fn move_to(&mut self, pixels: Range<usize>) {
        assert!(pixels.end <= self.conv.images * self.conv.output_pixels());
        let origins = self.conv.origins(pixels.start);
        self.origins[..pixels.len()].iter_mut().zip(origins).for_each(|(to, origin)| *to = origin);
        (self.pixels, self.held) = (pixels, [None; SLOTS]);
    }

    /// The sample of each pixel, for one tap of one offset group.
    pub fn samples(&mut self, offset_group: usize, tap: usize) -> &[Sample<R>] {
        assert!(offset_group < self.conv.offset_groups && tap < self.conv.taps());
        let index = offset_group * self.conv.taps() + tap;
        let samples = &mut self.slots[tap % SLOTS][..self.pixels.len()];
        if self.held[tap % SLOTS].replace(index) == Some(index) {
            return samples;
        }
        let [mut ys, mut xs, mut masks] = [[R::ONE; MAX_TILE]; 3];
        let offsets = [(self.offset, 2 * index, &mut ys), (self.offset, 2 * index + 1, &mut xs)];
        let mask = self.mask.map(|mask| (mask, index, &mut masks));
        for (port, channel, to) in offsets.into_iter().chain(mask) {
            // SAFETY: the channel and the pixels were checked, and `to` has room for a tile.
            unsafe { port.read(self.pixels.clone(), channel..channel + 1, (to.as_mut_ptr(), 1)) };
        }
        let ([down, along], size, slope) = (self.conv.shift(tap), self.conv.map_size, self.slope);
        for (i, (sample, Origin { image, at })) in samples.iter_mut().zip(&self.origins).enumerate()
        {
            let at = [R::of((at[0] + down) as i64) + ys[i], R::of((at[1] + along) as i64) + xs[i]];
            *sample = Sample::new(*image, at, masks[i], size, slope);
        }
        samples
    }

    /// Whether a tap of any offset group samples next to one of these pixels of the map.
    pub fn touch(&mut self, tap: usize, pixels: &Range<usize>) -> bool {
        let width = self.conv.map_size[1];
        let touches = |sample: &Sample<R>| {
            (0..4).filter_map(|which| sample.pixel(which, width)).any(|at| pixels.contains(&at))
        };
        (0..self.conv.offset_groups).any(|group| self.samples(group, tap).iter().any(touches))
    }
}
