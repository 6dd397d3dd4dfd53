//! Deformable pooling's way from boxes and offsets to taps.

use std::ops::Range;

use super::{DeformPsroiPoolParams, OFFSET, ROIS, count_classes};
use crate::checker::Checked;
use crate::dtype::{DType, Real, with_real};
use crate::error::{Result, try_collect};
use crate::geometry::axis::count_leading;
use crate::geometry::patch::Owner;
use crate::geometry::rois::Rois;
use crate::geometry::table::{Moving, OnPixel, Table};
use crate::geometry::{Derivatives, Extent, Group, Pooling, Rect};
use crate::tensor::Tensor;

/// The least side of a box, in map pixels.
const MIN_LENGTH: f64 = 0.1;

/// A box along one axis, in map pixels.
#[derive(Clone, Copy)]
struct RoundedAxis<R> {
    start: R,
    length: R,
    bin_size: R,
    samples: u32,
    /// From one sample to the next.
    step: R,
    /// Pixels of the map, or 0 for a padding row.
    size: usize,
}

/// The samples of one bin that are on the map, which alone count in its average.
struct OnMap<'a, R> {
    axis: &'a RoundedAxis<R>,
    /// The position of the bin's first sample, on the map or not.
    first: R,
    samples: Range<u32>,
}

impl<R: Real> RoundedAxis<R> {
    /// A shift that is not finite leaves no sample on the map.
    #[inline(always)]
    fn on_map(&self, bin: usize, shift: R) -> OnMap<'_, R> {
        let first = R::of(bin as u32) * self.bin_size + self.start + shift * self.length;
        let at = |sample: u32| first + R::of(sample) * self.step;
        let high = R::of(self.size as i64 as f64 - 0.5);
        let samples = match self.size {
            0 => 0..0,
            _ if first >= -R::HALF && at(self.samples - 1) <= high => 0..self.samples,
            _ => {
                let early = count_leading(self.samples, |sample| at(sample) < -R::HALF);
                early..count_leading(self.samples, |sample| at(sample) <= high)
            }
        };
        OnMap { axis: self, first, samples }
    }
}

impl<R: Real> OnMap<'_, R> {
    #[inline(always)]
    fn count(&self) -> u32 {
        self.samples.len() as u32
    }

    #[inline(always)]
    fn position(&self, index: u32) -> R {
        self.first + R::of(self.samples.start + index) * self.axis.step
    }

    #[inline(always)]
    fn weight(&self) -> R {
        R::ONE / R::of(self.count())
    }
}

/// How the bins along one axis are cut, which is the same for every box.
struct Cuts {
    /// The bins of each group.
    groups: Vec<Range<usize>>,
    /// The part of each bin.
    parts: Vec<usize>,
}

impl Cuts {
    fn new<R: Real>(bins: usize, groups: usize, parts: usize) -> Result<Self> {
        let first_of = |group: usize| (group * bins).div_ceil(groups);
        let part_of = |bin: usize| {
            let part = R::of(bin as u32) / R::of(bins as u32) * R::of(parts as u32);
            (part.to_index() as usize).min(parts - 1)
        };
        Ok(Self {
            groups: try_collect((0..groups).map(|group| first_of(group)..first_of(group + 1)))?,
            parts: try_collect((0..bins).map(part_of))?,
        })
    }
}

/// Boxes on one map, and the offsets of their parts for each class.
pub(super) struct DeformPool<'a> {
    params: &'a DeformPsroiPoolParams,
    rois: Rois<'a>,
    /// (box, 2 * class + 0 for x or 1 for y, part row, part column).
    offset: Option<&'a Tensor<'a>>,
    shape: [usize; 4],
    /// Along y and x.
    cuts: [Cuts; 2],
}

impl<'a> DeformPool<'a> {
    pub fn new(
        params: &'a DeformPsroiPoolParams,
        call: &Checked<'a>,
        dtype: DType,
    ) -> Result<Self> {
        let cuts = |axis: usize| {
            let [bins, parts] = [params.pooled_size[axis], params.parts()[axis]];
            with_real!(dtype, |R| Cuts::new::<R>(bins, params.group_size, parts))
        };
        Ok(Self {
            params,
            rois: Rois::corners(*call.input(ROIS), call.options()),
            offset: call.optional(OFFSET),
            shape: call.features_shape(),
            cuts: [cuts(0)?, cuts(1)?],
        })
    }

    /// A map with no channels has no groups, and so no classes.
    fn classes(&self) -> usize {
        if self.shape[1] == 0 { 0 } else { count_classes(self.offset) }
    }

