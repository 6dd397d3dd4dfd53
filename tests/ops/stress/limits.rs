//! Each stated limit, and tensors past 2^31 elements, under a cap on memory and time.

use half::slice::HalfBitsSliceExt;
use roikit::DType::{F16, F32, F64};
use roikit::ErrorKind::InvalidArgument;
use roikit::RoiAlignMode::Max;
use roikit::testing::{Strategy, Tuning};
use roikit::{
    CropAndResizeParams, DeformConv2dParams, DeformPsroiPoolParams, MultiScaleRoiAlignParams,
    Options, RoiAlignParams, RoiAlignRotatedParams, Tensor, TensorMut, f16,
};

use super::{POOLERS, by_rows, calls, limit_cpu_time, operators, with_address_space};
use crate::harness::process::{isolated, watch_allocations};
use crate::harness::{Array, Body, Buffers, Call, Cpu, Operator, Plan, Target, assert_refused};
use crate::{attention, crop, deform_conv, deform_pool, pyramid, roi_align, rotated};

/// Runs `body` in a process with this many more megabytes of address space, and seconds of CPU.
fn capped(megabytes: usize, seconds: u64, body: impl FnOnce()) {
    // glibc would reserve 64 MB for each thread's own heap.
    isolated(&[&[("MALLOC_ARENA_MAX", "1")]], |_| {
        limit_cpu_time(seconds);
        with_address_space(megabytes << 20, body);
    });
}

/// `case(limit)` must match the oracle, and `case(limit + 1)` be refused by this name. It is in
/// f64, as a rotated box adds its 65,536 samples to a pixel one by one, which f32 cannot do to
/// 1e-4.
fn assert_limit<O: Operator>(name: &str, limit: usize, case: impl Fn(usize) -> O) {
    let at = case(limit);
    let past = case(limit + 1);
    for call in Call::both(&at, F64) {
        call.check(&Cpu::parallel(2), Plan::NCHW);
        let result = Call { operator: &past, ..call }.try_run(&Cpu::parallel(2), Plan::NCHW);
        assert_refused(result, InvalidArgument, &[name, &limit.to_string()]);
    }
}

const SHAPE: [usize; 4] = [1, 9, 7, 9];

#[test]
fn a_pooled_side_is_at_most_16384() {
    capped(256, 60, || {
        for pooled in [|side| [side, 1], |side| [1, side]] {
            let [at, past] = [16384, 16385].map(|side| operators([1, 2, 7, 9], 1, pooled(side)));
            for (index, call) in calls(&at[..POOLERS]).into_iter().enumerate() {
                call.check(&Cpu::parallel(2), Plan::NCHW);
                let call = Call { operator: &*past[index / 2], ..call };
                let result = call.try_run(&Cpu::default(), Plan::NCHW);
                assert_refused(result, InvalidArgument, &["_size", "16384"]);
            }
        }
        assert_limit("part_size", 16384, |parts| {
            let params = DeformPsroiPoolParams::new([2, 2]).part_size(parts);
            deform_pool::Case::scattered(SHAPE, 2, params)
        });
    });
}

#[test]
fn a_bin_has_at_most_256_samples_a_side() {
    capped(256, 60, || {
        let name = "sampling_ratio";
        let size = [1, 2];
        let shape = [1, 2, 7, 9];
        let plain = RoiAlignParams::new(size);
        for params in [plain, plain.mode(Max), plain.rois_gradient(true)] {
            assert_limit(name, 256, |n| {
                roi_align::Case::scattered(shape, 1, params.sampling_ratio(n))
            });
        }
        let params = MultiScaleRoiAlignParams::new(size, pyramid::SCALES);
        assert_limit(name, 256, |n| pyramid::Case::scattered(shape, 1, params.sampling_ratio(n)));
        let params = RoiAlignRotatedParams::new(size);
        assert_limit(name, 256, |n| rotated::Case::scattered(shape, 1, params.sampling_ratio(n)));
        let params = DeformPsroiPoolParams::new(size).trans_std(0.1);
        assert_limit("sample_per_part", 256, |n| {
            deform_pool::Case::scattered(shape, 1, params.sample_per_part(n)).moved(1, 0, F32)
        });
    });
}

