//! Where deformable position-sensitive pooling samples, in MXNet's order of operations.

use super::rois::Rois;
use super::table::{Owner, Table};
use super::{
    Derivatives, Group, Pooling, Rect, check_pooled_size, check_samples, check_scale, setters,
};
use crate::dtype::Real;
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// The least side of a box, in map pixels.
const MIN_LENGTH: f64 = 0.1;

/// What [`deform_psroi_pool`](crate::deform_psroi_pool) computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeformPsroiPoolParams {
    /// Bins down and across each box, from 1 to 16,384.
    pub pooled_size: [usize; 2],
    /// Map pixels for each unit of the boxes' coordinates.
    pub spatial_scale: f64,
    /// Output channels; the map has `group_size` squared times as many. With 0, whatever it has.
    pub output_dim: usize,
    /// The bins are cut into this many groups each way, and each group reads its own channels.
    pub group_size: usize,
    /// The bins are cut into this many parts each way, and each part has its own offset. With 0,
    /// each bin is a part.
    pub part_size: usize,
    /// Samples along each side of a bin, from 1 to 256.
    pub sample_per_part: usize,
    /// An offset of 1 moves a bin by this share of the box's side.
    pub trans_std: f64,
}

impl DeformPsroiPoolParams {
    /// Scale 1, one group, one sample a bin, and a `trans_std` of 0.
    pub fn new(pooled_size: [usize; 2]) -> Self {
        Self {
            pooled_size,
            spatial_scale: 1.0,
            output_dim: 0,
            group_size: 1,
            part_size: 0,
            sample_per_part: 1,
            trans_std: 0.0,
        }
    }

    setters!(spatial_scale: f64, output_dim: usize, group_size: usize, part_size: usize, sample_per_part: usize, trans_std: f64);

    pub(crate) fn check(&self) -> Result<()> {
        check_pooled_size("pooled_size", self.pooled_size)?;
        check_pooled_size("group_size", [self.group_size; 2])?;
        check_pooled_size("part_size", self.parts())?;
        check_scale("spatial_scale", self.spatial_scale)?;
        check_scale("trans_std", self.trans_std)?;
        if self.sample_per_part == 0 {
            fail!(InvalidArgument, "sample_per_part: is 0, expected at least 1");
        }
        check_samples("sample_per_part", self.sample_per_part)
    }

    /// Parts down and across.
    pub(crate) fn parts(&self) -> [usize; 2] {
        if self.part_size == 0 { self.pooled_size } else { [self.part_size; 2] }
    }
}

/// A box along one axis, in map pixels.
#[derive(Clone, Copy)]
struct Axis<R> {
    start: R,
    length: R,
    bin_size: R,
    samples: usize,
    /// Pixels of the map, or 0 for a padding row.
    size: usize,
}

impl<R: Real> Axis<R> {
    /// Calls `add(position, weight)` for the samples of a bin that are on the map, which alone
    /// count in its average. A shift that is not finite leaves none.
    #[inline]
    fn each_sample(
        &self,
        bin: usize,
        shift: R,
        mut add: impl FnMut(R, R) -> Result<()>,
    ) -> Result<()> {
        let first = R::of(bin as u32) * self.bin_size + self.start + shift * self.length;
        let (step, map) =
            (self.bin_size / R::of(self.samples as u32), -R::HALF..=R::of(self.size as f64 - 0.5));
        let positions = (0..self.samples as u32).map(|sample| first + R::of(sample) * step);
        let mut on_map = positions.filter(|position| self.size > 0 && map.contains(position));
        let weight = R::ONE / R::of(on_map.clone().count() as u32);
        on_map.try_for_each(|position| add(position, weight))
    }
}

/// Boxes on one map, and the offsets of their parts for each class.
pub(crate) struct DeformPool<'a> {
    params: &'a DeformPsroiPoolParams,
    rois: Rois<'a>,
    /// (box, 2 * class + 0 for x or 1 for y, part row, part column).
    offset: Option<Tensor<'a>>,
    shape: [usize; 4],
}

impl<'a> DeformPool<'a> {
    pub fn new(
        params: &'a DeformPsroiPoolParams,
        rois: Tensor<'a>,
        offset: Option<Tensor<'a>>,
        shape: [usize; 4],
    ) -> Self {
        Self { params, rois: Rois::corners(rois), offset, shape }
    }

    fn classes(&self) -> usize {
        self.offset.map_or(1, |offset| offset.dims()[1] / 2)
    }

