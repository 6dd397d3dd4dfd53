//! The kernel that adds each query's gradient to its corners' pixels.

use super::lookahead::{Lookahead, POINTS_AHEAD, prefetch_pixel};
use super::points::{Points, SPARE_PIXELS};
use super::tile::Tile;
use crate::cpu::attention::batch::MAX_BATCH;
use crate::cpu::carry::{MAX_TERMS, carry, settle};
use crate::cpu::memory::block::BlockMut;
use crate::cpu::memory::bounds::Bounds;
use crate::cpu::runtime::scratch::Region;
use crate::cpu::simd::Simd;
use crate::dtype::Real;

/// A pixel's count runs up to this for its first terms, and from there to twice this for each later
/// run of terms. So a count of at least this means that the pixel has a total.
const CARRIED: u16 = MAX_TERMS as u16;

/// The second part of a band's [long sums](crate::cpu::carry). A pixel is carried by its own count of
/// terms, so that its bits do not depend on the band, and most totals are never touched.
#[derive(Clone, Copy)]
pub(crate) struct Carries<R> {
    totals: *mut R,
    counts: *mut u16,
}

impl<R> Carries<R> {
    /// The elements of `R` that hold the counts of so many pixels.
    pub fn counts_len(pixels: usize) -> usize {
        (pixels * size_of::<u16>()).div_ceil(size_of::<R>())
    }
}

/// Pixels in the caller's memory, with adjacent channels.
#[derive(Clone, Copy)]
struct InPlace<R> {
    start: *mut R,
    stride: isize,
    bounds: Bounds,
    is_cold: bool,
}

/// The gradient of a slab of some pixels.
#[derive(Clone, Copy)]
pub(crate) struct Band<R> {
    /// The band's own pixels, unless they are summed in place, and then the [`SPARE_PIXELS`].
    scratch: *mut R,
    in_place: Option<InPlace<R>>,
    carries: Option<Carries<R>>,
    pixels: usize,
    /// The elements of a pixel: whole vectors.
    pitch: usize,
    /// Whether it is only part of a level, so that many points miss it.
    is_partial: bool,
}

/// The regions of scratch that a band takes.
pub(crate) struct BandRegions<'a, R> {
    pub sums: Region<'a, R>,
    /// For the totals and for the counts, if a pixel may take too many terms to add one by one.
    pub carries: Option<[Region<'a, R>; 2]>,
}

impl<R: Real> Band<R> {
    /// A band whose sums start as zeros in scratch or, if `in_place` is given, as what that row holds.
    /// The row's pixels are prefetched if it `is_cold`.
    ///
    /// # Safety
    /// No other thread uses the regions.
    pub unsafe fn open(
        regions: BandRegions<R>,
        in_place: Option<BlockMut>,
        pixels: usize,
        pitch: usize,
        is_partial: bool,
        is_cold: bool,
    ) -> Self {
        let in_place = in_place.map(|row| {
            assert!(row.shape == [pitch, 1, pixels] && row.steps_by(0, 1));
            assert_eq!(row.element_size, size_of::<R>());
            let (start, stride) = (row.at_mut(0, 0, 0), row.strides[2]);
            InPlace { start, stride, bounds: row.bounds(), is_cold }
        });
        let all = pixels + SPARE_PIXELS;
        let len = if in_place.is_some() { SPARE_PIXELS } else { all } * pitch;
        let scratch = regions.sums.span(0, len);
        let carries = regions.carries.map(|[totals, counts]| Carries {
            totals: totals.span(0, all * pitch),
            counts: counts.span(0, Carries::<R>::counts_len(all)).cast(),
        });
        // SAFETY: the spans have these lengths, and are this thread's.
        unsafe {
            scratch.write_bytes(0, len);
            if let Some(carries) = carries {
                carries.counts.write_bytes(0, all);
            }
        }
        Self { scratch, in_place, carries, pixels, pitch, is_partial }
    }

    /// The sums of a pixel of the band, or of a spare one.
    #[inline(always)]
    fn sums(&self, pixel: usize) -> *mut R {
        debug_assert!(pixel < self.pixels + SPARE_PIXELS);
        let Some(InPlace { start, stride, bounds, .. }) = self.in_place else {
            return self.scratch.wrapping_add(pixel * self.pitch);
        };
        let own = start.wrapping_offset((pixel as isize).wrapping_mul(stride));
        let spare =
            self.scratch.wrapping_add(pixel.wrapping_sub(self.pixels).wrapping_mul(self.pitch));
        if pixel < self.pixels {
            bounds.check(own, self.pitch);
        }
        std::hint::select_unpredictable(pixel < self.pixels, own, spare)
    }

    /// Completes the sums.
    ///
    /// # Safety
    /// No other thread uses the band.
    pub unsafe fn settle(&self) {
        let Some(carries) = self.carries else { return };
        for pixel in 0..self.pixels {
            // SAFETY: the pixel is the band's, and its two parts are used only here.
            unsafe {
                if *carries.counts.add(pixel) >= CARRIED {
                    let [sums, totals] = self.parts(carries, pixel);
                    settle(&mut *sums, &*totals);
                }
            }
        }
    }

