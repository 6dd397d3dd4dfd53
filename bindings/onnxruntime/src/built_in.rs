//! Handing a node that roikit refuses back to ONNX Runtime's own kernel.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null;

use ort_sys::ONNXTensorElementDataType::{
    self as ElementType, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT as FLOAT,
};
use ort_sys::OrtOpAttrType::*;
use ort_sys::{OrtAllocatorType, OrtLoggingLevel, OrtMemType, OrtOp, OrtOpAttr, OrtValue};
use roikit::{DType, f16};

use crate::api::{Api, Failure, Owned, Result, c_text, create, ort};
use crate::attributes;
use crate::call::Call;

/// What ONNX Runtime's kernel for a node's operator is registered under.
#[derive(Clone, Copy)]
pub struct BuiltIn {
    pub version: c_int,
    /// The schema's name for the type of the first input.
    pub type_name: &'static CStr,
}

/// Runs `roikit`. If that refuses, and ONNX Runtime has a kernel, runs that instead, with an output
/// of this shape.
pub fn with_fallback(
    call: &Call,
    built_in: BuiltIn,
    shape: &[usize],
    roikit: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (code, message) = match roikit() {
        Err(Failure::Own { code, message }) => (code, message),
        other => return other,
    };
    let first = call.input(0, "X")?.value;
    // ONNX Runtime has no float16 kernels for these, and casts such a node to float32.
    let element_type = if first.dtype == DType::F16 { FLOAT } else { first.element_type };
    let Ok(op) = create_op(call, built_in, element_type) else {
        return Err(Failure::Own { code, message });
    };
    let reason = format!(" to ONNX Runtime: {message}");
    call.log(OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO, "left", &reason)?;
    invoke(call, &op, shape)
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
fn create_op(call: &Call, built_in: BuiltIn, element_type: ElementType) -> Result<Owned<OrtOp>> {
    let Call { api, kernel, .. } = *call;
    let present = kernel.attributes.present();
    let owned: Vec<_> =
        present.map(|(name, value)| create_attribute(api, name, value)).collect::<Result<_>>()?;
    let attributes: Vec<_> = owned.iter().map(|each| each.get().cast_const()).collect();
    let mut type_name = built_in.type_name.as_ptr();
    let inputs = call.input_count()?;
    // SAFETY: the kernel's info is live, each list has the length that is given with it, and each
    // string ends in a zero.
    unsafe {
        create!(
            api.CreateOp(
                kernel.info.get(),
                kernel.operator.name.as_ptr(),
                c"".as_ptr(),
                built_in.version,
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

/// A float32 tensor in the place of a float16 one.
struct Widened {
    value: Owned<OrtValue>,
    elements: Vec<f32>,
}

impl Widened {
    fn new(api: Api, mut elements: Vec<f32>, shape: &[usize]) -> Result<Self> {
        let dims: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        let bytes = size_of_val(elements.as_slice());
        let data = elements.as_mut_ptr().cast();
        let allocator = OrtAllocatorType::OrtDeviceAllocator;
        let memory_type = OrtMemType::OrtMemTypeDefault;
        // SAFETY: `data` has `bytes` bytes, which `Self` keeps until the value is released.
        let value = unsafe {
            let cpu = create!(api.CreateCpuMemoryInfo(allocator, memory_type), ReleaseMemoryInfo)?;
            create!(
                api.CreateTensorWithDataAsOrtValue(
                    cpu.get(),
                    data,
                    bytes,
                    dims.as_ptr(),
                    dims.len(),
                    FLOAT
                ),
                ReleaseValue
            )?
        };
        Ok(Self { value, elements })
    }
}

fn invoke(call: &Call, op: &Owned<OrtOp>, shape: &[usize]) -> Result<()> {
    let Call { api, context, .. } = *call;
    let mut copies = Vec::new();
    let mut inputs: Vec<*const OrtValue> = Vec::new();
    for index in 0..call.input_count()? {
        inputs.push(match call.optional_input(index, "input")? {
            None => null(),
            Some(input) if input.value.dtype == DType::F16 => {
                let elements = input.to_f64().into_iter().map(|each| each as f32).collect();
                let copy = Widened::new(api, elements, &input.value.shape)?;
                let raw = copy.value.get();
                copies.push(copy);
                raw
            }
            Some(input) => input.value.raw,
        });
    }
    // SAFETY: the operator was made for this many inputs, and they and the output are live.
    let run = |output: *mut OrtValue| unsafe {
        ort!(api.InvokeOp(context, op.get(), inputs.as_ptr(), inputs.len() as c_int, &output, 1))
    };

    let output = call.output(shape)?;
    if output.dtype != DType::F16 {
        return run(output.raw);
    }
    let wide = Widened::new(api, vec![0.0; output.len()], shape)?;
    run(wide.value.get())?;
    for (index, &element) in wide.elements.iter().enumerate() {
        // SAFETY: the output is dense, of type float16, and as long as its float32 stand-in.
        unsafe { output.data.cast::<f16>().add(index).write_unaligned(f16::from_f32(element)) };
    }
    Ok(())
}
