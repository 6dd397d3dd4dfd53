//! Where the taps sample the map, for a tile of output pixels.

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Range;

use super::kernels::{ConvKernels, MAX_TILE, Samples, TapPlace, TileOrigins};
use super::matrix::Matrix;
use super::pixel_matrix::PixelMatrix;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::dispatch::Compute;
use crate::dtype::Real;
use crate::error::{Result, try_collect};
use crate::geometry::convolution::{DeformConv, SampleUse};

/// Taps that are remembered, for the next group of channels that has the same offsets.
pub(super) const CACHED_TAPS: usize = 9;

/// A thread's room for a tile's origins and samples. It is too large for a caller's stack.
pub(super) struct SampleCache<R> {
    /// One element, in a `Vec` because a `Box` cannot report a failed allocation.
    origins: RefCell<Vec<TileOrigins>>,
    slots: RefCell<Vec<Samples<R>>>,
    /// The samples that this thread has located.
    pub located: Cell<usize>,
    /// The pixels that it has read from outside the window.
    pub spilled: Cell<usize>,
}

impl<R: Real> SampleCache<R> {
    pub fn new(taps: usize) -> Result<Self> {
        Ok(Self {
            origins: try_collect(std::iter::once_with(|| TileOrigins::EMPTY))?.into(),
            slots: try_collect((0..taps.min(CACHED_TAPS)).map(|_| Samples::EMPTY))?.into(),
            located: Cell::new(0),
            spilled: Cell::new(0),
        })
    }
}

/// The tensors that say where the samples are.
pub(super) struct SampleSources<'a, R: 'static> {
    pub conv: &'a DeformConv,
    pub offset: PixelMatrix<R>,
    pub mask: Option<PixelMatrix<R>>,
    pub kernels: &'static dyn ConvKernels<R>,
}

/// Locates the samples of one tile of output pixels, one tap at a time.
pub(super) struct Sampler<'a, R: 'static> {
    pub pixels: Range<usize>,
    sources: &'a SampleSources<'a, R>,
    usage: SampleUse,
    origins: RefMut<'a, TileOrigins>,
    /// The channel of the mask that each slot holds the samples of.
    held: [Option<usize>; CACHED_TAPS],
    slots: RefMut<'a, Vec<Samples<R>>>,
    remembers_taps: bool,
    located: &'a Cell<usize>,
}

impl<'a, R: Compute> Sampler<'a, R> {
    pub fn new(sources: &'a SampleSources<R>, usage: SampleUse, cache: &'a SampleCache<R>) -> Self {
        Self {
            pixels: 0..0,
            sources,
            usage,
            origins: RefMut::map(cache.origins.borrow_mut(), |one| &mut one[0]),
            held: [None; CACHED_TAPS],
            slots: cache.slots.borrow_mut(),
            remembers_taps: false,
            located: &cache.located,
        }
    }

    /// Whether to keep [`CACHED_TAPS`] taps rather than the latest. They do not fit in L1, so that
    /// pays only if they will be asked for again.
    pub fn remembering_taps(self, remembers_taps: bool) -> Self {
        Self { remembers_taps, ..self }
    }

    pub fn len(&self) -> usize {
        self.pixels.len()
    }

    pub fn move_to(&mut self, pixels: Range<usize>) {
        let conv = self.sources.conv;
        assert!(pixels.len() <= MAX_TILE && pixels.end <= conv.images * conv.output_pixels());
        let origins = &mut *self.origins;
        for (i, origin) in (0..pixels.len()).zip(conv.origins(pixels.start)) {
            origins.image[i] = origin.image;
            origins.at[0][i] = origin.at[0] as f64;
            origins.at[1][i] = origin.at[1] as f64;
        }
        self.pixels = pixels;
        self.held = [None; CACHED_TAPS];
    }

    /// The sample of each pixel, for one tap of one offset group.
    pub fn samples(&mut self, offset_group: usize, tap: usize) -> &Samples<R> {
        let SampleSources { conv, offset, mask, kernels } = self.sources;
        assert!(offset_group < conv.offset_groups && tap < conv.taps());
        let index = offset_group * conv.taps() + tap;
        let slot = if self.remembers_taps { tap % CACHED_TAPS } else { 0 };
        let samples = &mut self.slots[slot];
        if self.held[slot].replace(index) == Some(index) {
            return samples;
        }
        let read = |tensor: &PixelMatrix<R>, channel: usize, to: &mut [R]| {
            let to = Matrix::new(Region::of(to), 1);
            // SAFETY: `to` is borrowed mutably, so no other thread can use it.
            unsafe { tensor.read(self.pixels.clone(), channel..channel + 1, to) };
        };
        read(offset, 2 * index, &mut samples.fraction[0]);
        read(offset, 2 * index + 1, &mut samples.fraction[1]);
        if let Some(mask) = mask {
            read(mask, index, &mut samples.mask);
        }
        // Each tap's offsets are a few short runs, far too many streams for the hardware to follow.
        if index + 1 < conv.offset_groups * conv.taps() {
            offset.prefetch(self.pixels.clone(), 2 * index + 2..2 * index + 4);
            mask.inspect(|mask| mask.prefetch(self.pixels.clone(), index + 1..index + 2));
        }
        samples.len = self.pixels.len();
        let place = TapPlace { shift: conv.shift(tap), map_size: conv.map_size, usage: self.usage };
        kernels.locate(&self.origins, place, samples);
        self.located.set(self.located.get() + samples.len);
        samples
    }
}
