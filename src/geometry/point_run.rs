//! The points of several bins at once, for bins of a few samples. Unlike a
//! [`Walk`](super::points::Walk) it has no branches, so the compiler makes them a vector at a time. They
//! have the same bits, but a sample off the map stays in its place, with no weight.

use super::axis::{MAX_EXACT_SIZE, split};
use super::points::{Corner, FEW_SAMPLES, Point, Points};
use crate::dtype::Real;

const SIDE: usize = FEW_SAMPLES as usize;
/// The points in a run. It has at least one whole bin.
const LEN: usize = SIDE * SIDE;
/// Points are made this many at a time.
const CHUNK: usize = 8;

impl<R: Real> Points<R> {
    /// Whether a [`PointRun`] can make these points.
    #[inline]
    pub fn fit_a_run(&self) -> bool {
        let [y, x] = &self.axes;
        [y, x].iter().all(|axis| {
            (1..=FEW_SAMPLES).contains(&axis.samples) && (1..=MAX_EXACT_SIZE).contains(&axis.size)
        })
    }
}

pub(crate) struct PointRun<R> {
    /// Each sample's y and x along its box's own axes.
    own: [[R; LEN]; 2],
    /// The y and x of each sample's first pixel.
    pixels: [[i32; LEN]; 2],
    /// Those of its four corners, in row-major order. A corner with no weight names no pixel.
    weights: [[R; LEN]; 4],
}

impl<R: Real> PointRun<R> {
    pub fn new() -> Self {
        Self { own: [[R::ZERO; LEN]; 2], pixels: [[0; LEN]; 2], weights: [[R::ZERO; LEN]; 4] }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Point<R> {
        let index = index % LEN;
        let [y, x] = [self.pixels[0][index] as u32, self.pixels[1][index] as u32];
        let corner = |i: usize| Corner {
            y: y + i as u32 / 2,
            x: x + i as u32 % 2,
            weight: self.weights[i][index],
        };
        [corner(0), corner(1), corner(2), corner(3)]
    }

    /// Makes the points of as many of `bins` as fit, bin after bin, and returns how many bins those are.
    /// The points must [fit a run](Points::fit_a_run).
    #[inline(always)]
    pub fn fill(
        &mut self,
        points: &Points<R>,
        bins: &mut impl Iterator<Item = [usize; 2]>,
    ) -> usize {
        let [down, across] = &points.axes;
        let within: [[R; SIDE]; 2] =
            [down, across].map(|axis| std::array::from_fn(|sample| axis.within_bin(sample as u32)));
        let in_bin = (down.samples * across.samples) as usize;
        let mut count = 0;
        let mut len = 0;
        while len + in_bin <= LEN
            && let Some([row, col]) = bins.next()
        {
            let top = down.start_of(points.origin[0] + row);
            let left = across.start_of(points.origin[1] + col);
            let mut sample = [0, 0];
            for index in len..len + in_bin {
                self.own[0][index] = top + within[0][sample[0] % SIDE];
                self.own[1][index] = left + within[1][sample[1] % SIDE];
                let is_last = sample[1] + 1 == across.samples as usize;
                sample = if is_last { [sample[0] + 1, 0] } else { [sample[0], sample[1] + 1] };
            }
            count += 1;
            len += in_bin;
        }
        self.locate(points, len.next_multiple_of(CHUNK).min(LEN));
        count
    }

    /// Finds the pixels and weights of the first `len` samples.
    #[inline(always)]
    fn locate(&mut self, points: &Points<R>, len: usize) {
        let share = points.share();
        let height = R::of(points.axes[0].size.min(MAX_EXACT_SIZE) as i32);
        let width = R::of(points.axes[1].size.min(MAX_EXACT_SIZE) as i32);
        for i in 0..len {
            let [y, x] = points.rotation.apply(self.own[0][i], self.own[1][i]);
            let is_on_map = (y >= -R::ONE) & (y <= height) & (x >= -R::ONE) & (x <= width);
            let share = if is_on_map { share } else { R::ZERO };
            let (row, dy) = split(y, height - R::ONE);
            let (col, dx) = split(x, width - R::ONE);
            self.pixels[0][i] = row;
            self.pixels[1][i] = col;
            self.weights[0][i] = (R::ONE - dy) * (R::ONE - dx) * share;
            self.weights[1][i] = (R::ONE - dy) * dx * share;
            self.weights[2][i] = dy * (R::ONE - dx) * share;
            self.weights[3][i] = dy * dx * share;
        }
    }
}
