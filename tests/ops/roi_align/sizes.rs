//! Large boxes and maps; scratch memory.

use half::slice::HalfBitsSliceExt;
use roikit::DType::{F16, F32};
use roikit::testing::{Strategy, last_dispatch};
use roikit::{Result, RoiAlignParams, Tensor, TensorMut, f16};

use super::Case;
use crate::harness::process::{isolated, watch_allocations};
use crate::harness::{Array, Call, Cpu, Operator, Plan};

/// Sizes at which the engine's own choices, unforced, include threads.
#[test]
fn detector_sized_calls_match_the_oracle() {
    let pooled = |side| RoiAlignParams::new([side; 2]).sampling_ratio(2).spatial_scale(0.25);
    for case in [
        Case::scattered([1, 128, 25, 38], 100, pooled(7)),
        Case::scattered([1, 32, 100, 152], 4, pooled(14)),
        Case::scattered([1, 3, 180, 320], 8, pooled(112)),
    ] {
        for call in Call::both(&case, F32) {
            for plan in [Plan::NCHW, Plan::NHWC] {
                let alone = call.check(&Cpu { threads: 1, ..Cpu::default() }, plan);
                let cpu = Cpu { threads: 7, ..Cpu::default() };
                call.run(&cpu, plan)[0].assert_same_bits(&alone[0], &(&call, plan));
            }
        }
    }
}

/// Visiting the 10^12 samples of each channel would never finish.
#[test]
fn a_vast_box_costs_only_its_samples_inside_the_map() {
    let case =
        Case::new([1, 256, 50, 50], &[[0.0, 0.0, 0.0, 1e6, 1e6]], RoiAlignParams::new([7, 7]));
    let ones = Array::full(F32, &case.shape, 1.0);
    let stand_in = Case::new::<4>(case.shape, &[[0.0; 4]], case.params);
    let [mut forward, mut backward] = Call::both(&stand_in, F32);
    // The first bin has 142858 samples a side, just under a pixel apart: 50 are inside the map.
    let share = (50.0f64 / 142858.0).powi(2);
    forward.inputs = vec![ones.clone(), case.rois.clone()];
    forward.expected[0] = Array::from_fn(F32, &[1, 256, 7, 7], |i| share * f64::from(i % 49 == 0));
    backward.inputs = vec![Array::full(F32, &[1, 256, 7, 7], 1.0), ones.clone(), case.rois.clone()];
    backward.expected[1] = case.rois.clone();
    for plan in [Plan::NCHW, Plan::NHWC] {
        forward.check(&Cpu::default(), plan);
        let total = backward.run(&Cpu::default(), plan)[0].dot(&ones);
        approx::assert_relative_eq!(total, 256.0 * share, epsilon = 0.0, max_relative = 1e-4);
    }
}

fn halves(values: &[f64]) -> Vec<f16> {
    values.iter().map(|&value| f16::from_f64(value)).collect()
}

fn from_halves(values: &[f16], like: &Array) -> Array {
    Array::from_fn(like.dtype, &like.shape, |i| values[i].to_f64())
}

