//! Tensors next to pages that fault when they are touched.

use std::ptr::null_mut;

use roikit::{Device, Result};

use super::buffer::CANARY;
use super::{Body, Buffer, Buffers, Cpu, Target};

/// The end of each tensor that meets a guard page.
#[derive(Clone, Copy, Debug)]
pub enum Edge {
    Start,
    End,
}

/// A copy of a buffer's span between two guard pages. An input's copy is read-only, and an
/// output's is copied back when this is dropped.
pub struct Fenced<'a> {
    pub buffer: &'a mut Buffer,
    is_output: bool,
    mapping: *mut [u8],
    copy: *mut u8,
}

impl<'a> Fenced<'a> {
    pub fn all(buffers: &'a mut [Buffer], edge: Edge, is_output: bool) -> Vec<Self> {
        buffers.iter_mut().map(|buffer| Self::new(buffer, edge, is_output)).collect()
    }

    fn new(buffer: &'a mut Buffer, edge: Edge, is_output: bool) -> Self {
        use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};
        let span = buffer.span();
        // SAFETY: the mapping is new, and the copy lies in its inner pages.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let room = span.len().next_multiple_of(page);
            let len = room + 2 * page;
            let start = libc::mmap(null_mut(), len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            assert_ne!(start, MAP_FAILED);
            let inner = start.cast::<u8>().add(page);
            let protect =
                |access| assert!(room == 0 || libc::mprotect(inner.cast(), room, access) == 0);
            protect(PROT_READ | PROT_WRITE);
            let copy = match edge {
                Edge::Start => inner,
                Edge::End => inner.add(room - span.len()),
            };
            inner.write_bytes(CANARY, room);
            copy.copy_from(buffer.bytes_mut()[span.clone()].as_ptr(), span.len());
            if !is_output {
                protect(PROT_READ);
            }
            let mapping = std::ptr::slice_from_raw_parts_mut(start.cast(), len);
            Self { buffer, is_output, mapping, copy }
        }
    }

    /// Where the buffer's storage would begin. Only its span is there.
    pub fn storage(&self) -> *mut u8 {
        self.copy.wrapping_sub(self.buffer.span().start)
    }
}

impl Drop for Fenced<'_> {
    fn drop(&mut self) {
        let span = self.buffer.span();
        // SAFETY: `new` made the mapping and the copy in it, and the call on them has ended.
        unsafe {
            if self.is_output {
                self.copy.copy_to(self.buffer.bytes_mut()[span.clone()].as_mut_ptr(), span.len());
            }
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let inner = self.mapping.cast::<u8>().add(page);
            let room = self.mapping.len() - 2 * page;
            let (before, rest) = std::slice::from_raw_parts(inner, room)
                .split_at(self.copy.offset_from_unsigned(inner));
            let untouched = before.iter().chain(&rest[span.len()..]).all(|&byte| byte == CANARY);
            libc::munmap(self.mapping.cast(), self.mapping.len());
            assert!(untouched || std::thread::panicking(), "a write beside a tensor");
        }
    }
}

/// A CPU target whose tensors are all [`Fenced`].
#[derive(Clone, Copy, Debug)]
pub struct Guarded {
    pub cpu: Cpu,
    pub edge: Edge,
}

impl Target for Guarded {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let from = Fenced::all(&mut buffers.inputs, self.edge, false);
        let to = Fenced::all(&mut buffers.outputs, self.edge, true);
        // SAFETY: each copy holds all the elements of its buffer until `body` returns.
        let inputs = from.iter().map(|f| unsafe { f.buffer.input(f.storage(), Device::Cpu) });
        // SAFETY: each copy holds all the elements of its buffer until `body` returns, and only
        // this view refers to it.
        let outputs = to.iter().map(|f| unsafe { f.buffer.output(f.storage(), Device::Cpu) });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        body(&inputs, outputs.collect::<Result<_>>()?, &self.cpu.options())
    }
}
