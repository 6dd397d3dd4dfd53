//! Pastes masks into images. A task takes a run of the output's rows, and writes them in order:
//!
//! ```text
//! for each mask in the run:
//!     list the two pixels of the mask that each column under the box reads
//!     for each row under the box:
//!         stretch the two rows of the mask that it reads, unless the row above did
//!         store zeros up to the box, and then the blend of those two rows
//! ```
//!
//! Most of the output is zeros, so those from one row of a box to the next are one run. In a large
//! output they take non-temporal stores.

use std::array::from_fn;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use crate::checker::{Forward, Output};
use crate::cpu::memory::non_temporal::{Store, whole_lines};
use crate::cpu::memory::zero::zeroing_cost;
use crate::cpu::runtime::context::Context;
use crate::cpu::runtime::parallel;
use crate::cpu::runtime::scratch::{Regions, with_scratch};
use crate::cpu::runtime::tasks::part;
use crate::cpu::simd::dispatch::{Compute, Instance, KernelTable, entries, table};
use crate::cpu::simd::{Lanes, Scalar, Simd};
use crate::dtype::{Element, Real, with_real};
use crate::error::Result;
use crate::geometry::paste::{BOXES, MASKS, Neighbours, Pasting};
use crate::options::Isa;
use crate::tensor::Tensor;

/// Enough to even out boxes of different sizes. With many more, threads would meet on a new page of
/// the output, and each would have the system clear one.
const TASKS_PER_THREAD: usize = 4;
/// What reading and stretching one pixel of a mask costs, under a typical box.
const CYCLES_PER_MASK_PIXEL: f64 = 16.0;
/// The zeros around a row of a bordered mask.
const BORDER: usize = 3;

pub(crate) fn forward(pasting: &Pasting, call: &Forward) -> Result<()> {
    let boxes = call.input(BOXES);
    (0..boxes.dims()[0]).try_for_each(|row| pasting.ends(boxes, row).map(drop))?;
    Context::run(call, |context| {
        with_real!(call.input(MASKS).dtype(), |R| run::<R>(pasting, call, context))
    })
}

fn run<R: Compute>(pasting: &Pasting, call: &Forward, context: &Context) -> Result<()> {
    let (masks, output) = (call.input(MASKS), call.output());
    let kernels = table::<R, dyn Kernels<R>>(context.isa, masks.dtype());
    let store = Store::choose(context, output, output.view().size_in_bytes());
    let job = Job { pasting, masks, boxes: call.input(BOXES), output, store, kernels };
    let [count, height, width, _] = output.view().dims();
    let rows = if output.view().is_empty() { 0 } else { count * height };
    let cycles =
        zeroing_cost(output.view().size_in_bytes()) + masks.len() as f64 * CYCLES_PER_MASK_PIXEL;
    let threads = context.threads(cycles).min(rows);
    let tasks = if threads == 1 { 1 } else { rows.min(threads * TASKS_PER_THREAD) };
    context.record(kernels.isa(), threads, std::iter::empty());
    let lengths = [width, width, width, width, pasting.mask_size[1] + BORDER];
    with_scratch(threads, lengths, |scratch| {
        parallel::run(context, scratch, tasks, |regions, task| {
            // SAFETY: a thread has its regions to itself, and no two tasks have the same row.
            unsafe { job.paste(part(rows, tasks, task), &mut Scratch::new(regions, lengths)) }
        });
    })
}

struct Scratch<'a, R> {
    /// The [`Neighbours`] of each column under the box.
    firsts: &'a mut [u32],
    fractions: &'a mut [R],
    /// Two neighbouring rows of the mask, stretched to those columns.
    lines: [&'a mut [R]; 2],
    /// One row of the bordered mask.
    bordered: &'a mut [R],
}

impl<'a, R: Real> Scratch<'a, R> {
    /// # Safety
    /// Nothing else uses the regions for `'a`.
    unsafe fn new(regions: &'a mut Regions<R, 5>, lengths: [usize; 5]) -> Self {
        // SAFETY: the regions are distinct and initialised, and `span` checks their lengths.
        let [firsts, fractions, upper, lower, bordered] = from_fn(|at| unsafe {
            from_raw_parts_mut(regions[at].span(0, lengths[at]), lengths[at])
        });
        // SAFETY: an `R` is at least as large and as aligned as a u32, and any bits suit both.
        let firsts = unsafe { from_raw_parts_mut(firsts.as_mut_ptr().cast(), firsts.len()) };
        Self { firsts, fractions, lines: [upper, lower], bordered }
    }
}

struct Job<'a, R: 'static> {
    pasting: &'a Pasting,
    masks: &'a Tensor<'a>,
    boxes: &'a Tensor<'a>,
    output: Output<'a>,
    store: Store,
    kernels: &'static dyn Kernels<R>,
}

