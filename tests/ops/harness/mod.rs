//! The tester that all operators and devices share.

mod array;
mod buffer;
pub mod checks;
pub mod gpu;
pub mod gpu_checks;
pub mod guard;
pub mod process;
mod target;
mod tester;

pub use array::{Array, FLOATS, Rng, decode, encode};
pub use buffer::{Buffer, Layout};
pub use target::{Body, Buffers, Cpu, Target, plain_target, targets};
pub use tester::{Call, Operator, Plan};

use std::ffi::{CStr, c_char};

use roikit::{DType, ErrorKind, Result};

/// How many seeded cases a random test draws: `ROIKIT_TEST_CASES` if that is set, or else `default`.
pub fn random_case_count(default: u64) -> u64 {
    std::env::var("ROIKIT_TEST_CASES").map_or(default, |count| count.parse().unwrap())
}

/// The call must have failed in this way, with each of `words` in its message.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("accepted, expected an error with {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}

/// Both directions must refuse `case` once `spoil` has changed the forward call's inputs.
#[track_caller]
pub fn assert_inputs_refused(
    case: &dyn Operator,
    spoil: impl Fn(&mut [Array]),
    kind: ErrorKind,
    words: &[&str],
) {
    for mut call in Call::both(case, DType::F32) {
        spoil(&mut call.inputs[usize::from(call.is_backward)..]);
        assert_refused(call.try_run(&Cpu::parallel(2), Plan::NCHW), kind, words);
    }
}

/// The message of this thread's latest failed call from C.
pub fn last_error() -> String {
    unsafe extern "C" {
        safe fn roikit_last_error() -> *const c_char;
    }
    // SAFETY: the message is terminated, and stands until this thread's next failure.
    unsafe { CStr::from_ptr(roikit_last_error()) }.to_string_lossy().into_owned()
}

/// Declares the standard tests of an operator, given a function that lists its fixed cases and
/// one that draws a case from an [`Rng`].
macro_rules! operator_tests {
    ($cases:path, $random:path) => {
        $crate::harness::operator_tests!(forward only: $cases, $random);
        $crate::harness::operator_tests!(@each $cases;
            every_strategy_runs_on_every_isa_and_dtype
            skipping_one_gradient_leaves_the_others_right_on_cpu_and_gpu
            backward_is_the_adjoint_of_forward_on_cpu_and_gpu
            a_non_finite_value_reaches_what_it_touches_and_no_more_on_cpu_and_gpu
        );
    };
    // Those that also suit an operator with no backward call.
    (forward only: $cases:path, $random:path) => {
        $crate::harness::operator_tests!(@each $cases;
            every_target_and_layout_matches_the_oracle_on_cpu_and_gpu
            nothing_is_touched_beyond_either_end_of_a_tensor
            broadcast_inputs_match_the_oracle_on_cpu_and_gpu
            bits_are_the_same_on_1_2_and_7_threads
            forward_bits_are_the_same_under_every_strategy
            halves_are_the_f32_result_rounded_once_on_cpu_and_gpu
        );

        #[test]
        fn random_cases_match_the_oracle_on_cpu_and_gpu() {
            $crate::harness::checks::random_cases_match_the_oracle_on_cpu_and_gpu($random);
        }
    };
    (@each $cases:path; $($check:ident)*) => {$(
        #[test]
        fn $check() {
            $crate::harness::checks::$check(&$cases());
        }
    )*};
}
pub(crate) use operator_tests;
