//! ROIAlign's arguments, as its kernels take them. `ops` has checked the tensors against each
//! other and opened the queue on their device.

use super::abi::{Pooling, RoiAlignArgs, View, kernels};
use super::driver::Queue;
use super::engines::Plan;
use crate::error::{Result, fail};
use crate::geometry::roi_align::{RoiAlignMode, RoiAlignParams};
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// What both directions take.
pub(crate) struct RoiAlign<'a> {
    params: &'a RoiAlignParams,
    rois: Tensor<'a>,
    options: &'a Options,
}

impl<'a> RoiAlign<'a> {
    pub fn new(params: &'a RoiAlignParams, rois: Tensor<'a>, options: &'a Options) -> Result<Self> {
        if params.mode != RoiAlignMode::Avg {
            fail!(Unsupported, "mode: is {:?}, but only the mean has GPU kernels", params.mode);
        }
        Ok(Self { params, rois, options })
    }

    fn plan(&self, map: View, pooled: View, features: &Tensor) -> Result<Plan> {
        let plan = Plan::new(&[map], pooled, self.params.groups(), features.dtype())?;
        Ok(plan.open_batch(self.options.open_batch))
    }

    fn args(&self, pooling: Pooling) -> RoiAlignArgs {
        RoiAlignArgs {
            pooling,
            rois: View::input(&self.rois),
            spatial_scale: self.params.spatial_scale,
            sampling_ratio: self.params.sampling_ratio as i32,
            aligned: self.params.aligned.into(),
        }
    }

    pub fn forward(&self, queue: &Queue, data: &Tensor, output: &TensorMut) -> Result<()> {
        let plan = self.plan(View::input(data), View::output(output), data)?;
        let kernels = [kernels::roi_align_gather_vectors, kernels::roi_align_gather_quads];
        // SAFETY: the shapes, dtypes and device were checked, and the kernels check each box.
        unsafe { plan.gather(queue, kernels, |pooling| self.args(pooling)) }
    }

    pub fn backward(
        &self,
        queue: &Queue,
        grad_output: &Tensor,
        grad_data: &TensorMut,
    ) -> Result<()> {
        let plan = self.plan(View::output(grad_data), View::input(grad_output), grad_output)?;
        // SAFETY: as above.
        unsafe { plan.scatter(queue, kernels::roi_align_scatter, |pooling| self.args(pooling)) }
    }
}
