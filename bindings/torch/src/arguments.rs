//! The arguments of a call, by the names that its schema gives them.

use std::ffi::{CStr, c_char};
use std::ptr::null;

use roikit::ffi::{ROIKIT_INVALID_ARGUMENT, roikit_tensor};

use crate::abi::{Dispatcher, Handle};
use crate::error::{Result, fail};
use crate::tensor::Tensor;

pub enum Value {
    None,
    /// A `bool` too.
    Int(i64),
    Float(f64),
    Text(String),
    Tensor(Tensor),
    List(Vec<Value>),
}

impl Value {
    /// Takes over one word of a stack, whose type in the schema is `kind`. Its first letter tells
    /// `Tensor`, `str`, `float` and `bool` from the integers, and its last a list or an option.
    ///
    /// Without `dispatcher` the word is from Python. An optional tensor is then its handle or 0, a
    /// list points to its length and items, and a string is a C string.
    ///
    /// # Safety
    /// `word` holds a value of that type, which nothing else will delete.
    pub unsafe fn take(word: u64, kind: &[u8], dispatcher: Option<&Dispatcher>) -> Self {
        let (handle, words) = (word as Handle, word as *const u64);
        // SAFETY: each arm reads the word as the precondition describes it for that type.
        unsafe {
            let take = |word, kind| Self::take(word, kind, dispatcher);
            match (kind, dispatcher) {
                ([.., b'?'], _) if word == 0 => Self::None,
                ([.., b'?'], Some(api)) => (take(*words, b"T"), (api._ZdlPv)(handle)).0,
                ([.., b']'], None) => Self::List(
                    (1..=*words as usize).map(|at| take(*words.add(at), &kind[..1])).collect(),
                ),
                ([.., b']'], Some(api)) => {
                    let (mut length, mut item) = (0, 0);
                    (api.torch_list_size)(handle, &mut length);
                    let items = (0..length).map(|at| {
                        (api.torch_list_get_item)(handle, at, &mut item);
                        take(item, &kind[..1])
                    });
                    (Self::List(items.collect()), (api.torch_delete_list)(handle)).0
                }
                ([b'T', ..], _) => Self::Tensor(Tensor::own(handle)),
                ([b's', ..], None) => Self::Text(text(handle.cast())),
                ([b's', ..], Some(api)) => {
                    let mut characters = null();
                    (api.torch_string_c_str)(handle, &mut characters);
                    (Self::Text(text(characters)), (api.torch_delete_string)(handle)).0
                }
                ([b'f', ..], _) => Self::Float(f64::from_bits(word)),
                ([b'b', ..], _) => Self::Int(word as i64 & 1),
                _ => Self::Int(word as i64),
            }
        }
    }

    pub fn ints(values: &[i64]) -> Self {
        Self::List(values.iter().map(|&value| Self::Int(value)).collect())
    }

    pub fn int(&self) -> i64 {
        if let Self::Int(value) = self { *value } else { 0 }
    }

    pub fn float(&self) -> f64 {
        if let Self::Float(value) = self { *value } else { 0.0 }
    }

    pub fn tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// Null for anything but a tensor.
    pub fn view(&self) -> *const roikit_tensor {
        self.tensor().map_or(null(), |tensor| &tensor.view)
    }

    pub fn describe(&mut self, name: &str, has_data: bool) -> Result<()> {
        match self {
            Self::Tensor(tensor) => tensor.describe(name, has_data),
            Self::List(items) => {
                items.iter_mut().try_for_each(|each| each.describe(name, has_data))
            }
            _ => Ok(()),
        }
    }
}

/// # Safety
/// `characters` is a C string.
pub unsafe fn text(characters: *const c_char) -> String {
    // SAFETY: that is the precondition.
    unsafe { CStr::from_ptr(characters) }.to_string_lossy().into_owned()
}

/// One kernel serves several schemas, so a name that the call lacks reads as nothing, or as zero.
pub struct Call {
    /// A later value hides an earlier one of the same name.
    pub values: Vec<(&'static str, Value)>,
    /// The tensors are a compiler's, so the kernel stops after its checks.
    pub only_checks: bool,
}

impl Call {
    pub fn get(&self, name: &str) -> &Value {
        self.values.iter().rfind(|each| each.0 == name).map_or(&Value::None, |each| &each.1)
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(self.get(name), Value::None)
    }

    pub fn int(&self, name: &str) -> i64 {
        self.get(name).int()
    }

    pub fn float(&self, name: &str) -> f64 {
        self.get(name).float()
    }

    pub fn list(&self, name: &str) -> &[Value] {
        if let Value::List(items) = self.get(name) { items } else { &[] }
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.list(name).iter().map(Value::int).collect()
    }

    pub fn pair(&self, name: &str) -> Result<[i64; 2]> {
        match self.list(name) {
            [first, second] => Ok([first.int(), second.int()]),
            _ => fail!(
                ROIKIT_INVALID_ARGUMENT,
                "{name}: expected 2 integers, got {:?}",
                self.ints(name)
            ),
        }
    }

    /// The code of the argument's word. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, codes: &[(&str, T)]) -> Result<T> {
        let Value::Text(given) = self.get(name) else { return Ok(codes[0].1) };
        let Some((_, code)) = codes.iter().find(|each| each.0 == given) else {
            let words: Vec<_> = codes.iter().map(|each| each.0).collect();
            fail!(ROIKIT_INVALID_ARGUMENT, "{name}: expected one of {words:?}, got {given:?}");
        };
        Ok(*code)
    }

    /// A tensor that the schema requires, or the first of a list that is not empty.
    pub fn tensor(&self, name: &str) -> &Tensor {
        let value = self.list(name).first().unwrap_or(self.get(name));
        value.tensor().expect("the schema has this tensor")
    }

    pub fn views<const N: usize>(&self, names: [&str; N]) -> [*const roikit_tensor; N] {
        names.map(|name| self.get(name).view())
    }

    /// For a caller that must index the shape before the library has checked it.
    pub fn shape(&self, name: &str, rank: usize) -> Result<&[i64]> {
        let shape = self.tensor(name).shape();
        if shape.len() != rank {
            fail!(
                ROIKIT_INVALID_ARGUMENT,
                "{name}: expected {rank} dimensions, got shape {shape:?}"
            );
        }
        Ok(shape)
    }
}
