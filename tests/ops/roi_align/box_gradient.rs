//! The gradient with respect to the boxes.

use roikit::DType::F64;
use roikit::{RoiAlignParams, Tensor, TensorMut};

use super::Case;
use super::values::assert_all_zero;
use crate::harness::{Cpu, Rng, checks, operator_tests};

fn pooled(size: [usize; 2]) -> RoiAlignParams {
    RoiAlignParams::new(size).rois_gradient(true)
}

fn cases() -> Vec<Case> {
    vec![
        Case::scattered([2, 1, 13, 17], 9, pooled([3, 9]).sampling_ratio(2)),
        Case::scattered([1, 3, 12, 14], 8, pooled([2, 1]).aligned(true).spatial_scale(0.5)),
        Case::scattered([2, 15, 5, 6], 8, pooled([2, 3]).aligned(true).sampling_ratio(2)),
        Case::scattered([1, 32, 6, 8], 8, pooled([2, 2]).spatial_scale(0.3)).without_image_column(),
        Case::scattered([1, 17, 4, 7], 8, pooled([1, 2])),
        Case::scattered([1, 130, 4, 3], 6, pooled([2, 1]).sampling_ratio(3).aligned(true)),
        Case::scattered([2, 8, 1, 1], 8, pooled([2, 2]).aligned(true).sampling_ratio(2)),
        Case::scattered([1, 18, 5, 6], 8, pooled([2, 3]).position_sensitive(true)),
        Case::scattered([1, 68, 4, 3], 6, pooled([2, 2]).position_sensitive(true).aligned(true)),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let case = super::small_random_case(rng);
    Case { params: case.params.rois_gradient(true), ..case }
}

operator_tests!(cases, random_case);

#[test]
fn it_matches_finite_differences_on_cpu_and_gpu() {
    // Inside, over the border, narrower than a pixel, and inverted.
    let rois = [
        [0.63, 1.17, 9.21, 7.39],
        [-5.13, 3.31, 6.47, 19.93],
        [4.11, 2.23, 4.97, 9.19],
        [9.37, 8.29, 2.41, 1.77],
    ];
    for (aligned, ratio) in [(false, 0), (false, 2), (true, 0), (true, 3)] {
        let params = pooled([2, 3]).spatial_scale(0.5).aligned(aligned).sampling_ratio(ratio);
        for params in [params, params.position_sensitive(true)] {
            let case = Case::new([1, 18, 6, 7], &rois, params).with_rois_as(F64);
            checks::gradient_matches_finite_differences(&case, 1);
        }
    }
}

#[test]
fn padding_rows_and_empty_maps_give_zeros_on_cpu_and_gpu() {
    assert_all_zero(&Case::new([1, 17, 5, 5], &[[-1.0, 0.0, 0.0, 4.0, 4.0]], pooled([2, 2])));
    assert_all_zero(&Case::new([0, 17, 5, 5], &[[-1.0, 0.0, 0.0, 4.0, 4.0]], pooled([2, 2])));
    assert_all_zero(&Case::new::<5>([2, 3, 5, 5], &[], pooled([2, 2])));
    for shape in [[1, 0, 5, 5], [1, 3, 0, 5]] {
        assert_all_zero(&Case::new(shape, &[[0.0, 0.0, 4.0, 4.0]], pooled([2, 2])));
    }
}

/// As in a 16-bit image of low contrast. Adding a constant to a map does not change this gradient.
#[test]
fn a_faint_texture_on_a_bright_map_keeps_its_accuracy() {
    let shape = [1, 19, 16, 16];
    let mut rng = Rng(1);
    let texture: Vec<f32> = (0..19 * 256).map(|_| rng.int(0..4) as f32).collect();
    let incoming: Vec<f32> = (0..19 * 49).map(|_| rng.int(1..1000) as f32 / 777.0).collect();
    for cpu in Cpu::all() {
        let [dark, bright] = [0.0, 30_000.0].map(|level| {
            let map: Vec<f32> = texture.iter().map(|value| value + level).collect();
            let mut gradient = [f32::NAN; 4];
            roikit::roi_align_backward(
                Tensor::new(&incoming, &[1, 19, 7, 7]).unwrap(),
                Tensor::new(&map, &shape).ok(),
                Tensor::new(&[1.3f32, 2.1, 13.7, 11.9], &[1, 4]).unwrap(),
                &pooled([7, 7]),
                None,
                TensorMut::new(&mut gradient, &[1, 4]).ok(),
                &cpu.options(),
            )
            .unwrap();
            gradient
        });
        assert!(dark.iter().all(|&value| value != 0.0));
        assert_eq!(dark, bright, "{cpu:?}");
    }
}

mod gpu {
    use super::*;
    use crate::harness::gpu_checks;

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn quick_bits_are_the_same_in_every_layout_and_in_a_graph() {
        // Part of a warp takes a box, and then a whole block does.
        for (channels, bins) in [(12, [2, 3]), (36, [7, 7])] {
            let case = Case::scattered([1, channels, 5, 9], 9, pooled(bins));
            gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
        }
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn a_bad_row_gives_nan_and_no_gradient() {
        let case = Case::scattered([2, 3, 9, 17], 4, pooled([2, 3]));
        gpu_checks::a_bad_row_gives_nan_and_no_gradient(&case, &[(1, 0, 2.0), (1, 3, f64::NAN)]);
    }
}
