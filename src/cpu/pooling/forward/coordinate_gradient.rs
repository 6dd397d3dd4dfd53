//! Gradients by boxes or offsets.
//!
//! They read the map as the forward pass does, so the forward engine brings each patch within reach, and
//! this sink runs the [kernel for slopes](crate::cpu::pooling::kernels::Slopes) on it.

use std::ops::Range;
use std::sync::Mutex;

use half::{bf16, f16};

use super::task::{Destination, Sink, Source, Sweep, Visit};
use crate::checker::{Backward, FEATURES, Output};
use crate::cpu::memory::block::{Block, BlockMut};
use crate::cpu::memory::prefetch::Lookahead;
use crate::cpu::memory::transfers::Transfers;
use crate::cpu::memory::window::Pitches;
use crate::cpu::pooling::direct::coordinate_gradient::try_compute;
use crate::cpu::pooling::kernels::{Slopes, Totals};
use crate::cpu::pooling::schedule;
use crate::cpu::pooling::table_budget::TableBudget;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::tasks::pieces;
use crate::cpu::simd::SLAB_BYTES;
use crate::cpu::simd::dispatch::{Compute, table};
use crate::dtype::{DType, Element, Real};
use crate::error::{Error, Result, try_collect};
use crate::geometry::patch::{Owner, Patch};
use crate::geometry::table::Order;
use crate::geometry::{Derivatives, Rect};

/// The gradient's rows for some boxes, row-major.
pub(crate) struct GradientRows<'a> {
    pub values: &'a mut [f64],
    pub first_roi: usize,
    /// Of the whole gradient.
    pub dims: [usize; 4],
}

impl GradientRows<'_> {
    /// Adds the totals of a patch with these bins: one for each if `G::BY_BIN`, or else one for all.
    #[inline(always)]
    pub fn add<G: Derivatives>(
        &mut self,
        geometry: &G,
        owner: &Owner,
        bins: &Rect,
        totals: &[Totals],
    ) {
        let [_, channels, rows, cols] = self.dims;
        for (bin, totals) in bins.places().zip(totals) {
            for (axis, totals) in totals.iter().enumerate() {
                for (variable, total) in totals[..if G::BY_BIN { 1 } else { 2 }].iter().enumerate()
                {
                    let [roi, channel, row, col] = geometry.element(owner, bin, axis, variable);
                    let plane = (roi - self.first_roi) * channels + channel;
                    self.values[(plane * rows + row) * cols + col] += total;
                }
            }
        }
    }
}

/// A gradient that has been computed but not yet stored, so that a later failure leaves its output
/// untouched.
pub(crate) struct CoordinateGradient<'a> {
    output: Output<'a>,
    /// Row-major.
    values: Vec<f64>,
}

impl<'a> CoordinateGradient<'a> {
    pub fn compute<R: Compute, G: Derivatives>(
        context: &Context,
        geometry: &G,
        call: &Backward,
        output: Output<'a>,
    ) -> Result<Self> {
        let dims = output.view().dims();
        let mut values = try_collect((0..output.view().len()).map(|_| 0.0))?;
        if try_compute::<R, G>(context, geometry, call, dims, &mut values)? {
            return Ok(Self { output, values });
        }
        let budget = TableBudget::new(geometry, call.list(FEATURES).iter(), call.grad_output());
        let mut rows = GradientRows { values: &mut values, first_roi: 0, dims };
        let mut done = 0;
        while done < geometry.num_rois() {
            let rois = budget.next_round::<R>(geometry, done)?;
            done = rois.end;
            add_round::<R, G>(context, geometry, call, rois, &mut rows)?;
        }
        Ok(Self { output, values })
    }

    pub fn store(self) {
        match self.output.view().dtype() {
            _ if self.values.is_empty() => {}
            DType::F64 => self.store_as::<f64, f64>(),
            DType::F32 => self.store_as::<f32, f32>(),
            DType::F16 => self.store_as::<f32, f16>(),
            DType::BF16 => self.store_as::<f32, bf16>(),
            other => unreachable!("no gradient is {other}"),
        }
    }

    fn store_as<R: Real, T: Element>(self) {
        let [_, channels, rows, cols] = self.output.view().dims();
        let accumulates = self.output.accumulates();
        for (entry, values) in self.values.chunks(channels * rows * cols).enumerate() {
            let block = BlockMut::of_output(self.output, entry);
            for (channel, values) in values.chunks(rows * cols).enumerate() {
                for ([row, col], &value) in Rect::of_size([rows, cols]).places().zip(values) {
                    let element = block.at_mut::<T>(channel, row, col);
                    let value = R::of(value);
                    // SAFETY: there is one value for each element of the output, which holds `T` on the
                    // CPU. All tasks have ended, and an output that is added to is initialised.
                    unsafe {
                        *element =
                            if accumulates { R::of(*element) + value } else { value }.round_to()
                    };
                }
            }
        }
    }
}

