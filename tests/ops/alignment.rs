//! Arrays that do not start on a cache line, as NumPy's do not, give the same bits by the same strategy.

use roikit::DType::{F16, F32, F64};
use roikit::testing::{Strategy, Tuning, last_dispatch};
use roikit::{DeformPsroiPoolParams, Isa, RoiAlignParams};

use crate::harness::{Call, Cpu, Layout, Operator, Plan};
use crate::{deform_pool, roi_align};

const NHWC: [usize; 4] = [1, 3, 2, 0];
const NCHW: [usize; 4] = [3, 2, 1, 0];

/// Dense, and starting `shift` elements past a cache line.
fn shifted(order: [usize; 4], shift: usize) -> Layout {
    Layout::Any { order, gaps: [0; 4], flipped: [false; 4], shift }
}

/// Each instruction set, with non-temporal stores however small the call.
fn streaming(strategy: Strategy) -> impl Iterator<Item = Cpu> {
    let tuning =
        Tuning { strategy: Some(strategy), always_stream: true, ..Cpu::parallel(3).tuning };
    let isas = Isa::ALL.iter().filter(|isa| isa.is_available());
    isas.map(move |&isa| Cpu { isa: Some(isa), threads: 3, tuning })
}

#[test]
fn slabs_are_rotated_to_any_16_byte_alignment() {
    let upright = RoiAlignParams::new([3, 4]).sampling_ratio(2);
    let deformed = DeformPsroiPoolParams::new([2, 3]).trans_std(0.1);
    // One slab, a last slab of one line, and several. The first has more bins than pixels.
    let operators: [&dyn Operator; 3] = [
        &roi_align::Case::scattered([1, 32, 5, 6], 9, upright),
        &roi_align::Case::scattered([2, 160, 9, 17], 4, upright),
        &roi_align::Case::scattered([1, 288, 4, 5], 8, upright),
    ];
    let moved = deform_pool::Case::scattered([1, 96, 6, 7], 8, deformed).moved(1, 0, F32);
    for dtype in [F32, F16, F64] {
        let [moved_forward, moved_backward] = Call::both(&moved, dtype);
        let calls = operators.map(|operator| Call::both(operator, dtype));
        let calls = calls.iter().flatten().chain([&moved_forward, &moved_backward]);
        for (call, cpu) in
            calls.flat_map(|call| streaming(Strategy::Rows).map(move |cpu| (call, cpu)))
        {
            // Bins that are moved one by one form no rows backward.
            let has_rows = !std::ptr::eq(call, &moved_backward);
            let aligned = &call.check(&cpu, Plan::NHWC)[0];
            for bytes in [[16, 16], [32, 48], [48, 0], [0, 32], [8, 8]] {
                let [input, output] = bytes.map(|bytes| shifted(NHWC, bytes / dtype.size()));
                let plan = Plan::write(input, output);
                call.run(&cpu, plan)[0].assert_same_bits(aligned, &(call, cpu, plan));
                assert!(
                    last_dispatch().used(Strategy::Rows) == has_rows || bytes[1] % 16 != 0,
                    "{call:?}, {plan:?}"
                );
            }
            call.check(&cpu, Plan::write(shifted(NHWC, 4), shifted(NHWC, 4)).adding(true));
        }
    }
}

#[test]
fn planar_gradients_are_stored_at_any_alignment() {
    let case = roi_align::Case::scattered([1, 20, 6, 160], 5, RoiAlignParams::new([2, 2]));
    let [_, call] = Call::both(&case, F32);
    for cpu in [Strategy::Packed, Strategy::Lines].into_iter().flat_map(streaming) {
        let aligned = &call.check(&cpu, Plan::NCHW)[0];
        for shift in [1, 4, 8, 12, 15] {
            let plan = Plan::write(Layout::Nchw, shifted(NCHW, shift));
            call.run(&cpu, plan)[0].assert_same_bits(aligned, &(cpu, plan));
        }
    }
}
