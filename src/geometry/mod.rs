//! What each operator samples: its parameters, and the way from a box to taps. Scalar.
//!
//! An axis-aligned operator computes, for each bin and channel,
//! `sum over x of wx[x] * (sum over y of wy[y] * map[y, x])`. Tests against the map's edge,
//! clamping and the divisor all factor by axis, so two short lists of taps describe a bin.

mod axis;
pub(crate) mod crop;
pub(crate) mod deform_conv;
pub(crate) mod deform_pool;
pub(crate) mod points;
pub(crate) mod pyramid;
pub(crate) mod roi_align;
pub(crate) mod rois;
pub(crate) mod rotated;
pub(crate) mod table;

use std::ops::Range;

use crate::dtype::Real;
use crate::error::{Result, fail};
use table::{Owner, Table};

/// The most bins along one side of a box.
const MAX_POOLED_SIDE: usize = 16_384;
/// The most samples along one side of a bin that may be asked for.
const MAX_SAMPLES: usize = 256;

/// Defines a chainable setter for each field.
macro_rules! setters {
    ($($field:ident: $type:ty),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
        #[must_use]
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}
use setters;

fn check_pooled_size(name: &str, size: [usize; 2]) -> Result<()> {
    if size.contains(&0) {
        fail!(InvalidArgument, "{name}: is {size:?}, expected sides of at least 1");
    }
    if size.iter().any(|&side| side > MAX_POOLED_SIDE) {
        fail!(InvalidArgument, "{name}: is {size:?}, expected sides of at most {MAX_POOLED_SIDE}");
    }
    Ok(())
}

fn check_samples(name: &str, samples: usize) -> Result<()> {
    if samples > MAX_SAMPLES {
        fail!(InvalidArgument, "{name}: is {samples}, expected at most {MAX_SAMPLES}");
    }
    Ok(())
}

fn check_scale(name: &str, scale: f64) -> Result<()> {
    if !(0.0..=f64::from(f32::MAX)).contains(&scale) {
        fail!(InvalidArgument, "{name}: is {scale}, expected a finite number that is not negative");
    }
    Ok(())
}

/// A rectangle of pixels or of bins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rect {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

impl Rect {
    pub fn of_size([height, width]: [usize; 2]) -> Self {
        Self { rows: 0..height, cols: 0..width }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() || self.cols.is_empty()
    }
}

/// The part that two ranges share; it may be inverted, and is then empty.
pub(crate) fn meet(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The smallest range that holds both; an empty range adds nothing.
pub(crate) fn join(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}

/// Some bins of every box, and the run of channels that they read. Each channel of the map is in
/// exactly one group, and so is each element of a box's output.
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
    fn whole(channels: usize, pooled_size: [usize; 2]) -> Self {
        let bins = Rect::of_size(pooled_size);
        Self { first_channel: 0, channel_step: 1, channels, first_output: 0, bins }
    }
}

/// An operator that the gather and scatter engines can run.
pub(crate) trait Pooling: Sync {
    fn num_rois(&self) -> usize;

    fn group(&self, index: usize) -> Group;

    /// The value of a bin that has no taps.
    fn fill(&self) -> f64 {
        0.0
    }

    /// Checks one box, and adds a patch to `table` for each group.
    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()>;
}

/// An operator with a gradient by its boxes or offsets.
pub(crate) trait Derivatives: Pooling {
    /// Whether a patch's bins can depend on different elements.
    const BY_BIN: bool = false;

    /// Checks one box, and adds patches whose bins are the derivatives of the output's: for each
    /// group, one for each variable.
    fn describe_derivatives<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()>;

    /// The element of the boxes or offsets by which a patch's bin is the derivative. The bin is
    /// counted among the box's.
    fn element<R: Real>(&self, owner: &Owner, bin: [usize; 2]) -> [usize; 4];
}
