//! The workspace, level shapes on either device, and the paths of the engine for points that the
//! shared cases do not reach.

use std::ptr::null_mut;

use half::f16;
use roikit::DType::{BF16, F16, F32, I64, U64};
use roikit::{Device, ErrorKind, Options, Result, Tensor, TensorMut};

use super::{Case, LOCATIONS, cases};
use crate::harness::gpu::{Current, Gpu, Memory};
use crate::harness::{
    Array, Body, Buffers, Call, Layout, Operator, Plan, Target, assert_refused, gpu_checks,
};

/// Two passes of the sort, on more tiles than a narrow grid has blocks.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn quick_points_are_sorted_in_tiles() {
    let case = Case::new(&[[17, 19], [3, 2]], 4, 530, 4);
    let [_, backward] = Call::both(&case, F32);
    backward.check(&Gpu::Bare, Plan::NCHW);
}

/// The counts of so many tiles are scanned in more than one round, and the cells need three digits.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_long_segment_on_a_large_level_is_sorted() {
    let case = Case { heads: 1, ..Case::new(&[[260, 255]], 1, 17_000, 4) };
    let [_, backward] = Call::both(&case, F32);
    backward.check(&Gpu::Bare, Plan::NCHW);
}

/// Each size of team, on both sides of a slab, with few points for each pixel and with many.
fn teams() -> impl Iterator<Item = Case> {
    [4, 8, 12, 16, 32, 64, 128, 136, 264].into_iter().flat_map(|channels| {
        [3, 21].map(|queries| Case::new(&[[4, 5], [2, 3]], channels, queries, 3))
    })
}

/// Dense tensors are read as vectors, and the others element by element.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn bits_are_the_same_in_every_layout_and_whichever_gradients_are_wanted() {
    for case in teams() {
        for call in [F32, F16].into_iter().flat_map(|dtype| Call::both(&case, dtype)) {
            let dense = call.check(&Gpu::Bare, Plan::NCHW);
            let sparse = Plan::write(Layout::Sparse, Layout::Reversed);
            let skipping = (0..3).map(|skip| Plan { skip: Some(skip), ..Plan::NCHW });
            for plan in skipping.filter(|_| call.is_backward).chain([sparse]) {
                for (i, got) in call.run(&Gpu::OwnContext, plan).iter().enumerate() {
                    if plan.wants(i) {
                        got.assert_same_bits(&dense[i], &(&call, plan));
                    }
                }
            }
        }
    }
}

/// A lane has twice as many channels of a half.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn halves_are_the_f32_result_rounded_once_in_every_team() {
    for case in teams().map(|case| Case { dtypes: [Some(F32); 2], ..case }) {
        for call in Call::both(&case, BF16) {
            let widen = |a: &Array| if a.dtype == BF16 { a.cast(F32) } else { a.clone() };
            let wide = call.with_inputs(call.inputs.iter().map(widen).collect());
            let full = wide.run(&Gpu::Bare, Plan::NCHW);
            for (half, full) in call.run(&Gpu::Bare, Plan::NCHW).iter().zip(full) {
                half.assert_same_bits(&full.cast(half.dtype), &call);
            }
        }
    }
}

/// Both shapes have more cells than there is room to keep sums for.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn thin_or_overlapping_levels_outgrow_the_kept_cells() {
    let thin = Case::new(&[[1, 150], [90, 1]], 8, 200, 2);
    let overlapping = Case::new(&[[9, 10]; 4], 8, 100, 2).placed(&[0, 3, 1, 0], 93);
    for case in [thin, overlapping] {
        gpu_checks::check_dense(&case);
    }
}

/// Runs on both sides of every cut, which start on both sides of one too.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn points_may_crowd_into_a_few_cells() {
    let runs = [1, 63, 64, 65, 127, 128, 129, 64, 63, 500, 2];
    let cells: Vec<_> = runs.iter().enumerate().flat_map(|(cell, &run)| vec![cell; run]).collect();
    // Cells keep their sums on the first level, and not on the second.
    for (height, channels) in [(2, 32), (40, 32), (2, 136), (40, 3)] {
        let case = Case::new(&[[height, runs.len()]], channels, cells.len(), 1);
        let mut inputs = case.inputs(F32);
        inputs[LOCATIONS] = Array::from_fn(F32, &inputs[LOCATIONS].shape, |i| {
            let within = 0.6 + (i % 7) as f64 / 10.0;
            let cell = cells[i / 2 / case.heads * 5 % cells.len()] as f64;
            if i % 2 == 0 { (cell + within) / runs.len() as f64 } else { within / height as f64 }
        });
        let [_, backward] = Call::both_from(&case, inputs);
        backward.check(&Gpu::Bare, Plan::NCHW);
    }
}

