//! Storing results in the caller's tensors.

use half::{bf16, f16};

use crate::checker::{Output, Selection};
use crate::dtype::{DType, Element, Real};

/// Writes as many of `rows` as there is room for, -1 after them, and their count.
pub(super) fn store_selection(call: &Selection, rows: impl Iterator<Item = u32>) {
    let (indices, limit) = (call.indices(), call.limit());
    let (start, step) = (indices.address(&[]).cast::<i64>(), indices.view().strides()[0]);
    // SAFETY: each place is below `limit`, and so an element of the int64 `indices`, which no task is using.
    let store = |place: usize, row| unsafe { *start.offset(place as isize * step) = row };
    let mut count = 0;
    for row in rows.take(limit) {
        store(count, row.into());
        count += 1;
    }
    (count..limit).for_each(|place| store(place, -1));
    // SAFETY: the one element of the call's int64 `count`, which no task is using.
    unsafe { *call.count().address(&[]).cast() = count as i64 };
}

/// Writes or adds `values` along the last axis of a floating-point output on the CPU, from `first` on.
///
/// # Safety
/// Those are all elements of the output, and no other thread uses them.
pub(super) unsafe fn store_run(output: Output, first: &[usize], values: &[f64]) {
    /// # Safety
    /// As above, and the output holds `T`.
    unsafe fn store<R: Real, T: Element>(output: Output, first: &[usize], values: &[f64]) {
        let start = output.address(first).cast::<T>();
        let step = output.view().strides()[first.len() - 1];
        let accumulates = output.accumulates();
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: an element of the output that only this thread uses. It is read only if it is to be
            // added to, and is then initialised.
            unsafe {
                let at = start.offset(index as isize * step);
                *at = if accumulates { R::of(*at) + R::of(value) } else { R::of(value) }.round_to();
            }
        }
    }

    // SAFETY: each arm has the output's type.
    unsafe {
        match output.view().dtype() {
            DType::F32 => store::<f32, f32>(output, first, values),
            DType::F64 => store::<f64, f64>(output, first, values),
            DType::F16 => store::<f32, f16>(output, first, values),
            DType::BF16 => store::<f32, bf16>(output, first, values),
            _ => unreachable!("the output was checked to be floating point"),
        }
    }
}
