//! How much work a call is, for one channel of each group. It is reckoned for boxes that all have the
//! root mean square of the sides and samples, and are strewn evenly over the maps.

use super::boxes::Totals;
use super::call::Call;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::simd::dispatch::Compute;
use crate::geometry::patch::Kind;

/// About what reading an element by itself costs, over packing one.
const SPARSE_PIXELS_PER_TAP: f64 = 32.0;

/// Whether so few of a footprint's pixels are read that packing it costs more than it saves.
#[inline]
pub(super) fn is_sparse(pixels: f64, taps: f64) -> bool {
    pixels > SPARSE_PIXELS_PER_TAP * taps
}

/// About how many of some places are taken, once so many have been picked at random.
fn taken(places: f64, picks: f64) -> f64 {
    places * picks / (places * places + picks * picks).sqrt().max(1.0)
}

/// A typical patch along one axis.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub bins: f64,
    /// In each bin.
    pub samples: f64,
    pub taps: f64,
    /// Those of the footprint, and those among them that are read.
    pub pixels: f64,
    pub touched: f64,
}

pub(super) struct Work {
    pub y: Side,
    pub x: Side,
    pub patches: f64,
    /// Runs of bins that share their y taps.
    pub runs: f64,
    pub bins: f64,
    /// Pairs of a y tap and an x tap, or corners of points.
    pub taps: f64,
    /// The samples that lists of taps are made from.
    pub list_samples: f64,
    /// Points, and those among them that are in bins of more than a few.
    pub points: f64,
    pub dense_points: f64,
    /// Those that have boxes.
    pub sheets: f64,
    /// Rows and pixels of all the sheets.
    pub rows: f64,
    pub pixels: f64,
    /// Pixels from the first to the last that is read in each row, and those that are read.
    pub covered: f64,
    pub distinct: f64,
    /// Rows that are read.
    pub covered_rows: f64,
}

impl Work {
    pub fn new<R: Compute>(call: &Call<R>, totals: &Totals) -> Self {
        let [boxes, groups] = [call.num_boxes, call.groups.len()].map(|count| count as f64);
        let [_, outputs, bins_in_box @ ..] = call.pooled.dims().map(|size| size as f64);
        let bins = boxes * bins_in_box[0] * bins_in_box[1] * outputs / call.channels() as f64;
        let [y, x] = [0, 1].map(|i| {
            let typical = |squares: [u64; 2]| (squares[i] as f64 / boxes).sqrt();
            let bins = call.bins().shape[1 + i].max(1) as f64;
            let samples = typical(totals.square_samples);
            let bin_size = (typical(totals.square_sides) + 0.5) / bins_in_box[i];
            let size = call.shape[2 + i].max(1) as f64;
            let spread = bin_size * (1.0 - 1.0 / samples.max(1.0));
            let taps = (2.0 * samples).min(spread + 2.0).min(size);
            let pixels = ((bins - 1.0) * bin_size + spread + 2.0).min(size);
            Side { bins, samples, taps, pixels, touched: pixels.min(bins * taps) }
        });
        let patches = boxes * groups;
        let lists = boxes * call.lists_in_a_box() as f64;
        let points = if call.has_points() { bins * y.samples * x.samples } else { 0.0 };

        let images = call.maps().count() as f64 * call.shape[0] as f64;
        let sum = |of: fn([f64; 4]) -> f64| {
            groups * call.maps().map(|map| of(map.dims().map(|size| size as f64))).sum::<f64>()
        };
        let rows = sum(|[images, _, height, _]| images * height).max(1.0);
        let pixels = sum(|[images, _, height, width]| images * height * width);
        let covered_rows = taken(rows, patches * y.pixels);
        let in_a_row = patches * y.pixels / covered_rows;
        let width = pixels / rows;
        let span = x.pixels + MAX_LANES as f64 + width * (in_a_row - 1.0) / (in_a_row + 1.0);
        Self {
            y,
            x,
            patches,
            runs: if call.kind == Kind::Loose { bins } else { patches * y.bins },
            bins,
            taps: if call.has_points() { 4.0 * points } else { bins * y.taps * x.taps },
            list_samples: lists * y.samples.max(x.samples),
            points,
            dense_points: points.min(bins / boxes * totals.dense_samples as f64),
            sheets: groups * taken(images, boxes).max(1.0),
            rows,
            pixels,
            covered_rows,
            covered: covered_rows * span.min(width),
            distinct: taken(pixels, patches * y.touched * x.touched),
        }
    }
}
