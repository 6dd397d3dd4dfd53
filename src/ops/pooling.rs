//! What the operators that pool one map under boxes have in common.

use super::check::Arg;
use crate::cpu;
use crate::error::{Result, fail};
use crate::geometry::Derivatives;
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// The number of `rois`, whose rows are `columns` with or without an image before them.
pub(super) fn count_rois(rois: Arg, columns: &[&str]) -> Result<usize> {
    let [count, given] = rois.float()?.dims(["R", "columns"])?;
    if given != columns.len() && given != columns.len() + 1 {
        let columns = columns.join(", ");
        fail!(
            InvalidArgument,
            "rois: has shape [{count}, {given}], expected rows of (image, {columns}) or ({columns})"
        );
    }
    Ok(count)
}

/// Checks a backward call's map and its gradient, where given, against each other and against
/// `pooled`. `pooled_shape` is the forward call's output shape for a map's.
pub(super) fn check_maps(
    pooled: Arg,
    map: Option<Arg>,
    grad_map: Option<Arg>,
    pooled_shape: impl Fn([usize; 4]) -> Result<[usize; 4]>,
) -> Result<()> {
    pooled.features()?;
    for map in map.into_iter().chain(grad_map) {
        pooled.shape(&pooled_shape(map.features()?)?)?;
        map.dtype_of(pooled)?;
    }
    if let (Some(grad_map), Some(map)) = (grad_map, map) {
        grad_map.like(map)?;
    }
    Ok(())
}

/// The forward call's map, which `purpose` cannot do without.
pub(super) fn needed<'a>(name: &str, map: Option<Tensor<'a>>, purpose: &str) -> Result<Tensor<'a>> {
    match map {
        Some(map) => Ok(map),
        None => {
            fail!(InvalidArgument, "{name}: is missing, expected the forward call's for {purpose}")
        }
    }
}

/// A backward call's CPU work, with nothing stored unless all of it succeeds.
pub(super) struct CpuBackward<'a> {
    pub grad_output: &'a Tensor<'a>,
    pub grad_map: Option<&'a TensorMut<'a>>,
    /// The map, if the forward call took maxima of it.
    pub maximum_of: Option<Tensor<'a>>,
    /// The map, and the gradient by the boxes or offsets.
    pub coordinates: Option<(Tensor<'a>, &'a TensorMut<'a>)>,
}

impl CpuBackward<'_> {
    /// `geometry` is given the map's shape.
    pub fn run<G: Derivatives>(
        self,
        geometry: impl Fn([usize; 4]) -> G,
        options: &Options,
    ) -> Result<()> {
        let contract = |(map, grad): (Tensor, _)| {
            cpu::contract(&geometry(map.dims()), &map, self.grad_output, grad, options)
        };
        let pending = self.coordinates.map(contract).transpose()?;
        if let Some(grad) = self.grad_map {
            let geometry = geometry(grad.view().dims());
            cpu::scatter(
                &geometry,
                self.grad_output,
                &[Some(grad)],
                self.maximum_of.as_ref(),
                options,
            )?;
        }
        pending.into_iter().for_each(cpu::Pending::store);
        Ok(())
    }
}
