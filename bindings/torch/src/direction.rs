//! Runs any operator's C functions in either direction, with PyTorch's memory, threads and stream.

use std::mem::MaybeUninit;
use std::ptr::null;

use roikit::ffi::*;

use crate::abi::{DTYPES, host, torch};
use crate::arguments::{Call, Value};
use crate::error::{Result, check, check_torch, fail};
use crate::tensor::{Tensor, dtype_index, outline};

/// In elements. A smaller result costs less to allocate than its arguments cost to check twice.
const CHECKED_FROM: f64 = 1e6;

pub type View = *const roikit_tensor;
pub type Options = *const roikit_options;
/// Takes whether the call is backward.
pub type WorkspaceSize<'a> = &'a dyn Fn(i32, *mut usize) -> roikit_status;

/// The C functions of an operator, with one call's inputs and parameters bound.
pub struct Functions<'a> {
    /// The inputs that have a gradient in C, the features first. A list stands for all its items.
    pub learned: &'a [&'a str],
    /// Writes up to four sizes.
    pub output_shape: &'a dyn Fn(*mut i64) -> Result<roikit_status>,
    pub forward: &'a dyn Fn(View, Options) -> roikit_status,
    /// Takes the output's gradient, and a view or null for each gradient.
    pub backward: &'a dyn Fn(View, &[View], Options) -> roikit_status,
    /// Without it, the operator needs no workspace.
    pub workspace_size: Option<WorkspaceSize<'a>>,
}

/// A struct of the C ABI as its `_init` function leaves it.
///
/// # Safety
/// `init` is that function.
pub unsafe fn defaults<T>(init: unsafe extern "C" fn(*mut T, usize)) -> T {
    let mut value = MaybeUninit::uninit();
    // SAFETY: an `_init` function writes all of the bytes that it is given.
    unsafe {
        init(value.as_mut_ptr(), size_of::<T>());
        value.assume_init()
    }
}

impl Functions<'_> {
    /// The output or, if the call has `grad_output`, the gradients that it asks for.
    pub fn run(&self, call: &Call) -> Result<Vec<Tensor>> {
        if call.has("grad_output") { self.gradients(call) } else { self.output(call) }
    }

    fn output(&self, call: &Call) -> Result<Vec<Tensor>> {
        let (features, mut sizes) = (call.tensor(self.learned[0]), [-1; 4]);
        check((self.output_shape)(sizes.as_mut_ptr())?)?;
        let (dtype, shape) = (features.result_dtype(), &sizes[..3 + usize::from(sizes[3] >= 0)]);
        // A wrong argument can imply a result too large for memory, and the error must then name
        // that argument. A backward call for no gradient checks every tensor and computes nothing.
        if call.only_checks || shape.iter().map(|&size| size as f64).product::<f64>() > CHECKED_FROM
        {
            let roikit_tensor { device_type, device_id, .. } = features.view;
            let planned = outline(DTYPES[dtype_index(dtype)], shape);
            let none = vec![null(); self.learned.len().max(call.list(self.learned[0]).len())];
            check((self.backward)(
                &roikit_tensor { device_type, device_id, ..planned },
                &none,
                null(),
            ))?;
        }
        if call.only_checks {
            return Ok(vec![]);
        }
        let output = features.allocate(dtype, shape, call.int("channels_last") != 0)?;
        launch(call, features, self.workspace_size, |options| {
            (self.forward)(&output.view, options)
        })?;
        Ok(vec![output])
    }

    fn gradients(&self, call: &Call) -> Result<Vec<Tensor>> {
        let (grad, first) = (call.tensor("grad_output"), self.learned[0]);
        let like = |name: &str| {
            let Some(input) = call.get(name).tensor() else {
                fail!(
                    ROIKIT_INVALID_ARGUMENT,
                    "wanted: asks for the gradient of {name}, which is None"
                );
            };
            let channels_last = input.is_channels_last() && !call.has("contiguous_gradients");
            input.allocate(input.result_dtype(), input.shape(), channels_last).map(Some)
        };
        let shaped = |shape: &[i64], channels_last: &Value| {
            if shape.len() != 4 || shape.iter().any(|&size| size < 0) {
                fail!(ROIKIT_INVALID_ARGUMENT, "{first}: has shape {shape:?}, expected 4 sizes");
            }
            grad.allocate(grad.result_dtype(), shape, channels_last.int() != 0).map(Some)
        };
        let grads: Vec<Option<Tensor>> = if call.has("input_shapes") {
            let (sizes, layouts) = (call.ints("input_shapes"), call.list("channels_last"));
            let shape = |at: usize| sizes.get(4 * at..4 * at + 4).unwrap_or(&[]);
            let maps = layouts.iter().enumerate().map(|(at, layout)| shaped(shape(at), layout));
            maps.collect::<Result<_>>()?
        } else if !call.has(first) {
            let shape = call.ints(if first == "image" { "image_shape" } else { "input_shape" });
            vec![shaped(&shape, call.get("channels_last"))?, None]
        } else {
            let flags = call.list("wanted");
            // A schema without that list gives one gradient: the boxes', unless it can choose.
            let only = usize::from(!matches!(call.get("by_rois"), Value::Int(0)));
            let is_wanted = |at: usize| match call.has("wanted") {
                true => flags.get(at).is_some_and(|flag| flag.int() != 0),
                false => at == only,
            };
            let each =
                |(at, name): (usize, &&str)| if is_wanted(at) { like(name) } else { Ok(None) };
            self.learned.iter().enumerate().map(each).collect::<Result<_>>()?
        };
        let view =
            |each: &Option<Tensor>| each.as_ref().map_or(null(), |grad| &raw const grad.view);
        let views: Vec<View> = grads.iter().map(view).collect();
        launch(call, grad, self.workspace_size, |options| {
            (self.backward)(&grad.view, &views, options)
        })?;
        Ok(grads.into_iter().flatten().collect())
    }
}

