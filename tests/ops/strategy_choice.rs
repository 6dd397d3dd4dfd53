//! Calls on which the direct strategy is far faster, or far slower, than the others.

use roikit::DType::{self, F16, F32};
use roikit::testing::{Strategy, last_dispatch};
use roikit::{Isa, RoiAlignParams, RoiAlignRotatedParams};

use crate::harness::{Call, Cpu, Operator, Plan};
use crate::{roi_align, rotated};

/// Whether the engine chooses the direct strategy for a forward call, whose result is checked too.
fn goes_directly(operator: &dyn Operator, dtype: DType, plan: Plan, isa: Isa) -> bool {
    let cpu = Cpu { isa: Some(isa), ..Cpu::parallel(2) };
    let [forward, _] = Call::both(operator, dtype);
    forward.check(&cpu, plan);
    last_dispatch().used(Strategy::Direct)
}

fn available() -> impl Iterator<Item = Isa> {
    Isa::ALL.iter().copied().filter(|isa| isa.is_available())
}

fn upright(channels: usize) -> roi_align::Case {
    let params = RoiAlignParams::new([3, 3]).sampling_ratio(2);
    roi_align::Case::new([1, channels, 16, 16], &[[0.0, 1.2, 2.3, 13.4, 14.5]; 8], params)
}

fn turned(channels: usize) -> rotated::Case {
    let params = RoiAlignRotatedParams::new([5, 5]).sampling_ratio(2);
    rotated::Case::new([1, channels, 16, 16], &[[0.0, 8.0, 8.0, 7.0, 6.0, 30.0]; 8], params)
}

#[test]
fn adjacent_channels_are_read_directly_and_planar_ones_are_not() {
    let operators: [&dyn Operator; 3] = [&upright(256), &turned(256), &turned(131)];
    for isa in available() {
        for (index, operator) in operators.into_iter().enumerate() {
            assert!(goes_directly(operator, F32, Plan::NHWC, isa), "case {index}, {isa}");
            assert!(!goes_directly(operator, F32, Plan::NCHW, isa), "case {index}, {isa}");
        }
    }
}

#[test]
fn halves_are_not_read_directly_where_software_converts_them() {
    for isa in available() {
        assert_eq!(
            goes_directly(&turned(256), F16, Plan::NHWC, isa),
            isa != Isa::Portable,
            "{isa}"
        );
    }
}

#[test]
fn one_heavy_box_is_shared_among_the_threads() {
    let params = RoiAlignParams::new([28, 28]).sampling_ratio(4);
    let case = roi_align::Case::new([1, 2048, 16, 16], &[[0.0, 1.2, 2.3, 13.4, 14.5]], params);
    for isa in available() {
        assert!(!goes_directly(&case, F32, Plan::NHWC, isa), "{isa}");
        assert_eq!(last_dispatch().threads, 2, "{isa}");
    }
}

/// With narrower vectors, the sums take longer than fetching the pixels for each box does.
#[cfg(target_arch = "x86_64")]
#[test]
fn boxes_that_overlap_on_a_large_map_are_sorted() -> roikit::Result<()> {
    use roikit::{Tensor, TensorMut};

    const BOXES: usize = 300;
    let [channels, side] = [256, 80];
    let params = RoiAlignParams::new([7, 7]).sampling_ratio(0);
    let map = vec![1.0f32; side * side * channels];
    let corners = (0..BOXES).map(|roi| [(roi % 30) as f32, (roi / 10) as f32]);
    let rois: Vec<_> = corners.map(|[x, y]| [x, y, x + 40.0, y + 40.0]).collect();
    for isa in available().filter(|&isa| isa != Isa::Portable) {
        let mut pooled = vec![f32::NAN; BOXES * 7 * 7 * channels];
        roikit::roi_align(
            Tensor::nhwc(&map, [1, side, side, channels])?,
            Tensor::new(rois.as_flattened(), &[BOXES, 4])?,
            &params,
            TensorMut::nhwc(&mut pooled, [BOXES, 7, 7, channels])?,
            &Cpu { isa: Some(isa), ..Cpu::parallel(2) }.options(),
        )?;
        assert!(!last_dispatch().used(Strategy::Direct), "{isa}");
        assert!(pooled.iter().all(|value| (value - 1.0).abs() < 1e-5));
    }
    Ok(())
}
