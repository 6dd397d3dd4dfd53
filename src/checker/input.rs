//! The description of an operator's input.

use super::argument::Argument;
use crate::dtype::DType;
use crate::error::Result;

/// The dtypes that an input may have.
#[derive(Clone, Copy)]
pub(crate) enum DTypes {
    Float,
    /// Floating point, or the uint8 of an image.
    FloatOrBytes,
    Integer,
    Any,
}

/// What the backward pass gives for an input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gradient {
    Computed,
    /// The input counts as a constant. The operator never sees this gradient.
    Zero,
}

/// One input of an operator. A call gives each as a slice of tensors, which is empty if an optional
/// input is left out. The first input is the *features*, whose gradient has the output's dtype.
#[derive(Clone, Copy)]
pub(crate) struct Input {
    pub name: &'static str,
    /// A name for each dimension.
    pub axes: &'static [&'static str],
    pub dtypes: DTypes,
    pub is_list: bool,
    pub gradient: Gradient,
    /// Whether the backward pass needs the input in order to give its gradient.
    pub needed_by_backward: bool,
    /// Whether a call on a GPU may have it on the CPU, where the operator then reads it.
    pub may_be_on_cpu: bool,
}

impl Input {
    /// One floating-point tensor with a gradient.
    pub const fn new(name: &'static str, axes: &'static [&'static str]) -> Self {
        Self {
            name,
            axes,
            dtypes: DTypes::Float,
            is_list: false,
            gradient: Gradient::Computed,
            needed_by_backward: true,
            may_be_on_cpu: false,
        }
    }

    /// A feature map that is pooled. Its gradient does not depend on its values.
    pub const MAP: Self =
        Self { needed_by_backward: false, ..Self::new("data", &["N", "C", "H", "W"]) };

    /// Rows of boxes that count as constants.
    pub const ROIS: Self =
        Self { gradient: Gradient::Zero, ..Self::new("rois", &["R", "columns"]) };

    /// Checks the dtype and the rank of a tensor that is given for this input.
    pub(super) fn admit(&self, argument: Argument) -> Result<()> {
        match self.dtypes {
            DTypes::FloatOrBytes if argument.tensor.dtype() == DType::U8 => {}
            DTypes::Float | DTypes::FloatOrBytes => argument.expect_float()?,
            DTypes::Integer => argument.expect_integer()?,
            DTypes::Any => {}
        }
        argument.expect_axes(self.axes)
    }
}
