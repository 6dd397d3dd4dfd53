//! Element types, and the two types that arithmetic is done in.

use std::fmt;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use half::{bf16, f16};

/// A Rust type that a tensor can hold.
pub trait Element: Copy + Default + Send + Sync + sealed::Convert + 'static {
    /// The matching run-time type.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    /// Conversions that round at most once.
    pub trait Convert {
        fn into_f32(self) -> f32;
        fn into_f64(self) -> f64;
        fn of_f32(value: f32) -> Self;
        fn of_f64(value: f64) -> Self;
    }
}

macro_rules! convert_by_cast {
    ($($type:ty)*) => {$(
        impl sealed::Convert for $type {
            #[inline(always)] fn into_f32(self) -> f32 { self as f32 }
            #[inline(always)] fn into_f64(self) -> f64 { self as f64 }
            #[inline(always)] fn of_f32(value: f32) -> Self { value as Self }
            #[inline(always)] fn of_f64(value: f64) -> Self { value as Self }
        }
    )*};
}
convert_by_cast!(f32 f64 i8 i16 i32 i64 u8 u16 u32 u64);

macro_rules! convert_half {
    ($($type:ty)*) => {$(
        impl sealed::Convert for $type {
            #[inline(always)] fn into_f32(self) -> f32 { self.to_f32() }
            #[inline(always)] fn into_f64(self) -> f64 { self.to_f64() }
            #[inline(always)] fn of_f32(value: f32) -> Self { Self::from_f32(value) }
            #[inline(always)] fn of_f64(value: f64) -> Self { Self::from_f64(value) }
        }
    )*};
}
convert_half!(f16 bf16);

macro_rules! dtypes {
    ($($variant:ident $type:ident $name:literal,)*) => {
        /// The type of a tensor's elements. Features are floating point; indices may be integers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $name] $variant,)*
        }

        impl DType {
            /// Bytes in one element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>(),)* }
            }

            /// Reads one element.
            ///
            /// # Safety
            /// `at` is aligned and readable for this type.
            #[inline(always)]
            pub(crate) unsafe fn read(self, at: *const u8) -> f64 {
                use sealed::Convert;
                // SAFETY: `at` is aligned and readable for this dtype, whose Rust type is `$type`.
                match self { $(Self::$variant => unsafe { *at.cast::<$type>() }.into_f64(),)* }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $name,)* })
            }
        }

        $(impl Element for $type { const DTYPE: DType = DType::$variant; })*
    };
}

dtypes! {
    F32 f32 "float32",
    F64 f64 "float64",
    F16 f16 "float16",
    BF16 bf16 "bfloat16",
    I8 i8 "int8",
    I16 i16 "int16",
    I32 i32 "int32",
    I64 i64 "int64",
    U8 u8 "uint8",
    U16 u16 "uint16",
    U32 u32 "uint32",
    U64 u64 "uint64",
}

impl DType {
    /// Whether this is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// The type of a result from features of this type.
    pub(crate) const fn result(self) -> Self {
        if self.is_float() { self } else { Self::F32 }
    }

    /// The type that positions and sums are computed in, for features of this type.
    pub(crate) const fn accumulator(self) -> Self {
        if matches!(self, Self::F64) { Self::F64 } else { Self::F32 }
    }
}

/// The type of positions, weights and sums: f64 for f64 features, f32 for all others.
pub(crate) trait Real:
    Element
    + PartialOrd
    + fmt::Debug
    + Add<Output = Self>
    + AddAssign
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const ZERO: Self;
    const HALF: Self;
    const ONE: Self;

    fn of<T: Element>(value: T) -> Self;
    fn round_to<T: Element>(self) -> T;
    /// Rounds towards zero; negative values and NaN give 0.
    fn to_index(self) -> u32;
    /// Rounds towards zero. Unlike a saturating cast, it is one vector instruction.
    ///
    /// # Safety
    /// The value is not NaN, and is within the range of an `i64`.
    unsafe fn to_i64_unchecked(self) -> i64;
    /// Likewise, and AVX2 has this one too.
    ///
    /// # Safety
    /// The value is not NaN, and is within the range of an `i32`.
    unsafe fn to_i32_unchecked(self) -> i32;
    fn fused(self, factor: Self, addend: Self) -> Self;
}

/// Evaluates `$body` with the type `$R` set to the [`Real`] that `$dtype` is computed in.
macro_rules! with_real {
    ($dtype:expr, |$R:ident| $body:expr) => {
        if $dtype == $crate::dtype::DType::F64 {
            type $R = f64;
            $body
        } else {
            type $R = f32;
            $body
        }
    };
}
pub(crate) use with_real;

macro_rules! real {
    ($type:ty, $as:ident, $of:ident) => {
        impl Real for $type {
            const ZERO: Self = 0.0;
            const HALF: Self = 0.5;
            const ONE: Self = 1.0;

            #[inline(always)]
            fn of<T: Element>(value: T) -> Self {
                value.$as()
            }
            #[inline(always)]
            fn round_to<T: Element>(self) -> T {
                T::$of(self)
            }
            #[inline(always)]
            fn to_index(self) -> u32 {
                self as u32
            }
            #[inline(always)]
            unsafe fn to_i64_unchecked(self) -> i64 {
                // SAFETY: the value fits an `i64`, by this function's precondition.
                unsafe { self.to_int_unchecked() }
            }
            #[inline(always)]
            unsafe fn to_i32_unchecked(self) -> i32 {
                // SAFETY: the value fits an `i32`, by this function's precondition.
                unsafe { self.to_int_unchecked() }
            }
            #[inline(always)]
            fn fused(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }
        }
    };
}
real!(f32, into_f32, of_f32);
real!(f64, into_f64, of_f64);
