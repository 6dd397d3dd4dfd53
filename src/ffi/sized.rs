//! Structs that begin with their own size, so that they can grow.
//!
//! A field may be appended if zero is its default and the struct is left without padding. Older
//! callers then get the default, and an older library can tell whether a newer caller set it.

use crate::error::{Result, fail};

/// # Safety
/// The type is `repr(C)` without padding, begins with a `usize`, and any bits are valid for it.
pub(super) unsafe trait Growable: Copy {
    const DEFAULT: Self;
}

/// More than any struct will grow to: a larger size was never initialised.
const MAX_SIZE: usize = 1024;

/// Fills the caller's `size` bytes with the defaults.
///
/// # Safety
/// `at` is null or has `size` writable bytes.
pub(super) unsafe fn init<T: Growable>(at: *mut T, size: usize) {
    if at.is_null() || size < size_of::<usize>() {
        return;
    }
    let at = at.cast::<u8>();
    let default = T::DEFAULT;
    // SAFETY: no write passes `size` bytes, and no read passes the end of `default`.
    unsafe {
        at.write_bytes(0, size);
        at.copy_from((&raw const default).cast(), size.min(size_of::<T>()));
        at.cast::<usize>().write_unaligned(size);
    }
}

/// The caller's struct, with defaults for the fields it is too old to have.
///
/// # Safety
/// `at` is null, or has as many readable bytes as its first field says.
pub(super) unsafe fn read<T: Growable>(name: &str, at: *const T) -> Result<T> {
    // SAFETY: every version of the struct has its first field.
    let size = unsafe { *pointee(name, at.cast::<usize>())? };
    // Every version of the struct is a whole number of words, so no size need be remembered.
    if !(1..=MAX_SIZE).contains(&size) || !size.is_multiple_of(align_of::<T>()) {
        let expected = size_of::<T>();
        fail!(
            InvalidArgument,
            "{name}: size is {size}, expected {expected}; call the struct's _init function first"
        );
    }
    // SAFETY: `at` is not null, so it has the `size` readable bytes that its first field gives.
    let bytes = unsafe { std::slice::from_raw_parts(at.cast::<u8>(), size) };
    let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        let version = env!("CARGO_PKG_VERSION");
        fail!(Unsupported, "{name}: sets a field that is newer than roikit {version}");
    }
    let mut value = T::DEFAULT;
    // SAFETY: `known` is no longer than `T`, for which any bits are valid.
    unsafe { (&raw mut value).cast::<u8>().copy_from(known.as_ptr(), known.len()) };
    Ok(value)
}

/// What a pointer argument points to, if it is neither null nor misaligned.
///
/// # Safety
/// Any other pointer is readable for `'a`.
pub(super) unsafe fn pointee<'a, T>(name: &str, at: *const T) -> Result<&'a T> {
    check_pointer(name, at)?;
    // SAFETY: `at` is neither null nor misaligned, so by the precondition it is readable for `'a`.
    Ok(unsafe { &*at })
}

pub(super) fn check_pointer<T>(name: &str, at: *const T) -> Result<()> {
    if at.is_null() {
        fail!(InvalidArgument, "{name}: is a null pointer");
    }
    if !at.is_aligned() {
        fail!(
            InvalidArgument,
            "{name}: address {at:p} is not aligned to {} bytes",
            align_of::<T>()
        );
    }
    Ok(())
}

/// A size or count from C.
pub(super) fn count(name: &str, value: impl Into<i64>) -> Result<usize> {
    let value = value.into();
    match usize::try_from(value) {
        Ok(count) => Ok(count),
        Err(_) => fail!(InvalidArgument, "{name}: is {value}, expected no negative number"),
    }
}

/// Several sizes or counts from C.
pub(super) fn counts<const N: usize>(name: &str, values: [i64; N]) -> Result<[usize; N]> {
    if values.iter().any(|&value| usize::try_from(value).is_err()) {
        fail!(InvalidArgument, "{name}: is {values:?}, expected no negative number");
    }
    Ok(values.map(|value| value as usize))
}

/// A truth value from C.
pub(super) fn flag(name: &str, value: impl Into<i64>) -> Result<bool> {
    let value = value.into();
    match value {
        0 | 1 => Ok(value == 1),
        _ => fail!(InvalidArgument, "{name}: is {value}, expected 0 or 1"),
    }
}
