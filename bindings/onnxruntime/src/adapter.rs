//! The one adapter from an operator's entry to ONNX Runtime's `OrtCustomOp`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::ptr::null;

use ort_sys::ONNXTensorElementDataType::{
    self as ElementType, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT as FLOAT,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED as ANY_TYPE,
};
use ort_sys::OrtCustomOpInputOutputCharacteristic::{
    self as Characteristic, INPUT_OUTPUT_OPTIONAL, INPUT_OUTPUT_REQUIRED,
};
use ort_sys::{OrtApi, OrtCustomOp, OrtKernelContext, OrtKernelInfo, OrtMemType, OrtStatusPtr};

use crate::api::{API_VERSION, Api, Owned, Result, create, ort, read_text};
use crate::attributes::Attributes;
use crate::call::{Call, ELEMENT_TYPES};
use crate::{built_in, float16};

/// The last opset that ONNX Runtime lets a library name. No model has it.
const LAST_OPSET: c_int = 1000;

/// What every entry has.
pub struct Operator {
    pub name: &'static CStr,
    pub attributes: &'static [&'static CStr],
    pub compute: fn(&Call, &Attributes) -> Result<()>,
}

/// One of ONNX's own operators.
pub struct StandardOperator {
    pub operator: Operator,
    /// The opsets that changed it. A later change stays with ONNX Runtime until it is listed here.
    pub versions: &'static [c_int],
    /// The schema's name for the type of the first input.
    pub type_name: &'static CStr,
}

/// An operator of the domain `roikit`. Its one output has the type of its first input.
pub struct OwnOperator {
    pub operator: Operator,
    /// How many inputs it takes.
    pub inputs: RangeInclusive<usize>,
    /// Whether the first input may have an integer type too, which gives float32.
    pub reads_integers: bool,
}

/// The inputs and outputs that ONNX Runtime is told of.
#[derive(Clone, Copy)]
struct Signature {
    required_inputs: usize,
    inputs: usize,
    outputs: usize,
    first_input: ElementType,
    output: ElementType,
}

/// ONNX Runtime hands `table` back to each callback, which finds the other fields behind it.
#[repr(C)]
pub struct CustomOp {
    table: OrtCustomOp,
    api: Api,
    operator: &'static Operator,
    version: c_int,
    signature: Signature,
    standard: Option<&'static StandardOperator>,
    /// Whether it leaves float16 nodes to ONNX Runtime, as [`float16`] describes.
    leaves_float16: bool,
}

impl CustomOp {
    /// Kernels under ONNX's own schemas.
    ///
    /// ONNX Runtime makes a schema from the first custom operator of each name, and prefers it to
    /// ONNX's from that operator's version on. Such a schema would hide the model's opset, on which
    /// the defaults of `RoiAlign` depend, and would end shape inference and the other providers'
    /// kernels. So the first has a version that no model reaches. The rest declare no inputs or
    /// outputs: they then have no type constraints, whose names ONNX's schema would not know.
    pub fn standard(
        api: Api,
        entry: &'static StandardOperator,
        leaves_float16: bool,
    ) -> impl Iterator<Item = Self> {
        let signature = Signature {
            required_inputs: 0,
            inputs: 0,
            outputs: 0,
            first_input: ANY_TYPE,
            output: ANY_TYPE,
        };
        let versions = [LAST_OPSET].iter().chain(entry.versions);
        versions.map(move |&version| Self {
            standard: Some(entry),
            leaves_float16,
            ..Self::new(api, &entry.operator, version, signature)
        })
    }

    /// A kernel for each type of the first input, from which ONNX Runtime infers the output's.
    pub fn own(api: Api, entry: &'static OwnOperator) -> impl Iterator<Item = Self> {
        let types = ELEMENT_TYPES.into_iter();
        let types = types.filter(|(dtype, _)| dtype.is_float() || entry.reads_integers);
        types.map(move |(dtype, element_type)| {
            let signature = Signature {
                required_inputs: *entry.inputs.start(),
                inputs: *entry.inputs.end(),
                outputs: 1,
                first_input: element_type,
                output: if dtype.is_float() { element_type } else { FLOAT },
            };
            Self::new(api, &entry.operator, 1, signature)
        })
    }

    fn new(api: Api, operator: &'static Operator, version: c_int, signature: Signature) -> Self {
        Self {
            table: TABLE,
            api,
            operator,
            version,
            signature,
            standard: None,
            leaves_float16: false,
        }
    }

    /// The opset whose nodes this kernel takes. ONNX Runtime asks again for each session.
    fn offered_version(&self) -> c_int {
        let is_withdrawn = self.leaves_float16 && float16::is_withdrawn(self.operator.name);
        if is_withdrawn && self.version < LAST_OPSET {
            LAST_OPSET + self.version
        } else {
            self.version
        }
    }

    pub fn leak(self) -> *const OrtCustomOp {
        Box::into_raw(Box::new(self)).cast()
    }
}

/// One node of a session. Several runs may use it at once.
pub struct Kernel {
    pub api: Api,
    pub operator: &'static Operator,
    pub standard: Option<&'static StandardOperator>,
    /// The opset that defines this node's operator.
    pub version: c_int,
    pub attributes: Attributes,
    pub info: Owned<OrtKernelInfo>,
    /// Its operator and name, for the log.
    pub node: String,
    /// ONNX Runtime does not say how many threads a session has. Work is offered to one for each
    /// core, whatever `OMP_NUM_THREADS` is, and the session's pool decides how many take it.
    pub most_threads: usize,
}

