//! One tensor of a call. Each message names it, what came and what was expected.

use std::fmt;

use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::tensor::Tensor;

/// What the caller knows a tensor by, such as `rois` or `grad_data[2]`.
#[derive(Clone, Copy)]
pub(crate) struct Name {
    pub is_gradient: bool,
    pub of: &'static str,
    /// Its place in a list.
    pub index: Option<usize>,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_gradient { "grad_" } else { "" }, self.of)?;
        self.index.map_or(Ok(()), |index| write!(f, "[{index}]"))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    pub name: Name,
    pub tensor: &'a Tensor<'a>,
}

impl Argument<'_> {
    pub fn expect_shape(self, expected: &[usize]) -> Result<()> {
        let shape = self.tensor.shape();
        if shape != expected {
            fail!(InvalidArgument, "{}: has shape {shape:?}, expected {expected:?}", self.name);
        }
        Ok(())
    }

    /// The dtype must be `expected`, on account of `other`.
    pub fn expect_dtype(self, expected: DType, other: Argument) -> Result<()> {
        let dtype = self.tensor.dtype();
        if dtype != expected {
            fail!(
                InvalidType,
                "{}: has dtype {dtype}, expected {expected} to go with {}",
                self.name,
                other.name
            );
        }
        Ok(())
    }

    /// The tensor must have one dimension for each of `axes`.
    pub(super) fn expect_axes(self, axes: &[&str]) -> Result<()> {
        let shape = self.tensor.shape();
        if shape.len() != axes.len() {
            let axes = axes.join(", ");
            fail!(InvalidArgument, "{}: has shape {shape:?}, expected [{axes}]", self.name);
        }
        Ok(())
    }

    pub(super) fn expect_float(self) -> Result<()> {
        let dtype = self.tensor.dtype();
        if !dtype.is_float() {
            fail!(
                InvalidType,
                "{}: has dtype {dtype}, expected float32, float64, float16 or bfloat16",
                self.name
            );
        }
        Ok(())
    }

    pub(super) fn expect_integer(self) -> Result<()> {
        let dtype = self.tensor.dtype();
        if dtype.is_float() {
            fail!(InvalidType, "{}: has dtype {dtype}, expected an integer type", self.name);
        }
        Ok(())
    }
}