/// Zeros that take no memory until they are touched.
fn untouched_halves(len: usize) -> Vec<u16> {
    vec![0; len]
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_map_may_reach_past_2_to_the_31_elements() -> Result<()> {
    let case = Case::new([2, 17, 6, 6], &[[1.0, 0.3, 0.6, 4.5, 5.0]], RoiAlignParams::new([3, 3]));
    let [forward, backward] = Call::both(&case, F16);
    let image = 17 * 36;
    let far = (1 << 31) + 5;
    let strides = [far as isize, 36, 6, 1];
    let rois = Tensor::new(&case.rois.values, &[1, 5])?;
    let mut bits = untouched_halves(far + image);
    let map = bits.reinterpret_cast_mut::<f16>();
    for cpu in Cpu::all() {
        map[far..].copy_from_slice(&halves(&forward.inputs[0].values[image..]));
        let pooled = halves(&backward.inputs[0].values);
        let shape = [1, 17, 3, 3];
        let data = Tensor::strided(map, 0, &case.shape, &strides)?;
        let mut output = pooled.clone();
        case.forward(&[data, rois], TensorMut::new(&mut output, &shape)?, &cpu.options())?;
        from_halves(&output, &forward.expected[0]).assert_close(&forward.expected[0], &cpu);

        let grad = Some(TensorMut::strided(map, 0, &case.shape, &strides)?);
        let from = Tensor::new(&pooled, &shape)?;
        roikit::roi_align_backward(from, None, rois, &case.params, grad, None, &cpu.options())?;
        let grad = [&map[..image], &map[far..]].concat();
        from_halves(&grad, &backward.expected[0]).assert_close(&backward.expected[0], &cpu);
    }
    Ok(())
}

#[test]
fn scratch_stays_under_64_mb_a_thread() {
    isolated(&[&[]], |_| {
        // The map takes 92 MB, and every box spans all of it.
        let shape = [1, 16, 1200, 1200];
        let cpu = Cpu::parallel(1).options();
        let params = RoiAlignParams::new([7, 7]);
        let rows = [0.0f32, 0.0, 1200.0, 1200.0].repeat(2);
        let mut map = vec![1.0f32; 16 * 1200 * 1200];
        let mut pooled = vec![0.0f32; 2 * 16 * 49];
        let (result, peak) = watch_allocations(isize::MAX, || {
            let rois = Tensor::new(&rows, &[2, 4])?;
            let output = TensorMut::new(&mut pooled, &[2, 16, 7, 7])?;
            roikit::roi_align(Tensor::new(&map, &shape)?, rois, &params, output, &cpu)?;
            let from = Tensor::new(&pooled, &[2, 16, 7, 7])?;
            let to = TensorMut::new(&mut map, &shape)?;
            roikit::roi_align_backward(from, None, rois, &params, Some(to), None, &cpu)
        });
        result.unwrap();
        assert!((1..=64 << 20).contains(&peak), "{peak} bytes");
        assert!(pooled.iter().all(|value| (value - 1.0).abs() < 1e-4));
    });
}

/// The tables of all these boxes would take hundreds of MB.
#[test]
fn scratch_is_bounded_whichever_boxes_are_long() {
    isolated(&[&[]], |_| {
        let wide = |count, width| vec![[0.0f32, 0.0, width, 1.0]; count];
        // Small boxes at even steps, where the estimate takes its sample.
        let mut sample_is_small = wide(2400, 3999.0);
        sample_is_small.iter_mut().step_by(300).for_each(|small| small[2] = 14.0);
        // Many bins along one side, and many samples along the other.
        let mut one_is_long = wide(8000, 300.0);
        one_is_long[5][2] = 4200.0;
        for (shape, rows, bins) in [
            ([1, 32, 1, 4000], sample_is_small, [7, 7]),
            ([1, 1, 2, 4200], one_is_long, [256, 1]),
            ([1, 1, 1, 100_000], wide(100, 99_999.0), [16, 1]),
            ([1, 1, 100_000, 1], vec![[0.0, 0.0, 1.0, 99_999.0]; 64], [1, 1]),
        ] {
            let cpu = Cpu::parallel(1).options();
            let params = RoiAlignParams::new(bins).rois_gradient(true);
            let pooled_shape = [rows.len(), shape[1], bins[0], bins[1]];
            let map = vec![1.0f32; shape.iter().product()];
            let mut pooled = vec![0.0f32; pooled_shape.iter().product()];
            let mut grad_map = vec![f32::NAN; map.len()];
            let mut grad_rois = vec![f32::NAN; 4 * rows.len()];
            let (result, peak) = watch_allocations(isize::MAX, || {
                let map = Tensor::new(&map, &shape)?;
                let rois = Tensor::new(rows.as_flattened(), &[rows.len(), 4])?;
                let output = TensorMut::new(&mut pooled, &pooled_shape)?;
                roikit::roi_align(map, rois, &params, output, &cpu)?;
                let from = Tensor::new(&pooled, &pooled_shape)?;
                let to_map = Some(TensorMut::new(&mut grad_map, &shape)?);
                let to_rois = Some(TensorMut::new(&mut grad_rois, &[rows.len(), 4])?);
                roikit::roi_align_backward(from, Some(map), rois, &params, to_map, to_rois, &cpu)
            });
            result.unwrap();
            assert!((1..=32 << 20).contains(&peak), "{peak} bytes for {shape:?}");
            assert!(pooled.iter().all(|value| (value - 1.0).abs() < 1e-4));
            assert!(grad_rois.iter().all(|&value| value == 0.0));
        }
    });
}

/// The most that is allocated for both passes and both gradients, on a map of ones and one thread.
fn peak_scratch(shape: [usize; 4], rows: &[[f32; 5]], params: RoiAlignParams) -> Result<usize> {
    let cpu = Cpu::parallel(1).options();
    let params = params.rois_gradient(true);
    let pooled_shape = roikit::roi_align_output_shape(shape, rows.len(), &params)?;
    let map = vec![1.0f32; shape.iter().product()];
    let mut pooled = vec![0.0f32; pooled_shape.iter().product()];
    let mut grad_map = map.clone();
    let mut grad_rois = rows.to_vec();
    let (result, peak) = watch_allocations(isize::MAX, || {
        let map = Tensor::new(&map, &shape)?;
        let rois = Tensor::new(rows.as_flattened(), &[rows.len(), 5])?;
        roikit::roi_align(map, rois, &params, TensorMut::new(&mut pooled, &pooled_shape)?, &cpu)?;
        let from = Tensor::new(&pooled, &pooled_shape)?;
        let to_map = Some(TensorMut::new(&mut grad_map, &shape)?);
        let to_rois = Some(TensorMut::new(grad_rois.as_flattened_mut(), &[rows.len(), 5])?);
        roikit::roi_align_backward(from, Some(map), rois, &params, to_map, to_rois, &cpu)
    });
    result.map(|()| peak)
}

/// A record for each row of pixels between these boxes would take 128 MB.
#[test]
fn scratch_is_bounded_between_boxes_at_the_ends_of_a_tall_map() {
    isolated(&[&[]], |_| {
        let rows = [0.0, 7_999_900.0].map(|top| [0.0, 0.0, top, 2.0, top + 28.0]);
        let params = RoiAlignParams::new([14, 14]).sampling_ratio(2);
        let peak = peak_scratch([1, 1, 8_000_000, 2], &rows, params).unwrap();
        assert!((1..=32 << 20).contains(&peak), "{peak} bytes");
    });
}

/// The empty lists of taps of these rows would take 80 MB.
#[test]
fn scratch_is_bounded_for_padding_rows_of_many_bins() {
    isolated(&[&[]], |_| {
        let params = RoiAlignParams::new([16_384, 1]);
        for channels in [1, 0] {
            let peak = peak_scratch([1, channels, 4, 4], &[[-1.0; 5]; 600], params).unwrap();
            assert!((1..=32 << 20).contains(&peak), "{peak} bytes for {channels} channels");
        }
    });
}

/// The taps of these boxes are several times what may be stored at once. The direct strategy would
/// read the channels one at a time.
#[test]
fn the_gradient_of_many_boxes_is_taken_in_rounds_with_vectors() -> Result<()> {
    const DISTINCT: usize = 47;
    let params = RoiAlignParams::new([7, 7]).sampling_ratio(4).rois_gradient(true);
    let shape = [1, 32, 40, 40];
    let map: Vec<f32> = (0..shape.iter().product()).map(|i: usize| (i as f32).sin()).collect();
    let gradient_of = |count: usize| -> Result<Vec<[f32; 4]>> {
        let corner = |roi: usize| (roi % DISTINCT) as f32 * 0.37;
        let rows: Vec<_> = (0..count).map(corner).map(|at| [at, 2.3, at + 19.1, 30.0]).collect();
        let ones = vec![1.0f32; count * shape[1] * 7 * 7];
        let mut gradient = vec![[f32::NAN; 4]; count];
        roikit::roi_align_backward(
            Tensor::new(&ones, &[count, shape[1], 7, 7])?,
            Some(Tensor::new(&map, &shape)?),
            Tensor::new(rows.as_flattened(), &[count, 4])?,
            &params,
            None,
            Some(TensorMut::new(gradient.as_flattened_mut(), &[count, 4])?),
            &Cpu::parallel(2).options(),
        )?;
        assert!(!last_dispatch().used(Strategy::Direct));
        Ok(gradient)
    };
    let once = gradient_of(DISTINCT)?;
    assert_ne!(once[0], once[1]);
    for (roi, row) in gradient_of(6000)?.iter().enumerate() {
        assert_eq!(row, &once[roi % DISTINCT], "box {roi}");
    }
    Ok(())
}