    /// A box's image, and its y and x axes. Boxes are rounded, and include their last pixel.
    fn locate<R: Real>(&self, roi: usize) -> Result<(Option<usize>, [Axis<R>; 2])> {
        let (image, scale) =
            (self.rois.image(roi, self.shape[0])?, R::of(self.params.spatial_scale));
        let mut corners = [R::ZERO; 4];
        if image.is_some() {
            self.rois.scaled(roi, scale)?;
            corners = self.rois.unscaled(roi).map(|value| R::of(R::of(value).into_f64().round()));
        }
        let axes = [0, 1].map(|i| {
            let start = corners[1 - i] * scale - R::HALF;
            let length = ((corners[3 - i] + R::ONE) * scale - R::HALF) - start;
            let length = if length > R::of(MIN_LENGTH) { length } else { R::of(MIN_LENGTH) };
            let bin_size = length / R::of(self.params.pooled_size[i] as u32);
            let size = image.map_or(0, |_| self.shape[2 + i]);
            Axis { start, length, bin_size, samples: self.params.sample_per_part, size }
        });
        Ok((image, axes))
    }

    /// The offset that moves a bin of the box along y (`axis` 0) or x (1).
    fn offset_index<R: Real>(&self, owner: &Owner, axis: usize, bin: [usize; 2]) -> [usize; 4] {
        let [row, col] = [0, 1].map(|i| {
            let (bins, parts) = (self.params.pooled_size[i], self.params.parts()[i]);
            let part = R::of(bin[i] as u32) / R::of(bins as u32) * R::of(parts as u32);
            (part.to_index() as usize).min(parts - 1)
        });
        [owner.roi, 2 * (owner.sheet.group / self.params.group_size.pow(2)) + 1 - axis, row, col]
    }

    /// Adds each group's patch: of values, or of derivatives by the offsets along the axis `by`.
    fn patches<R: Real>(&self, roi: usize, table: &mut Table<R>, by: Option<usize>) -> Result<()> {
        let ((image, axes), trans_std) = (self.locate::<R>(roi)?, R::of(self.params.trans_std));
        let groups =
            if self.shape[1] == 0 { 0 } else { self.classes() * self.params.group_size.pow(2) };
        for group in 0..groups {
            let Rect { rows, cols } = self.group(group).bins;
            let owner =
                Owner { variable: by.unwrap_or(0), ..Owner::new(roi, image).in_group(group) };
            let mut lists = |index: usize| {
                let axis = &axes[index];
                table.lists(rows.len() * cols.len(), |table, bin| {
                    let bin = [rows.start + bin / cols.len(), cols.start + bin % cols.len()];
                    let offset = self.offset.map_or(0.0, |offset| {
                        offset.get(self.offset_index::<R>(&owner, index, bin))
                    });
                    axis.each_sample(bin[index], R::of(offset) * trans_std, |position, weight| {
                        if by == Some(index) {
                            table.slope_between_pixels(
                                position,
                                axis.size,
                                weight * trans_std * axis.length,
                            )
                        } else {
                            table.sample(position, axis.size, weight)
                        }
                    })
                })
            };
            let (ys, xs) = (lists(0)?, lists(1)?);
            table.loose_bins(owner, [rows.len(), cols.len()], ys, xs)?;
        }
        Ok(())
    }
}

impl Pooling for DeformPool<'_> {
    fn num_rois(&self) -> usize {
        self.rois.len()
    }

    /// Groups are numbered by class, then row, then column.
    fn group(&self, index: usize) -> Group {
        let side = self.params.group_size;
        let (class, within) = (index / side.pow(2), index % side.pow(2));
        let channels = self.shape[1] / side.pow(2) / self.classes();
        let [rows, cols] = [(0, within / side), (1, within % side)].map(|(axis, group)| {
            let bins = self.params.pooled_size[axis];
            (group * bins).div_ceil(side)..((group + 1) * bins).div_ceil(side)
        });
        Group {
            first_channel: class * channels * side.pow(2) + within,
            channel_step: side.pow(2),
            channels,
            first_output: class * channels,
            bins: Rect { rows, cols },
        }
    }

    fn describe<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        self.patches(roi, table, None)
    }
}

/// By the offsets.
impl Derivatives for DeformPool<'_> {
    const BY_BIN: bool = true;

    fn describe_derivatives<R: Real>(&self, roi: usize, table: &mut Table<R>) -> Result<()> {
        (0..2).try_for_each(|axis| self.patches(roi, table, Some(axis)))
    }

    fn element<R: Real>(&self, owner: &Owner, bin: [usize; 2]) -> [usize; 4] {
        self.offset_index::<R>(owner, owner.variable, bin)
    }
}
