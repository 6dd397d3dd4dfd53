//! What holds for the whole of one call: its instruction set, threads and limits.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::kernel::has_isa;
use super::pool;
use super::team::Team;
use super::view::Store;
use crate::error::{Result, fail};
use crate::geometry::Rect;
use crate::options::{Isa, Options, Strategy, Tuning};
use crate::tensor::TensorMut;

/// The most that a window of the map may take. With the smaller regions beside it, a thread stays
/// under 64 MB.
const WINDOW_BYTES: usize = 24 << 20;
/// The most that a tile of bins takes, unless one row of them is larger: half of a small L2.
const TILE_BYTES: usize = 256 << 10;
/// Cycles of work that pay for waking one more thread, which takes some tens of microseconds.
const CYCLES_PER_THREAD: f64 = 200e3;
/// A call that moves more than this pushes its own output out of the last-level cache.
const STREAM_FROM_TRAFFIC: usize = 24 << 20;
/// A smaller output is left in the cache for whoever reads it next.
const STREAM_FROM_OUTPUT: usize = 4 << 20;

/// The instruction set for calls that name none.
pub(crate) fn default_isa() -> Result<Isa> {
    // An index into `Isa::ALL`, once known. Not a `OnceLock`, which a fork could leave locked.
    static CHOSEN: AtomicUsize = AtomicUsize::new(usize::MAX);
    if let Some(&isa) = Isa::ALL.get(CHOSEN.load(Relaxed)) {
        return Ok(isa);
    }
    let name = std::env::var_os("ROIKIT_ISA").filter(|name| !name.is_empty());
    let wanted = |isa: &Isa| name.as_ref().map_or(has_isa(*isa), |name| name == isa.name());
    let Some(index) = Isa::ALL.iter().position(wanted) else {
        let name = name.unwrap_or_default();
        fail!(InvalidArgument, "ROIKIT_ISA: is {name:?}, expected avx512, avx2 or portable");
    };
    let isa = available("ROIKIT_ISA", Isa::ALL[index])?;
    CHOSEN.store(index, Relaxed);
    Ok(isa)
}

fn available(name: &str, isa: Isa) -> Result<Isa> {
    if !has_isa(isa) {
        fail!(Unsupported, "{name}: is {isa}, which this CPU lacks");
    }
    Ok(isa)
}

pub(super) struct Call {
    pub isa: Isa,
    thread_limit: usize,
    pub team: Option<Team>,
    pub tuning: Tuning,
}

impl Call {
    pub fn new(options: &Options) -> Result<Self> {
        let isa = options.isa.map_or_else(default_isa, |isa| available("isa", isa))?;
        let thread_limit = pool::limit(options.num_threads);
        let team = options.parallel.map(|parallel| Team { parallel, size: thread_limit });
        Ok(Self { isa, thread_limit, team, tuning: options.tuning })
    }

    /// The threads that this much work is worth.
    pub fn threads(&self, cycles: f64) -> usize {
        if self.tuning.always_parallel {
            return self.thread_limit;
        }
        ((cycles / CYCLES_PER_THREAD) as usize).clamp(1, self.thread_limit)
    }

    /// The most elements of `R` in a window.
    pub fn window_limit<R>(&self) -> usize {
        self.tuning.scratch_limit.unwrap_or(WINDOW_BYTES) / size_of::<R>()
    }

    /// How many rows of `bins`, of `pitch` elements each, go in one tile.
    pub fn tile_rows<R>(&self, bins: &Rect, pitch: usize) -> usize {
        let limit = self.tuning.scratch_limit.unwrap_or(TILE_BYTES) / size_of::<R>();
        (limit / (bins.cols.len() * pitch).max(1)).min(bins.rows.len()).max(1)
    }

    /// How to store to `output` in a call that reads or writes `traffic` bytes in all.
    pub fn store(&self, output: &TensorMut, traffic: usize) -> Store {
        let large =
            traffic >= STREAM_FROM_TRAFFIC && output.view().size_in_bytes() >= STREAM_FROM_OUTPUT;
        if output.accumulates() {
            Store::Add
        } else if large || self.tuning.always_stream {
            Store::Stream
        } else {
            Store::Write
        }
    }

    /// Notes how the call runs, for tests to see.
    pub fn record(&self, threads: usize, strategies: impl Iterator<Item = Strategy>) {
        let strategies = strategies.fold(0, |all, strategy| all | 1 << strategy as u32);
        LAST.set(Dispatch { isa: self.isa, threads, strategies });
    }
}

/// How a CPU call ran.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    /// The instruction set.
    pub isa: Isa,
    /// The threads that the work was split for.
    pub threads: usize,
    strategies: u32,
}

impl Dispatch {
    /// Whether any part of the call took this strategy.
    pub fn used(&self, strategy: Strategy) -> bool {
        self.strategies & 1 << strategy as u32 != 0
    }
}

thread_local! {
    static LAST: Cell<Dispatch> = const { Cell::new(Dispatch { isa: Isa::Portable, threads: 0, strategies: 0 }) };
}

/// How this thread's latest CPU call ran.
pub fn last_dispatch() -> Dispatch {
    LAST.get()
}