impl<R: Real> Job<'_, R> {
    /// Writes some of the output's rows, which are counted through all its images.
    ///
    /// # Safety
    /// No other thread uses those rows.
    unsafe fn paste(&self, rows: Range<usize>, scratch: &mut Scratch<R>) {
        let Pasting { image_size: [height, width], threshold, .. } = *self.pasting;
        let [_, _, step, _] = self.output.view().steps();
        for mask in rows.start / height..rows.end.div_ceil(height) {
            let top = mask * height;
            let rows = rows.start.saturating_sub(top)..height.min(rows.end - top);
            let ends = self.pasting.ends(self.boxes, mask).expect("the boxes were checked");
            let [down, across] = [0, 1].map(|axis| self.pasting.span::<R>(axis, ends[axis]));
            let (left, len) = (across.pixels.start, across.pixels.len());
            let covered = down.pixels.start.max(rows.start)..down.pixels.end.min(rows.end);
            let covered = if len == 0 { 0..0 } else { covered };
            if !covered.is_empty() {
                for (at, x) in across.pixels.clone().enumerate() {
                    let Neighbours { first, fraction } = across.neighbours(x);
                    (scratch.firsts[at], scratch.fractions[at]) = (first, fraction);
                }
            }
            // The first pixel that is not yet written, and the row of the mask in the upper line.
            let (mut next, mut stretched) = (rows.start * width, None);
            for y in covered {
                let Neighbours { first, fraction } = down.neighbours(y);
                if stretched != Some(first) {
                    if stretched.map(|row| row + 1) == Some(first) {
                        scratch.lines.swap(0, 1);
                    } else {
                        self.stretch(mask, first, scratch, 0, len);
                    }
                    self.stretch(mask, first + 1, scratch, 1, len);
                    stretched = Some(first);
                }
                let [upper, lower] = scratch.lines.each_ref().map(|line| &line[..len]);
                let to = self.output.address(&[mask, y, left]);
                let row = Row { upper, lower, fraction, to, step };
                // SAFETY: the pixels lie in this thread's rows, as a span lies within the image. The
                // output is of bytes if there is a threshold, and otherwise has the masks' dtype.
                unsafe {
                    self.store_zeros(mask, next..y * width + left);
                    match threshold {
                        Some(threshold) => self.kernels.compare(row, R::of(threshold)),
                        None => self.kernels.blend(row, self.store == Store::Add),
                    }
                }
                next = y * width + left + len;
            }
            // SAFETY: these are the rest of this thread's rows of the image.
            unsafe { self.store_zeros(mask, next..rows.end * width) };
        }
    }

    /// Fills one of the two lines from a row of a bordered mask.
    fn stretch(&self, mask: usize, row: u32, scratch: &mut Scratch<R>, line: usize, len: usize) {
        let [height, width] = self.pasting.mask_size;
        let (line, bordered) = (&mut scratch.lines[line][..len], &mut *scratch.bordered);
        let Some(y) = (row as usize).checked_sub(1).filter(|&y| y < height) else {
            return line.fill(R::ZERO);
        };
        bordered.fill(R::ZERO);
        for (x, pixel) in bordered[1..=width].iter_mut().enumerate() {
            *pixel = R::of(self.masks.get([mask, y, x]));
        }
        let columns = scratch.firsts.iter().zip(&*scratch.fractions);
        for (value, (&first, &fraction)) in line.iter_mut().zip(columns) {
            let [left, right] = [0, 1].map(|next| bordered[first as usize + next]);
            *value = (R::ONE - fraction) * left + fraction * right;
        }
    }

    /// Stores zeros to some pixels of an image, which are counted row by row.
    ///
    /// # Safety
    /// They are in the image, and no other thread uses them.
    unsafe fn store_zeros(&self, image: usize, pixels: Range<usize>) {
        if self.store == Store::Add {
            return;
        }
        let view = self.output.view();
        let ([_, _, width, _], [_, down, across, _]) = (view.dims(), view.steps());
        let mut next = pixels.start;
        while next < pixels.end {
            let (y, x) = (next / width, next % width);
            let adjacent = match across {
                1 if down == width as isize => pixels.len(),
                1 => width - x,
                _ => 1,
            };
            let len = adjacent.min(pixels.end - next);
            let (to, bytes) = (self.output.address(&[image, y, x]), len * view.dtype().size());
            // SAFETY: these are adjacent elements among `pixels`, and zero has no bit set in any
            // dtype. `parallel::run` fences each thread after its tasks.
            unsafe {
                match self.store {
                    Store::Stream => self.kernels.stream_zeros(to, bytes),
                    _ => to.write_bytes(0, bytes),
                }
            }
            next += len;
        }
    }
}

