//! ROIAlign's arguments, as its kernels take them. `ops` has checked the tensors against each
//! other and opened the queue on their device.

use super::abi::{Kernel, MAX_MAPS, Pooling, RoiAlignArgs, View, kernels};
use super::driver::Queue;
use super::engines::Plan;
use crate::error::Result;
use crate::geometry::roi_align::{RoiAlignMode, RoiAlignParams};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

pub(super) const MEAN_KERNELS: [Kernel<RoiAlignArgs>; 2] =
    [kernels::roi_align_gather_vectors, kernels::roi_align_gather_quads];

/// For one map.
pub(super) fn args(params: &RoiAlignParams, rois: &Tensor, pooling: Pooling) -> RoiAlignArgs {
    RoiAlignArgs {
        pooling,
        rois: View::input(rois),
        spatial_scales: [params.spatial_scale; MAX_MAPS],
        sampling_ratio: params.sampling_ratio as i32,
        aligned: params.aligned.into(),
        by_corners: (params.mode == RoiAlignMode::OnnxMax).into(),
        ..RoiAlignArgs::default()
    }
}

/// What both directions take.
pub(crate) struct RoiAlign<'a> {
    pub queue: &'a Queue,
    pub params: &'a RoiAlignParams,
    pub rois: Tensor<'a>,
    pub rotated: bool,
    pub options: &'a Options,
}

impl RoiAlign<'_> {
    fn plan(&self, map: View, pooled: View, features: &Tensor) -> Result<Plan> {
        let plan = Plan::new(&[map], pooled, self.params.groups(), features.dtype())?;
        Ok(plan.open_batch(self.options.open_batch))
    }

    fn args(&self, pooling: Pooling) -> RoiAlignArgs {
        args(self.params, &self.rois, pooling)
    }

    pub fn forward(&self, data: &Tensor, output: &TensorMut) -> Result<()> {
        let plan = self.plan(View::input(data), View::output(output), data)?;
        let (queue, args) = (self.queue, |pooling| self.args(pooling));
        // SAFETY: the shapes, dtypes and device were checked, and the kernels check each box.
        unsafe {
            match self.params.mode {
                _ if self.rotated => plan.gather_points(queue, kernels::rotated_gather, args),
                RoiAlignMode::Avg => plan.gather(queue, MEAN_KERNELS, args),
                _ => plan.gather_points(queue, kernels::maximum_gather, args),
            }
        }
    }

    /// `maximum_of` is the map, if the forward call took maxima of it.
    pub fn backward(
        &self,
        grad_output: &Tensor,
        maximum_of: Option<&Tensor>,
        grad_data: &TensorMut,
    ) -> Result<()> {
        let plan = self.plan(View::output(grad_data), View::input(grad_output), grad_output)?;
        let (kernel, data) = match maximum_of {
            Some(data) => (kernels::maximum_scatter, View::input(data)),
            None if self.rotated => (kernels::rotated_scatter, View::default()),
            None => (kernels::roi_align_scatter, View::default()),
        };
        let args = |pooling| RoiAlignArgs { data, ..self.args(pooling) };
        // SAFETY: as above.
        unsafe { plan.scatter(self.queue, kernel, args) }
    }

    pub fn rois_gradient(
        &self,
        grad_output: &Tensor,
        data: &Tensor,
        grad_rois: &TensorMut,
    ) -> Result<()> {
        let plan = self.plan(View::input(data), View::input(grad_output), data)?;
        let args = |pooling| self.args(pooling);
        // SAFETY: as above.
        unsafe { plan.contract(self.queue, kernels::roi_align_contract, grad_rois, args) }
    }
}