/// Adds the gradient of some boxes to `rows`, in one sweep over the maps.
fn add_round<R: Compute, G: Derivatives>(
    context: &Context,
    geometry: &G,
    call: &Backward,
    rois: Range<usize>,
    rows: &mut GradientRows,
) -> Result<()> {
    let describe = |index, table: &mut _| geometry.describe_slopes::<R>(rois.start + index, table);
    let tables = schedule::describe(context, rois.len(), Order::ByBin, &describe)?;
    let patches = schedule::sorted(&tables)?;
    let group_of = |patch: &Patch<R>| geometry.group(patch.owner.sheet.group);

    let channels = patches.first().map_or(0, |patch| group_of(patch).channels);
    let slabs = channels.div_ceil(SLAB_BYTES / size_of::<R>());
    let most_bins = patches.iter().map(|patch| patch.size[0] * patch.size[1]).max();
    let each = if G::BY_BIN { most_bins.unwrap_or(0).max(1) } else { 1 };
    let count = patches.len().checked_mul(slabs * each).ok_or_else(Error::out_of_memory)?;
    let mut totals = try_collect((0..count).map(|_| Totals::default()))?;
    let sink = SlopeTotals {
        patches: &patches,
        from_gradient: table::<R, dyn Transfers<R>>(context.isa, call.grad_output().dtype()),
        totals: try_collect(totals.chunks_mut(each).map(Mutex::new))?,
        slabs,
        by_bin: G::BY_BIN,
    };
    Sweep::new(context, call.list(FEATURES), call.grad_output(), geometry.fill(), &sink)
        .run(geometry, &patches)?;

    for (patch, totals) in patches.iter().zip(totals.chunks_mut((slabs * each).max(1))) {
        let (first, others) = totals.split_at_mut(each);
        for other in others.chunks(each) {
            let sums = first.as_flattened_mut().as_flattened_mut().iter_mut();
            sums.zip(other.as_flattened().as_flattened()).for_each(|(sum, term)| *sum += term);
        }
        rows.add(geometry, &patch.owner, &group_of(patch).bins, first);
    }
    Ok(())
}

/// Each slab of each patch has totals of its own, which are added up afterwards in a fixed order.
struct SlopeTotals<'a, R: 'static> {
    patches: &'a [Patch<'a, R>],
    from_gradient: &'static dyn Transfers<R>,
    /// For each `[patch][slab]`. Only one task takes each.
    totals: Vec<Mutex<&'a mut [Totals]>>,
    slabs: usize,
    by_bin: bool,
}

impl<R: Compute> Sink<R> for SlopeTotals<'_, R> {
    fn destination(&self) -> Option<Destination<'_, R>> {
        None
    }

    unsafe fn take(&self, visit: &Visit<R>) {
        let Visit { task, patch, source, .. } = *visit;
        if patch.footprint.is_empty() {
            return;
        }
        let index =
            (std::ptr::from_ref(patch).addr() - self.patches.as_ptr().addr()) / size_of_val(patch);
        let mut totals =
            self.totals[index * self.slabs + task.slab].lock().expect("it has one user");
        let gradient = task.share_of(Block::of(task.sweep.pooled, patch.owner.roi));
        let [channels, rows, cols] = gradient.shape;
        let map_size = [task.map.shape[1], task.map.shape[2]];
        let Source::Packed(window) = source else {
            let job = Slopes {
                patch,
                rows: 0..rows,
                window: task.map.window(),
                map_size,
                gradient,
                lookahead: &Lookahead::default(),
            };
            // SAFETY: the kernel is for the map's dtype, which the gradient's goes with.
            return unsafe { task.sweep.on_map.slopes_scalar(&job, self.by_bin, &mut totals) };
        };
        let pitch = task.plan.slabs.width;
        let lookahead = visit.lookahead();
        for rows in pieces(0..rows, task.plan.tile_rows) {
            let tile = task.tile.span(0, rows.len() * cols * pitch);
            let totals = &mut totals[if self.by_bin { rows.start * cols } else { 0 }..];
            let strides = [1, cols * pitch, pitch].map(|stride| stride as isize);
            let packed =
                BlockMut::in_scratch(tile, [channels, rows.len(), cols], strides).read_only();
            let job = Slopes {
                patch,
                rows: rows.clone(),
                window,
                map_size,
                gradient: packed,
                lookahead: &lookahead,
            };
            // SAFETY: the block is in the output's gradient, and this thread's tile has room for its rows.
            // The window holds the footprint, and both are scratch with adjacent channels.
            unsafe {
                self.from_gradient.pack(gradient.rows(rows), tile, Pitches::dense(cols, pitch));
                task.sweep.on_scratch.slopes(&job, self.by_bin, totals);
            }
        }
    }
}
