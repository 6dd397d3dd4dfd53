//! The one checker of calls. It alone makes the [`Forward`], [`Backward`] and [`Selection`] calls that
//! engines take, and the [`Output`]s that they may write to.
//!
//! A checked call proves that:
//! - each tensor has the rank and a dtype that its [`Input`] allows;
//! - the output, or its gradient, has the shape and dtype that the operator gives;
//! - each gradient has the shape of its input;
//! - all tensors are on one device, but for inputs that may stay on the CPU;
//! - no output overlaps another tensor.

mod argument;
mod arguments;
mod input;
mod selection;

pub(crate) use argument::Argument;
pub(crate) use arguments::Arguments;
pub(crate) use input::{DTypes, Gradient, Input};
pub(crate) use selection::Selection;

use self::argument::Name;
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::options::Options;
use crate::tensor::{Device, Tensor, TensorMut};

/// The place of the features among every operator's inputs.
pub(crate) const FEATURES: usize = 0;

/// The checks that are particular to an operator. They run once ranks and dtypes are known to be
/// right.
pub(crate) struct Rules<Fit, Describe> {
    /// Checks the parameters, and how the inputs fit each other.
    pub fit: Fit,
    /// Gives the output's shape and dtype for these features, or for their gradient.
    pub output: Describe,
}

/// Memory that the engine of a checked call may write to. Its elements are distinct, and belong to
/// no other tensor of the call.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a>(&'a TensorMut<'a>);

impl<'a> Output<'a> {
    /// Its shape, strides and dtype.
    pub fn view(self) -> &'a Tensor<'a> {
        self.0.view()
    }

    /// Whether results are added to what it holds.
    pub fn accumulates(self) -> bool {
        self.0.accumulates()
    }

    /// The address of an element; missing indices are 0.
    #[inline]
    pub fn address(self, index: &[usize]) -> *mut u8 {
        self.view().address(index).cast_mut()
    }
}

/// What the two directions have in common.
pub(crate) struct Checked<'a> {
    arguments: Arguments<'a>,
    device: Device,
    options: &'a Options,
}

impl<'a> Checked<'a> {
    pub fn arguments(&self) -> Arguments<'a> {
        self.arguments
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn options(&self) -> &'a Options {
        self.options
    }

    pub fn list(&self, input: usize) -> &'a [Tensor<'a>] {
        self.arguments.inputs[input]
    }

    pub fn optional(&self, input: usize) -> Option<&'a Tensor<'a>> {
        self.list(input).first()
    }

    /// An input that the call is known to have.
    pub fn input(&self, input: usize) -> &'a Tensor<'a> {
        &self.list(input)[0]
    }

    /// The features' (N, C, H, W). A backward call may have only their gradient to tell it.
    pub fn features_shape(&self) -> [usize; 4] {
        let features = self.arguments.shaped_like(FEATURES).next();
        features.expect("a gradient is computed from or for the features").tensor.dims()
    }
}

pub(crate) struct Forward<'a> {
    checked: Checked<'a>,
    output: Output<'a>,
}

impl<'a> Forward<'a> {
    pub fn check<Shape: AsRef<[usize]>>(
        arguments: Arguments<'a>,
        output: &'a TensorMut<'a>,
        options: &'a Options,
        rules: Rules<impl Fn() -> Result<()>, impl Fn(Argument) -> Result<(Shape, DType)>>,
    ) -> Result<Self> {
        check_inputs(arguments)?;
        (rules.fit)()?;
        let features = arguments.one(FEATURES);
        let (shape, dtype) = (rules.output)(features)?;
        let name = Name { is_gradient: false, of: "output", index: None };
        let result = Argument { name, tensor: output.view() };
        result.expect_shape(shape.as_ref())?;
        result.expect_dtype(dtype, features)?;
        let device = check_placement(placed_inputs(arguments), [result].into_iter())?;
        Ok(Self { checked: Checked { arguments, device, options }, output: Output(output) })
    }

    pub fn output(&self) -> Output<'a> {
        self.output
    }
}

pub(crate) struct Backward<'a> {
    checked: Checked<'a>,
    grad_output: &'a Tensor<'a>,
}

impl<'a> Backward<'a> {
    pub fn check<Shape: AsRef<[usize]>>(
        arguments: Arguments<'a>,
        grad_output: &'a Tensor<'a>,
        options: &'a Options,
        rules: Rules<impl Fn() -> Result<()>, impl Fn(Argument) -> Result<(Shape, DType)>>,
    ) -> Result<Self> {
        let name = Name { is_gradient: true, of: "output", index: None };
        let source = Argument { name, tensor: grad_output };
        source.expect_float()?;
        check_inputs(arguments)?;
        admit_gradients(arguments)?;
        (rules.fit)()?;
        if let Some(features) = arguments.shaped_like(FEATURES).next() {
            let (shape, dtype) = (rules.output)(features)?;
            source.expect_shape(shape.as_ref())?;
            source.expect_dtype(dtype, features)?;
        }
        match_gradients(arguments, source)?;
        let gradients = (0..arguments.described.len()).flat_map(|input| arguments.wanted(input));
        let device =
            check_placement([source].into_iter().chain(placed_inputs(arguments)), gradients)?;
        Ok(Self { checked: Checked { arguments, device, options }, grad_output })
    }

