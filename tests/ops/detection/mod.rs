//! NMS, soft-NMS and the overlap of rotated boxes. They have no gradient, and NMS has several outputs, so
//! they run on the tester's targets and buffers through calls of their own.

mod gpu;
mod iou;
mod nms;
pub mod oracle;
mod refusals;
pub mod scenes;

use std::fmt;

use roikit::DType::I64;
use roikit::{
    BoxIouRotatedParams, Device, NmsInputs, NmsOutputs, NmsParams, NmsRotatedParams, Options,
    Result, SoftNmsParams, Tensor, TensorMut,
};

use crate::harness::guard::{Edge, Guarded};
use crate::harness::{Array, Buffer, Cpu, Plan, Target, targets};

#[derive(Clone)]
pub struct Detections {
    pub boxes: Array,
    pub scores: Array,
    pub classes: Option<Array>,
}

#[derive(Clone, Copy, Debug)]
pub enum Rule {
    Upright(NmsParams),
    Rotated(NmsRotatedParams),
    Soft(SoftNmsParams),
}

/// One call of any kind of NMS.
#[derive(Clone)]
pub struct Case {
    pub detections: Detections,
    pub rule: Rule,
    /// The length of `indices`.
    pub limit: usize,
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs: Vec<_> = self.inputs().into_iter().map(|a| (a.dtype, a.shape)).collect();
        write!(f, "{:?} of {inputs:?}, keeping {}", self.rule, self.limit)
    }
}

/// The tester's targets that differ for these operators, which have no strategies.
pub fn distinct_targets() -> Vec<Box<dyn Target>> {
    let mut all = targets();
    all.retain(|target| !target.forces_strategy());
    if !all[0].is_gpu() {
        let guarded = |edge| Box::new(Guarded { cpu: Cpu::default(), edge }) as Box<dyn Target>;
        all.extend([Edge::Start, Edge::End].map(guarded));
    }
    all
}

impl Rule {
    /// `inputs` are the boxes, the scores and maybe the classes. `outputs` are the indices, the count and
    /// soft-NMS's new scores.
    pub fn call(
        &self,
        inputs: &[Tensor],
        outputs: Vec<TensorMut>,
        options: &Options,
    ) -> Result<()> {
        let inputs =
            NmsInputs { boxes: inputs[0], scores: inputs[1], classes: inputs.get(2).copied() };
        let mut outputs = outputs.into_iter();
        let mut next = || outputs.next().unwrap();
        let kept = NmsOutputs { indices: next(), count: next() };
        match self {
            Self::Upright(params) => roikit::nms(&inputs, params, kept, options),
            Self::Rotated(params) => roikit::nms_rotated(&inputs, params, kept, options),
            Self::Soft(params) => roikit::soft_nms(&inputs, params, kept, next(), options),
        }
    }
}

impl Case {
    /// With no limit.
    pub fn new(detections: Detections, rule: Rule) -> Self {
        Self { limit: detections.scores.values.len(), detections, rule }
    }

    pub fn inputs(&self) -> Vec<Array> {
        let Detections { boxes, scores, classes } = self.detections.clone();
        [boxes, scores].into_iter().chain(classes).collect()
    }

    /// The outputs that list these rows and scores.
    pub fn outputs(&self, kept: &[(usize, f64)]) -> Vec<Array> {
        let shape = [self.limit];
        let mut outputs = vec![
            Array::from_fn(I64, &shape, |i| kept.get(i).map_or(-1.0, |&(row, _)| row as f64)),
            Array::full(I64, &[1], kept.len().min(self.limit) as f64),
        ];
        if let Rule::Soft(_) = self.rule {
            let score = |i| kept.get(i).map_or(0.0, |&(_, score)| score);
            outputs.push(Array::from_fn(self.detections.scores.dtype, &shape, score));
        }
        outputs
    }

    pub fn expected(&self) -> Vec<Array> {
        self.outputs(&oracle::select(&self.detections, &self.rule))
    }

    /// Outputs that hold what no call writes.
    pub fn blank_outputs(&self) -> Vec<Array> {
        self.outputs(&[]).iter().map(|like| Array::full(like.dtype, &like.shape, -7.0)).collect()
    }

    /// The bytes that the call needs on a GPU, or 0 if the boxes are refused.
    pub fn workspace(&self) -> usize {
        let mut boxes = Buffer::new(&self.detections.boxes, Plan::NCHW.input);
        let storage = boxes.bytes_mut().as_mut_ptr();
        // SAFETY: the queries read no element.
        let boxes = unsafe { boxes.input(storage, Device::Cuda(0)) }.unwrap();
        match self.rule {
            Rule::Rotated(_) => roikit::nms_rotated_workspace_size(&boxes).unwrap_or(0),
            _ => roikit::nms_workspace_size(&boxes).unwrap_or(0),
        }
    }

    pub fn try_run(&self, target: &dyn Target, plan: Plan) -> Result<Vec<Array>> {
        let call = |inputs: &[Tensor], outputs: Vec<TensorMut>, options: &Options| {
            self.rule.call(inputs, outputs, options)
        };
        let workspace = if target.is_gpu() { self.workspace() } else { 0 };
        run_arrays(target, plan, workspace, &self.inputs(), &self.blank_outputs(), &call)
    }

    /// The kept rows.
    pub fn kept(&self, target: &dyn Target) -> Vec<usize> {
        let outputs = self.try_run(target, Plan::NCHW).unwrap();
        outputs[0].values[..outputs[1].values[0] as usize].iter().map(|&row| row as usize).collect()
    }

    /// Every output must be exactly as `expected`.
    #[track_caller]
    pub fn check(&self, expected: &[Array], target: &dyn Target, plan: Plan) {
        let context = (self, target, plan);
        let outputs = self.try_run(target, plan).unwrap_or_else(|e| panic!("{e}\n{context:?}"));
        for (output, expected) in outputs.iter().zip(expected) {
            output.assert_each(expected, &context, |a, b| a == b || a.is_nan() && b.is_nan());
        }
    }
}

/// `box_iou_rotated` into an output that holds `before`.
pub fn try_iou(
    boxes: [&Array; 2],
    params: &BoxIouRotatedParams,
    before: &Array,
    target: &dyn Target,
    plan: Plan,
) -> Result<Array> {
    let call = |inputs: &[Tensor], mut outputs: Vec<TensorMut>, options: &Options| {
        roikit::box_iou_rotated(inputs[0], inputs[1], params, outputs.remove(0), options)
    };
    let before = std::slice::from_ref(before);
    Ok(run_arrays(target, plan, 0, &boxes.map(Array::clone), before, &call)?.remove(0))
}

/// Panics if the call writes outside an output, or fails and writes at all.
pub fn run_arrays(
    target: &dyn Target,
    plan: Plan,
    workspace: usize,
    inputs: &[Array],
    before: &[Array],
    call: crate::harness::Body,
) -> Result<Vec<Array>> {
    let mut buffers = plan.lay_out(inputs, before, workspace);
    let result = target.run(&mut buffers, &|inputs, outputs, options| {
        let outputs = outputs.into_iter().map(|output| output.accumulate(plan.accumulate));
        call(inputs, outputs.collect(), options)
    });
    let after = buffers.into_outputs(&target);
    if let Err(error) = &result {
        after.iter().zip(before).for_each(|(after, before)| after.assert_same_bits(before, error));
    }
    result.map(|()| after)
}