/// Gives the GPU call its shapes in the CPU's memory, which is spoilt as soon as the call returns.
#[derive(Debug)]
struct ShapesOnCpu(Gpu, Array);

impl Target for ShapesOnCpu {
    fn run(&self, buffers: &mut Buffers, body: Body) -> Result<()> {
        let Self(gpu, shapes) = self;
        gpu.run(buffers, &|inputs, outputs, options| {
            let mut rows: Vec<_> = shapes.values.iter().map(|&value| value as i64).collect();
            let mut inputs = inputs.to_vec();
            *inputs.last_mut().unwrap() = Tensor::new(&rows, &shapes.shape)?;
            let outcome = body(&inputs, outputs, options);
            rows.fill(-1);
            std::hint::black_box(rows);
            outcome
        })
    }
}

/// The last case has more levels than one launch passes, or one warp reads at a time.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn shapes_on_either_device_give_the_same_bits_in_any_context_and_in_a_graph() {
    let many: Vec<_> = (0..70).map(|i| [i % 3, 1 + i % 4]).collect();
    let placed = cases().into_iter().find(|case| case.placement.is_some()).unwrap();
    for case in [cases().remove(0), placed, Case { heads: 1, ..Case::new(&many, 8, 5, 2) }] {
        for call in &Call::both(&case, F16) {
            for gpu in Gpu::ALL {
                let results = call.check(&gpu, Plan::NCHW);
                let on_cpu = ShapesOnCpu(gpu, case.spatial_shapes());
                for (got, wanted) in call.run(&on_cpu, Plan::NCHW).iter().zip(&results) {
                    got.assert_same_bits(wanted, &(call, gpu));
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn shapes_that_do_not_fit_give_nan_or_from_the_cpu_an_error() {
    let wraps = 2f64.powi(16);
    let sides = [[2.0, 3.0], [0.0, 3.0], [-2.0, -2.0], [wraps, wraps], [wraps * wraps + 2.0, 2.0]];
    let placed = [[2.0, 2.0, 13.0], [2.0, 2.0, -1.0], [0.0, 2.0, 17.0], [2.0, 2.0, wraps * wraps]];
    let misfits = (sides.iter().map(|&row| Array::rows(I64, &[[3.0, 4.0], row])))
        .chain(placed.iter().map(|&row| Array::rows(I64, &[[3.0, 4.0, 0.0], row])))
        .chain([Array::rows(U64, &[[3.0, 4.0], [2f64.powi(63), 2.0]])]);
    for (turn, shapes) in misfits.enumerate() {
        let case =
            Case { skips: turn % 2 == 0, ..Case::new(&[[3, 4], [2, 2]], 8, 1 + 5 * turn, 2) };
        for mut call in Call::both(&case, F32) {
            *call.inputs.last_mut().unwrap() = shapes.clone();
            // What is added to is finite, so each NaN has been written.
            let results = call.run(&Gpu::Bare, Plan::NCHW.adding(true));
            let mut values = results.iter().flat_map(|result| &result.values);
            assert!(values.all(|value| value.is_nan()), "{call:?} with {:?}", shapes.values);
        }
    }

    let fitting = Case::new(&[[3, 4], [2, 2]], 8, 3, 2);
    let misfit = ShapesOnCpu(Gpu::Bare, Array::rows(I64, &[[3.0, 4.0], [2.0, 3.0]]));
    for call in Call::both(&fitting, F32) {
        let outcome = call.try_run(&misfit, Plan::NCHW);
        assert_refused(outcome, ErrorKind::InvalidArgument, &["spatial_shapes", "18 pixels"]);
    }
}

/// Takes 4.3 GB of address space, and touches little of it. The first stride allows vectors.
#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn offsets_may_pass_2_to_the_31_elements() -> Result<()> {
    const ROWS: usize = 5;
    const CHANNELS: usize = 8;
    let case = Case { heads: 1, ..Case::new(&[[1, ROWS]], CHANNELS, ROWS, 4) };
    let _context = Current::primary(0);
    let stream = null_mut();
    let device = Device::Cuda(0);
    let halves = |array: &Array| array.values.iter().map(|&v| f16::from_f64(v)).collect::<Vec<_>>();
    let vast = Memory::new(((1 << 31) + 256) * 2);
    for (call, far) in Call::both(&case, F16).iter().flat_map(|c| [(c, 1 << 29), (c, 1 << 29 | 1)])
    {
        // Each array with rows of channels in turn has them far apart.
        let arrays: Vec<_> = call.inputs.iter().chain(&call.expected).collect();
        let inputs = call.inputs.len();
        for chosen in [0, usize::from(call.is_backward), inputs] {
            let near: Vec<_> = (arrays.iter())
                .map(|array| match array.dtype {
                    F16 => Memory::of(&halves(array), stream),
                    _ => Memory::of(&[1, ROWS as i64], stream),
                })
                .collect();
            let cleared = Array::full(F16, &arrays[chosen].shape, f64::NAN);
            let values = halves(if chosen < inputs { arrays[chosen] } else { &cleared });
            values.chunks(CHANNELS).enumerate().for_each(|(i, v)| vast.write(i * far, v, stream));
            near[inputs].write(0, &[f16::NAN; ROWS * CHANNELS], stream);
            let far_strides = [0, far as isize, 1, 1];
            let place = |i: usize| match i == chosen {
                true => (vast.address(), Some(&far_strides[..arrays[i].shape.len()])),
                false => (near[i].address(), None),
            };
            let size = case.workspace(&call.inputs[call.is_backward.into()..], call.is_backward);
            let workspace = Memory::new(size);
            // SAFETY: each view lies in its own allocation, and the reads below wait for the work.
            let (views, output, options) = unsafe {
                let input = |i: usize| {
                    let Array { dtype, shape, .. } = arrays[i];
                    Tensor::from_raw(place(i).0, *dtype, device, shape, place(i).1)
                };
                let (to, strides) = place(inputs);
                (
                    (0..inputs).map(input).collect::<Result<Vec<_>>>()?,
                    TensorMut::from_raw(to, F16, device, &arrays[inputs].shape, strides)?,
                    Options::default().workspace(workspace.address(), size),
                )
            };
            if call.is_backward {
                // The gradient of the locations is asked for so that the value is read.
                let like = arrays[inputs + LOCATIONS];
                let to = near[inputs + LOCATIONS].address();
                // SAFETY: likewise.
                let slopes = unsafe { TensorMut::from_raw(to, F16, device, &like.shape, None) }?;
                let mut got = vec![f16::NAN; like.values.len()];
                near[inputs + LOCATIONS].write(0, &got, stream);
                let grads = vec![Some(output), Some(slopes), None];
                case.backward(views[0], &views[1..], grads, &options)?;
                near[inputs + LOCATIONS].read(0, &mut got, stream);
                Array::from_fn(F16, &like.shape, |i| got[i].to_f64()).assert_close(like, call);
            } else {
                case.forward(&views, output, &options)?;
            }
            let (memory, step) =
                if chosen == inputs { (&vast, far) } else { (&near[inputs], CHANNELS) };
            let mut got = [f16::NAN; ROWS * CHANNELS];
            got.chunks_mut(CHANNELS)
                .enumerate()
                .for_each(|(i, v)| memory.read(i * step, v, stream));
            let wanted = &call.expected[0];
            Array::from_fn(F16, &wanted.shape, |i| got[i].to_f64()).assert_close(wanted, call);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU, or the stand-in: make test-cuda"]
fn a_missing_or_short_workspace_is_refused() {
    gpu_checks::a_missing_or_short_workspace_is_refused(&cases()[0]);
}

fn workspace_size(value: [usize; 4], locations: [usize; 6], backward: bool) -> Result<usize> {
    let outline = |shape: &[usize]| Array { dtype: F16, shape: shape.into(), values: vec![] };
    super::workspace_size(&outline(&value), &outline(&locations), backward)
}

/// The shapes are those of Deformable DETR's encoder.
#[test]
fn the_workspace_is_bounded_whatever_the_batch() {
    let size = |images, backward| {
        workspace_size([images, 20_197, 8, 32], [images, 20_197, 8, 4, 4, 2], backward).unwrap()
    };
    assert!(size(100_000, false) < 1 << 10);
    assert!(size(1, true) < size(2, true));
    assert_eq!(size(10, true), size(100_000, true));
    assert!(size(10, true) < 513 << 20);
}

#[test]
fn an_image_that_is_too_large_for_the_gradient_is_named() {
    for (pixels, queries, name) in [(100, 1 << 27, "sampling_locations"), (1 << 27, 100, "value")] {
        let size =
            |backward| workspace_size([1, pixels, 8, 32], [1, queries, 8, 4, 4, 2], backward);
        assert!(size(false).is_ok());
        assert_refused(size(true), ErrorKind::Unsupported, &[name, "2^30"]);
    }
}
