//! One run of one node: its tensors, its threads and its log.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use ort_sys::ONNXTensorElementDataType::{self as ElementType, *};
use ort_sys::{OrtKernelContext, OrtLoggingLevel, OrtValue};
use roikit::{DType, Device, Options, Tensor, TensorMut, bf16, f16};

use crate::adapter::Kernel;
use crate::api::{Api, Failure, Result, c_text, create, ort};

/// From this size on, faulting in an output's small pages can take as long as the operator.
const HUGE_PAGES_FROM: usize = 4 << 20;

/// The element types that both sides have.
pub const ELEMENT_TYPES: [(DType, ElementType); 12] = [
    (DType::F32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
    (DType::F64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE),
    (DType::F16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
    (DType::BF16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16),
    (DType::I8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8),
    (DType::I16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16),
    (DType::I32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32),
    (DType::I64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
    (DType::U8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8),
    (DType::U16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16),
    (DType::U32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32),
    (DType::U64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64),
];

/// A dense tensor of ONNX Runtime's, in CPU memory.
pub struct Value {
    pub raw: *mut OrtValue,
    pub data: *mut u8,
    pub dtype: DType,
    pub element_type: ElementType,
    pub shape: Vec<usize>,
}

impl Value {
    /// # Safety
    /// `raw` is an argument of a CPU kernel, and outlives the result.
    unsafe fn new(api: Api, raw: *mut OrtValue, name: &str) -> Result<Self> {
        // A plain number, as a newer runtime has types that the enum lacks.
        let mut code = 0i32;
        let mut rank = 0;
        let mut data = null_mut();
        // SAFETY: the value is live, and each function is given room for what it writes.
        let dims = unsafe {
            let info = create!(api.GetTensorTypeAndShape(raw), ReleaseTensorTypeAndShapeInfo)?;
            ort!(api.GetTensorElementType(info.get(), (&raw mut code).cast()))?;
            ort!(api.GetDimensionsCount(info.get(), &mut rank))?;
            let mut dims = vec![0; rank];
            ort!(api.GetDimensions(info.get(), dims.as_mut_ptr(), rank))?;
            ort!(api.GetTensorMutableData(raw, &mut data))?;
            dims
        };
        let known = ELEMENT_TYPES.into_iter().find(|&(_, each)| each as i32 == code);
        let Some((dtype, element_type)) = known else {
            let message = format!("{name}: has ONNX's element type {code}, expected a number type");
            return Err(Failure::invalid(message));
        };
        let shape = dims.into_iter().map(|size| size as usize).collect();
        Ok(Self { raw, data: data.cast(), dtype, element_type, shape })
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// # Safety
    /// The elements have been written.
    pub unsafe fn has_nan(&self) -> bool {
        // A fold has no early exit, which lets it be vectorised.
        macro_rules! scan {
            ($type:ty) => {
                (0..self.len()).fold(false, |found, index| {
                    // SAFETY: the value is dense, with this many initialised elements of its dtype.
                    let element = unsafe { self.data.cast::<$type>().add(index).read_unaligned() };
                    found | element.is_nan()
                })
            };
        }
        match self.dtype {
            DType::F32 => scan!(f32),
            DType::F64 => scan!(f64),
            DType::F16 => scan!(f16),
            DType::BF16 => scan!(bf16),
            _ => false,
        }
    }
}

/// An input of a [`Call`], under the name that its errors give it.
pub struct Input<'a> {
    name: &'a str,
    pub value: Value,
}

impl<'a> Input<'a> {
    pub fn tensor(&self) -> Result<Tensor<'a>> {
        let Value { data, dtype, shape, .. } = &self.value;
        // SAFETY: the input is dense and initialised, and no one writes it during the call.
        let tensor = unsafe { Tensor::from_raw(*data, *dtype, Device::Cpu, shape, None) };
        tensor.map_err(|error| Failure::invalid(format!("{}: {error}", self.name)))
    }

    pub fn dims<const RANK: usize>(&self) -> Result<[usize; RANK]> {
        let Self { name, value: Value { shape, .. } } = self;
        let wrong = |_| format!("{name}: has shape {shape:?}, expected {RANK} dimensions");
        shape.as_slice().try_into().map_err(wrong).map_err(Failure::invalid)
    }

    pub fn has_nan(&self) -> bool {
        // SAFETY: an input is initialised.
        unsafe { self.value.has_nan() }
    }

    /// A copy of the elements, for the types that the standard operators take.
    pub fn to_f64(&self) -> Vec<f64> {
        let Value { data, dtype, .. } = self.value;
        // SAFETY: the input is dense and has this many elements of type `dtype`.
        let read = |index| unsafe {
            match dtype {
                DType::F32 => data.cast::<f32>().add(index).read_unaligned().into(),
                DType::F64 => data.cast::<f64>().add(index).read_unaligned(),
                DType::F16 => data.cast::<f16>().add(index).read_unaligned().into(),
                DType::BF16 => data.cast::<bf16>().add(index).read_unaligned().into(),
                DType::I64 => data.cast::<i64>().add(index).read_unaligned() as f64,
                _ => unreachable!("ONNX's schemas allow no {dtype}"),
            }
        };
        (0..self.value.len()).map(read).collect()
    }
}

pub struct Call<'a> {
    pub api: Api,
    pub context: *mut OrtKernelContext,
    pub kernel: &'a Kernel,
}

impl<'a> Call<'a> {
    /// # Safety
    /// `context` is that of a run of `kernel`, which lasts for `'a`.
    pub unsafe fn new(kernel: &'a Kernel, context: *mut OrtKernelContext) -> Self {
        Self { api: kernel.api, context, kernel }
    }

    pub fn input_count(&self) -> Result<usize> {
        let Self { api, context, .. } = *self;
        let mut count = 0;
        // SAFETY: the context is live.
        unsafe { ort!(api.KernelContext_GetInputCount(context, &mut count)) }?;
        Ok(count)
    }

    pub fn optional_input(&self, index: usize, name: &'a str) -> Result<Option<Input<'a>>> {
        let Self { api, context, .. } = *self;
        let mut raw = null();
        if index < self.input_count()? {
            // SAFETY: the context is live, and has this input or a gap in its place.
            unsafe { ort!(api.KernelContext_GetInput(context, index, &mut raw)) }?;
        }
        if raw.is_null() {
            return Ok(None);
        }
        // SAFETY: an input lives as long as the call.
        Ok(Some(Input { name, value: unsafe { Value::new(api, raw.cast_mut(), name) }? }))
    }

    pub fn input(&self, index: usize, name: &'a str) -> Result<Input<'a>> {
        let missing = || Failure::invalid(format!("{name}: is missing, expected at input {index}"));
        self.optional_input(index, name)?.ok_or_else(missing)
    }

    pub fn optional_tensor(&self, index: usize, name: &'a str) -> Result<Option<Tensor<'a>>> {
        self.optional_input(index, name)?.map(|input| input.tensor()).transpose()
    }

    /// The node's one output, which the first request allocates.
    pub fn output(&self, shape: &[usize]) -> Result<Value> {
        let Self { api, context, .. } = *self;
        let dims: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        let mut raw = null_mut();
        // SAFETY: the context is live, and an output lives as long as the call.
        unsafe {
            ort!(api.KernelContext_GetOutput(context, 0, dims.as_ptr(), dims.len(), &mut raw))?;
            Value::new(api, raw, "output")
        }
    }

    /// Has `operator` write an output of this shape, on the session's threads.
    pub fn write(
        &self,
        shape: &[usize],
        operator: impl FnOnce(TensorMut, &Options) -> roikit::Result<()>,
    ) -> Result<()> {
        let output = self.output(shape)?;
        let bytes = output.len() * output.dtype.size();
        if bytes >= HUGE_PAGES_FROM {
            roikit::advise_huge_pages(output.data, bytes);
        }
        // SAFETY: the output is dense, and this call alone uses it until the node has run.
        let tensor = unsafe {
            TensorMut::from_raw(output.data, output.dtype, Device::Cpu, &output.shape, None)
        }?;
        let options = Options::default().num_threads(self.kernel.most_threads);
        let context = (&raw const *self).cast_mut().cast();
        // SAFETY: `parallel_for` takes a `Call`, and the options do not outlive this one.
        let options = unsafe { options.parallel_for(Some(parallel_for), context) };
        // As in PyTorch, from which models with the domain's operators come.
        operator(tensor, &options.truncate_image_index(true))?;
        self.log(OrtLoggingLevel::ORT_LOGGING_LEVEL_VERBOSE, "computed", "")
    }

    /// Writes "roikit <verb> <the node><rest>" to the run's log.
    pub fn log(&self, level: OrtLoggingLevel, verb: &str, rest: &str) -> Result<()> {
        let Self { api, context, kernel } = *self;
        let message = c_text(&format!("roikit {verb} {}{rest}", kernel.node));
        // An empty file name, whatever the width of the platform's characters.
        let file = [0];
        let mut logger = null();
        // SAFETY: the context and so its logger are live, and the strings end in a zero.
        unsafe {
            ort!(api.KernelContext_GetLogger(context, &mut logger))?;
            ort!(api.Logger_LogMessage(
                logger,
                level,
                message.as_ptr(),
                file.as_ptr(),
                0,
                c"".as_ptr()
            ))
        }
    }
}

/// A [`roikit::ParallelFor`] on the session's intra-op threads.
///
/// # Safety
/// `call` points to a live [`Call`], and `task` may be given `data` on any thread.
unsafe extern "C" fn parallel_for(
    call: *mut c_void,
    count: usize,
    task: unsafe extern "C" fn(*mut c_void, usize),
    data: *mut c_void,
) {
    struct Task {
        function: unsafe extern "C" fn(*mut c_void, usize),
        data: *mut c_void,
    }

    /// Changes the calling convention to ONNX Runtime's.
    unsafe extern "system" fn run(task: *mut c_void, index: usize) {
        // SAFETY: `task` is the `Task` below, which outlives the loop.
        unsafe {
            let task = &*task.cast::<Task>();
            (task.function)(task.data, index);
        }
    }

    let mut task = Task { function: task, data };
    // SAFETY: the call and so its context are live, and the loop returns when all its tasks have.
    // A failure loses nothing, as roikit's caller then does the work that is left.
    let _ = unsafe {
        let Call { api, context, .. } = *call.cast::<Call>();
        ort!(api.KernelContext_ParallelFor(context, run, count, 0, (&raw mut task).cast()))
    };
}
