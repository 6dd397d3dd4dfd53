//! Checks on tensors that every operator shares. Each message names the argument, what came and
//! what was expected.

use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::tensor::{Device, Tensor, TensorMut};

/// A tensor, and the name its caller knows it by.
#[derive(Clone, Copy)]
pub(super) struct Arg<'a> {
    name: &'a str,
    tensor: &'a Tensor<'a>,
}

impl<'a> Arg<'a> {
    pub fn input(name: &'a str, tensor: &'a Tensor<'a>) -> Self {
        Self { name, tensor }
    }

    pub fn output(name: &'a str, tensor: &'a TensorMut<'a>) -> Self {
        Self::input(name, tensor.view())
    }

    /// The shape, which must have one dimension for each of `axes`.
    pub fn dims<const N: usize>(self, axes: [&str; N]) -> Result<[usize; N]> {
        let (name, shape) = (self.name, self.tensor.shape());
        match shape.try_into() {
            Ok(dims) => Ok(dims),
            Err(_) => {
                let axes = axes.join(", ");
                fail!(InvalidArgument, "{name}: has shape {shape:?}, expected [{axes}]")
            }
        }
    }

    /// The shape of a floating-point (N, C, H, W) tensor.
    pub fn features(self) -> Result<[usize; 4]> {
        self.float()?.dims(["N", "C", "H", "W"])
    }

    pub fn shape(self, expected: &[usize]) -> Result<Self> {
        let (name, shape) = (self.name, self.tensor.shape());
        if shape != expected {
            fail!(InvalidArgument, "{name}: has shape {shape:?}, expected {expected:?}");
        }
        Ok(self)
    }

    pub fn float(self) -> Result<Self> {
        let (name, dtype) = (self.name, self.tensor.dtype());
        if !dtype.is_float() {
            fail!(
                InvalidType,
                "{name}: has dtype {dtype}, expected float32, float64, float16 or bfloat16"
            );
        }
        Ok(self)
    }

    pub fn integer(self) -> Result<Self> {
        let (name, dtype) = (self.name, self.tensor.dtype());
        if dtype.is_float() {
            fail!(InvalidType, "{name}: has dtype {dtype}, expected an integer type");
        }
        Ok(self)
    }

    pub fn dtype_of(self, other: Arg) -> Result<Self> {
        self.dtype_for(other.tensor.dtype(), other)
    }

    /// The dtype must be `expected`, on account of `other`.
    pub fn dtype_for(self, expected: DType, other: Arg) -> Result<Self> {
        let (name, dtype) = (self.name, self.tensor.dtype());
        if dtype != expected {
            let other = other.name;
            fail!(InvalidType, "{name}: has dtype {dtype}, expected {expected} to go with {other}");
        }
        Ok(self)
    }

    /// The shape and dtype must be those of `other`.
    pub fn like(self, other: Arg) -> Result<Self> {
        self.shape(other.tensor.shape())?.dtype_of(other)
    }
}

/// The one device that all the arguments are on. No output may overlap another argument.
pub(super) fn placement<'a>(
    inputs: impl Iterator<Item = Arg<'a>> + Clone,
    outputs: impl Iterator<Item = Arg<'a>> + Clone,
) -> Result<Device> {
    let all = outputs.clone().chain(inputs.clone());
    let first = inputs.clone().next().expect("an operator has an input");
    let expected = first.tensor.device();
    if let Some(Arg { name, tensor }) =
        inputs.chain(outputs.clone()).find(|arg| arg.tensor.device() != expected)
    {
        let (device, first) = (tensor.device(), first.name);
        fail!(InvalidArgument, "{name}: is on {device}, expected {expected} where {first} is");
    }
    for (index, Arg { name, tensor }) in outputs.enumerate() {
        if let Some(other) = all.clone().skip(index + 1).find(|arg| arg.tensor.overlaps(tensor)) {
            let other = other.name;
            fail!(
                InvalidArgument,
                "{name}: overlaps {other} in memory, expected a buffer of its own"
            );
        }
    }
    Ok(expected)
}
