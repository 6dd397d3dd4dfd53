//! ONNX Runtime's table of functions, and errors on their way to and from it.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use ort_sys::{OrtApi, OrtErrorCode, OrtStatus, OrtStatusPtr};
use roikit::ErrorKind;

/// That of ONNX Runtime 1.17, the first to lend its threads to a custom operator.
pub const API_VERSION: u32 = 17;

pub type Result<T> = std::result::Result<T, Failure>;

/// A pointer and never a reference, as an older runtime's table is shorter than `OrtApi`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Api(*const OrtApi);

/// Calls a function of the table that returns a status, and gives a [`Result`].
macro_rules! ort {
    ($api:ident.$function:ident($($argument:expr),*)) => {
        $api.check(((*$api.table()).$function)($($argument),*))
    };
}
pub(crate) use ort;

impl Api {
    /// # Safety
    /// `table` is null, or was returned by `GetApi`.
    pub unsafe fn new(table: *const OrtApi) -> Option<Self> {
        (!table.is_null()).then_some(Self(table))
    }

    pub fn table(self) -> *const OrtApi {
        self.0
    }

    /// # Safety
    /// A function of this table has just returned `status`.
    pub unsafe fn check(self, status: OrtStatusPtr) -> Result<()> {
        if status.0.is_null() {
            return Ok(());
        }
        // SAFETY: the table is live, and whoever receives a status owns it.
        Err(Failure::Host(unsafe { Owned::new(status.0, (*self.0).ReleaseStatus) }))
    }

    /// Runs the body of a function that ONNX Runtime calls. No panic gets past it.
    pub fn guard(self, body: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
        let (code, message) = match catch_unwind(AssertUnwindSafe(body)) {
            Ok(Ok(())) => return OrtStatusPtr(null_mut()),
            Ok(Err(Failure::Host(status))) => return OrtStatusPtr(status.into_raw()),
            Ok(Err(Failure::Own { code, message })) => (code, message),
            Err(_) => (OrtErrorCode::ORT_FAIL, "a panic, which is a bug in roikit".to_owned()),
        };
        let message = c_text(&format!("roikit: {message}"));
        // SAFETY: the table is live, and the message ends in a zero and is copied.
        unsafe { ((*self.0).CreateStatus)(code, message.as_ptr()) }
    }
}

/// An object of ONNX Runtime's, which is released on drop.
pub struct Owned<T> {
    object: *mut T,
    release: unsafe extern "system" fn(*mut T),
}

impl<T> Owned<T> {
    /// # Safety
    /// The caller owns `object`, and `release` frees it.
    pub unsafe fn new(object: *mut T, release: unsafe extern "system" fn(*mut T)) -> Self {
        Self { object, release }
    }

    pub fn get(&self) -> *mut T {
        self.object
    }

    fn into_raw(self) -> *mut T {
        std::mem::ManuallyDrop::new(self).object
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` was given the object to own, and its release function.
        unsafe { (self.release)(self.object) }
    }
}

/// Calls a function whose last argument receives a new object, and gives that as [`Owned`].
macro_rules! create {
    ($api:ident.$function:ident($($argument:expr),*), $release:ident) => {{
        let mut object = std::ptr::null_mut();
        $crate::api::ort!($api.$function($($argument,)* &mut object))
            .map(|()| $crate::api::Owned::new(object, (*$api.table()).$release))
    }};
}
pub(crate) use create;

pub enum Failure {
    /// A status of ONNX Runtime's, which goes back to it unchanged.
    Host(Owned<OrtStatus>),
    Own {
        code: OrtErrorCode,
        message: String,
    },
}

impl Failure {
    pub fn invalid(message: String) -> Self {
        Self::Own { code: OrtErrorCode::ORT_INVALID_ARGUMENT, message }
    }
}

impl From<roikit::Error> for Failure {
    fn from(error: roikit::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::InvalidType => {
                OrtErrorCode::ORT_INVALID_ARGUMENT
            }
            ErrorKind::Unsupported => OrtErrorCode::ORT_NOT_IMPLEMENTED,
            _ => OrtErrorCode::ORT_FAIL,
        };
        Self::Own { code, message: error.to_string() }
    }
}

pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Uses a function that gives its length when it has no buffer, and otherwise fills one that long.
pub fn read_list<T: Copy + Default>(
    read: impl Fn(*mut T, &mut usize) -> Result<()>,
) -> Result<Vec<T>> {
    let mut length = 0;
    read(null_mut(), &mut length)?;
    let mut list = vec![T::default(); length];
    read(list.as_mut_ptr(), &mut length)?;
    Ok(list)
}

/// As [`read_list`], for a string whose length counts its final zero.
pub fn read_text(read: impl Fn(*mut u8, &mut usize) -> Result<()>) -> Result<String> {
    let mut bytes = read_list(read)?;
    bytes.pop();
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