    pub fn grad_output(&self) -> &'a Tensor<'a> {
        self.grad_output
    }

    /// An entry for each tensor of an input. `None` is skipped.
    pub fn gradients(
        &self,
        input: usize,
    ) -> impl ExactSizeIterator<Item = Option<Output<'a>>> + use<'a> {
        self.arguments.gradient_slots(input).iter().map(|gradient| gradient.as_ref().map(Output))
    }

    /// An input's gradient, if it is wanted and is the operator's to compute.
    pub fn gradient(&self, input: usize) -> Option<Output<'a>> {
        let computed = self.arguments.described[input].gradient == Gradient::Computed;
        self.gradients(input).next().flatten().filter(|_| computed)
    }

    /// All the wanted gradients of one kind.
    pub fn wanted(&self, kind: Gradient) -> impl Iterator<Item = Output<'a>> {
        let inputs = self.arguments.described.iter().enumerate();
        inputs
            .filter(move |(_, input)| input.gradient == kind)
            .flat_map(|(input, _)| self.gradients(input).flatten())
    }
}

impl<'a> std::ops::Deref for Forward<'a> {
    type Target = Checked<'a>;

    fn deref(&self) -> &Checked<'a> {
        &self.checked
    }
}

impl<'a> std::ops::Deref for Backward<'a> {
    type Target = Checked<'a>;

    fn deref(&self) -> &Checked<'a> {
        &self.checked
    }
}

/// All the inputs, but for those that a call on a GPU may leave on the CPU, and does.
fn placed_inputs(arguments: Arguments<'_>) -> impl Iterator<Item = Argument<'_>> + Clone {
    let is_on_cpu = |argument: &Argument| argument.tensor.device() == Device::Cpu;
    let on_gpu = arguments.given(FEATURES).any(|features| !is_on_cpu(&features));
    arguments.described.iter().enumerate().flat_map(move |(input, described)| {
        let may_stay = on_gpu && described.may_be_on_cpu;
        arguments.given(input).filter(move |argument| !(may_stay && is_on_cpu(argument)))
    })
}

/// Checks the rank and the dtype of each input that is given.
pub(crate) fn check_inputs(arguments: Arguments) -> Result<()> {
    for (input, described) in arguments.described.iter().enumerate() {
        arguments.given(input).try_for_each(|argument| described.admit(argument))?;
    }
    Ok(())
}

/// Checks that each wanted gradient can be made, and has its input's rank.
fn admit_gradients(arguments: Arguments) -> Result<()> {
    for (input, described) in arguments.described.iter().enumerate() {
        for gradient in arguments.wanted(input) {
            if described.needed_by_backward {
                arguments.require(input, gradient.name)?;
            }
            gradient.expect_float()?;
            gradient.expect_axes(described.axes)?;
        }
    }
    Ok(())
}

/// Checks each wanted gradient against its input. This comes last, so that a wrong input is not
/// blamed on its gradient.
fn match_gradients(arguments: Arguments, grad_output: Argument) -> Result<()> {
    for input in 0..arguments.described.len() {
        for gradient in arguments.wanted(input) {
            let given = arguments.given(input).nth(gradient.name.index.unwrap_or(0));
            if let Some(given) = given {
                gradient.expect_shape(given.tensor.shape())?;
            }
            if let Some(like) = if input == FEATURES { Some(grad_output) } else { given } {
                gradient.expect_dtype(like.tensor.dtype(), like)?;
            }
        }
    }
    Ok(())
}

/// The one device that all the inputs are on.
pub(crate) fn common_device(arguments: Arguments) -> Result<Device> {
    check_placement(placed_inputs(arguments), std::iter::empty())
}

/// The one device that all the tensors are on. No output may overlap another tensor.
fn check_placement<'a>(
    inputs: impl Iterator<Item = Argument<'a>> + Clone,
    outputs: impl Iterator<Item = Argument<'a>> + Clone,
) -> Result<Device> {
    let first = inputs.clone().next().expect("an operator has an input");
    let expected = first.tensor.device();
    for Argument { name, tensor } in inputs.clone().chain(outputs.clone()) {
        let device = tensor.device();
        if device != expected {
            let first = first.name;
            fail!(InvalidArgument, "{name}: is on {device}, expected {expected} where {first} is");
        }
    }
    for (index, Argument { name, tensor }) in outputs.clone().enumerate() {
        let mut others = outputs.clone().skip(index + 1).chain(inputs.clone());
        if let Some(other) = others.find(|other| other.tensor.overlaps(tensor)) {
            let other = other.name;
            fail!(
                InvalidArgument,
                "{name}: overlaps {other} in memory, expected a buffer of its own"
            );
        }
    }
    Ok(expected)
}
