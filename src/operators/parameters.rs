//! Limits and setters that the operators' parameters share.

use crate::error::{Result, fail};

/// The most bins along one side of a box.
const MAX_POOLED_SIDE: usize = 16_384;
/// The most samples along one side of a bin that may be asked for.
const MAX_SAMPLES: usize = 256;

/// Defines a chainable setter for each field.
macro_rules! setters {
    ($($field:ident: $type:ty),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
        #[must_use]
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}
pub(super) use setters;

pub(super) fn check_pooled_size(name: &str, size: [usize; 2]) -> Result<()> {
    if size.contains(&0) {
        fail!(InvalidArgument, "{name}: is {size:?}, expected sides of at least 1");
    }
    if size.iter().any(|&side| side > MAX_POOLED_SIDE) {
        fail!(InvalidArgument, "{name}: is {size:?}, expected sides of at most {MAX_POOLED_SIDE}");
    }
    Ok(())
}

pub(super) fn check_samples(name: &str, samples: usize) -> Result<()> {
    if samples > MAX_SAMPLES {
        fail!(InvalidArgument, "{name}: is {samples}, expected at most {MAX_SAMPLES}");
    }
    Ok(())
}

pub(super) fn check_scale(name: impl std::fmt::Display, scale: f64) -> Result<()> {
    if !(0.0..=f64::from(f32::MAX)).contains(&scale) {
        fail!(InvalidArgument, "{name}: is {scale}, expected a finite number that is not negative");
    }
    Ok(())
}
