//! Where ROIAlign samples. Positions are computed in torchvision's order of operations, so that
//! both decide alike whether a sample is on the map.

use std::ops::Range;

use super::rois::Rois;
use super::table::{Sheet, Table};
use super::{Group, Pooling, Rect, check_pooled_size, check_samples, check_scale, setters};
use crate::dtype::Real;
use crate::error::Result;
use crate::tensor::Tensor;

/// What [`roi_align`](crate::roi_align) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiAlignParams {
    /// Bins down and across each box, from 1 to 16,384.
    pub pooled_size: [usize; 2],
    /// Map pixels for each unit of the boxes' coordinates.
    pub spatial_scale: f64,
    /// Samples along each side of a bin, at most 256. With 0, the bin's side in pixels, rounded up.
    pub sampling_ratio: usize,
    /// Shifts boxes by half a pixel, so that pixel `i` spans `i` to `i + 1`. Without it, boxes are
    /// widened to at least one pixel.
    pub aligned: bool,
    /// Bin `(i, j)` of output channel `c` reads the input channel
    /// `(c * pooled_size[0] + i) * pooled_size[1] + j`.
    pub position_sensitive: bool,
}

impl RoiAlignParams {
    /// Scale 1 and adaptive sampling, neither aligned nor position-sensitive.
    pub fn new(pooled_size: [usize; 2]) -> Self {
        Self {
            pooled_size,
            spatial_scale: 1.0,
            sampling_ratio: 0,
            aligned: false,
            position_sensitive: false,
        }
    }

    setters!(spatial_scale: f64, sampling_ratio: usize, aligned: bool, position_sensitive: bool);

    pub(crate) fn check(&self) -> Result<()> {
        check_pooled_size("pooled_size", self.pooled_size)?;
        check_scale("spatial_scale", self.spatial_scale)?;
        check_samples("sampling_ratio", self.sampling_ratio)
    }

    /// Input channels for each output channel.
    pub(crate) fn groups(&self) -> usize {
        if self.position_sensitive { self.pooled_size[0] * self.pooled_size[1] } else { 1 }
    }
}

/// A box along one axis, in map pixels.
#[derive(Clone, Copy)]
struct Axis<R> {
    start: R,
    bin_size: R,
    bins: usize,
    /// Samples in each bin.
    samples: u32,
    /// Pixels of the map.
    size: usize,
}

impl<R: Real> Axis<R> {
    fn new(params: &RoiAlignParams, [low, high]: [R; 2], bins: usize, size: usize) -> Self {
        let shift = if params.aligned { R::HALF } else { R::ZERO };
        let start = low - shift;
        let length = (high - shift) - start;
        let length = if params.aligned || length > R::ONE { length } else { R::ONE };
        let bin_size = length / R::of(bins as u32);
        let samples = match params.sampling_ratio {
            _ if size == 0 => 0,
            0 => bin_size.ceil().to_index(),
            ratio => ratio as u32,
        };
        Self { start, bin_size, bins, samples, size }
    }

    /// An axis on which no bin has a sample.
    fn blank(bins: usize) -> Self {
        Self { start: R::ZERO, bin_size: R::ZERO, bins, samples: 0, size: 0 }
    }

    #[inline]
    fn position(&self, bin: usize, sample: u32) -> R {
        let within = (R::of(sample) + R::HALF) * self.bin_size / R::of(self.samples);
        self.start + R::of(bin as u32) * self.bin_size + within
    }

    /// The samples of a bin that are on the map. Bisection finds them in time that does not
    /// depend on the size of the box.
    #[inline]
    fn samples_on_map(&self, bin: usize) -> Range<u32> {
        let rising = self.bin_size >= R::ZERO;
        let (below, above) = (|at: R| at < -R::ONE, |at: R| at > R::of(self.size as u64));
        let early = |sample| {
            let at = self.position(bin, sample);
            if rising { below(at) } else { above(at) }
        };
        let in_time = |sample| {
            let at = self.position(bin, sample);
            !if rising { above(at) } else { below(at) }
        };
        count_leading(self.samples, early)..count_leading(self.samples, in_time)
    }

    /// Whether every sample is on the map, with half a pixel to spare for rounding.
    fn is_inside(&self) -> bool {
        let end = self.start + R::of(self.bins as u32) * self.bin_size;
        let map = R::ZERO - R::HALF..=R::of((self.size as u64).min(1 << 20)) - R::HALF;
        map.contains(&self.start) && map.contains(&end)
    }

    /// One list for each bin. Samples off the map count as zeros in the average.
    fn taps(&self, table: &mut Table<R>) -> Result<Range<usize>> {
        let (weight, inside) = (R::ONE / R::of(self.samples), self.is_inside());
        table.lists(self.bins, |table, bin| {
            let mut samples = if inside { 0..self.samples } else { self.samples_on_map(bin) };
            samples
                .try_for_each(|sample| table.sample(self.position(bin, sample), self.size, weight))
        })
    }
}

/// How many of `0..count` pass a test that never passes again once it has failed.
fn count_leading(count: u32, passes: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low + (high - low) / 2;
        if passes(middle) { low = middle + 1 } else { high = middle }
    }
    low
}

/// ROIAlign's boxes on one map.
pub(crate) struct RoiAlign<'a> {
    params: &'a RoiAlignParams,
    rois: Rois<'a>,
    shape: [usize; 4],
    /// The map's place among those that the engine is given.
    map: usize,
}

impl<'a> RoiAlign<'a> {
    pub fn new(params: &'a RoiAlignParams, rois: Tensor<'a>, shape: [usize; 4]) -> Self {
        Self { params, rois: Rois::corners(rois), shape, map: 0 }
    }

    pub fn on_map(self, map: usize) -> Self {
        Self { map, ..self }
    }

    /// A box's image, and its y and x axes.
    fn locate<R: Real>(&self, roi: usize) -> Result<(usize, [Axis<R>; 2])> {
        let [images, _, height, width] = self.shape;
        let [rows, cols] = self.params.pooled_size;
        let Some(image) = self.rois.image(roi, images)? else {
            return Ok((0, [Axis::blank(rows), Axis::blank(cols)]));
        };
        let [x1, y1, x2, y2] = self.rois.scaled(roi, R::of(self.params.spatial_scale))?;
        let y = Axis::new(self.params, [y1, y2], rows, height);
        Ok((image, [y, Axis::new(self.params, [x1, x2], cols, width)]))
    }
}

impl Pooling for RoiAlign<'_> {
    fn num_rois(&self) -> usize {
        self.rois.len()
    }

    fn group(&self, index: usize) -> Group {
        let (groups, pooled_size) = (self.params.groups(), self.params.pooled_size);
        let whole = Group::whole(self.shape[1] / groups, pooled_size);
        if !self.params.position_sensitive {
            return whole;
        }
        let (row, col) = (index / pooled_size[1], index % pooled_size[1]);
        let bins = Rect { rows: row..row + 1, cols: col..col + 1 };
        Group { first_channel: index, channel_step: groups, bins, ..whole }
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let (image, [y, x]) = self.locate::<R>(roi)?;
        if self.shape[1] == 0 {
            return Ok(());
        }
        let (ys, xs) = (y.taps(table)?.start, x.taps(table)?.start);
        (0..self.params.groups()).try_for_each(|group| {
            let Rect { rows, cols } = self.group(group).bins;
            let sheet = Sheet { map: self.map, image, group };
            table.patch(roi, sheet, ys + rows.start..ys + rows.end, xs + cols.start..xs + cols.end)
        })
    }
}