    /// A box's image, and its y and x axes. Boxes are rounded, and include their last pixel.
    fn locate<R: Real>(&self, roi: usize) -> Result<(Option<usize>, [RoundedAxis<R>; 2])> {
        let scale = R::of(self.params.spatial_scale);
        let image = self.rois.place(roi, self.shape[0], scale)?.map(|place| place.image);
        let corners = image.map_or([R::ZERO; 4], |_| {
            self.rois.unscaled(roi).map(|value| R::of(R::of(value).into_f64().round()))
        });
        let samples = self.params.sample_per_part as u32;
        let axes = [0, 1].map(|i| {
            let start = corners[1 - i] * scale - R::HALF;
            let length = ((corners[3 - i] + R::ONE) * scale - R::HALF) - start;
            let length = if length > R::of(MIN_LENGTH) { length } else { R::of(MIN_LENGTH) };
            let bin_size = length / R::of(self.params.pooled_size[i] as u32);
            let size = image.map_or(0, |_| self.shape[2 + i]);
            RoundedAxis { start, length, bin_size, samples, step: bin_size / R::of(samples), size }
        });
        Ok((image, axes))
    }

    /// The offset that moves a bin of a box along y (`axis` 0) or x (1).
    #[inline(always)]
    fn offset_index(&self, roi: usize, class: usize, axis: usize, bin: [usize; 2]) -> [usize; 4] {
        [roi, 2 * class + 1 - axis, self.cuts[0].parts[bin[0]], self.cuts[1].parts[bin[1]]]
    }

    /// Adds each group's patch, with `fill` making each list.
    #[inline(always)]
    fn patches<R: Real>(
        &self,
        roi: usize,
        table: &mut Table<R>,
        fill: impl Fn(&mut Table<R>, OnMap<R>) -> Result<()>,
    ) -> Result<()> {
        let (image, axes) = self.locate::<R>(roi)?;
        let trans_std = R::of(self.params.trans_std);
        let mut owner = Owner::new(roi, image);
        for class in 0..self.classes() {
            for rows in &self.cuts[0].groups {
                for cols in &self.cuts[1].groups {
                    let ys = table.current_list();
                    for (index, axis) in axes.iter().enumerate() {
                        for bin in Rect::of(rows, cols).places() {
                            let place = self.offset_index(roi, class, index, bin);
                            let offset = self.offset.map_or(0.0, |offset| offset.get(place));
                            fill(table, axis.on_map(bin[index], R::of(offset) * trans_std))?;
                            table.end_list()?;
                        }
                    }
                    let xs = ys + rows.len() * cols.len();
                    let end = table.current_list();
                    table.loose_bins(owner, [rows.len(), cols.len()], ys..xs, xs..end)?;
                    owner.sheet.group += 1;
                }
            }
        }
        Ok(())
    }
}

// SAFETY: classes divide the channels, a class's groups divide its channels and the bins, and
// `describe` adds one patch to each group.
unsafe impl Pooling for DeformPool<'_> {
    fn num_rois(&self) -> usize {
        self.rois.len()
    }

    fn num_groups(&self) -> usize {
        self.classes() * self.params.group_size.pow(2)
    }

    fn lists_in(&self, group: &Group) -> usize {
        2 * group.bins.rows.len() * group.bins.cols.len()
    }

    /// Offsets can move a bin anywhere.
    fn extent<R: Real>(&self, roi: usize) -> Result<Extent> {
        let place = self.rois.place(roi, self.shape[0], R::of(self.params.spatial_scale))?;
        let image = place.map_or(0, |place| place.image);
        let samples = self.params.sample_per_part;
        let [rows, cols] = self.params.pooled_size;
        // Each bin of each class has a list along each axis.
        let taps = (2 * rows * cols * 2 * samples).saturating_mul(self.classes());
        Ok(Extent { map: 0, image, rows: 0..self.shape[2], samples, taps })
    }

    /// Groups are numbered by class, then row, then column.
    fn group(&self, index: usize) -> Group {
        let side = self.params.group_size;
        let class = index / side.pow(2);
        let within = index % side.pow(2);
        let channels = self.shape[1] / side.pow(2) / count_classes(self.offset);
        Group {
            first_channel: class * channels * side.pow(2) + within,
            channel_step: side.pow(2),
            channels,
            first_output: class * channels,
            bins: Rect::of(
                &self.cuts[0].groups[within / side],
                &self.cuts[1].groups[within % side],
            ),
        }
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        self.patches(
            roi,
            table,
            #[inline(always)]
            |table, bin| {
                table.rising_samples(bin.count(), |i| bin.position(i), bin.axis.size, bin.weight())
            },
        )
    }
}

/// By the offsets.
impl Derivatives for DeformPool<'_> {
    const BY_BIN: bool = true;

    fn describe_slopes<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let trans_std = R::of(self.params.trans_std);
        self.patches(
            roi,
            table,
            #[inline(always)]
            |table, bin| {
                let rates = [trans_std * bin.axis.length, R::ZERO];
                let moving = |i| Moving { position: bin.position(i), rates };
                table.sloped_samples(
                    bin.count(),
                    moving,
                    bin.axis.size,
                    bin.weight(),
                    OnPixel::Flat,
                )
            },
        )
    }

    #[inline]
    fn element(&self, owner: &Owner, bin: [usize; 2], axis: usize, _: usize) -> [usize; 4] {
        self.offset_index(owner.roi, owner.sheet.group / self.params.group_size.pow(2), axis, bin)
    }
}
