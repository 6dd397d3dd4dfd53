//! Gradients by coordinates. A bin's derivative by a coordinate is a sum of taps like any other, so
//! this sweeps the map for those sums, and multiplies them with the output's gradient.

use std::slice::from_raw_parts;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::call::Call;
use super::kernel::Compute;
use super::plan;
use super::simd::SLAB_BYTES;
use super::sweep::{Sweep, Visit};
use crate::dtype::DType;
use crate::error::{Error, Result, try_collect};
use crate::geometry::Derivatives;
use crate::geometry::table::Order;
use crate::options::Options;
use crate::tensor::{Tensor, TensorMut};

/// A gradient that has been computed but not yet stored, so that a later failure leaves its output
/// untouched.
pub(crate) struct Pending<'a> {
    output: &'a TensorMut<'a>,
    /// Row-major.
    values: Vec<f64>,
}

impl Pending<'_> {
    pub fn store(self) {
        let [_, channels, rows, cols] = self.output.view().dims();
        for (i, value) in self.values.into_iter().enumerate() {
            let index =
                [i / cols / rows / channels, i / cols / rows % channels, i / cols % rows, i % cols];
            self.output.put(index, value);
        }
    }
}

/// The gradient by the coordinates that `geometry` has derivatives for. The caller has checked the
/// shapes and dtypes against it.
pub(crate) fn contract<'a>(
    geometry: &impl Derivatives,
    map: &Tensor,
    grad_output: &Tensor,
    output: &'a TensorMut<'a>,
    options: &Options,
) -> Result<Pending<'a>> {
    let sweep = Sweep {
        call: &Call::new(options)?,
        maps: &[*map],
        pooled: grad_output,
        fixed_slabs: true,
        store: None,
    };
    let values = match grad_output.dtype() {
        DType::F64 => run::<f64, _>(&sweep, geometry, output.view()),
        _ => run::<f32, _>(&sweep, geometry, output.view()),
    }?;
    Ok(Pending { output, values })
}

fn run<R: Compute, G: Derivatives>(
    sweep: &Sweep,
    geometry: &G,
    output: &Tensor,
) -> Result<Vec<f64>> {
    let describe = |roi, table: &mut _| geometry.describe_derivatives::<R>(roi, table);
    let tables = plan::describe(sweep.call, geometry.num_rois(), Order::ByBin, &describe)?;
    let patches = plan::sorted(&tables)?;

    // Each slab of each patch has sums of its own, which are added up afterwards in a fixed order.
    let channels =
        patches.first().map_or(0, |patch| geometry.group(patch.owner.sheet.group).channels);
    let slabs = channels.div_ceil(SLAB_BYTES / size_of::<R>());
    let most_bins = patches.iter().map(|patch| patch.size[0] * patch.size[1]).max().unwrap_or(0);
    let each = if G::BY_BIN { most_bins } else { 1 };
    let count = patches.len().checked_mul(slabs * each).ok_or_else(Error::out_of_memory)?;
    let sums = try_collect((0..count).map(|_| AtomicU64::new(0)))?;
    let sum_of = |patch: usize, slab: usize, bin: usize| &sums[(patch * slabs + slab) * each + bin];

    let on_grad = R::kernels(sweep.call.isa, sweep.pooled.dtype());
    sweep.run(geometry, &patches, &|visit @ &Visit { task, patch, bins, .. }| {
        let ([channels, _, cols], pitch) = (bins.shape, task.sheet.slabs.width);
        let index =
            (std::ptr::from_ref(patch).addr() - patches.as_ptr().addr()) / size_of_val(patch);
        if patch.footprint.is_empty() {
            return;
        }
        visit.each_tile(&visit.lookahead(), |rows| {
            // SAFETY: the second tile is as large as the first.
            unsafe { on_grad.read(bins.rows(rows.clone()), task.tiles[1], [cols * pitch, pitch]) };
            for (slot, bin) in (rows.start * cols..rows.end * cols).enumerate() {
                // A bin with no taps has no derivative, whatever it is filled with.
                if patch.has_taps(bin / cols, bin % cols) {
                    // SAFETY: both tiles now hold this bin's channels.
                    let [slopes, grads] = task
                        .tiles
                        .map(|tile| unsafe { from_raw_parts(tile.add(slot * pitch), channels) });
                    let sum = sum_of(index, task.slab, if G::BY_BIN { bin } else { 0 });
                    let product = task.on_scratch.dot(slopes, grads).into_f64();
                    sum.store((f64::from_bits(sum.load(Relaxed)) + product).to_bits(), Relaxed);
                }
            }
        });
    })?;

    let (dims, mut values) = (output.dims(), try_collect((0..output.len()).map(|_| 0.0))?);
    for (index, patch) in patches.iter().enumerate() {
        let (bins, [rows, cols]) = (geometry.group(patch.owner.sheet.group).bins, patch.size);
        for bin in 0..each.min(rows * cols) {
            let element = geometry.element::<R>(
                &patch.owner,
                [bins.rows.start + bin / cols, bins.cols.start + bin % cols],
            );
            let flat = element.into_iter().zip(dims).fold(0, |flat, (i, size)| flat * size + i);
            values[flat] += (0..slabs)
                .map(|slab| f64::from_bits(sum_of(index, slab, bin).load(Relaxed)))
                .sum::<f64>();
        }
    }
    Ok(values)
}