#[test]
fn a_convolutions_steps_are_less_than_2_to_the_31() {
    capped(256, 60, || {
        let most = i32::MAX as usize;
        let plain = DeformConv2dParams::default();
        let case =
            |params| deform_conv::Case { params, ..deform_conv::Case::new(SHAPE, 3, [1, 1]) };
        assert_limit("stride", most, |n| case(plain.stride([n, 1])));
        assert_limit("dilation", most, |n| case(plain.dilation([1, n])));
        assert_limit("padding", most, |n| case(plain.stride([most; 2]).padding([n; 2])));
    });
}

/// With adaptive sampling, the box has 10^15 samples.
#[test]
fn a_coordinate_is_at_most_2_to_the_24() {
    capped(256, 60, || {
        let size = [3, 3];
        let shape = [1, 9, 2, 2];
        let plain = RoiAlignParams::new([3, 3]);
        let scales = MultiScaleRoiAlignParams::new(size, &[1.0]);
        let deformed = DeformPsroiPoolParams::new(size).trans_std(0.1);
        let operators: [Box<dyn Operator>; 7] = [
            Box::new(roi_align::Case::scattered(shape, 1, plain)),
            Box::new(roi_align::Case::scattered(shape, 1, plain.mode(Max))),
            Box::new(roi_align::Case::scattered(shape, 1, plain.rois_gradient(true))),
            Box::new(pyramid::Case::scattered(shape, 1, scales)),
            Box::new(crop::Case::scattered(shape, 1, CropAndResizeParams::new(size))),
            Box::new(deform_pool::Case::scattered(shape, 1, deformed).moved(1, 0, F32)),
            Box::new(rotated::Case::scattered(shape, 1, RoiAlignRotatedParams::new(size))),
        ];
        let most = 2f64.powi(24);
        for mut call in calls(&operators) {
            let index = 1 + usize::from(call.is_backward);
            let mut run = |edge: f64| {
                let row = &mut call.inputs[index].values;
                match row.len() {
                    6 => row[1..].copy_from_slice(&[1.0, 1.0, most, edge, 30.0]),
                    len => row[len - 4..].copy_from_slice(&[-most, -most, most, edge]),
                }
                call.try_run(&Cpu::default(), Plan::NCHW)
            };
            assert!(run(most).unwrap().iter().flat_map(|a| &a.values).all(|v| v.is_finite()));
            assert_refused(run(most + 2.0), InvalidArgument, &["row 0", "2^24"]);
        }
    });
}

/// Counts what the call allocates, and not the tester's own buffers.
#[derive(Debug)]
struct AtMost(usize);

impl Target for AtMost {
    fn run(&self, buffers: &mut Buffers, body: Body) -> roikit::Result<()> {
        let packed = Tuning { strategy: Some(Strategy::Packed), ..Tuning::default() };
        let cpu = Cpu { tuning: packed, ..Cpu::parallel(1) };
        let (result, peak) = watch_allocations(isize::MAX, || cpu.run(buffers, body));
        assert!(peak <= self.0, "{peak} bytes");
        result
    }
}

/// Packed, with its channel padded to a vector, the map would take 100 MB or more.
#[test]
fn scratch_is_at_most_64_mb_a_thread() {
    capped(1024, 60, || {
        let operators = operators([1, 1, 1800, 1800], 8, [2, 2]);
        // The convolution has its own test.
        for call in calls(&operators[..operators.len() - 1]) {
            call.check(&AtMost(64 << 20), Plan::NCHW);
        }
    });
}

/// An input with its first axis `count` long. The last slice is the given one, and so are all the
/// others unless they are rows of `rois`, which become padding.
struct Stretched {
    halves: Vec<f16>,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Stretched {
    fn new(array: &Array, count: usize, is_rois: bool) -> Self {
        let mut shape = array.shape.clone();
        let step = |axis: usize| array.shape[axis + 1..].iter().product::<usize>() as isize;
        let mut strides: Vec<_> = (0..shape.len()).map(step).collect();
        let mut halves: Vec<_> = array.values.iter().map(|&value| f16::from_f64(value)).collect();
        if count > 1 {
            assert_eq!(std::mem::replace(&mut shape[0], count), 1);
            match is_rois {
                true => halves = [vec![-f16::ONE; (count - 1) * halves.len()], halves].concat(),
                false => strides[0] = 0,
            }
        }
        Self { halves, shape, strides }
    }

    fn view(&self) -> Tensor<'_> {
        Tensor::strided(&self.halves, 0, &self.shape, &self.strides).unwrap()
    }
}

