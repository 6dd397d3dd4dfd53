//! Soft non-maximum suppression, in mmcv's order of operations.

use super::nms::{INPUTS, NmsInputs, NmsOutputs, UPRIGHT, check_fit, check_number};
use super::operator::cpu_only;
use super::parameters::setters;
use crate::checker::{Arguments, Selection};
use crate::cpu;
use crate::error::{Result, fail};
use crate::geometry::overlap::input::SCORES;
use crate::geometry::overlap::{Decay, Weight};
use crate::options::Options;
use crate::tensor::{Device, TensorMut};

/// What a score is multiplied by, given its box's IoU with a kept one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SoftNmsMethod {
    /// 0, if the IoU is at least the threshold. mmcv calls it naive.
    Hard,
    /// `1 - iou`, if the IoU is at least the threshold.
    Linear,
    /// `exp(-iou² / sigma)`.
    Gaussian,
}

/// What [`soft_nms`] computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SoftNmsParams {
    /// How scores decay.
    pub method: SoftNmsMethod,
    /// For the hard and the linear method.
    pub iou_threshold: f64,
    /// For the Gaussian method, where it is positive.
    pub sigma: f64,
    /// A box is dropped once its score is below this. The best box never is.
    pub min_score: f64,
    /// As in [`NmsParams`](crate::NmsParams).
    pub offset: bool,
}

impl SoftNmsParams {
    /// mmcv's defaults: a threshold of 0.3, a sigma of 0.5, a least score of 0.001 and no offset.
    pub fn new(method: SoftNmsMethod) -> Self {
        Self { method, iou_threshold: 0.3, sigma: 0.5, min_score: 1e-3, offset: false }
    }

    setters!(iou_threshold: f64, sigma: f64, min_score: f64, offset: bool);

    fn check(&self) -> Result<()> {
        check_number("iou_threshold", self.iou_threshold)?;
        check_number("min_score", self.min_score)?;
        let sigma = self.sigma;
        if self.method == SoftNmsMethod::Gaussian && (sigma.is_nan() || sigma <= 0.0) {
            fail!(InvalidArgument, "sigma: is {sigma}, expected a positive number");
        }
        Ok(())
    }
}

/// Keeps the best box, lowers the scores of those of its class that overlap it, and repeats with the
/// rest. Ties are broken as in mmcv. It runs on the CPU only.
///
/// `new_scores` has the shape of `outputs.indices` and the dtype of the scores. It gets the score
/// that each box had when it was kept, and then zeros.
///
/// # Errors
/// If an argument does not fit the others, or a parameter is out of range. Nothing has then been
/// written.
pub fn soft_nms(
    inputs: &NmsInputs,
    params: &SoftNmsParams,
    outputs: NmsOutputs,
    new_scores: TensorMut,
    options: &Options,
) -> Result<()> {
    let arguments = Arguments { described: INPUTS, inputs: &inputs.slices(), gradients: &[] };
    let fit = || params.check().and_then(|()| check_fit(arguments, UPRIGHT));
    let NmsOutputs { indices, count } = &outputs;
    let new_scores = Some((&new_scores, SCORES));
    let call = Selection::check(arguments, indices, count, new_scores, options, &fit)?;
    let &SoftNmsParams { method, iou_threshold: threshold, sigma, min_score, offset } = params;
    let weight = match method {
        SoftNmsMethod::Hard => Weight::Hard { threshold },
        SoftNmsMethod::Linear => Weight::Linear { threshold },
        SoftNmsMethod::Gaussian => Weight::Gaussian { sigma },
    };
    match call.device() {
        Device::Cpu => cpu::detection::soft_nms(&Decay { weight, min_score, offset }, &call),
        device @ Device::Cuda(_) => cpu_only(INPUTS, device),
    }
}