/// Calls `function` with the options for the device of `like`.
pub fn launch(
    call: &Call,
    like: &Tensor,
    workspace_size: Option<WorkspaceSize>,
    function: impl Fn(Options) -> roikit_status,
) -> Result<()> {
    // SAFETY: that is this struct's `_init` function.
    let mut options = unsafe { defaults(roikit_options_init) };
    options.truncate_image_index = 1; // As in torchvision and DCNv2.
    options.skip_non_finite_points = call.int("skip_non_finite");
    if like.is_cpu() {
        // PyTorch's threads spin between operators, and would compete with a second pool.
        options.parallel = torch().openmp();
        // SAFETY: it takes nothing, and any thread may call it.
        options.num_threads = unsafe { (torch().num_threads)() }.into();
        return check(function(&options));
    }
    let stream = torch().cuda.as_ref().map_or(1, |api| {
        // SAFETY: it only writes the stream of a device, which it checks.
        unsafe {
            (api.aoti_torch_get_current_cuda_stream)(like.view.device_id, &mut options.stream)
        }
    });
    check_torch(stream, "give its CUDA stream")?;
    let is_product = like.dtype == "float32" && call.has("weight");
    options.allow_tf32 = (is_product && (host().allows_tf32)()).into();
    if let Some(query) = workspace_size {
        check(query(call.has("grad_output").into(), &mut options.workspace_size))?;
    }
    // Once freed, PyTorch's allocator reuses this memory only for later work on this stream.
    let bytes = [options.workspace_size as i64];
    let workspace = match (bytes[0] > 0).then(|| like.allocate("uint8", &bytes, false)).transpose()
    {
        Ok(workspace) => workspace,
        // The pooling operators run without theirs. The others refuse, and write nothing.
        Err(error) => return check(function(&options)).map_err(|_| error),
    };
    options.workspace = workspace.as_ref().map_or(options.workspace, |each| each.view.data);
    check(function(&options))
}
