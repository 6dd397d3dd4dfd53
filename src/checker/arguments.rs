//! The tensors of a call, by their place among the operator's inputs.

use super::argument::{Argument, Name};
use super::input::Input;
use crate::error::{Result, fail};
use crate::tensor::{Tensor, TensorMut};

#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a> {
    pub described: &'static [Input],
    /// The tensors of each input.
    pub inputs: &'a [&'a [Tensor<'a>]],
    /// Their gradients, of which `None` is skipped. A forward call has none.
    pub gradients: &'a [&'a [Option<TensorMut<'a>>]],
}

impl<'a> Arguments<'a> {
    fn name(self, input: usize, index: usize, is_gradient: bool) -> Name {
        let Input { name, is_list, .. } = self.described[input];
        Name { is_gradient, of: name, index: is_list.then_some(index) }
    }

    /// The tensors that are given for an input.
    pub fn given(self, input: usize) -> impl Iterator<Item = Argument<'a>> + Clone {
        let tensors = self.inputs[input].iter().enumerate();
        tensors
            .map(move |(index, tensor)| Argument { name: self.name(input, index, false), tensor })
    }

    /// An input that every call has.
    pub fn one(self, input: usize) -> Argument<'a> {
        self.given(input).next().expect("the input is not optional")
    }

    pub(super) fn gradient_slots(self, input: usize) -> &'a [Option<TensorMut<'a>>] {
        self.gradients.get(input).copied().unwrap_or_default()
    }

    /// The gradients that are wanted of an input.
    pub(super) fn wanted(self, input: usize) -> impl Iterator<Item = Argument<'a>> + Clone {
        self.gradient_slots(input).iter().enumerate().filter_map(move |(index, gradient)| {
            Some(Argument {
                name: self.name(input, index, true),
                tensor: gradient.as_ref()?.view(),
            })
        })
    }

    pub fn wants_gradient(self, input: usize) -> bool {
        self.wanted(input).next().is_some()
    }

    /// Every tensor that has an input's shape: its own, and then their gradients.
    pub fn shaped_like(self, input: usize) -> impl Iterator<Item = Argument<'a>> + Clone {
        self.given(input).chain(self.wanted(input))
    }

    /// For an input that a backward call may leave out, but not when it is needed for `purpose`.
    pub fn require(self, input: usize, purpose: impl std::fmt::Display) -> Result<()> {
        if self.inputs[input].is_empty() {
            let name = self.described[input].name;
            fail!(InvalidArgument, "{name}: is missing, expected the forward call's for {purpose}");
        }
        Ok(())
    }
}
