//! The scratch of one call, and the threads that work in it.

use std::cell::Cell;

use super::sampler::SampleCache;
use crate::cpu::memory::unpack::STAGING;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::{Region, Regions, with_scratch, with_shared};
use crate::cpu::simd::dispatch::Compute;
use crate::error::{Result, TryGrow};

/// The elements in each region of [`SharedScratch`] and [`ThreadScratch`].
#[derive(Clone, Copy, Default)]
pub(super) struct ScratchLengths {
    pub window: usize,
    /// One pixel of the window in whole vectors, which sizes `spill`.
    pub pixel: usize,
    pub weights: usize,
    pub sums: usize,
    pub chunk: usize,
    pub left: usize,
    pub result: usize,
}

impl ScratchLengths {
    /// Room for either of two steps that run one after the other.
    pub fn max(self, other: Self) -> Self {
        Self {
            window: self.window.max(other.window),
            pixel: self.pixel.max(other.pixel),
            weights: self.weights.max(other.weights),
            sums: self.sums.max(other.sums),
            chunk: self.chunk.max(other.chunk),
            left: self.left.max(other.left),
            result: self.result.max(other.result),
        }
    }
}

/// Scratch that all threads use. Each step of a call says which task may write what.
pub(super) struct SharedScratch<'a, R> {
    /// For each offset group, a channels-last copy of some pixels of the map, and a pixel of zeros.
    pub window: Region<'a, R>,
    /// The packed weights, or their gradient.
    pub weights: Region<'a, R>,
    /// The map's gradient, or the carried totals of the weights' gradient.
    pub sums: Region<'a, R>,
    /// What one parallel step of the backward pass hands to the next.
    pub chunk: Region<'a, R>,
}

/// One thread's scratch.
pub(super) struct ThreadScratch<'a, R> {
    pub samples: &'a SampleCache<R>,
    /// The left factor of a GEMM.
    pub left: Region<'a, R>,
    pub result: Region<'a, R>,
    /// Room for the four pixels of a sample that falls outside the window.
    pub spill: Region<'a, R>,
    pub staging: Region<'a, R>,
}

/// The threads of a call, each with its scratch.
pub(super) struct Team<'a, 'b, R> {
    context: &'a Context,
    threads: Vec<(&'a mut Regions<'b, R, 4>, SampleCache<R>)>,
}

impl<R: Compute> Team<'_, '_, R> {
    /// Runs `task` for each index below `tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, task: &(dyn Fn(&ThreadScratch<R>, usize) + Sync)) {
        let threads = tasks.min(self.threads.len());
        let threads = &mut self.threads[..threads];
        parallel::run(self.context, threads, tasks, |(regions, samples), index| {
            let [left, result, spill, staging] = **regions;
            task(&ThreadScratch { samples, left, result, spill, staging }, index);
        });
    }
}

/// Work that a convolution on the CPU did, for tests to compare with the size of the call.
#[derive(Clone, Copy, Debug)]
pub struct ConvWork {
    /// How often an offset was turned into four pixels and their weights.
    pub samples_located: usize,
    /// How often a pixel was missing from the channels-last copy of the map, and read by itself.
    pub pixels_spilled: usize,
}

thread_local! {
    static LAST_WORK: Cell<ConvWork> = const { Cell::new(ConvWork { samples_located: 0, pixels_spilled: 0 }) };
}

/// The work of this thread's latest convolution on the CPU.
pub fn last_conv_work() -> ConvWork {
    LAST_WORK.get()
}

/// Obtains all the scratch of a call, and only then does its work.
pub(super) fn with_team<R: Compute>(
    context: &Context,
    threads: usize,
    taps: usize,
    lengths: ScratchLengths,
    work: impl FnOnce(&mut Team<R>, &SharedScratch<R>),
) -> Result<()> {
    let ScratchLengths { window, pixel, weights, sums, chunk, left, result } = lengths;
    with_shared([window, weights, sums, chunk], |[window, weights, sums, chunk]| {
        let shared = SharedScratch { window, weights, sums, chunk };
        with_scratch(threads, [left, result, 4 * pixel, STAGING], |regions| {
            let mut threads = Vec::new();
            for regions in regions {
                threads.try_push((regions, SampleCache::new(taps)?))?;
            }
            let mut team = Team { context, threads };
            work(&mut team, &shared);
            let caches = team.threads.iter().map(|(_, cache)| cache);
            LAST_WORK.set(ConvWork {
                samples_located: caches.clone().map(|cache| cache.located.get()).sum(),
                pixels_spilled: caches.map(|cache| cache.spilled.get()).sum(),
            });
            Ok(())
        })
    })??
}
