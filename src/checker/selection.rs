//! The checked call of an operator that chooses some of its inputs' rows.

use super::argument::{Argument, Name};
use super::{Arguments, Checked, Output, check_inputs, check_placement, placed_inputs};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::options::Options;
use crate::tensor::TensorMut;

/// Its outputs are overwritten, never added to: `indices` is int64 (K), `count` is int64 (1), and
/// `new_scores`, if there are any, are floating point (K).
pub(crate) struct Selection<'a> {
    checked: Checked<'a>,
    indices: Output<'a>,
    count: Output<'a>,
    new_scores: Option<Output<'a>>,
}

impl<'a> Selection<'a> {
    /// `new_scores` comes with the input whose dtype it must have. `fit` checks the parameters, and how
    /// the inputs fit each other.
    pub fn check(
        arguments: Arguments<'a>,
        indices: &'a TensorMut<'a>,
        count: &'a TensorMut<'a>,
        new_scores: Option<(&'a TensorMut<'a>, usize)>,
        options: &'a Options,
        fit: &dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        check_inputs(arguments)?;
        fit()?;
        let integers = [overwritten("indices", indices)?, overwritten("count", count)?];
        for Argument { name, tensor } in integers {
            if tensor.dtype() != DType::I64 {
                fail!(InvalidType, "{name}: has dtype {}, expected int64", tensor.dtype());
            }
        }
        integers[0].expect_axes(&["K"])?;
        integers[1].expect_shape(&[1])?;
        let mut scores = None;
        if let Some((output, like)) = new_scores {
            let (output, like) = (overwritten("new_scores", output)?, arguments.one(like));
            output.expect_shape(indices.view().shape())?;
            output.expect_dtype(like.tensor.dtype(), like)?;
            scores = Some(output);
        }
        let device = check_placement(placed_inputs(arguments), integers.into_iter().chain(scores))?;
        Ok(Self {
            checked: Checked { arguments, device, options },
            indices: Output(indices),
            count: Output(count),
            new_scores: new_scores.map(|(output, _)| Output(output)),
        })
    }

    pub fn indices(&self) -> Output<'a> {
        self.indices
    }

    pub fn count(&self) -> Output<'a> {
        self.count
    }

    pub fn new_scores(&self) -> Option<Output<'a>> {
        self.new_scores
    }

    /// The most rows that may be chosen.
    pub fn limit(&self) -> usize {
        self.indices.view().len()
    }
}

impl<'a> std::ops::Deref for Selection<'a> {
    type Target = Checked<'a>;

    fn deref(&self) -> &Checked<'a> {
        &self.checked
    }
}

fn overwritten<'a>(name: &'static str, output: &'a TensorMut<'a>) -> Result<Argument<'a>> {
    if output.accumulates() {
        fail!(InvalidArgument, "{name}: is to be added to, expected to be overwritten");
    }
    Ok(Argument { name: Name { is_gradient: false, of: name, index: None }, tensor: output.view() })
}
