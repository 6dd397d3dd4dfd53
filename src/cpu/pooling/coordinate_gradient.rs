//! Gradients by boxes or offsets. They are summed in f64, and stored once all else has succeeded.

use half::{bf16, f16};

use super::kernels::SlopeSums;
use crate::checker::Output;
use crate::cpu::memory::block::BlockMut;
use crate::dtype::{DType, Element, Real};
use crate::geometry::patch::Owner;
use crate::geometry::{Derivatives, Rect};

/// A [`Derivatives`], as the engines see it.
trait Variables: Sync {
    /// Adds the totals of a patch with these bins, one for each variable along y and x, to `rows`.
    fn add(&self, rows: &mut GradientRows, owner: &Owner, bins: &Rect, totals: &[SlopeSums]);
}

impl<G: Derivatives> Variables for G {
    fn add(&self, rows: &mut GradientRows, owner: &Owner, bins: &Rect, totals: &[SlopeSums]) {
        let [_, channels, height, width] = rows.dims;
        let mut add = |bin, variable, totals: &SlopeSums| {
            for (axis, total) in totals.iter().enumerate() {
                let [roi, channel, row, col] = self.element(owner, bin, axis, variable);
                let plane = (roi - rows.first_roi) * channels + channel;
                rows.values[(plane * height + row) * width + col] += total;
            }
        };
        if G::BY_BIN {
            bins.places().zip(totals).for_each(|(bin, totals)| add(bin, 0, totals));
        } else {
            (0..2).for_each(|edge| add([0, 0], edge, &totals[edge]));
        }
    }
}

/// The gradient's rows for some boxes, row-major.
pub(super) struct GradientRows<'a> {
    variables: &'a dyn Variables,
    by_bin: bool,
    values: &'a mut [f64],
    pub first_roi: usize,
    /// Of the whole gradient.
    dims: [usize; 4],
}

impl<'a> GradientRows<'a> {
    pub fn new<G: Derivatives>(geometry: &'a G, values: &'a mut [f64], dims: [usize; 4]) -> Self {
        Self { variables: geometry, by_bin: G::BY_BIN, values, first_roi: 0, dims }
    }

    /// Whether each bin has variables of its own.
    pub fn by_bin(&self) -> bool {
        self.by_bin
    }

    /// How many totals a patch of this size has.
    pub fn count_totals(&self, [rows, cols]: [usize; 2]) -> usize {
        if self.by_bin { rows * cols } else { 2 }
    }

    /// Takes the rows of the first `count` boxes away.
    pub fn split_off(&mut self, count: usize) -> Self {
        let len = count * self.dims[1..].iter().product::<usize>();
        let values = self.values.split_off_mut(..len).expect("each box has a row");
        self.first_roi += count;
        Self { values, first_roi: self.first_roi - count, ..*self }
    }

    pub fn add(&mut self, owner: &Owner, bins: &Rect, totals: &[SlopeSums]) {
        self.variables.add(self, owner, bins, totals);
    }
}

/// Stores row-major values, one for each element, to an output on the CPU that no task is using.
pub(super) fn store(values: &[f64], output: Output) {
    assert_eq!(values.len(), output.view().len());
    match output.view().dtype() {
        _ if values.is_empty() => {}
        DType::F64 => store_as::<f64, f64>(values, output),
        DType::F32 => store_as::<f32, f32>(values, output),
        DType::F16 => store_as::<f32, f16>(values, output),
        DType::BF16 => store_as::<f32, bf16>(values, output),
        other => unreachable!("no gradient is {other}"),
    }
}

fn store_as<R: Real, T: Element>(values: &[f64], output: Output) {
    let [_, channels, rows, cols] = output.view().dims();
    let accumulates = output.accumulates();
    for (entry, values) in values.chunks(channels * rows * cols).enumerate() {
        let block = BlockMut::of_output(output, entry);
        for (channel, values) in values.chunks(rows * cols).enumerate() {
            for ([row, col], &value) in Rect::of_size([rows, cols]).places().zip(values) {
                let element = block.at_mut::<T>(channel, row, col);
                let value = R::of(value);
                // SAFETY: there is one value for each element of the output, which holds `T` on the
                // CPU. All tasks have ended, and an output that is added to is initialised.
                unsafe {
                    *element = if accumulates { R::of(*element) + value } else { value }.round_to()
                };
            }
        }
    }
}
