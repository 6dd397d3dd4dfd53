//! roikit as a custom-op library for ONNX Runtime 1.17 and later.
//!
//! The operators are listed in [`standard`] and [`domain`]. [`adapter`] makes each entry an
//! `OrtCustomOp`, and the other modules wrap the parts of ONNX Runtime's C API that an entry uses.

mod adapter;
mod api;
mod attributes;
mod built_in;
mod call;
mod domain;
mod float16;
mod standard;

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use ort_sys::{OrtApiBase, OrtCustomOpDomain, OrtSessionOptions, OrtStatusPtr};

use adapter::CustomOp;
use api::{API_VERSION, Api, Failure, Result, ort};

/// Marks options that have the library, as ONNX Runtime refuses a domain that is added twice.
const REGISTERED: &CStr = c"roikit.registered";
/// With the value "0", `RoiAlign` and `DeformConv` stay with ONNX Runtime. With "all", the
/// library takes their float16 nodes too.
const STANDARD_OPERATORS: &CStr = c"roikit.standard_operators";

/// The operators, as one copy of ONNX Runtime holds them. Sessions may use them until the process
/// ends, so they are never freed.
#[derive(Clone, Copy)]
struct Domains {
    api: Api,
    standard: *mut OrtCustomOpDomain,
    standard_with_float16: *mut OrtCustomOpDomain,
    roikit: *mut OrtCustomOpDomain,
}

// SAFETY: a domain is only read once it has been filled.
unsafe impl Send for Domains {}

impl Domains {
    fn of(api: Api) -> Result<Self> {
        static MADE: Mutex<Vec<Domains>> = Mutex::new(Vec::new());
        let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(domains) = made.iter().find(|domains| domains.api == api) {
            return Ok(*domains);
        }
        let standard = |leaves_float16| {
            let ops = |entry| CustomOp::standard(api, entry, leaves_float16);
            // ONNX's own domain must be spelled "": under "ai.onnx" it is silently ignored.
            new_domain(api, c"", standard::OPERATORS.iter().flat_map(ops))
        };
        let roikit = domain::OPERATORS.iter().flat_map(|entry| CustomOp::own(api, entry));
        let domains = Self {
            api,
            standard: standard(true)?,
            standard_with_float16: standard(false)?,
            roikit: new_domain(api, c"roikit", roikit)?,
        };
        made.push(domains);
        Ok(domains)
    }
}

fn new_domain(
    api: Api,
    name: &CStr,
    ops: impl Iterator<Item = CustomOp>,
) -> Result<*mut OrtCustomOpDomain> {
    let mut domain = null_mut();
    // SAFETY: the name ends in a zero, and `domain` is writable.
    unsafe { ort!(api.CreateCustomOpDomain(name.as_ptr(), &mut domain)) }?;
    for op in ops {
        // SAFETY: the domain was just made, and the leaked operator outlives it.
        unsafe { ort!(api.CustomOpDomain_Add(domain, op.leak())) }?;
    }
    Ok(domain)
}

/// # Safety
/// `options` are live options of `api`.
unsafe fn setting(api: Api, options: *mut OrtSessionOptions, key: &CStr) -> Result<Option<String>> {
    let mut present = 0;
    // SAFETY: the options are live, and the key ends in a zero.
    unsafe { ort!(api.HasSessionConfigEntry(options, key.as_ptr(), &mut present)) }?;
    let read = |text: *mut u8, size: &mut usize| {
        // SAFETY: as above, and `read_text` gives no buffer or one of `size` bytes.
        unsafe { ort!(api.GetSessionConfigEntry(options, key.as_ptr(), text.cast(), size)) }
    };
    (present != 0).then(|| api::read_text(read)).transpose()
}

/// # Safety
/// `options` are live options of `api`, and no other thread is using them.
unsafe fn register(api: Api, options: *mut OrtSessionOptions) -> Result<()> {
    // SAFETY: the options are live.
    let setting = |key| unsafe { setting(api, options, key) };
    // SAFETY: the options are live and ours to change, and domains are never freed.
    let add = |domain| unsafe { ort!(api.AddCustomOpDomain(options, domain)) };

    if setting(REGISTERED)?.is_some() {
        return Ok(());
    }
    let domains = Domains::of(api)?;
    match setting(STANDARD_OPERATORS)?.as_deref() {
        None | Some("1") => add(domains.standard)?,
        Some("all") => add(domains.standard_with_float16)?,
        Some("0") => {}
        Some(other) => {
            let key = STANDARD_OPERATORS.to_string_lossy();
            let message = format!("{key}: is {other:?}, expected \"0\", \"1\" or \"all\"");
            return Err(Failure::invalid(message));
        }
    }
    add(domains.roikit)?;
    // SAFETY: the options are live and ours to change, and both strings end in a zero.
    unsafe { ort!(api.AddSessionConfigEntry(options, REGISTERED.as_ptr(), c"1".as_ptr())) }
}

/// The entry point that `RegisterCustomOpsLibrary` looks for.
///
/// # Safety
/// Both pointers are live and come from one copy of ONNX Runtime, and no other thread is using the
/// options.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn RegisterCustomOps(
    options: *mut OrtSessionOptions,
    base: *const OrtApiBase,
) -> OrtStatusPtr {
    // SAFETY: `base` is live, and this function takes any number.
    let api_of = |version| unsafe { Api::new(((*base).GetApi)(version)) };
    if let Some(api) = api_of(API_VERSION) {
        // SAFETY: this function's precondition includes that of `register`.
        return api.guard(|| unsafe { register(api, options) });
    }
    // SAFETY: `base` is live, and its version is a static string.
    let version = unsafe { CStr::from_ptr(((*base).GetVersionString)()) };
    let message = format!("needs ONNX Runtime 1.17 or later, not {}", version.to_string_lossy());
    // Every release has version 1 of the API, which is enough to make a status.
    api_of(1).map_or(OrtStatusPtr(null_mut()), |api| api.guard(|| Err(Failure::invalid(message))))
}
