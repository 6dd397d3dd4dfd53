//! The samples of one bin along one axis, which is all that an operator says of a separable bin.

use std::ops::Range;

use super::axis::{BinAxis, samples_within};
use crate::dtype::Real;

/// How an operator places and averages its samples.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rule {
    /// Samples are in the middles of equal parts of the span. Those more than a pixel off the map count
    /// as zeros.
    RoiAlign,
    /// MXNet's deformable pooling. Samples are a span apart, and those more than half a pixel off the map
    /// are left out of the average.
    Deformable,
    /// There is one sample, which must be between the outermost pixels' centers.
    Crop,
}

impl Rule {
    /// How far beyond the outermost pixels' centers a sample is still on the map.
    #[inline(always)]
    pub(super) fn margin(self) -> f64 {
        match self {
            Self::RoiAlign => 1.0,
            Self::Deformable => 0.5,
            Self::Crop => 0.0,
        }
    }

    /// Exactly on a pixel, interpolation has a kink. Its slope there is that towards the next pixel, or
    /// else zero, as TensorFlow and MXNet have it.
    #[inline(always)]
    pub(super) fn slopes_on_a_pixel(self) -> bool {
        self == Self::RoiAlign
    }

    /// How far one of `count` samples is from their origin, in the order of operations of the peers.
    #[inline(always)]
    pub(super) fn distance<R: Real>(self, sample: R, span: R, count: R) -> R {
        let [phase, parts] =
            if self == Self::RoiAlign { [R::HALF, count] } else { [R::ZERO, R::ONE] };
        (sample + phase) * span / parts
    }

    /// The weight of each of `count` samples, so many of which are on the map.
    #[inline(always)]
    pub(super) fn weight<R: Real>(self, count: R, on_map: R) -> R {
        R::ONE / if self == Self::Deformable { on_map } else { count }
    }
}

/// Evenly spaced samples, as a [`Rule`] places them. An origin that is not finite leaves none on the map.
#[derive(Clone, Copy)]
pub(crate) struct Samples<R> {
    pub origin: R,
    pub span: R,
    pub count: u32,
    /// Pixels of the map.
    pub size: usize,
}

/// How fast a variable moves a bin's samples: at their origin, and how much faster a span further on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rate<R> {
    pub at_origin: R,
    pub per_span: R,
}

impl<R: Real> Rate<R> {
    /// Of a variable that moves all the samples alike.
    #[inline(always)]
    pub fn even(rate: R) -> Self {
        Self { at_origin: rate, per_span: R::ZERO }
    }
}

impl<R: Real> Samples<R> {
    /// Those that are on the map.
    pub(super) fn on_map(&self, rule: Rule) -> Range<u32> {
        let at = |sample| self.origin + rule.distance(R::of(sample), self.span, R::of(self.count));
        let edges = [-rule.margin(), self.size as f64 - 1.0 + rule.margin()].map(R::of);
        samples_within(self.count, at, self.span >= R::ZERO, edges)
    }
}

impl<R: Real> BinAxis<R> {
    #[inline(always)]
    pub fn samples_of(&self, bin: usize) -> Samples<R> {
        Samples {
            origin: self.start_of(bin),
            span: self.bin_size,
            count: self.samples,
            size: self.size,
        }
    }
}
