//! One call of any operator, on any target, in any layout.

use std::fmt::{self, Debug};

use roikit::{DType, Options, Result, Tensor, TensorMut};

use super::{Array, Buffer, Buffers, Layout, Target};

/// An operator with its parameters and the sizes of its inputs: one test case.
pub trait Operator: Debug + Sync {
    /// The forward call's inputs for features of `dtype`. Those with a gradient come first.
    fn inputs(&self, dtype: DType) -> Vec<Array>;

    /// How many of the leading inputs are feature maps, in which the output is linear.
    fn maps(&self) -> usize {
        1
    }

    /// False for a maximum, whose result can be finite although it reads a non-finite value.
    fn is_linear(&self) -> bool {
        true
    }

    /// Whether the weights are separable, with taps that each row and each column of bins shares.
    /// Vectorising along x needs that.
    fn has_taps(&self) -> bool {
        true
    }

    /// The outputs whose argmax is a near tie, which rounding decides. Their gradient is set to 0.
    fn undecided(&self, _inputs: &[Array]) -> Vec<usize> {
        Vec::new()
    }

    /// Whether the CPU has several strategies for it, each of which must be tested.
    fn has_strategies(&self) -> bool {
        true
    }

    /// Whether it has a backward call, and so the two methods for that.
    fn has_backward(&self) -> bool {
        true
    }

    /// Whether a GPU rounds what it computes on the way to the dtype of the features.
    fn rounds_on_the_way(&self) -> bool {
        false
    }

    /// The bytes that one direction needs on a GPU, given the forward call's inputs.
    fn workspace(&self, _inputs: &[Array], _backward: bool) -> usize {
        0
    }

    fn oracle(&self, inputs: &[Array]) -> Array;

    /// A gradient for each input that has one.
    fn oracle_backward(&self, _grad_output: &Array, _inputs: &[Array]) -> Vec<Array> {
        unreachable!("{self:?} has no backward call")
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()>;

    fn backward(
        &self,
        _grad_output: Tensor,
        _inputs: &[Tensor],
        _grads: Vec<Option<TensorMut>>,
        _options: &Options,
    ) -> Result<()> {
        unreachable!("{self:?} has no backward call")
    }
}

/// How a call's tensors are laid out, and what is asked of its outputs.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// A broadcast applies to the first input alone.
    pub input: Layout,
    pub output: Layout,
    pub accumulate: bool,
    /// Backward only: the gradient that is not asked for.
    pub skip: Option<usize>,
    /// Backward only: the one gradient that is asked for.
    pub only: Option<usize>,
}

impl Plan {
    pub const NCHW: Self = Self::write(Layout::Nchw, Layout::Nchw);
    pub const NHWC: Self = Self::write(Layout::Nhwc, Layout::Nhwc);

    pub const fn write(input: Layout, output: Layout) -> Self {
        Self { input, output, accumulate: false, skip: None, only: None }
    }

    pub const fn adding(self, accumulate: bool) -> Self {
        Self { accumulate, ..self }
    }

    pub fn wants(self, output: usize) -> bool {
        self.skip != Some(output) && self.only.is_none_or(|only| only == output)
    }

    /// The memory of a call whose outputs hold `before`.
    pub fn lay_out(self, inputs: &[Array], before: &[Array], workspace: usize) -> Buffers {
        let each = |arrays: &[Array], layout| {
            let fitting = |i| match layout {
                Layout::Broadcast(_) if i > 0 => Layout::Nchw,
                _ => layout,
            };
            arrays.iter().enumerate().map(|(i, array)| Buffer::new(array, fitting(i))).collect()
        };
        Buffers { inputs: each(inputs, self.input), outputs: each(before, self.output), workspace }
    }
}

/// One direction of an operator, with its inputs and the oracle's answer.
#[derive(Clone)]
pub struct Call<'a> {
    pub operator: &'a dyn Operator,
    pub is_backward: bool,
    /// Backward, the output's gradient comes before the forward call's inputs.
    pub inputs: Vec<Array>,
    pub expected: Vec<Array>,
}

impl Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.is_backward { "backward" } else { "forward" };
        write!(f, "{direction} in {} of {:?}", self.inputs[0].dtype, self.operator)
    }
}

impl<'a> Call<'a> {
    pub fn forward(operator: &'a dyn Operator, inputs: Vec<Array>) -> Self {
        Self { operator, is_backward: false, inputs: vec![], expected: vec![] }.with_inputs(inputs)
    }

    /// One call for each direction that the operator has.
    pub fn each(operator: &'a dyn Operator, dtype: DType) -> Vec<Self> {
        match operator.has_backward() {
            true => Self::both(operator, dtype).into(),
            false => vec![Self::forward(operator, operator.inputs(dtype))],
        }
    }

