//! The distributions that a fuzzed call is drawn from.

use std::ops::Range;

use arbitrary::Unstructured;
use roikit::DType;

use crate::harness::{Layout, decode, encode};

/// `Unstructured` gives the first alternative once its bytes run out, so none of these can fail.
/// That alternative is always the plainest, so a shorter input is a simpler call.
pub trait Draw {
    fn int(&mut self, range: Range<usize>) -> usize;

    fn one_in(&mut self, count: usize) -> bool;

    fn bits(&mut self) -> u64;

    fn flip(&mut self) -> bool {
        self.one_in(2)
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.int(0..items.len())]
    }

    /// From 1 to `most`, log-uniformly.
    fn size(&mut self, most: usize) -> usize {
        (most as f64).powf(self.int(0..256) as f64 / 255.0).round() as usize
    }

    /// A size, or now and then 0.
    fn count(&mut self, most: usize) -> usize {
        if self.one_in(24) { 0 } else { self.size(most) }
    }

    /// At or past a limit, or where a narrower integer wraps.
    fn wild_size(&mut self) -> usize {
        let sizes = [0, 1, 2, 3, 257, 16384, 16385, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 62];
        self.pick(&sizes) + self.pick(&[0, 0, 0, 1])
    }

    /// Another value of `dtype` in place of `value`: any bits, a neighbour, or one on an edge.
    fn wild_value(&mut self, dtype: DType, value: f64) -> f64 {
        let edges = [0.0, 0.5, 1.0, 1e-45, 1e-20, 65504.0, 16777216.0, 2147483648.0, 3.4e38, 1e300];
        let bits = match self.int(0..5) {
            0 => encode(dtype, self.int(0..256) as f64 / 4.0 - 8.0),
            1 => encode(dtype, self.pick(&edges) * self.pick(&[1.0, -1.0])),
            2 => encode(dtype, self.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY])),
            3 => encode(dtype, value),
            _ => self.bits(),
        };
        decode(dtype, bits.wrapping_add_signed(self.pick(&[0, 0, 1, -1])))
    }

    fn layout(&mut self) -> Layout {
        if !self.one_in(3) {
            return self.pick(&[Layout::Nchw, Layout::Nhwc]);
        }
        let mut order = self.pick(&[[3, 2, 1, 0], [1, 3, 2, 0]]);
        order.swap(self.int(0..4), self.int(0..4));
        order.swap(self.int(1..4), self.int(1..4));
        let gaps = [(); 4].map(|()| self.pick(&[0, 0, 0, 1, 2, 16]));
        Layout::Any {
            order,
            gaps,
            flipped: [(); 4].map(|()| self.one_in(4)),
            shift: self.int(0..16),
        }
    }
}

impl Draw for Unstructured<'_> {
    fn int(&mut self, range: Range<usize>) -> usize {
        self.int_in_range(range.start..=range.end - 1).unwrap()
    }

    fn one_in(&mut self, count: usize) -> bool {
        !self.ratio(count - 1, count).unwrap()
    }

    fn bits(&mut self) -> u64 {
        self.arbitrary().unwrap()
    }
}
