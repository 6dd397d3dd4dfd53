//! What holds for the whole of one call: its instruction set and its threads.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::scratch::{prepare_caches, release_scratch};
use super::thread_count::thread_limit;
use crate::checker::Checked;
use crate::cpu::simd::dispatch::has_isa;
use crate::error::{ErrorKind, Result, fail};
use crate::options::{Isa, Options, Strategy, Tuning};
use crate::tensor::Device;

/// Cycles of work that pay for waking one more thread, which takes some tens of microseconds.
pub(crate) const CYCLES_PER_THREAD: f64 = 200e3;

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
        fail!(InvalidArgument, "ROIKIT_ISA: is {name:?}, expected avx512, avx2, neon or portable");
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

pub(crate) struct Context {
    pub isa: Isa,
    pub options: Options,
    pub tuning: Tuning,
}

impl Context {
    /// Runs an engine. Each thread needs scratch of its own, so one that runs out of memory, which
    /// it does before it writes anything, is tried again on half as many.
    pub fn run<T>(call: &Checked, engine: impl Fn(&Self) -> Result<T>) -> Result<T> {
        assert_eq!(call.device(), Device::Cpu);
        prepare_caches()?;
        let options = call.options();
        let isa = options.isa.map_or_else(default_isa, |isa| available("isa", isa))?;
        let mut context = Self { isa, options: *options, tuning: options.tuning };
        loop {
            match engine(&context) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory && context.thread_limit() > 1 =>
                {
                    release_scratch();
                    context.options.num_threads = context.thread_limit() / 2;
                }
                result => return result,
            }
        }
    }

    pub fn thread_limit(&self) -> usize {
        thread_limit(self.options.num_threads)
    }

    /// The threads that this much work is worth.
    pub fn threads(&self, cycles: f64) -> usize {
        match (cycles / CYCLES_PER_THREAD) as usize {
            _ if self.tuning.always_parallel => self.thread_limit(),
            0 | 1 => 1,
            worth => worth.min(self.thread_limit()),
        }
    }

    /// Notes how the call runs, for tests to see. `isa` is what the table of kernels says of itself.
    pub fn record(&self, isa: Isa, threads: usize, strategies: impl Iterator<Item = Strategy>) {
        let strategies = strategies.fold(0, |all, strategy| all | 1 << strategy as u32);
        LAST.set(Dispatch { isa, threads, strategies });
    }
}

/// How a CPU call ran.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    /// The instruction set of the kernels that ran.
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
