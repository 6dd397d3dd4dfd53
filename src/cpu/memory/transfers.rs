//! The table of kernels that move data between the caller's tensors and scratch.

use super::block::{Block, BlockMut};
use super::non_temporal::{Backlog, Store};
use super::pack::pack;
use super::unpack::{Staging, unpack, zero};
use super::window::{Pitches, Pixels};
use crate::cpu::simd::Simd;
use crate::cpu::simd::dispatch::{Instance, KernelTable, entries};
use crate::dtype::Element;

/// For one instruction set, and tensors of one dtype. Each method's safety rules are those of the
/// function of its name.
#[allow(clippy::missing_safety_doc)]
pub(crate) trait Transfers<R>: Sync {
    unsafe fn pack(&self, block: Block, to: *mut R, pitches: Pitches);
    unsafe fn unpack(&self, from: Pixels<R>, block: BlockMut, store: Store, staging: Staging<R>);
    unsafe fn finish(&self, backlog: &Backlog);
    unsafe fn zero(&self, block: BlockMut, store: Store);
}

impl<R: 'static> KernelTable<R> for dyn Transfers<R> {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, T>::new(simd)
    }
}

impl<S: Simd, T: Element> Transfers<S::R> for Instance<S, T> {
    entries! { s.run;
        pack(block: Block, to: *mut S::R, pitches: Pitches) => pack::<S, T>(s, block, to, pitches);
        unpack(from: Pixels<S::R>, block: BlockMut, store: Store, staging: Staging<S::R>)
            if T::DTYPE.is_float() => unpack::<S, T>(s, from, block, store, staging);
        finish(backlog: &Backlog) => backlog.finish(s);
        zero(block: BlockMut, store: Store) if T::DTYPE.is_float() => zero::<S, T>(s, block, store);
    }
}