/// The part of a row of the output that lies under a box. The two lines are as long as it is.
#[derive(Clone, Copy)]
struct Row<'a, R> {
    upper: &'a [R],
    lower: &'a [R],
    /// The weight of the lower line.
    fraction: R,
    to: *mut u8,
    /// In elements.
    step: isize,
}

/// For one instruction set, and masks of one dtype. Each method's safety rules are those of the
/// function of its name.
#[allow(clippy::missing_safety_doc)]
trait Kernels<R>: Sync {
    fn isa(&self) -> Isa;
    unsafe fn blend(&self, row: Row<R>, accumulates: bool);
    unsafe fn compare(&self, row: Row<R>, threshold: R);
    unsafe fn stream_zeros(&self, to: *mut u8, bytes: usize);
}

impl<R: 'static> KernelTable<R> for dyn Kernels<R> {
    fn of<S: Simd<R = R>, T: Element>(simd: S) -> &'static Self {
        Instance::<S, T>::new(simd)
    }
}

impl<S: Simd, T: Element> Kernels<S::R> for Instance<S, T> {
    fn isa(&self) -> Isa {
        S::ISA
    }

    entries! { s.run;
        blend(row: Row<S::R>, accumulates: bool)
            if T::DTYPE.is_float() => blend::<S, T>(s, row, accumulates);
        compare(row: Row<S::R>, threshold: S::R)
            if T::DTYPE.is_float() => compare(s, row, threshold);
        stream_zeros(to: *mut u8, bytes: usize)
            if T::DTYPE.is_float() => stream_zeros(s, to, bytes);
    }
}

/// The values of a row from column `x` on.
///
/// # Safety
/// Both lines have a vector there.
#[inline(always)]
unsafe fn blended<S: Lanes>(s: S, row: Row<S::R>, x: usize) -> S::V {
    // SAFETY: that is the precondition.
    let (upper, lower) =
        unsafe { (s.load(row.upper.as_ptr().add(x)), s.load(row.lower.as_ptr().add(x))) };
    s.fma(s.splat(row.fraction), lower, s.mul(s.splat(S::R::ONE - row.fraction), upper))
}

/// Stores a row's values, or adds them.
///
/// # Safety
/// The row's elements are of `T`, and are this thread's to use.
#[inline(always)]
unsafe fn blend<S: Simd, T: Element>(s: S, row: Row<S::R>, accumulates: bool) {
    #[inline(always)]
    unsafe fn store<S: Lanes, T: Element>(s: S, row: Row<S::R>, x: usize, accumulates: bool) {
        // SAFETY: the caller gives a column at which the row has a vector of adjacent elements.
        unsafe {
            let (to, values) =
                (row.to.cast::<T>().offset(x as isize * row.step), blended(s, row, x));
            s.store(to, if accumulates { s.add(s.load(to), values) } else { values });
        }
    }

    let len = row.upper.len();
    let in_vectors = if row.step == 1 { len - len % S::LANES } else { 0 };
    // SAFETY: every column is below `len`, and vectors are taken only of adjacent elements.
    unsafe {
        for x in (0..in_vectors).step_by(S::LANES) {
            store::<S, T>(s, row, x, accumulates);
        }
        for x in in_vectors..len {
            store::<_, T>(Scalar(s), row, x, accumulates);
        }
    }
}

/// Stores whether each of a row's values reaches `threshold`. The compiler makes vectors of this
/// loop, which has to narrow them to bytes.
///
/// # Safety
/// The row's elements are bytes, and are this thread's to use.
#[inline(always)]
unsafe fn compare<S: Simd>(s: S, row: Row<S::R>, threshold: S::R) {
    for x in 0..row.upper.len() {
        // SAFETY: `x` is a column of the row.
        unsafe {
            *row.to.offset(x as isize * row.step) =
                (blended(Scalar(s), row, x) >= threshold).into();
        }
    }
}

/// # Safety
/// The bytes are this thread's to use, and a fence comes before any other use of them.
#[inline(always)]
unsafe fn stream_zeros<S: Simd>(s: S, to: *mut u8, bytes: usize) {
    let (head, body) = whole_lines(to, bytes);
    // SAFETY: the three parts make up the run, and the body is whole, aligned cache lines.
    unsafe {
        to.write_bytes(0, head);
        for at in (head..head + body).step_by(S::LANES * size_of::<S::R>()) {
            s.stream(to.add(at).cast::<S::R>(), s.zero());
        }
        to.add(head + body).write_bytes(0, bytes - head - body);
    }
}
