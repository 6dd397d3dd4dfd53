//! A CUDA device as a target, through the real driver or the stand-in in tests/cuda/stand_in.

use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUcontext, CUstream};
use roikit::testing::Tuning;
use roikit::{Device, Options, Result};

use super::{Body, Buffer, Buffers, Target};

/// How a host makes its call. In each, the memory is on `cuda:0`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gpu {
    /// On the default stream, from a thread with no context.
    Bare,
    /// On a stream of the host's own context, which is current.
    OwnContext,
    /// On such a stream, from a thread with no context.
    StreamOnly,
    /// On the default stream, while the last device is current.
    Elsewhere,
    /// Captured into a graph, which is then launched. The context must have had a call before.
    Captured,
}

/// Keeps a context current until it is dropped.
pub struct Current;

impl Current {
    pub fn primary(ordinal: i32) -> Self {
        result::init().unwrap();
        // SAFETY: the device is valid, as `device::get` returns it.
        Self::push(
            unsafe { result::primary_ctx::retain(result::device::get(ordinal).unwrap()) }.unwrap(),
        )
    }

    fn own() -> Self {
        static OWN: OnceLock<usize> = OnceLock::new();
        let create = || {
            result::init().unwrap();
            let mut context = null_mut();
            // SAFETY: the driver is initialised.
            unsafe { sys::cuCtxCreate_v2(&mut context, 0, 0) }.result().unwrap();
            drop(Self);
            context as usize
        };
        Self::push(*OWN.get_or_init(create) as CUcontext)
    }

