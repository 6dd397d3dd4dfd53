//! ROIAlign over a feature pyramid: one launch of ROIAlign's kernels for each [`MAX_MAPS`] maps.

use super::abi::{Choice, MAX_MAPS, Pooling, RoiAlignArgs, View, kernels};
use super::driver::Queue;
use super::engines::Plan;
use super::roi_align::{MEAN_KERNELS, args};
use crate::dtype::DType;
use crate::error::{Result, try_collect};
use crate::geometry::pyramid::{LevelRule, MultiScaleRoiAlignParams};
use crate::tensor::{Tensor, TensorMut};

/// What both directions take. `ops` has checked the tensors and opened the queue on their device.
pub(crate) struct Pyramid<'a> {
    pub queue: &'a Queue,
    pub params: &'a MultiScaleRoiAlignParams<'a>,
    pub rois: Tensor<'a>,
    pub levels: Option<Tensor<'a>>,
}

impl Pyramid<'_> {
    /// For the launch whose maps start at `first`.
    fn args(&self, first: usize, pooling: Pooling) -> RoiAlignArgs {
        let scales = self.params.spatial_scales;
        let mut choice =
            Choice { first_map: first as i32, num_maps: scales.len() as i32, ..Choice::default() };
        if let Some(levels) = &self.levels {
            choice.levels = View::input(levels);
        } else {
            let rule = LevelRule::new(self.params);
            let least_area = |map| match self.rois.dtype() {
                _ if map > scales.len() => f64::NAN,
                DType::F64 => rule.least_area::<f64>(map),
                _ => rule.least_area::<f32>(map),
            };
            choice.areas = std::array::from_fn(|map| least_area(first + map));
            (choice.least_area, choice.excess_area) = (least_area(0), least_area(scales.len()));
        }
        let spatial_scales = std::array::from_fn(|map| *scales.get(first + map).unwrap_or(&0.0));
        RoiAlignArgs { spatial_scales, choice, ..args(&self.params.on_map(0), &self.rois, pooling) }
    }

    /// Each launch's first map and its plan. All are made before any runs, as one may be refused.
    fn plans(maps: &[View], pooled: View, dtype: DType) -> Result<Vec<(usize, Plan)>> {
        let launches = (0..).step_by(MAX_MAPS).zip(maps.chunks(MAX_MAPS));
        launches.map(|(first, maps)| Ok((first, Plan::new(maps, pooled, 1, dtype)?))).collect()
    }

    pub fn forward(&self, data: &[Tensor], output: &TensorMut) -> Result<()> {
        let maps = try_collect(data.iter().map(View::input))?;
        for (first, plan) in Self::plans(&maps, View::output(output), output.view().dtype())? {
            // SAFETY: the shapes, dtypes and device were checked, and the kernels check each box.
            unsafe { plan.gather(self.queue, MEAN_KERNELS, |pooling| self.args(first, pooling)) }?;
        }
        Ok(())
    }

    pub fn backward(&self, grad_output: &Tensor, grads: &[Option<&TensorMut>]) -> Result<()> {
        let Some(any) = grads.iter().flatten().next() else { return Ok(()) };
        // A skipped map counts as having no pixels.
        let [images, channels, ..] = View::output(any).size;
        let skipped = View { size: [images, channels, 0, 0], ..View::default() };
        let maps = try_collect(grads.iter().map(|grad| grad.map_or(skipped, View::output)))?;
        for (first, plan) in Self::plans(&maps, View::input(grad_output), grad_output.dtype())? {
            let args = |pooling| self.args(first, pooling);
            // SAFETY: as above.
            unsafe { plan.scatter(self.queue, kernels::roi_align_scatter, args) }?;
        }
        Ok(())
    }
}
