//! Where ROIAlign samples.

use std::ops::Range;

use super::axis::Axis;
use super::points::{Points, Turn};
use super::rois::Rois;
use super::table::{Owner, Table};
use super::{
    Derivatives, Group, Pooling, Rect, check_pooled_size, check_samples, check_scale, setters,
};
use crate::dtype::Real;
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// How a bin is made from its samples. A sample off the map counts as 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RoiAlignMode {
    /// Their mean.
    #[default]
    Avg,
    /// The largest. The gradient goes to the first sample that has that value.
    Max,
    /// ONNX's rule: the largest of the samples' weighted corners. The gradient goes to the first
    /// corner that has that value.
    OnnxMax,
}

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
    /// How a bin is made from its samples.
    pub mode: RoiAlignMode,
    /// Backward gives the boxes their true gradient instead of zeros. Only for the mean.
    pub rois_gradient: bool,
}

impl RoiAlignParams {
    /// The mean at scale 1 with adaptive sampling, neither aligned nor position-sensitive.
    pub fn new(pooled_size: [usize; 2]) -> Self {
        Self {
            pooled_size,
            spatial_scale: 1.0,
            sampling_ratio: 0,
            aligned: false,
            position_sensitive: false,
            mode: RoiAlignMode::Avg,
            rois_gradient: false,
        }
    }

    setters!(spatial_scale: f64, sampling_ratio: usize, aligned: bool, position_sensitive: bool, mode: RoiAlignMode, rois_gradient: bool);

    pub(crate) fn check(&self) -> Result<()> {
        check_pooled_size("pooled_size", self.pooled_size)?;
        check_scale("spatial_scale", self.spatial_scale)?;
        if self.rois_gradient && self.mode != RoiAlignMode::Avg {
            fail!(
                InvalidArgument,
                "rois_gradient: is set with a maximum mode, expected the mode avg"
            );
        }
        check_samples("sampling_ratio", self.sampling_ratio)
    }

    pub(super) fn shift<R: Real>(&self) -> R {
        if self.aligned { R::HALF } else { R::ZERO }
    }

    pub(super) fn widen<R: Real>(&self, length: R) -> R {
        if self.aligned || length > R::ONE { length } else { R::ONE }
    }

    /// Input channels for each output channel.
    pub(crate) fn groups(&self) -> usize {
        if self.position_sensitive { self.pooled_size[0] * self.pooled_size[1] } else { 1 }
    }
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

    /// A box's y and x axes, and whether each was widened.
    fn locate<R: Real>(&self, roi: usize) -> Result<(Owner, [Axis<R>; 2], [bool; 2])> {
        let (params, image) = (self.params, self.rois.image(roi, self.shape[0])?);
        let mut owner = Owner::new(roi, image);
        owner.sheet.map = self.map;
        if image.is_none() {
            return Ok((owner, params.pooled_size.map(Axis::blank), [false; 2]));
        }
        let [x1, y1, x2, y2] =
            self.rois.scaled(roi, R::of(params.spatial_scale))?.map(|edge| edge - params.shift());
        let (starts, lengths) = ([y1, x1], [y2 - y1, x2 - x1]);
        let axes = [0, 1].map(|i| {
            let length = params.widen(lengths[i]);
            Axis::new(
                starts[i],
                length,
                params.pooled_size[i],
                params.sampling_ratio,
                self.shape[2 + i],
            )
        });
        Ok((owner, axes, lengths.map(|length| params.widen(length) != length)))
    }

    /// With no channels there are none, however many bins would have their own.
    fn groups(&self) -> Range<usize> {
        0..self.params.groups().min(self.shape[1])
    }

    /// Adds each group's share of a box's lists as a patch.
    fn grids<R: Real>(
        &self,
        table: &mut Table<R>,
        owner: Owner,
        [ys, xs]: [usize; 2],
    ) -> Result<()> {
        self.groups().try_for_each(|group| {
            let Rect { rows, cols } = self.group(group).bins;
            table.grid(
                owner.in_group(group),
                ys + rows.start..ys + rows.end,
                xs + cols.start..xs + cols.end,
            )
        })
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
        let ((owner, axes, _), mode) = (self.locate::<R>(roi)?, self.params.mode);
        if mode == RoiAlignMode::Avg {
            let lists = [axes[0].taps(table)?.start, axes[1].taps(table)?.start];
            return self.grids(table, owner, lists);
        }
        self.groups().try_for_each(|group| {
            let Rect { rows, cols } = self.group(group).bins;
            let points = Points { axes, turn: Turn::NONE, mode, origin: [rows.start, cols.start] };
            table.points(owner.in_group(group), [rows.len(), cols.len()], points)
        })
    }
}

/// By the boxes. The number of adaptive samples counts as a constant.
impl Derivatives for RoiAlign<'_> {
    fn describe_derivatives<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let ((owner, axes, widened), scale) =
            (self.locate::<R>(roi)?, R::of(self.params.spatial_scale));
        let values = [axes[0].taps(table)?.start, axes[1].taps(table)?.start];
        // The columns are x1, y1, x2, y2. A widened box follows its first edge alone.
        for (variable, (axis, first)) in
            [(1, true), (0, true), (1, false), (0, false)].into_iter().enumerate()
        {
            let moves = [first, first == widened[axis]];
            let mut lists = values;
            lists[axis] = axes[axis]
                .slopes(table, moves.map(|moves| if moves { scale } else { R::ZERO }))?
                .start;
            self.grids(table, Owner { variable, ..owner }, lists)?;
        }
        Ok(())
    }

    fn element<R: Real>(&self, owner: &Owner, _: [usize; 2]) -> [usize; 4] {
        [owner.roi, self.rois.first_column() + owner.variable, 0, 0]
    }
}