/// Needs 4.3 GB. Where an operator has padding rows, they keep the arithmetic short.
fn assert_right_past_2_to_the_31(operator: &dyn Operator, bits: &mut [u16], stretched: &[usize]) {
    let narrow = |array: &Array| array.cast(if array.dtype == F32 { F16 } else { array.dtype });
    let [forward, backward] =
        Call::both_from(operator, operator.inputs(F16).iter().map(narrow).collect());
    let each = forward.expected[0].values.len();
    let count = (1 << 31) / each + 2;
    let options = Options::default().num_threads(2);
    let last = (count - 1) * each;
    let mut shape = forward.expected[0].shape.clone();
    shape[0] = count;
    let stretch = |(index, array): (usize, &Array)| {
        let is_rois = array.shape.len() == 2 && array.shape[1] > 4;
        Stretched::new(array, if stretched.contains(&index) { count } else { 1 }, is_rois)
    };
    let owners: Vec<_> = forward.inputs.iter().enumerate().map(stretch).collect();
    let mut inputs: Vec<_> = owners.iter().map(Stretched::view).collect();
    if let Some(index) = forward.inputs.iter().position(|array| array.dtype != F16) {
        inputs[index] = Tensor::strided(&[0i32], 0, &[count], &[0]).unwrap();
    }
    let read =
        |halves: &[f16], like: &Array| Array::from_fn(F16, &like.shape, |i| halves[i].to_f64());

    let pooled = &mut bits.reinterpret_cast_mut::<f16>()[..count * each];
    pooled[last - 2 * each..].fill(f16::NAN);
    operator.forward(&inputs, TensorMut::new(pooled, &shape).unwrap(), &options).unwrap();
    assert!(!pooled[last - 2 * each..].iter().any(|value| value.is_nan()), "{forward:?}");
    read(&pooled[last..], &forward.expected[0]).assert_close(&forward.expected[0], &forward);

    // The last slice alone has a gradient. That of the first input that is not stretched is read.
    pooled.fill(f16::ZERO);
    pooled[last..].copy_from_slice(&Stretched::new(&backward.inputs[0], 1, false).halves);
    let index = (0..).find(|index| !stretched.contains(index)).unwrap();
    let expected = &backward.expected[index];
    let mut grad = vec![f16::NAN; expected.values.len()];
    let mut grads: Vec<_> = backward.expected.iter().map(|_| None).collect();
    grads[index] = Some(TensorMut::new(&mut grad, &expected.shape).unwrap());
    operator.backward(Tensor::new(pooled, &shape).unwrap(), &inputs, grads, &options).unwrap();
    read(&grad, expected).assert_close(expected, &backward);
}

/// Two boxes, whose NHWC bins lie 2^31 elements apart.
fn assert_rows_reach_past_2_to_the_31(bits: &mut [u16]) {
    let case = roi_align::Case::scattered([1, 32, 8, 8], 1, RoiAlignParams::new([2, 2]));
    let rois = Array::rows(F16, &[[0.0, 1.0, 1.5, 6.0, 7.0]]);
    let [forward, backward] =
        Call::both_from(&case, vec![Array::random(F16, &case.shape, 0), rois]);
    let [map, rois] = [(0, 1), (1, 2)].map(|(i, n)| Stretched::new(&forward.inputs[i], n, false));
    let pooled = bits.reinterpret_cast_mut::<f16>();
    let far = 1 << 31;
    let inputs = [map.view(), rois.view()];
    let shape = [2, 32, 2, 2];
    let strides = [far as isize, 1, 64, 32];
    let output = TensorMut::strided(pooled, 0, &shape, &strides).unwrap();
    case.forward(&inputs, output, &by_rows().options()).unwrap();
    assert!(by_rows().was_obeyed(F16));
    let last = Array::from_fn(F16, &[1, 32, 2, 2], |i| pooled[far + i % 4 * 32 + i / 4].to_f64());
    last.assert_close(&forward.expected[0], &forward);

    pooled[..128].fill(f16::ZERO);
    let from = Tensor::strided(pooled, 0, &shape, &strides).unwrap();
    let mut grad = [f16::NAN; 2048];
    let grads = vec![TensorMut::new(&mut grad, &case.shape).ok(), None];
    case.backward(from, &inputs, grads, &by_rows().options()).unwrap();
    assert!(by_rows().was_obeyed(F16));
    let grad = Array::from_fn(F16, &case.shape, |i| grad[i].to_f64());
    grad.assert_close(&backward.with_source(last).expected[0], &backward);
}

