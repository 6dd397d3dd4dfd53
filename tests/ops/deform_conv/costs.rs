//! Work and memory stay in proportion to the call, whatever its shape.

use roikit::testing::{ConvWork, Tuning, last_conv_work};
use roikit::{DeformConv2dGrads, DeformConv2dInputs, Tensor, TensorMut};

use super::Case;
use crate::harness::Cpu;
use crate::harness::process::{isolated, watch_allocations};

const MB: usize = 1 << 20;

/// What one call on one thread cost.
struct Cost {
    work: ConvWork,
    peak_bytes: usize,
}

/// Runs a case whose output has the size of its map, with the same offset everywhere and ones in
/// the other inputs. Backward computes the gradients of the map and the weight.
fn cost(case: Case, offset: f32, backward: bool, scratch_limit: Option<usize>) -> Cost {
    let [images, channels, height, width] = case.shape;
    let [rows, columns] = case.kernel;
    let filled = |value, shape: [usize; 4]| Tensor::strided(value, 0, &shape, &[0; 4]).unwrap();
    let offset = [offset];
    let inputs = DeformConv2dInputs {
        data: filled(&[1.0f32][..], case.shape),
        offset: filled(&offset, [images, 2 * case.offset_groups * rows * columns, height, width]),
        weight: filled(&[1.0], [case.outputs, channels / case.groups, rows, columns]),
        bias: None,
        mask: None,
    };
    let output_shape = [images, case.outputs, height, width];
    let shape = if backward { case.shape } else { output_shape };
    let mut result = vec![f32::NAN; shape.iter().product()];
    let mut grad_weight = vec![f32::NAN; inputs.weight.len()];
    let tuning = Tuning { scratch_limit, ..Tuning::default() };
    let options = Cpu { isa: None, threads: 1, tuning }.options();
    let (outcome, peak_bytes) = watch_allocations(isize::MAX, || {
        let result = TensorMut::new(&mut result, &shape)?;
        if !backward {
            return roikit::deform_conv2d(&inputs, &case.params, result, &options);
        }
        let grads = DeformConv2dGrads {
            data: Some(result),
            weight: Some(TensorMut::new(&mut grad_weight, inputs.weight.shape())?),
            ..DeformConv2dGrads::default()
        };
        let grad_output = filled(&[1.0], output_shape);
        roikit::deform_conv2d_backward(grad_output, &inputs, &case.params, grads, &options)
    });
    outcome.unwrap();
    assert!(result.iter().all(|&value| value >= 0.0) && result.iter().any(|&value| value > 0.0));
    Cost { work: last_conv_work(), peak_bytes }
}

/// Scratch is kept for a thread's next call, so a peak is measured on a thread of its own.
fn peak_bytes(case: Case, backward: bool) -> usize {
    std::thread::spawn(move || cost(case, 0.5, backward, None).peak_bytes).join().unwrap()
}

#[test]
fn backward_locates_each_sample_three_times_however_many_passes_a_map_takes() {
    isolated(&[&[]], |_| {
        for side in [16, 64, 256] {
            let case = Case::new([1, 3, side, side], 8, [3, 3]);
            let work = cost(case, 0.5, true, Some(64 << 10)).work;
            let samples = 9 * side * side;
            assert!((samples..=3 * samples).contains(&work.samples_located), "{side}: {work:?}");
        }
    });
}

#[test]
fn usual_offsets_stay_within_the_window_of_a_very_wide_map() {
    isolated(&[&[]], |_| {
        let case = Case::new([1, 128, 16, 4000], 128, [1, 1]).grouped(128, 1);
        assert_eq!(cost(case, 6.5, false, None).work.pixels_spilled, 0);
        // The count does rise when the window is too small.
        let case = Case::new([1, 16, 16, 400], 16, [1, 1]);
        assert!(cost(case, 6.5, false, Some(64 << 10)).work.pixels_spilled > 0);
    });
}

#[test]
fn a_map_larger_than_the_window_is_not_copied_whole() {
    isolated(&[&[]], |_| {
        // A copy would take 77 MB.
        let peak = peak_bytes(Case::new([1, 16, 1100, 1100], 1, [1, 1]), false);
        assert!((MB..=32 * MB).contains(&peak), "{peak} bytes");
    });
}

#[test]
fn narrow_groups_take_little_more_memory_than_their_weights() {
    isolated(&[&[]], |_| {
        // Each has 4 MB of weights, which panels would pad to between 25 and 126 MB.
        for (channels, outputs, groups) in
            [(1024, 1024, 1024), (1024, 1, 1), (256, 1024, 256), (200, 200, 40)]
        {
            let case = Case::new([1, channels, 2, 2], outputs, [31, 31]).grouped(groups, 1);
            for (backward, most) in [(false, 8 * MB), (true, 16 * MB)] {
                let peak = peak_bytes(case, backward);
                assert!((MB..=most).contains(&peak), "{case:?}, {backward}: {peak} bytes");
            }
        }
    });
}

#[test]
fn a_forward_call_on_one_pixel_makes_no_copy_of_all_the_weights() {
    isolated(&[&[]], |_| {
        // The weights take 38 MB.
        let peak = peak_bytes(Case::new([1, 1024, 1, 1], 1024, [3, 3]), false);
        assert!((1..=4 * MB).contains(&peak), "{peak} bytes");
    });
}
