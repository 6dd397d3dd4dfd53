//! The forward engine: sweeps the maps, and stores each patch's sums to the output.

use super::call::Call;
use super::kernel::{Compute, Kernels, Lines, Lookahead};
use super::plan::{self, pieces};

use super::sweep::{Sweep, Task, Visit};
use super::view::{Store, Tile, at_least};
use crate::dtype::DType;
use crate::error::Result;
use crate::geometry::Pooling;
use crate::geometry::table::{Kind, Order};
use crate::options::{Options, Strategy};
use crate::tensor::{Tensor, TensorMut};

/// Pools `maps` into `output`, whose shapes and dtypes the caller has checked against `geometry`.
pub(crate) fn gather(
    geometry: &impl Pooling,
    maps: &[Tensor],
    output: &TensorMut,
    options: &Options,
) -> Result<()> {
    let call = &Call::new(options)?;
    match output.view().dtype() {
        DType::F64 => run::<f64>(call, geometry, maps, output),
        _ => run::<f32>(call, geometry, maps, output),
    }
}

fn run<R: Compute>(
    call: &Call,
    geometry: &impl Pooling,
    maps: &[Tensor],
    output: &TensorMut,
) -> Result<()> {
    let describe = |roi, table: &mut _| geometry.describe::<R>(roi, table);
    let tables = plan::describe(call, geometry.num_rois(), Order::ByBin, &describe)?;
    let pooled = output.view();
    let traffic =
        maps.iter().chain([pooled]).map(Tensor::size_in_bytes).fold(0, usize::saturating_add);
    let writer = Writer {
        kernels: R::kernels(call.isa, pooled.dtype()),
        store: call.store(output, traffic),
        holds_sums: pooled.dtype() == R::DTYPE,
    };
    let sweep = Sweep { call, maps, pooled, fixed_slabs: false, store: Some(writer.store) };
    // SAFETY: each visit has its own part of the output.
    sweep.run(geometry, &plan::sorted(&tables)?, &|visit| unsafe { writer.write(visit) })
}

struct Writer<R: 'static> {
    kernels: &'static dyn Kernels<R>,
    store: Store,
    /// Whether the output's dtype is `R`.
    holds_sums: bool,
}

impl<R: Compute> Writer<R> {
    /// # Safety
    /// The visit's bins are writable, and no other thread uses them.
    unsafe fn write(&self, visit: &Visit<R>) {
        let Visit { task, patch, bins, .. } = *visit;
        // SAFETY: the caller's promise.
        unsafe {
            if patch.footprint.is_empty() && task.fill == R::ZERO {
                self.kernels.zero(bins, self.store);
            } else if task.sheet.strategy == Strategy::Lines && !patch.footprint.is_empty() {
                self.write_lines(visit);
            } else {
                self.write_tiles(visit);
            }
        }
    }

    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn write_tiles(&self, visit @ &Visit { task, patch, bins, channels, .. }: &Visit<R>) {
        let ([count, rows, _], [_, down, along]) = (bins.shape, bins.strides);
        let aligned = bins.is_aligned();
        // Short runs that share their lines with other slabs are not streamed, but prefetched.
        let short_runs = bins.steps_by(0, 1) && !bins.is_interleaved() && !aligned;
        let store =
            if self.store == Store::Stream && short_runs { Store::Write } else { self.store };
        let lookahead =
            &if store == Store::Stream { Lookahead::default() } else { visit.lookahead() };
        // Where the output is laid out like a tile, sums go to it straight from the registers.
        let is_tile = self.holds_sums
            && bins.steps_by(0, 1)
            && channels == count
            && !matches!(patch.kind, Kind::Points(_));
        // SAFETY: the caller's promise.
        unsafe {
            if is_tile && (store == Store::Write || store == Store::Stream && aligned) {
                let tile = Tile {
                    data: bins.data.cast(),
                    rows: 0..rows,
                    channels,
                    pitches: [down, along],
                };
                return visit.sum_into(tile, store == Store::Stream, lookahead);
            }
            let from = (task.tiles[0].cast_const(), task.sheet.slabs.width);
            visit.each_tile(lookahead, |rows| {
                self.kernels.write(from, bins.rows(rows), store, task.staging)
            });
        }
    }

    /// # Safety
    /// As for [`write`](Self::write). The sheet was planned for lines.
    unsafe fn write_lines(&self, &Visit { task, patch, bins, channels, .. }: &Visit<R>) {
        let Task { map, on_map, fill, window: scratch, tiles: [tile, _], .. } = *task;
        let (window, lanes) = (map.window(), on_map.lanes());
        let cols = at_least(&patch.footprint.cols, lanes.div_ceil(channels), map.shape[2]);
        for rows in pieces(0..bins.shape[1], lanes) {
            let job = Lines {
                patch,
                window,
                rows: rows.clone(),
                cols: cols.clone(),
                channels,
                tile,
                scratch,
            };
            // SAFETY: the caller's promise.
            unsafe {
                on_map.gather_lines(&job, fill);
                bins.rows(rows).as_lanes(lanes, |block, offset, pitch| {
                    self.kernels.write((tile.add(offset), pitch), block, self.store, task.staging);
                });
            }
        }
    }
}