/// Each of the tensors in turn has its two pixels, or its two queries, 2^31 elements apart.
fn assert_attention_reaches_past_2_to_the_31(bits: &mut [u16]) {
    let case = attention::Case::new(&[[1, 2]], 16, 2, 4);
    let far = 1 << 31;
    let vast = bits.reinterpret_cast_mut::<f16>();
    for call in Call::both(&case, F16) {
        let floats = &call.inputs[..call.inputs.len() - 1];
        let arrays = [floats, &call.expected].concat();
        let turns = (0..arrays.len()).flat_map(|i| [(i, Strategy::Packed), (i, Strategy::Direct)]);
        for (chosen, strategy) in turns {
            let mut owners: Vec<_> =
                arrays.iter().map(|array| Stretched::new(array, 1, false)).collect();
            owners[floats.len()..].iter_mut().for_each(|output| output.halves.fill(f16::NAN));
            let half = owners[chosen].halves.len() / 2;
            let place = |i: usize| i / half * far + i % half;
            owners[chosen].halves.iter().enumerate().for_each(|(i, &value)| vast[place(i)] = value);
            owners[chosen].strides[1] = far as isize;

            let mut lent = Some(&mut *vast);
            let mut inputs = Vec::new();
            let mut outputs = Vec::new();
            for (index, Stretched { halves, shape, strides }) in owners.iter_mut().enumerate() {
                let memory = lent.take_if(|_| index == chosen).unwrap_or(halves);
                match index < floats.len() {
                    true => inputs.push(Tensor::strided(memory, 0, shape, strides).unwrap()),
                    false => outputs.push(TensorMut::strided(memory, 0, shape, strides).ok()),
                }
            }
            inputs.push(Tensor::new(&[1, 2], &[1, 2]).unwrap());
            let options =
                Options::default().tuning(Tuning { strategy: Some(strategy), ..Tuning::default() });
            match call.is_backward {
                true => case.backward(inputs[0], &inputs[1..], outputs, &options).unwrap(),
                false => case.forward(&inputs, outputs.remove(0).unwrap(), &options).unwrap(),
            }

            owners[chosen].halves = (0..2 * half).map(|i| vast[place(i)]).collect();
            for (output, expected) in owners[floats.len()..].iter().zip(&call.expected) {
                let got = Array::from_fn(F16, &expected.shape, |i| output.halves[i].to_f64());
                got.assert_close(expected, &(&call, chosen, strategy));
            }
        }
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn an_output_of_more_than_2_to_the_31_elements_is_right_at_its_end() {
    capped(4096 + 512, 300, || {
        let mut bits = vec![0; (1 << 31) + (1 << 20)];
        roikit::advise_huge_pages(bits.as_ptr().cast(), size_of_val(&bits[..]));
        let pools = operators([1, 1024, 8, 8], 1, [16, 16]);
        for operator in &pools[..POOLERS] {
            assert_right_past_2_to_the_31(
                &**operator,
                &mut bits,
                &[operator.maps(), operator.maps() + 1],
            );
        }
        assert_rows_reach_past_2_to_the_31(&mut bits);
        assert_attention_reaches_past_2_to_the_31(&mut bits);
        let conv = deform_conv::Case::new([1, 1, 16, 16], 256, [1, 1]);
        assert_right_past_2_to_the_31(
            &deform_conv::Case { bias: false, mask: false, ..conv },
            &mut bits,
            &[0, 1],
        );
    });
}
