//! Values without a layout, and a seeded source of them.

use std::ops::Range;

use approx::abs_diff_eq;
use roikit::{DType, bf16, f16};

pub const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// SplitMix64: the same cases on every platform and with every version of every dependency.
pub struct Rng(pub u64);

impl Rng {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn real(&mut self, range: Range<f64>) -> f64 {
        range.start + (range.end - range.start) * (self.next() >> 11) as f64 / 2f64.powi(53)
    }

    pub fn int(&mut self, range: Range<usize>) -> usize {
        range.start + self.next() as usize % range.len()
    }

    pub fn flip(&mut self) -> bool {
        self.int(0..2) == 1
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.int(0..items.len())]
    }
}

/// Row-major values. The oracle's are not rounded to `dtype`; all others are.
#[derive(Clone, Debug)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn from_fn(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f64) -> Self {
        let values = (0..shape.iter().product()).map(|i| decode(dtype, encode(dtype, value(i))));
        Self { dtype, shape: shape.to_vec(), values: values.collect() }
    }

    pub fn full(dtype: DType, shape: &[usize], value: f64) -> Self {
        Self::from_fn(dtype, shape, |_| value)
    }

    pub fn random(dtype: DType, shape: &[usize], seed: u64) -> Self {
        let mut rng = Rng(seed);
        Self::from_fn(dtype, shape, |_| rng.real(-1.0..2.0))
    }

    pub fn rows<const N: usize>(dtype: DType, rows: &[[f64; N]]) -> Self {
        Self::from_fn(dtype, &[rows.len(), N], |i| rows[i / N][i % N])
    }

    pub fn cast(&self, dtype: DType) -> Self {
        Self::from_fn(dtype, &self.shape, |i| self.values[i])
    }

    /// The first slice along `axis`, repeated.
    pub fn repeated(&self, axis: usize) -> Self {
        let step: usize = self.shape[axis + 1..].iter().product();
        let first = |i| self.values[i - i / step % self.shape[axis] * step];
        Self::from_fn(self.dtype, &self.shape, first)
    }

    pub fn dims(&self) -> [usize; 4] {
        self.shape[..].try_into().expect("four dimensions")
    }

    pub fn dot(&self, other: &Self) -> f64 {
        assert_eq!(self.shape, other.shape);
        self.values.iter().zip(&other.values).map(|(a, b)| a * b).sum()
    }

    /// The contract's bound on an error, as a share of the largest magnitude.
    pub fn tolerance(&self) -> f64 {
        if self.dtype == DType::F64 { 1e-10 } else { 1e-4 }
    }

    /// Within the contract's bound of `expected`, plus one rounding for halves.
    #[track_caller]
    pub fn assert_close(&self, expected: &Self, context: &dyn std::fmt::Debug) {
        self.assert_within(expected, self.tolerance() * expected.largest(), context);
    }

    pub fn largest(&self) -> f64 {
        self.values.iter().fold(0.0, |most, value| value.abs().max(most))
    }

    /// Within `bound` of `expected`, plus one rounding for halves.
    #[track_caller]
    pub fn assert_within(&self, expected: &Self, bound: f64, context: &dyn std::fmt::Debug) {
        let rounding = |value: f64| match self.dtype {
            DType::F16 => (value.abs() / 2048.0).max(f16::MIN_POSITIVE_SUBNORMAL.to_f64() / 2.0),
            DType::BF16 => value.abs() / 256.0,
            _ => 0.0,
        };
        self.assert_each(expected, context, |a, b| {
            abs_diff_eq!(a, b, epsilon = bound + rounding(b))
        });
    }

    #[track_caller]
    pub fn assert_same_bits(&self, expected: &Self, context: &dyn std::fmt::Debug) {
        self.assert_each(expected, context, |a, b| a.to_bits() == b.to_bits());
    }

    #[track_caller]
    pub fn assert_each(
        &self,
        expected: &Self,
        context: &dyn std::fmt::Debug,
        agree: impl Fn(f64, f64) -> bool,
    ) {
        let shape = &self.shape;
        assert_eq!(shape, &expected.shape, "{context:?}");
        for (i, (&got, &want)) in self.values.iter().zip(&expected.values).enumerate() {
            assert!(agree(got, want), "element {i} of {shape:?} is {got}, not {want}\n{context:?}");
        }
    }
}

/// The bits of `value` rounded to `dtype`.
pub fn encode(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F64 => value.to_bits(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        _ => value as i64 as u64,
    }
}

pub fn decode(dtype: DType, bits: u64) -> f64 {
    let spare = 64 - 8 * dtype.size();
    match dtype {
        DType::F64 => f64::from_bits(bits),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F16 => f16::from_bits(bits as u16).to_f64(),
        DType::BF16 => bf16::from_bits(bits as u16).to_f64(),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => (bits << spare >> spare) as f64,
        _ => ((bits as i64) << spare >> spare) as f64,
    }
}