    /// Forward, and backward from a random gradient.
    pub fn both(operator: &'a dyn Operator, dtype: DType) -> [Self; 2] {
        Self::both_from(operator, operator.inputs(dtype))
    }

    pub fn both_from(operator: &'a dyn Operator, inputs: Vec<Array>) -> [Self; 2] {
        let forward = Self::forward(operator, inputs.clone());
        let output = &forward.expected[0];
        let mut grad_output = Array::random(output.dtype, &output.shape, 1);
        operator.undecided(&inputs).into_iter().for_each(|i| grad_output.values[i] = 0.0);
        let backward = Self { operator, is_backward: true, inputs: vec![], expected: vec![] };
        [forward, backward.with_inputs([vec![grad_output], inputs].concat())]
    }

    pub fn with_inputs(&self, inputs: Vec<Array>) -> Self {
        let expected = match self.is_backward {
            true => self.operator.oracle_backward(&inputs[0], &inputs[1..]),
            false => vec![self.operator.oracle(&inputs)],
        };
        Self { inputs, expected, ..*self }
    }

    /// The same call with another first input: the map forward, the gradient backward.
    pub fn with_source(&self, source: Array) -> Self {
        self.with_inputs([&[source], &self.inputs[1..]].concat())
    }

    /// False for a target that forces a strategy on an operator that has none, and so adds nothing.
    pub fn suits(&self, target: &dyn Target) -> bool {
        self.operator.has_strategies() || !target.forces_strategy()
    }

    /// What each output holds beforehand. Numbers to add to are exact in every type. One is -0.0, which
    /// shows whether a zero was added or skipped.
    fn prefill(&self, plan: Plan) -> Vec<Array> {
        let value = |i| if plan.accumulate { -(0.25 - (i % 13) as f64 / 16.0) } else { f64::NAN };
        self.expected.iter().map(|like| Array::from_fn(like.dtype, &like.shape, value)).collect()
    }

    /// Makes the call. Panics if it writes outside an output, or fails and writes at all.
    pub fn try_run(&self, target: &dyn Target, plan: Plan) -> Result<Vec<Array>> {
        let context = (self, target, plan);
        let body = |inputs: &[Tensor], outputs: Vec<TensorMut>, options: &Options| {
            let mut outputs = outputs.into_iter().map(|output| output.accumulate(plan.accumulate));
            if !self.is_backward {
                return self.operator.forward(inputs, outputs.next().unwrap(), options);
            }
            let grads = outputs.enumerate().map(|(i, grad)| plan.wants(i).then_some(grad));
            self.operator.backward(inputs[0], &inputs[1..], grads.collect(), options)
        };
        let workspace =
            self.operator.workspace(&self.inputs[self.is_backward.into()..], self.is_backward);
        let mut buffers = plan.lay_out(&self.inputs, &self.prefill(plan), workspace);
        let result = target.run(&mut buffers, &body);
        let after = buffers.into_outputs(&context);
        if let Err(error) = &result {
            self.assert_untouched(&after, plan, &(error, context));
        }
        result.map(|()| after)
    }

    pub fn assert_untouched(&self, outputs: &[Array], plan: Plan, context: &dyn Debug) {
        for (after, before) in outputs.iter().zip(&self.prefill(plan)) {
            after.assert_same_bits(before, &("written before an error", context));
        }
    }

    pub fn run(&self, target: &dyn Target, plan: Plan) -> Vec<Array> {
        self.try_run(target, plan).unwrap_or_else(|e| panic!("{e}\n{:?}", (self, target, plan)))
    }

    /// What each output should hold afterwards.
    pub fn expected_under(&self, plan: Plan) -> Vec<Array> {
        let mut expected = self.expected.clone();
        if plan.accumulate {
            for (sum, before) in expected.iter_mut().zip(self.prefill(plan)) {
                sum.values.iter_mut().zip(before.values).for_each(|(sum, before)| *sum += before);
            }
        }
        expected
    }

    /// Makes the call and compares each output with the oracle's.
    pub fn check(&self, target: &dyn Target, plan: Plan) -> Vec<Array> {
        let outputs = self.run(target, plan);
        let expected = self.expected_under(plan);
        let rounded = target.is_gpu() && self.operator.rounds_on_the_way();
        let share = match self.inputs[0].dtype {
            DType::F16 if rounded => 2e-3,
            DType::BF16 if rounded => 1.6e-2,
            _ => 0.0,
        };
        for i in (0..outputs.len()).filter(|&i| plan.wants(i)) {
            let bound = outputs[i].tolerance().max(share) * expected[i].largest();
            outputs[i].assert_within(&expected[i], bound, &(self, target, plan));
        }
        outputs
    }
}
