//! A node's attributes.

use std::ffi::CStr;

use ort_sys::OrtKernelInfo;

use crate::api::{Api, Failure, Result, ort, read_list, read_text};

#[derive(Debug)]
pub enum Value {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
}

impl Value {
    /// ONNX Runtime gives one error for an attribute that is absent and for one of another type, so
    /// each type is tried. Otherwise `spatial_scale=2` would silently become the default.
    ///
    /// # Safety
    /// `info` is live.
    unsafe fn read(api: Api, info: *const OrtKernelInfo, name: &CStr) -> Option<Self> {
        let name = name.as_ptr();
        let mut int = 0;
        let mut float = 0.0;
        // SAFETY: `info` is live and the name ends in a zero. `read_list` and `read_text` give no
        // buffer, or one of `size` elements.
        unsafe {
            if ort!(api.KernelInfoGetAttribute_int64(info, name, &mut int)).is_ok() {
                return Some(Self::Int(int));
            }
            if ort!(api.KernelInfoGetAttribute_float(info, name, &mut float)).is_ok() {
                return Some(Self::Float(float));
            }
            let text = read_text(|text, size| {
                ort!(api.KernelInfoGetAttribute_string(info, name, text.cast(), size))
            });
            let ints = read_list(|list, size| {
                ort!(api.KernelInfoGetAttributeArray_int64(info, name, list, size))
            });
            let floats = read_list(|list, size| {
                ort!(api.KernelInfoGetAttributeArray_float(info, name, list, size))
            });
            // A list of another type can read as an empty one.
            let ints = ints.ok().filter(|list| !list.is_empty());
            let floats = floats.ok().filter(|list| !list.is_empty());
            text.ok().map(Self::Text).or(ints.map(Self::Ints)).or(floats.map(Self::Floats))
        }
    }
}

/// What an attribute can be read as.
pub trait FromValue: Sized {
    fn expected() -> String;
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty, $expected:literal, $pattern:pat => $result:expr;)*) => {$(
        impl FromValue for $type {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn from_value(value: &Value) -> Option<Self> {
                if let $pattern = value { $result } else { None }
            }
        }
    )*};
}

from_value! {
    i64, "an integer", Value::Int(int) => Some(*int);
    usize, "an integer that is not negative", Value::Int(int) => (*int).try_into().ok();
    bool, "0 or 1", Value::Int(int @ (0 | 1)) => Some(*int == 1);
    f64, "a float", Value::Float(float) => Some((*float).into());
    String, "a string", Value::Text(text) => Some(text.clone());
    Vec<f64>, "floats", Value::Floats(list) => Some(list.iter().map(|&each| each.into()).collect());
}

impl<const N: usize> FromValue for [usize; N] {
    fn expected() -> String {
        format!("{N} integers that are not negative")
    }

    fn from_value(value: &Value) -> Option<Self> {
        let Value::Ints(list) = value else { return None };
        let sizes: Option<Vec<usize>> = list.iter().map(|&each| each.try_into().ok()).collect();
        sizes?.try_into().ok()
    }
}

/// Each attribute that an operator has, with the node's value for it.
pub struct Attributes(Vec<(&'static CStr, Option<Value>)>);

impl Attributes {
    /// # Safety
    /// `info` is live.
    pub unsafe fn read(api: Api, info: *const OrtKernelInfo, names: &[&'static CStr]) -> Self {
        // SAFETY: the two functions have the same precondition.
        Self(names.iter().map(|&name| (name, unsafe { Value::read(api, info, name) })).collect())
    }

    pub fn present(&self) -> impl Iterator<Item = (&CStr, &Value)> {
        self.0.iter().filter_map(|(name, value)| Some((*name, value.as_ref()?)))
    }

    fn get<T: FromValue>(&self, name: &str) -> Result<Option<T>> {
        let entry = self.0.iter().find(|(listed, _)| listed.to_bytes() == name.as_bytes());
        let (_, value) = entry.expect("an operator lists each attribute that it reads");
        let convert = |value| {
            let wrong = || format!("{name}: is {value:?}, expected {}", T::expected());
            T::from_value(value).ok_or_else(|| Failure::invalid(wrong()))
        };
        value.as_ref().map(convert).transpose()
    }

    pub fn or<T: FromValue>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    pub fn required<T: FromValue>(&self, name: &str) -> Result<T> {
        let missing = || format!("{name}: is missing, expected {}", T::expected());
        self.get(name)?.ok_or_else(|| Failure::invalid(missing()))
    }

    /// The meaning of a string that is one of `choices`. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let text: String = self.or(name, choices[0].0.to_owned())?;
        let chosen = choices.iter().find(|(word, _)| *word == text);
        chosen.map(|&(_, meaning)| meaning).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|(word, _)| word).collect();
            Failure::invalid(format!("{name}: is {text:?}, expected one of {words:?}"))
        })
    }

    /// ONNX's models spell adaptive sampling as 0, and PyTorch's as any number below 1.
    pub fn sampling_ratio(&self) -> Result<usize> {
        Ok(self.or("sampling_ratio", 0i64)?.try_into().unwrap_or(0))
    }
}
