//! Deformable pooling's arguments, as its kernels take them. `ops` has checked the tensors against
//! each other and opened the queue on their device.

use super::abi::{DeformPoolArgs, Pooling, View, kernels};
use super::driver::Queue;
use super::engines::Plan;
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::deform_pool::DeformPsroiPoolParams;
use crate::tensor::{Tensor, TensorMut};

/// What both directions take.
pub(crate) struct DeformPool<'a> {
    pub params: &'a DeformPsroiPoolParams,
    pub rois: Tensor<'a>,
    pub offset: Option<Tensor<'a>>,
}

impl DeformPool<'_> {
    fn classes(&self) -> usize {
        self.offset.map_or(1, |offset| offset.dims()[1] / 2)
    }

    /// One class's equal share of a tensor's channels.
    fn share(&self, tensor: &Tensor, view: View, class: usize) -> View {
        let ([images, _, height, width], channels) = (view.size, tensor.dims()[1] / self.classes());
        let data = tensor.address(&[0, class * channels]).expose_provenance() as u64;
        View { data, size: [images, channels as i64, height, width], ..view }
    }

    fn plan(&self, map: View, pooled: View, dtype: DType) -> Result<Plan> {
        Plan::new(&[map], pooled, self.params.group_size.pow(2), dtype)
    }

    fn args(&self, pooling: Pooling, class: usize) -> DeformPoolArgs {
        let offset = self.offset.map(|offset| self.share(&offset, View::input(&offset), class));
        DeformPoolArgs {
            pooling,
            rois: View::input(&self.rois),
            offset: offset.unwrap_or_default(),
            spatial_scale: self.params.spatial_scale,
            trans_std: self.params.trans_std,
            samples: self.params.sample_per_part as i32,
            group_size: self.params.group_size as i32,
        }
    }

    pub fn forward(&self, queue: &Queue, data: &Tensor, output: &TensorMut) -> Result<()> {
        (0..self.classes()).try_for_each(|class| {
            let map = self.share(data, View::input(data), class);
            let pooled = self.share(output.view(), View::output(output), class);
            let plan = self.plan(map, pooled, data.dtype())?;
            let kernels = [kernels::deform_pool_gather_vectors, kernels::deform_pool_gather_quads];
            // SAFETY: the shapes, dtypes and device were checked, and the kernels check each box.
            unsafe { plan.gather(queue, kernels, |pooling| self.args(pooling, class)) }
        })
    }

    pub fn backward(
        &self,
        queue: &Queue,
        grad_output: &Tensor,
        grad_data: &TensorMut,
    ) -> Result<()> {
        (0..self.classes()).try_for_each(|class| {
            let map = self.share(grad_data.view(), View::output(grad_data), class);
            let pooled = self.share(grad_output, View::input(grad_output), class);
            let plan = self.plan(map, pooled, grad_output.dtype())?;
            // SAFETY: as above.
            unsafe {
                plan.scatter(queue, kernels::deform_pool_scatter, |pooling| {
                    self.args(pooling, class)
                })
            }
        })
    }

    pub fn backward_offset(
        &self,
        queue: &Queue,
        grad_output: &Tensor,
        data: &Tensor,
        grad_offset: &TensorMut,
    ) -> Result<()> {
        let plan = self.plan(View::input(data), View::input(grad_output), data.dtype())?;
        let args = |pooling| self.args(pooling, 0);
        // SAFETY: as above. The first class's offsets are followed by the others'.
        unsafe { plan.contract(queue, kernels::deform_pool_contract, grad_offset, args) }
    }
}