    /// A pixel's partial sums and its totals.
    fn parts(&self, carries: Carries<R>, pixel: usize) -> [*mut [R]; 2] {
        [self.sums(pixel), carries.totals.wrapping_add(pixel * self.pitch)]
            .map(|start| std::ptr::slice_from_raw_parts_mut(start, self.pitch))
    }

    /// Carries a pixel whose count has reached a multiple of [`CARRIED`].
    ///
    /// # Safety
    /// The pixel is the band's or a spare one, and no other thread uses the band.
    #[cold]
    #[inline(never)]
    unsafe fn carry(&self, carries: Carries<R>, pixel: usize) {
        let [sums, totals] = self.parts(carries, pixel);
        // SAFETY: the band's memory holds this pixel, and its two parts are used only here.
        unsafe {
            if carries.counts.add(pixel).replace(CARRIED) == CARRIED {
                (*totals).fill(R::ZERO);
            }
            carry(&mut *sums, &mut *totals);
        }
    }
}

/// Adds each query in the tile, times the weights, to the pixels of its corners.
///
/// # Safety
/// - The points were located among the band's pixels.
/// - The tile has the points' queries, and no other thread uses the band.
#[inline(always)]
pub(super) unsafe fn scatter<S: Simd>(
    s: S,
    band: &Band<S::R>,
    points: &Points<S::R>,
    tile: Tile<S::R>,
    lookahead: &Lookahead,
) {
    assert!(points.queries * points.per_query <= MAX_BATCH && band.pitch == tile.width);
    // Each arm gives the compiler a band with constant fields, for a loop of its own.
    let with = |vectors: usize, in_place| Band { pitch: vectors * S::LANES, in_place, ..*band };
    // SAFETY: each of these bands equals the given one.
    unsafe {
        match (band.pitch / S::LANES, band.in_place) {
            (2, None) => scatter_to(s, with(2, None), band, points, tile, lookahead),
            (4, None) => scatter_to(s, with(4, None), band, points, tile, lookahead),
            (8, None) if const { S::SUM_VECTORS > 8 } => {
                scatter_to(s, with(8, None), band, points, tile, lookahead)
            }
            (2, Some(row)) => scatter_to(s, with(2, Some(row)), band, points, tile, lookahead),
            _ => scatter_to(s, *band, band, points, tile, lookahead),
        }
    }
}

/// `copy` equals `band`, and stays in registers as its address is never taken.
///
/// # Safety
/// As for [`scatter`].
#[inline(always)]
unsafe fn scatter_to<S: Simd>(
    s: S,
    copy: Band<S::R>,
    band: &Band<S::R>,
    points: &Points<S::R>,
    tile: Tile<S::R>,
    lookahead: &Lookahead,
) {
    let Points { queries, per_query, .. } = *points;
    let Band { in_place, carries, pixels: owned, pitch, is_partial, .. } = copy;
    for query in 0..queries {
        lookahead.step(query);
        let grads = tile.query(query);
        for point in query * per_query..(query + 1) * per_query {
            if let Some(InPlace { start, stride, is_cold: true, .. }) = in_place {
                for pixels in &points.pixels {
                    let ahead = pixels[(point + POINTS_AHEAD) % MAX_BATCH] as usize;
                    // Another core may be adding to the pixels that follow the band.
                    let ahead = ahead.min(owned.saturating_sub(1));
                    prefetch_pixel(start.wrapping_offset(ahead as isize * stride), pitch);
                }
            }
            // SAFETY: the point is in the batch, so each of its pixels is the band's or a spare one.
            // Those and the tile's query have `pitch` elements.
            unsafe {
                let pixels =
                    [0, 1, 2, 3].map(|corner| *points.pixels[corner].get_unchecked(point) as usize);
                if is_partial && pixels[0].min(pixels[1]).min(pixels[2]).min(pixels[3]) >= owned {
                    continue;
                }
                let mut weights = [s.zero(); 4];
                let mut sums = [copy.scratch; 4];
                for corner in 0..4 {
                    weights[corner] = s.splat(*points.corner_weights[corner].get_unchecked(point));
                    sums[corner] = copy.sums(pixels[corner]);
                }
                for channel in (0..pitch / S::LANES).map(|i| i * S::LANES) {
                    let grad = s.load(grads.add(channel));
                    for (sums, weight) in sums.into_iter().zip(weights) {
                        let to = sums.add(channel);
                        s.store(to, s.fma(weight, grad, s.load(to)));
                    }
                }
                let Some(carries) = carries else { continue };
                for pixel in pixels {
                    let count = carries.counts.add(pixel);
                    *count += 1;
                    if (*count).is_multiple_of(CARRIED) {
                        band.carry(carries, pixel);
                    }
                }
            }
        }
    }
}
