//! What an operator tells the pooling engines about its boxes.

use std::ops::Range;

use super::patch::{Kind, Owner};
use super::rect::Rect;
use super::samples::Rule;
use super::table::Table;
use crate::dtype::Real;
use crate::error::Result;

/// Some bins of every box, and the run of channels that they read. All groups have as many channels. Each
/// channel of the map is in exactly one group, and so is each element of a box's output.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub first_channel: usize,
    pub channel_step: usize,
    pub channels: usize,
    /// The output channel that `first_channel` goes to. The others follow it one by one.
    pub first_output: usize,
    pub bins: Rect,
}

impl Group {
    /// The only group of an operator whose bins all read all channels.
    pub fn whole(channels: usize, pooled_size: [usize; 2]) -> Self {
        let bins = Rect::of_size(pooled_size);
        Self { first_channel: 0, channel_step: 1, channels, first_output: 0, bins }
    }
}

/// Bounds on one box's taps, which are found without making them.
#[derive(Clone, Default)]
pub(crate) struct Extent {
    pub map: usize,
    pub image: usize,
    /// Holds every row of pixels that the box reads.
    pub rows: Range<usize>,
    /// About how many rows and columns of pixels the box spans.
    pub sides: [f64; 2],
    /// The most samples on the map down and across one bin.
    pub samples: [usize; 2],
    /// The most taps in all the box's lists.
    pub taps: usize,
}

impl Extent {
    /// The rows that samples between two positions can read, with a margin for rounding.
    #[inline(always)]
    pub fn rows_between<R: Real>(a: R, b: R) -> Range<usize> {
        let (low, high) = if a < b { (a, b) } else { (b, a) };
        let margin = R::of(2.0) + if -low > high { -low } else { high } * R::of(8.0 * f32::EPSILON);
        (low - margin).to_index() as usize..(high + margin + R::ONE).to_index() as usize
    }
}

/// The boxes of an operator that the pooling engines can run.
///
/// # Safety
/// The engines assert that all which is described lies inside the tensors, but they rely on this to
/// keep threads from writing to the same element:
/// - no two groups share a channel of the map, or an element of a box's output;
/// - `describe(roi, ..)` adds exactly one patch to each group, and its owner is `roi`.
pub(crate) unsafe trait Pooling: Sync {
    fn num_rois(&self) -> usize;

    fn num_groups(&self) -> usize {
        1
    }

    fn group(&self, index: usize) -> Group;

    /// That of all the patches.
    fn kind(&self) -> Kind<()> {
        Kind::Grid
    }

    /// That of all the lists of taps.
    fn rule(&self) -> Rule {
        Rule::RoiAlign
    }

    /// Checks one box as [`describe`](Self::describe) does, and bounds its taps.
    fn extent<R: Real>(&self, roi: usize) -> Result<Extent>;

    /// The value of a bin that has no taps. It is never -0.0, whose sign only some kernels would keep.
    fn fill<R: Real>(&self) -> R {
        R::ZERO
    }

    /// Whether a bin is the largest of its samples, so that backward must read the map.
    fn takes_maximum(&self) -> bool {
        false
    }

    /// Checks one box, and adds a patch to `table` for each group. Only an operator with [`Derivatives`] is
    /// given a table whose taps have slopes.
    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()>;
}

/// An operator with a gradient by its boxes or offsets.
pub(crate) trait Derivatives: Pooling {
    /// Whether each bin has a variable of its own along each axis. Otherwise all the bins of a box have
    /// the same two, its edges.
    const BY_BIN: bool = false;

    /// The element of the boxes or offsets that is a variable along y (`axis` 0) or x (1). The bin is
    /// counted among the box's.
    fn element(&self, owner: &Owner, bin: [usize; 2], axis: usize, variable: usize) -> [usize; 4];
}
