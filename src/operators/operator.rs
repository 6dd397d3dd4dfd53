//! The trait that describes an operator, and the way from its public functions to a device.

use crate::checker::{Argument, Arguments, Backward, Forward, Gradient, Input, Rules};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::gpu::Queue;
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};
use crate::{cpu, gpu};

/// An operator. Its parameters implement this.
pub(super) trait Operator: Sized {
    type OutputShape: AsRef<[usize]>;

    /// In the order of the public functions' arguments, the features first.
    fn inputs(&self) -> &'static [Input];

    /// Checks the parameters, and how the inputs fit each other. The features may be absent.
    fn check_fit(&self, arguments: Arguments) -> Result<()>;

    /// The output's shape and dtype. In a backward call, `features` may be their gradient.
    fn output(
        &self,
        features: Argument,
        arguments: Arguments,
    ) -> Result<(Self::OutputShape, DType)>;

    fn forward_cpu(&self, call: &Forward) -> Result<()>;

    /// Makes the [computed](Gradient::Computed) gradients, of which at least one is wanted.
    fn backward_cpu(&self, _call: &Backward) -> Result<()> {
        unreachable!("an operator that computes a gradient has this method")
    }

    /// The bytes of workspace that one direction needs on a GPU. A call that lends fewer is refused
    /// before it reaches the operator.
    fn gpu_workspace(&self, _arguments: Arguments, _backward: bool) -> Result<usize> {
        Ok(0)
    }

    fn forward_gpu(&self, call: &Forward, _ordinal: u32) -> Result<()> {
        cpu_only(self.inputs(), call.device())
    }

    fn backward_gpu(&self, call: &Backward, _ordinal: u32) -> Result<()> {
        cpu_only(self.inputs(), call.device())
    }

    /// Checks a forward call and runs it.
    fn forward(&self, inputs: &[&[Tensor]], output: TensorMut, options: &Options) -> Result<()> {
        let arguments = Arguments { described: self.inputs(), inputs, gradients: &[] };
        let rules = Rules {
            fit: || self.check_fit(arguments),
            output: |features: Argument| self.output(features, arguments),
        };
        let call = Forward::check(arguments, &output, options, rules)?;
        match call.device() {
            Device::Cpu => self.forward_cpu(&call),
            Device::Cuda(ordinal) => {
                check_workspace(options, self.gpu_workspace(arguments, false)?)?;
                self.forward_gpu(&call, ordinal)
            }
        }
    }

    /// Checks a backward call and runs it. Zeros are stored last, so that an error leaves them too
    /// untouched.
    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[&[Tensor]],
        gradients: &[&[Option<TensorMut>]],
        options: &Options,
    ) -> Result<()> {
        let arguments = Arguments { described: self.inputs(), inputs, gradients };
        let rules = Rules {
            fit: || self.check_fit(arguments),
            output: |features: Argument| self.output(features, arguments),
        };
        let call = Backward::check(arguments, &grad_output, options, rules)?;
        if call.wanted(Gradient::Computed).next().is_some() {
            match call.device() {
                Device::Cpu => self.backward_cpu(&call)?,
                Device::Cuda(ordinal) => {
                    check_workspace(options, self.gpu_workspace(arguments, true)?)?;
                    self.backward_gpu(&call, ordinal)?;
                }
            }
        }
        for zeros in call.wanted(Gradient::Zero) {
            match call.device() {
                // SAFETY: the output is this call's alone, and none of its tasks is running.
                Device::Cpu => unsafe { cpu::store_zeros(zeros) },
                Device::Cuda(ordinal) => gpu::store_zeros(&Queue::open(ordinal, options)?, zeros)?,
            }
        }
        Ok(())
    }
}

pub(super) fn check_workspace(options: &Options, needed: usize) -> Result<()> {
    let given = if options.workspace == 0 { 0 } else { options.workspace_size };
    if given < needed {
        fail!(
            InvalidArgument,
            "workspace: has {given} bytes, expected the {needed} that the operator's \
             workspace_size function gives"
        );
    }
    Ok(())
}

pub(super) fn cpu_only(inputs: &[Input], device: Device) -> Result<()> {
    fail!(Unsupported, "{}: is on {device}, but this operator runs on the CPU only", inputs[0].name)
}

/// Checks that the rows of `rois` are `columns`, with or without an image index before them.
pub(super) fn check_columns(rois: Argument, columns: &[&str]) -> Result<()> {
    let [count, given, ..] = rois.tensor.dims();
    if given != columns.len() && given != columns.len() + 1 {
        let columns = columns.join(", ");
        fail!(
            InvalidArgument,
            "rois: has shape [{count}, {given}], expected rows of (image, {columns}) or ({columns})"
        );
    }
    Ok(())
}
