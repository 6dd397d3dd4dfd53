//! Where ROIAlign samples a rotated box, in Caffe2's order of operations.

use super::axis::Axis;
use super::points::{Points, Turn};
use super::roi_align::{RoiAlignMode, RoiAlignParams};
use super::rois::Rois;
use super::table::{Owner, Table};
use super::{Group, Pooling, setters};
use crate::dtype::Real;
use crate::error::Result;
use crate::tensor::Tensor;

/// What [`roi_align_rotated`](crate::roi_align_rotated) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiAlignRotatedParams {
    /// As in [`RoiAlignParams`].
    pub pooled_size: [usize; 2],
    /// As in [`RoiAlignParams`].
    pub spatial_scale: f64,
    /// As in [`RoiAlignParams`].
    pub sampling_ratio: usize,
    /// As in [`RoiAlignParams`].
    pub aligned: bool,
}

impl RoiAlignRotatedParams {
    /// Scale 1 and adaptive sampling, not aligned.
    pub fn new(pooled_size: [usize; 2]) -> Self {
        Self { pooled_size, spatial_scale: 1.0, sampling_ratio: 0, aligned: false }
    }

    setters!(spatial_scale: f64, sampling_ratio: usize, aligned: bool);

    /// The same parameters for boxes that are not rotated.
    pub(crate) fn upright(&self) -> RoiAlignParams {
        RoiAlignParams::new(self.pooled_size)
            .spatial_scale(self.spatial_scale)
            .sampling_ratio(self.sampling_ratio)
            .aligned(self.aligned)
    }
}

/// Rotated boxes on one map.
pub(crate) struct Rotated<'a> {
    params: RoiAlignParams,
    rois: Rois<'a>,
    shape: [usize; 4],
}

impl<'a> Rotated<'a> {
    pub fn new(params: &RoiAlignRotatedParams, rois: Tensor<'a>, shape: [usize; 4]) -> Self {
        Self { params: params.upright(), rois: Rois::new(rois, Rois::ROTATED), shape }
    }

    /// A box's own y and x axes, which cross at its center, and where they lie on the map.
    fn locate<R: Real>(&self, roi: usize) -> Result<([Axis<R>; 2], Turn<R>)> {
        let params = &self.params;
        let [x, y, width, height] = self.rois.scaled(roi, R::of(params.spatial_scale))?;
        let (sin, cos) = self.rois.angle::<R>(roi)?.into_f64().sin_cos();
        let axes = [0, 1].map(|i| {
            let length = params.widen([height, width][i]);
            Axis::new(
                -length * R::HALF,
                length,
                params.pooled_size[i],
                params.sampling_ratio,
                self.shape[2 + i],
            )
        });
        let center = [y - params.shift(), x - params.shift()];
        Ok((axes, Turn { center, cos: R::of(cos), sin: R::of(sin) }))
    }
}

impl Pooling for Rotated<'_> {
    fn num_rois(&self) -> usize {
        self.rois.len()
    }

    fn group(&self, _: usize) -> Group {
        Group::whole(self.shape[1], self.params.pooled_size)
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        let (image, size) = (self.rois.image(roi, self.shape[0])?, self.params.pooled_size);
        let (axes, turn) = match image {
            Some(_) => self.locate(roi)?,
            None => (size.map(Axis::blank), Turn::NONE),
        };
        let points = Points { axes, turn, mode: RoiAlignMode::Avg, origin: [0, 0] };
        table.points(Owner::new(roi, image), size, points)
    }
}