impl Kernel {
    /// # Safety
    /// `info` is live, and describes a node of `op`.
    unsafe fn new(op: &CustomOp, info: *const OrtKernelInfo) -> Result<Self> {
        let CustomOp { api, operator, standard, version, .. } = *op;
        let name = read_text(|text, size| {
            // SAFETY: `info` is live, and `read_text` gives no buffer or one of `size` bytes.
            unsafe { ort!(api.KernelInfo_GetNodeName(info, text.cast(), size)) }
        })?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let kernel = Self {
            api,
            operator,
            standard,
            version,
            // SAFETY: `info` is live.
            attributes: unsafe { Attributes::read(api, info, operator.attributes) },
            // SAFETY: `info` is live, and its copy is ours to release.
            info: unsafe { create!(api.CopyKernelInfo(info), ReleaseKernelInfo) }?,
            node: format!("{} node {name:?}", operator.name.to_string_lossy()),
            most_threads: cores.max(roikit::get_num_threads()),
        };
        if op.leaves_float16
            && kernel.is_float16()?
            && built_in::find(&kernel, version, FLOAT).is_some()
        {
            float16::withdraw(&kernel)?;
        }
        Ok(kernel)
    }

    fn is_float16(&self) -> Result<bool> {
        let Self { api, ref info, .. } = *self;
        // A plain number, as a newer runtime has types that the enum lacks.
        let mut code = 0i32;
        let mut tensor = null();
        // SAFETY: `info` is live. The first input of a standard operator is a tensor, whose
        // description lives as long as `declared`.
        unsafe {
            let declared =
                create!(api.KernelInfo_GetInputTypeInfo(info.get(), 0), ReleaseTypeInfo)?;
            ort!(api.CastTypeInfoToTensorInfo(declared.get(), &mut tensor))?;
            ort!(api.GetTensorElementType(tensor, (&raw mut code).cast()))?;
        }
        Ok(code == ElementType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 as i32)
    }
}

/// A callback that answers from the fields of a [`CustomOp`].
macro_rules! getter {
    (|$op:pat_param $(, $index:pat_param)?| -> $type:ty $body:block) => {{
        unsafe extern "system" fn get(table: *const OrtCustomOp $(, $index: usize)?) -> $type {
            // SAFETY: each table that ONNX Runtime has is the first field of a leaked `CustomOp`.
            let $op = unsafe { &*table.cast::<CustomOp>() };
            $body
        }
        Some(get)
    }};
}

const TABLE: OrtCustomOp = OrtCustomOp {
    version: API_VERSION,
    GetName: getter!(|op| -> *const c_char { op.operator.name.as_ptr() }),
    GetStartVersion: getter!(|op| -> c_int { op.offered_version() }),
    GetEndVersion: getter!(|op| -> c_int { op.offered_version() }),
    // No name means the CPU.
    GetExecutionProviderType: getter!(|_| -> *const c_char { null() }),
    GetInputTypeCount: getter!(|op| -> usize { op.signature.inputs }),
    GetInputType: getter!(|op, index| -> ElementType {
        if index == 0 { op.signature.first_input } else { ANY_TYPE }
    }),
    GetInputCharacteristic: getter!(|op, index| -> Characteristic {
        let required = index < op.signature.required_inputs;
        if required { INPUT_OUTPUT_REQUIRED } else { INPUT_OUTPUT_OPTIONAL }
    }),
    GetInputMemoryType: getter!(|_, _| -> OrtMemType { OrtMemType::OrtMemTypeDefault }),
    GetOutputTypeCount: getter!(|op| -> usize { op.signature.outputs }),
    GetOutputType: getter!(|op, _| -> ElementType { op.signature.output }),
    GetOutputCharacteristic: getter!(|_, _| -> Characteristic { INPUT_OUTPUT_REQUIRED }),
    CreateKernelV2: Some(create_kernel),
    KernelComputeV2: Some(compute),
    KernelDestroy: Some(destroy_kernel),
    CreateKernel: None,
    KernelCompute: None,
    InferOutputShapeFn: None,
    GetVariadicInputMinArity: None,
    GetVariadicInputHomogeneity: None,
    GetVariadicOutputMinArity: None,
    GetVariadicOutputHomogeneity: None,
    GetMayInplace: None,
    ReleaseMayInplace: None,
    GetAliasMap: None,
    ReleaseAliasMap: None,
};

unsafe extern "system" fn create_kernel(
    table: *const OrtCustomOp,
    _: *const OrtApi,
    info: *const OrtKernelInfo,
    kernel: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: each table that ONNX Runtime has is the first field of a leaked `CustomOp`.
    let op = unsafe { &*table.cast::<CustomOp>() };
    op.api.guard(|| {
        // SAFETY: ONNX Runtime gives a live `info` of this operator, and a place for the kernel.
        unsafe { kernel.write(Box::into_raw(Box::new(Kernel::new(op, info)?)).cast()) };
        Ok(())
    })
}

unsafe extern "system" fn compute(
    kernel: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: `create_kernel` made the kernel, and ONNX Runtime is running it in this context.
    let call = unsafe { Call::new(&*kernel.cast::<Kernel>(), context) };
    call.api.guard(|| (call.kernel.operator.compute)(&call, &call.kernel.attributes))
}

unsafe extern "system" fn destroy_kernel(kernel: *mut c_void) {
    if !kernel.is_null() {
        // SAFETY: `create_kernel` made it from a box, and ONNX Runtime destroys it once.
        drop(unsafe { Box::from_raw(kernel.cast::<Kernel>()) });
    }
}
