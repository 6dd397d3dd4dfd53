//! The strategies, and the ways in which a call is cut into tasks.

use roikit::DType::{F32, F64};
use roikit::testing::{Strategy, last_dispatch};
use roikit::{DeformableAttentionGrads, DeformableAttentionInputs, Options, Tensor, TensorMut};

use super::{Case, cases};
use crate::harness::process::{isolated, watch_allocations};
use crate::harness::{Call, Cpu, FLOATS, Layout, Plan};

/// Each instruction set with this strategy, on one thread.
fn forcing(strategy: Strategy) -> impl Iterator<Item = Cpu> {
    let all = Cpu::all().into_iter();
    all.filter(move |cpu| cpu.tuning.strategy == Some(strategy) && cpu.threads == 1)
}

#[test]
fn both_strategies_run_on_every_isa_and_dtype() {
    let plans = [Plan::NCHW, Plan::write(Layout::SlicedNchw, Layout::SlicedNchw), Plan::NHWC];
    for (turn, case) in cases().iter().enumerate() {
        for call in FLOATS.into_iter().flat_map(|dtype| Call::both(case, dtype)) {
            for cpu in forcing(Strategy::Packed).chain(forcing(Strategy::Direct)) {
                for plan in plans {
                    call.check(&cpu, plan.adding(turn % 3 == 1));
                    assert!(cpu.was_obeyed(call.inputs[0].dtype), "{call:?} {cpu:?}");
                }
            }
        }
    }
}

/// The choice then follows the number of threads.
#[test]
fn whole_vectors_give_the_same_bits_under_both_strategies() {
    let cases = cases();
    for case in cases.iter().filter(|case| case.channels % 16 == 0) {
        for call in [F32, F64].into_iter().flat_map(|dtype| Call::both(case, dtype)) {
            for (packed, in_place) in forcing(Strategy::Packed).zip(forcing(Strategy::Direct)) {
                let [packed, in_place] = [packed, in_place].map(|cpu| call.run(&cpu, Plan::NCHW));
                packed.iter().zip(&in_place).for_each(|(a, b)| a.assert_same_bits(b, &call));
            }
        }
    }
}

#[test]
fn many_queries_pack_the_value_and_few_read_it_in_place() {
    for (queries, strategy) in [(400, Strategy::Packed), (10, Strategy::Direct)] {
        for call in Call::both(&Case::new(&[[20, 20]], 32, queries, 4), F32) {
            call.check(&Cpu::default(), Plan::NCHW);
            let used = Strategy::ALL.iter().filter(|&&each| last_dispatch().used(each));
            assert_eq!(used.collect::<Vec<_>>(), [&strategy], "{call:?}");
        }
    }
}

/// Together they may share a pass.
#[test]
fn a_gradient_has_the_same_bits_whichever_others_are_wanted() {
    for case in cases() {
        let [_, call] = Call::both(&case, F32);
        for cpu in [Cpu::parallel(1), Cpu::parallel(3)] {
            let all = call.check(&cpu, Plan::NCHW);
            for skipped in 0..3 {
                let some = call.run(&cpu, Plan { skip: Some(skipped), ..Plan::NCHW });
                assert!(some[skipped].values.iter().all(|value| value.is_nan()));
                for kept in (0..3).filter(|&kept| kept != skipped) {
                    some[kept].assert_same_bits(&all[kept], &call);
                }
            }
        }
    }
}

/// A copy of its plane for each thread would take 16 MB or more.
#[test]
fn many_threads_share_one_packed_copy_of_the_value() {
    isolated(&[&[]], |_| {
        let case = Case { images: 1, heads: 2, ..Case::new(&[[64, 64]], 32, 1600, 4) };
        let [call, _] = Call::both(&case, F32);
        let (alone, tensors) =
            watch_allocations(isize::MAX, || call.run(&Cpu::parallel(1), Plan::NCHW));
        let (shared, peak) =
            watch_allocations(isize::MAX, || call.run(&Cpu::parallel(32), Plan::NCHW));
        assert!(last_dispatch().used(Strategy::Packed) && last_dispatch().threads == 32);
        assert!(peak < tensors + (8 << 20), "{peak} bytes, and {tensors} on one thread");
        shared[0].assert_same_bits(&alone[0], &call);
    });
}

/// The shapes are those of Deformable DETR's encoder. Threads are counted only if they have a task.
#[test]
fn one_image_has_tasks_for_64_cores() {
    let shapes = [100, 152, 50, 76, 25, 38, 13, 19];
    let pixels = 20197;
    let value = [1, pixels, 8, 32];
    let points = [1, pixels, 8, 4, 4, 2];
    let constant =
        |shape: &[usize]| Tensor::strided(&[0.5f32; 32], 0, shape, &[0; 6][..shape.len()]).unwrap();
    let inputs = DeformableAttentionInputs {
        value: Tensor::strided(&[0.5f32; 32], 0, &value, &[0, 0, 0, 1]).unwrap(),
        spatial_shapes: Tensor::new(&shapes, &[4, 2]).unwrap(),
        sampling_locations: constant(&points),
        attention_weights: constant(&points[..5]),
    };
    /// Runs no task, which leaves them all to the caller.
    unsafe extern "C" fn no_threads(
        _: *mut std::ffi::c_void,
        _: usize,
        _: unsafe extern "C" fn(*mut std::ffi::c_void, usize),
        _: *mut std::ffi::c_void,
    ) {
    }
    let options = Options::default().num_threads(64);
    // SAFETY: the loop has no task running when it returns.
    let options = unsafe { options.parallel_for(Some(no_threads), std::ptr::null_mut()) };
    let mut memory = vec![0f32; pixels * 256];
    for of_value in [true, false] {
        let mut grads = DeformableAttentionGrads::default();
        match of_value {
            true => grads.value = TensorMut::new(&mut memory, &value).ok(),
            false => grads.sampling_locations = TensorMut::new(&mut memory, &points).ok(),
        }
        let grad_output =
            Tensor::strided(&[0.5f32; 256], 0, &[1, pixels, 256], &[0, 0, 1]).unwrap();
        roikit::multi_scale_deformable_attention_backward(grad_output, &inputs, grads, &options)
            .unwrap();
        assert_eq!(last_dispatch().threads, 64);
    }
}
