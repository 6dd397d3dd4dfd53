//! crop_and_resize's arguments, as its kernels take them. `ops` has checked the tensors against each
//! other and opened the queue on their device.

use super::abi::{CropArgs, Pooling, View, kernels};
use super::driver::Queue;
use super::engines::Plan;
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::crop::{CropAndResizeParams, CropMethod};
use crate::tensor::{Tensor, TensorMut};

/// What both directions take.
pub(crate) struct Crop<'a> {
    pub queue: Queue,
    pub params: &'a CropAndResizeParams,
    pub boxes: Tensor<'a>,
    pub box_indices: Tensor<'a>,
}

impl Crop<'_> {
    fn args(&self, pooling: Pooling) -> CropArgs {
        CropArgs {
            pooling,
            boxes: View::input(&self.boxes),
            box_indices: View::input(&self.box_indices),
            extrapolation_value: self.params.extrapolation_value,
            nearest: (self.params.method == CropMethod::Nearest).into(),
        }
    }

    pub fn forward(&self, image: &Tensor, output: &TensorMut) -> Result<()> {
        let plan = Plan::new(&[View::input(image)], View::output(output), 1, image.dtype())?;
        let kernels = match image.dtype() {
            // The sums of 16 channels would not fit a thread's registers.
            DType::U8 => [kernels::crop_gather_quads, kernels::crop_gather_quads],
            _ => [kernels::crop_gather_vectors, kernels::crop_gather_quads],
        };
        // SAFETY: the shapes, dtypes and device were checked, and the kernels check each box.
        unsafe { plan.gather(&self.queue, kernels, |pooling| self.args(pooling)) }
    }

    pub fn backward(&self, grad_output: &Tensor, grad_image: &TensorMut) -> Result<()> {
        let (map, pooled) = (View::output(grad_image), View::input(grad_output));
        let plan = Plan::new(&[map], pooled, 1, grad_output.dtype())?;
        // SAFETY: as above.
        unsafe { plan.scatter(&self.queue, kernels::crop_scatter, |pooling| self.args(pooling)) }
    }

    /// As in TensorFlow, nearest sampling borrows the derivative of bilinear sampling.
    pub fn boxes_gradient(
        &self,
        grad_output: &Tensor,
        image: &Tensor,
        grad_boxes: &TensorMut,
    ) -> Result<()> {
        let plan = Plan::new(&[View::input(image)], View::input(grad_output), 1, image.dtype())?;
        let args = |pooling| CropArgs { nearest: 0, ..self.args(pooling) };
        // SAFETY: as above.
        unsafe { plan.contract(&self.queue, kernels::crop_contract, grad_boxes, args) }
    }
}
