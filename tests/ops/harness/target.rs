//! Where a call runs.

use std::fmt::Debug;

use roikit::testing::{Strategy, Tuning, last_dispatch};
use roikit::{DType, Device, Isa, Options, Result, Tensor, TensorMut};

use super::gpu::Gpu;
use super::{Array, Buffer};

/// One direction of an operator, from its inputs to its outputs.
pub type Body<'a> = &'a (dyn Fn(&[Tensor], Vec<TensorMut>, &Options) -> Result<()> + Sync);

/// The memory of one call.
pub struct Buffers {
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
    /// The bytes of workspace that the call needs on a GPU.
    pub workspace: usize,
}

impl Buffers {
    /// Panics if the call has written outside an output.
    pub fn into_outputs(self, context: &dyn Debug) -> Vec<Array> {
        self.outputs.into_iter().map(|output| output.into_array(context)).collect()
    }
}

/// A device, and one way of running on it.
pub trait Target: Debug {
    /// Runs `body` on views of the buffers. A device with its own memory copies all of them there,
    /// and afterwards, even on an error, copies the outputs back.
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()>;

    fn forces_strategy(&self) -> bool {
        false
    }

    fn is_gpu(&self) -> bool {
        false
    }
}

fn on_gpu() -> bool {
    std::env::var_os("ROIKIT_TEST_GPU").is_some()
}

/// The device of [`targets`], with nothing forced.
pub fn plain_target() -> Box<dyn Target> {
    if on_gpu() { Box::new(Gpu::Bare) } else { Box::new(Cpu::default()) }
}

/// Every target that this machine's CPU has or, with `ROIKIT_TEST_GPU` set, its GPU.
pub fn targets() -> Vec<Box<dyn Target>> {
    if on_gpu() {
        return vec![Box::new(Gpu::Bare), Box::new(Gpu::OwnContext)];
    }
    Cpu::all().into_iter().map(|cpu| Box::new(cpu) as _).collect()
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu {
    pub isa: Option<Isa>,
    pub threads: usize,
    pub tuning: Tuning,
}

impl Cpu {
    /// Bytes of scratch that split even the smallest case.
    pub const TIGHT: usize = 300;

    /// Each available ISA with each strategy and the engine's own choice, whole and split up.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for &isa in Isa::ALL.iter().filter(|isa| isa.is_available()) {
            for strategy in Strategy::ALL.iter().copied().map(Some).chain([None]) {
                for (threads, scratch_limit, always_stream) in
                    [(1, None, true), (3, Some(Self::TIGHT), false), (2, Some(6000), true)]
                {
                    // Rows are never split to fit: they would only give way to another strategy.
                    let scratch_limit = scratch_limit.filter(|_| strategy != Some(Strategy::Rows));
                    let tuning =
                        Tuning { strategy, always_parallel: true, scratch_limit, always_stream };
                    all.push(Self { isa: Some(isa), threads, tuning });
                }
            }
        }
        all
    }

    /// The engine's own choices, spread over this many threads however small the call.
    pub fn parallel(threads: usize) -> Self {
        Self { isa: None, threads, tuning: Tuning { always_parallel: true, ..Tuning::default() } }
    }

    pub fn options(&self) -> Options {
        let options = Options::default().num_threads(self.threads).tuning(self.tuning);
        self.isa.map_or(options, |isa| options.isa(isa))
    }

    /// Whether this thread's latest call ran with the ISA and the strategy asked for.
    pub fn was_obeyed(&self, dtype: DType) -> bool {
        let dispatch = last_dispatch();
        let expected = match (self.isa, dtype) {
            (Some(Isa::Avx512), DType::F64) => Some(Isa::Avx2),
            (isa, _) => isa,
        };
        expected.is_none_or(|isa| isa == dispatch.isa)
            && self.tuning.strategy.is_none_or(|strategy| dispatch.used(strategy))
    }
}

impl Target for Cpu {
    fn forces_strategy(&self) -> bool {
        self.tuning.strategy.is_some()
    }

    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let inputs = buffers.inputs.iter_mut().map(|buffer| {
            let storage = buffer.bytes_mut().as_mut_ptr();
            // SAFETY: the buffer's own storage, borrowed until `body` returns.
            unsafe { buffer.input(storage, Device::Cpu) }
        });
        let outputs = buffers.outputs.iter_mut().map(|buffer| {
            let storage = buffer.bytes_mut().as_mut_ptr();
            // SAFETY: the buffer's own storage, borrowed exclusively until `body` returns.
            unsafe { buffer.output(storage, Device::Cpu) }
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        body(&inputs, outputs.collect::<Result<_>>()?, &self.options())
    }
}
