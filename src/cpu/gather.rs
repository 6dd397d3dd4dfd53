//! The forward engine: sweeps the maps, and stores each patch's sums to the output.

use super::call::Call;
use super::kernel::{Compute, Kernels, Lines};
use super::plan::{self, pieces};
use super::simd::LINE;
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
    let sweep = Sweep { call, maps, pooled, fixed_slabs: false };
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
            } else if let Some((tile, stream)) = self.direct(visit) {
                visit.sum_into(tile, stream);
            } else {
                let from = (task.tiles[0].cast_const(), task.sheet.slabs.width);
                visit.each_tile(|rows| {
                    self.kernels.write(from, bins.rows(rows), self.store, task.staging)
                });
            }
        }
    }

    /// The output itself as a tile, where sums can go to it straight from the registers, and
    /// whether to stream them.
    fn direct(&self, &Visit { patch, bins, channels, .. }: &Visit<R>) -> Option<(Tile<R>, bool)> {
        let [_, down, along] = bins.strides;
        let steps = (down | along | channels as isize).unsigned_abs() * size_of::<R>();
        let stream = self.store == Store::Stream && (bins.data.addr() | steps).is_multiple_of(LINE);
        let fits = self.holds_sums && bins.steps_by(0, 1) && channels == bins.shape[0];
        let stored_once = !matches!(patch.kind, Kind::Points(_));
        let tile = Tile {
            data: bins.data.cast(),
            rows: 0..bins.shape[1],
            channels,
            pitches: [down, along],
        };
        (fits && stored_once && (stream || self.store == Store::Write)).then_some((tile, stream))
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