    fn push(context: CUcontext) -> Self {
        // SAFETY: the context is alive, as the tests never destroy one.
        unsafe { sys::cuCtxPushCurrent_v2(context) }.result().unwrap();
        Self
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the thread's context stack is not empty, as each `Current` stands for one push.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// Memory of the current context, which must be current at the drop too.
pub struct Memory(u64);

impl Memory {
    pub fn new(bytes: usize) -> Self {
        // SAFETY: the memory is uninitialised, and each test writes it before reading it.
        Self(unsafe { result::malloc_sync(bytes) }.unwrap())
    }

    pub fn of<T>(values: &[T], stream: CUstream) -> Self {
        let memory = Self::new(size_of_val(values));
        memory.write(0, values, stream);
        memory
    }

    pub fn address<T>(&self) -> *mut T {
        self.0 as _
    }

    pub fn write<T>(&self, first: usize, values: &[T], stream: CUstream) {
        // SAFETY: the driver checks the range, and `values` outlives the wait.
        unsafe {
            result::memcpy_htod_async(self.0 + (first * size_of::<T>()) as u64, values, stream)
                .unwrap();
            result::stream::synchronize(stream).unwrap();
        }
    }

    /// Waits for `stream`, and for no other.
    pub fn read<T>(&self, first: usize, values: &mut [T], stream: CUstream) {
        // SAFETY: the driver checks the range, and `values` stays borrowed until the copy has
        // ended.
        unsafe {
            result::memcpy_dtoh_async(values, self.0 + (first * size_of::<T>()) as u64, stream)
                .unwrap();
            result::stream::synchronize(stream).unwrap();
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the address, and only this frees it. The error after a device
        // fault is ignored, as the test has failed already.
        let _ = unsafe { result::free_sync(self.0) };
    }
}

pub fn new_stream() -> CUstream {
    result::stream::create(StreamKind::NonBlocking).unwrap()
}

/// Captures what `call` queues, checks that none of it has run, and launches it.
fn through_graph(
    stream: CUstream,
    call: impl FnOnce() -> Result<()>,
    check: impl FnOnce(),
) -> Result<()> {
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    let mut runnable = null_mut();
    // SAFETY: the stream is alive, and its context is current.
    unsafe {
        result::stream::begin_capture(stream, mode).unwrap();
        let outcome = call();
        let graph = result::stream::end_capture(stream).unwrap();
        check();
        sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result().unwrap();
        result::graph::launch(runnable, stream).unwrap();
        outcome
    }
}

impl Gpu {
    pub const ALL: [Self; 5] =
        [Self::Bare, Self::OwnContext, Self::StreamOnly, Self::Elsewhere, Self::Captured];

    fn uses_default_stream(self) -> bool {
        matches!(self, Self::Bare | Self::Elsewhere)
    }

    fn home(self) -> Current {
        if self.uses_default_stream() { Current::primary(0) } else { Current::own() }
    }

    fn stream(self) -> CUstream {
        thread_local!(static OWN: CUstream = new_stream());
        if self.uses_default_stream() { null_mut() } else { OWN.with(|stream| *stream) }
    }

    /// What is current during the call.
    fn caller(self) -> Option<Current> {
        match self {
            Self::Bare | Self::StreamOnly => None,
            Self::Elsewhere => Some(Current::primary(result::device::get_count().unwrap() - 1)),
            Self::OwnContext | Self::Captured => Some(self.home()),
        }
    }
}

/// [`Gpu::Bare`], with one thing about the call changed.
#[derive(Clone, Copy, Debug)]
pub enum Altered {
    /// Lends this many bytes less than is asked for.
    ShortBy(usize),
    AllowingTf32,
    /// Lends this many bytes unasked, and checks whether the call writes to them.
    Lending {
        bytes: usize,
        is_used: bool,
    },
}

impl Target for Altered {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        match *self {
            Self::ShortBy(bytes) => {
                buffers.workspace = buffers.workspace.saturating_sub(bytes);
                Gpu::Bare.run(buffers, body)
            }
            Self::Lending { bytes, is_used } => {
                let _home = Gpu::Bare.home();
                let mut values = vec![0xff_u8; bytes];
                let lent = Memory::of(&values, null_mut());
                let outcome = Gpu::Bare.run(buffers, &|inputs, outputs, options| {
                    // SAFETY: the memory outlives the wait below, and is this call's alone.
                    body(inputs, outputs, &unsafe { options.workspace(lent.address(), bytes) })
                });
                lent.read(0, &mut values, null_mut());
                assert_eq!(values.iter().any(|&byte| byte != 0xff), is_used, "{self:?}");
                outcome
            }
            Self::AllowingTf32 => Gpu::Bare.run(buffers, &|inputs, outputs, options| {
                body(inputs, outputs, &options.allow_tf32(true))
            }),
        }
    }
}

impl Target for Gpu {
    fn is_gpu(&self) -> bool {
        true
    }

    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let Buffers { ref mut inputs, ref mut outputs, workspace } = *buffers;
        let home = self.home();
        let device = Device::Cuda(0);
        let stream = self.stream();
        let upload = |buffers: &mut [Buffer]| -> Vec<_> {
            buffers.iter_mut().map(|buffer| Memory::of(buffer.bytes_mut(), stream)).collect()
        };
        let from = upload(inputs);
        let to = upload(outputs);
        // All NaN, and at the address that wastes the most on alignment.
        let lent = Memory::of(&vec![0xff_u8; 1 + workspace], stream);
        let start = lent.address::<u8>().wrapping_add(1).cast();
        // In a context of the host's own, even small cases are cut into chunks.
        let scratch_limit = (!self.uses_default_stream()).then_some(30_000);
        let options = Options::default().tuning(Tuning { scratch_limit, ..Tuning::default() });
        drop(home);

        let caller = self.caller();
        let before = result::ctx::get_current().unwrap();
        // SAFETY: the copies outlive the wait below, and the stream is never destroyed.
        let call = || unsafe {
            let inputs =
                inputs.iter().zip(&from).map(|(buffer, at)| buffer.input(at.address(), device));
            let outputs =
                outputs.iter().zip(&to).map(|(buffer, at)| buffer.output(at.address(), device));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            body(
                &inputs,
                outputs.collect::<Result<_>>()?,
                &options.stream(stream.cast()).workspace(start, workspace),
            )
        };
        let untouched = || {
            let mut now = outputs[0].clone();
            let mut then = outputs[0].clone();
            to[0].read(0, now.bytes_mut(), stream);
            assert!(now.bytes_mut() == then.bytes_mut(), "work escaped the capture");
        };
        let outcome =
            if *self == Self::Captured { through_graph(stream, call, untouched) } else { call() };
        assert_eq!(result::ctx::get_current().unwrap(), before, "the thread's context has changed");
        drop(caller);

        let _home = self.home();
        for (buffer, memory) in outputs.iter_mut().zip(&to) {
            memory.read(0, buffer.bytes_mut(), stream);
        }
        drop((from, to, lent));
        outcome
    }
}
