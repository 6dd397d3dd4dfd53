//! Handing a node that roikit refuses back to ONNX Runtime's own kernel.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null;

use ort_sys::ONNXTensorElementDataType as ElementType;
use ort_sys::OrtOpAttrType::*;
use ort_sys::{OrtLoggingLevel, OrtOp, OrtOpAttr};

use crate::adapter::Kernel;
use crate::api::{Api, Failure, Owned, Result, c_text, create, ort};
use crate::attributes;
use crate::call::Call;

/// Runs `roikit`. If that refuses, and ONNX Runtime has a kernel under the opset `version`, runs
/// that instead, with an output of this shape.
pub fn with_fallback(
    call: &Call,
    version: c_int,
    shape: &[usize],
    roikit: impl FnOnce() -> Result<()>,
) -> Result<()> {
    match roikit() {
        Err(Failure::Own { code, message }) => {
            let ran = try_built_in(call, version, shape, &message)?;
            if ran { Ok(()) } else { Err(Failure::Own { code, message }) }
        }
        other => other,
    }
}

/// Runs ONNX Runtime's kernel for the node, and logs the `reason`. False if there is no such
/// kernel.
pub fn try_built_in(call: &Call, version: c_int, shape: &[usize], reason: &str) -> Result<bool> {
    let Call { api, context, kernel } = *call;
    let Some(op) = find(kernel, version, call.input(0, "X")?.value.element_type) else {
        return Ok(false);
    };
    let reason = format!(" to ONNX Runtime: {reason}");
    call.log(OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO, "left", &reason)?;
    let input = |index| {
        Ok(call
            .optional_input(index, "input")?
            .map_or(null(), |input| input.value.raw.cast_const()))
    };
    let inputs: Vec<_> = (0..call.input_count()?).map(input).collect::<Result<_>>()?;
    let output = call.output(shape)?.raw;
    // SAFETY: the operator was made for this many inputs, and they and the output are live.
    unsafe {
        ort!(api.InvokeOp(context, op.get(), inputs.as_ptr(), inputs.len() as c_int, &output, 1))
    }?;
    Ok(true)
}

fn create_attribute(api: Api, name: &CStr, value: &attributes::Value) -> Result<Owned<OrtOpAttr>> {
    use attributes::Value::*;
    let terminated;
    let (data, length, kind): (*const c_void, _, _) = match value {
        Int(int) => ((&raw const *int).cast(), 1, ORT_OP_ATTR_INT),
        Float(float) => ((&raw const *float).cast(), 1, ORT_OP_ATTR_FLOAT),
        Ints(list) => (list.as_ptr().cast(), list.len(), ORT_OP_ATTR_INTS),
        Floats(list) => (list.as_ptr().cast(), list.len(), ORT_OP_ATTR_FLOATS),
        Text(text) => {
            // Older runtimes ignore the length, and look for a zero.
            terminated = c_text(text);
            (terminated.as_ptr().cast(), text.len(), ORT_OP_ATTR_STRING)
        }
    };
    // SAFETY: `data` has `length` elements of this kind, which are copied.
    unsafe { create!(api.CreateOpAttr(name.as_ptr(), data, length as c_int, kind), ReleaseOpAttr) }
}

/// The node's operator and attributes on the provider's own kernel, which custom ones do not hide.
pub fn find(kernel: &Kernel, version: c_int, element_type: ElementType) -> Option<Owned<OrtOp>> {
    create_op(kernel, version, kernel.standard?.type_name, element_type).ok()
}

fn create_op(
    kernel: &Kernel,
    version: c_int,
    type_name: &CStr,
    element_type: ElementType,
) -> Result<Owned<OrtOp>> {
    let api = kernel.api;
    let present = kernel.attributes.present();
    let owned: Vec<_> =
        present.map(|(name, value)| create_attribute(api, name, value)).collect::<Result<_>>()?;
    let attributes: Vec<_> = owned.iter().map(|each| each.get().cast_const()).collect();
    let mut type_name = type_name.as_ptr();
    let mut inputs = 0;
    // SAFETY: the kernel's info is live, each list has the length that is given with it, and each
    // string ends in a zero.
    unsafe {
        ort!(api.KernelInfo_GetInputCount(kernel.info.get(), &mut inputs))?;
        create!(
            api.CreateOp(
                kernel.info.get(),
                kernel.operator.name.as_ptr(),
                c"".as_ptr(),
                version,
                &mut type_name,
                &element_type,
                1,
                attributes.as_ptr(),
                attributes.len() as c_int,
                inputs as c_int,
                1
            ),
            ReleaseOp
        )
    }
}
