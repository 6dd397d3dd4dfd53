//! Deformable pooling's way from boxes and offsets to taps.

use std::ops::Range;

use super::axes::{Aligned, BoxAxis, Rounded};
use super::{DeformPsroiPoolParams, OFFSET, ROIS, count_classes};
use crate::checker::Checked;
use crate::dtype::{DType, Real, with_real};
use crate::error::{Result, try_collect};
use crate::geometry::axis::most_taps_in;
use crate::geometry::patch::{Kind, Owner};
use crate::geometry::rois::Rois;
use crate::geometry::samples::{Rate, Rule};
use crate::geometry::table::Table;
use crate::geometry::{Derivatives, Extent, Group, Pooling, Rect};
use crate::tensor::Tensor;

/// How the bins along one axis are cut, which is the same for every box.
struct Cuts {
    /// The bins of each group.
    groups: Vec<Range<usize>>,
    /// The part of each bin.
    parts: Vec<usize>,
}

impl Cuts {
    fn new<R: Real>(params: &DeformPsroiPoolParams, axis: usize) -> Result<Self> {
        let [bins, groups, parts] =
            [params.pooled_size[axis], params.group_size, params.parts()[axis]];
        let first_of = |group: usize| (group * bins).div_ceil(groups);
        let part_of = |bin: usize| {
            if params.aligned {
                return bin * parts / bins;
            }
            // MXNet's rounding errors give some bins the part before their own.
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
    nan_bins: bool,
}

impl<'a> DeformPool<'a> {
    pub fn new(
        params: &'a DeformPsroiPoolParams,
        call: &Checked<'a>,
        dtype: DType,
    ) -> Result<Self> {
        let cuts = |axis: usize| with_real!(dtype, |R| Cuts::new::<R>(params, axis));
        Ok(Self {
            params,
            rois: Rois::corners(*call.input(ROIS), call.options()),
            offset: call.optional(OFFSET),
            shape: call.features_shape(),
            cuts: [cuts(0)?, cuts(1)?],
            nan_bins: false,
        })
    }

    /// With `true`, a bin with a NaN offset has one tap of weight NaN, in place of none. That is for
    /// the forward pass alone: backward, it would spoil a pixel that the bin never read.
    pub fn with_nan_bins(self, nan_bins: bool) -> Self {
        Self { nan_bins: nan_bins && !self.shape[2..].contains(&0), ..self }
    }

    /// A map with no channels has no groups, and so no classes.
    fn classes(&self) -> usize {
        if self.shape[1] == 0 { 0 } else { count_classes(self.offset) }
    }

    /// A box's image, and its y and x axes.
    fn locate<R: Real, A: BoxAxis<R>>(&self, roi: usize) -> Result<(Option<usize>, [A; 2])> {
        let scale = R::of(self.params.spatial_scale);
        let image = self.rois.place(roi, self.shape[0], scale)?.map(|place| place.image);
        let corners = image.map_or([R::ZERO; 4], |_| self.rois.unscaled(roi).map(R::of));
        let axes = [0, 1].map(|i| {
            let size = image.map_or(0, |_| self.shape[2 + i]);
            A::new(self.params, [corners[1 - i], corners[3 - i]], self.params.pooled_size[i], size)
        });
        Ok((image, axes))
    }

    /// The offset that moves a bin of a box along y (`axis` 0) or x (1).
    #[inline(always)]
    fn offset_index(&self, roi: usize, class: usize, axis: usize, bin: [usize; 2]) -> [usize; 4] {
        [roi, 2 * class + 1 - axis, self.cuts[0].parts[bin[0]], self.cuts[1].parts[bin[1]]]
    }

    #[inline(always)]
    fn offset_of(&self, roi: usize, class: usize, axis: usize, bin: [usize; 2]) -> f64 {
        let Some(offset) = self.offset else { return 0.0 };
        offset.get(self.offset_index(roi, class, axis, bin))
    }

    /// Adds each group's patch.
    fn patches<R: Real, A: BoxAxis<R>>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let (image, axes) = self.locate::<R, A>(roi)?;
        let mut owner = Owner::new(roi, image);
        for class in 0..self.classes() {
            for rows in &self.cuts[0].groups {
                for cols in &self.cuts[1].groups {
                    let bins = Rect::of(rows, cols);
                    self.lists::<R, 0>(table, &axes[0], [roi, class], &bins)?;
                    self.lists::<R, 1>(table, &axes[1], [roi, class], &bins)?;
                    table.loose_bins(owner, [rows.len(), cols.len()])?;
                    owner.sheet.group += 1;
                }
            }
        }
        Ok(())
    }

    /// Adds a list along y (`AXIS` 0) or x (1) for each of a box's bins.
    #[inline(always)]
    fn lists<R: Real, const AXIS: usize>(
        &self,
        table: &mut Table<R>,
        axis: &impl BoxAxis<R>,
        [roi, class]: [usize; 2],
        bins: &Rect,
    ) -> Result<()> {
        for bin in bins.places() {
            let offset = self.offset_of(roi, class, AXIS, bin);
            let samples = axis.samples_of(bin[AXIS], R::of(offset));
            let is_nan = || offset.is_nan() || self.offset_of(roi, class, 1 - AXIS, bin).is_nan();
            if self.nan_bins && samples.size != 0 && is_nan() {
                table.lists.push_tap(0, R::of(f32::NAN))?;
            } else {
                table.lists.push(samples, || [Rate::even(axis.rate()); 2])?;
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

    fn kind(&self) -> Kind<()> {
        Kind::Loose
    }

    fn rule(&self) -> Rule {
        if self.params.aligned { Rule::RoiAlign } else { Rule::Deformable }
    }

    /// Offsets can move a bin anywhere.
    #[inline(always)]
    fn extent<R: Real>(&self, roi: usize) -> Result<Extent> {
        let place = self.rois.place(roi, self.shape[0], R::of(self.params.spatial_scale))?;
        let (image, [x1, y1, x2, y2]) = place.map_or((0, [R::ZERO; 4]), |at| (at.image, at.scaled));
        let sides = [y2 - y1, x2 - x1].map(|side| side.into_f64().abs());
        let bins = match self.params.aligned {
            true => self.locate::<R, Aligned<R>>(roi)?.1.map(|axis| axis.bin()),
            false => self.locate::<R, Rounded<R>>(roi)?.1.map(|axis| axis.bin()),
        };
        let samples = bins[0].0.max(bins[1].0).max(1);
        let [down, across] = bins.map(|(_, size)| most_taps_in(samples, size));
        let [rows, cols] = self.params.pooled_size;
        // Each bin of each class has a list along each axis.
        let taps = (down + across).saturating_mul(rows * cols).saturating_mul(self.classes());
        Ok(Extent { map: 0, image, rows: 0..self.shape[2], sides, samples: [samples; 2], taps })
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
        match self.params.aligned {
            true => self.patches::<R, Aligned<R>>(roi, table),
            false => self.patches::<R, Rounded<R>>(roi, table),
        }
    }
}

/// By the offsets.
impl Derivatives for DeformPool<'_> {
    const BY_BIN: bool = true;

    #[inline]
    fn element(&self, owner: &Owner, bin: [usize; 2], axis: usize, _: usize) -> [usize; 4] {
        self.offset_index(owner.roi, owner.sheet.group / self.params.group_size.pow(2), axis, bin)
    }
}
