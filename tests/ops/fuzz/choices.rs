//! Decisions read from a fuzzer's bytes. Once they run out, each is the plainest one.

use std::ops::Range;

use roikit::DType;

use crate::harness::{Layout, decode, encode};

pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    fn byte(&mut self) -> usize {
        self.0.split_off_first().map_or(0, |&byte| byte.into())
    }

    pub fn bits(&mut self) -> u64 {
        u64::from_le_bytes([(); 8].map(|()| self.byte() as u8))
    }

    pub fn int(&mut self, range: Range<usize>) -> usize {
        let high = if range.len() > 256 { self.byte() } else { 0 };
        range.start + (high << 8 | self.byte()) % range.len()
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.int(0..count) == count - 1
    }

    pub fn flip(&mut self) -> bool {
        self.one_in(2)
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.int(0..items.len())]
    }

    /// From 1 to `most`, with each doubling as likely as the next.
    pub fn size(&mut self, most: usize) -> usize {
        (most as f64).powf(self.byte() as f64 / 255.0).round() as usize
    }

    /// A size, or now and then 0.
    pub fn count(&mut self, most: usize) -> usize {
        if self.one_in(24) { 0 } else { self.size(most) }
    }

    /// At or past a limit, or where a narrower integer wraps.
    pub fn wild_size(&mut self) -> usize {
        let sizes = [0, 1, 2, 3, 257, 16384, 16385, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 62];
        self.pick(&sizes) + (self.pick(&[0, 0, 0, 1]))
    }

    /// Another value of `dtype` in place of `value`: any bits, a neighbour, or one on an edge.
    pub fn wild_value(&mut self, dtype: DType, value: f64) -> f64 {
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

    pub fn layout(&mut self) -> Layout {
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
