//! Each instruction set's conversions of f16 and bf16, on every bit pattern.

use roikit::{Element, RoiAlignParams, Tensor, TensorMut, bf16, f16, roi_align};

use crate::harness::Cpu;

/// Each channel has two pixels, which are neighbouring numbers. Their mean is exact in f32, and a
/// tie for the narrow type.
fn check_ties<T: Element + Into<f32>>(from_bits: fn(u16) -> T, round: fn(f32) -> T) {
    const CHANNELS: usize = 1 << 16;
    let pairs = (0..=u16::MAX).map(|bits| [bits, bits.wrapping_add(1)].map(from_bits));
    let planar: Vec<T> = pairs.clone().flatten().collect();
    let adjacent: Vec<T> = (0..2).flat_map(|x| pairs.clone().map(move |pair| pair[x])).collect();
    let expected: Vec<f32> =
        pairs.map(|[a, b]| round(0.5 * a.into() + 0.5 * b.into()).into()).collect();
    let rois = Tensor::new(&[0.0f32, -0.5, 1.0, 0.5], &[1, 4]).unwrap();
    let params = RoiAlignParams::new([1, 1]).sampling_ratio(1);
    let maps =
        [Tensor::new(&planar, &[1, CHANNELS, 1, 2]), Tensor::nhwc(&adjacent, [1, 1, 2, CHANNELS])];
    for map in maps.map(Result::unwrap) {
        for cpu in Cpu::all().into_iter().filter(|cpu| cpu.threads == 1) {
            let mut pooled = vec![round(0.1); CHANNELS];
            let output = TensorMut::new(&mut pooled, &[1, CHANNELS, 1, 1]).unwrap();
            roi_align(map, rois, &params, output, &cpu.options()).unwrap();
            for (bits, (got, &want)) in pooled.into_iter().map(T::into).zip(&expected).enumerate() {
                let same = got == want || got.is_nan() && want.is_nan();
                assert!(same, "after {bits:#06x}: {got}, expected {want}, as {cpu:?}");
            }
        }
    }
}

#[test]
fn every_tie_of_f16_rounds_to_even() {
    check_ties(f16::from_bits, f16::from_f32);
}

#[test]
fn every_tie_of_bf16_rounds_to_even() {
    check_ties(bf16::from_bits, bf16::from_f32);
}
