//! PyTorch's tensors as views for the library, and new ones for its results.

use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null, null_mut};

use roikit::ffi::*;

use crate::abi::{DTYPES, DType, Handle, host, torch};
use crate::error::{NOT_ALLOCATED, Result, check_torch, fail};

/// In bytes. A smaller result may not span a whole huge page.
const HUGE_FROM: usize = 4 << 20;
/// In bytes. malloc returns a block of this size to the system, and so pays for its pages anew.
const REUSED_FROM: usize = 32 << 20;

/// The name of any result.
const OUTPUT: &str = "output";

/// Owns a handle. The view is valid once `describe` has succeeded.
pub struct Tensor {
    handle: Handle,
    pub dtype: &'static str,
    pub view: roikit_tensor,
}

/// A view of no memory, for a call that only checks. All its elements are at one address.
pub fn outline((_, dtype_code, dtype_bits): DType, shape: &[i64]) -> roikit_tensor {
    static NO_STEPS: [i64; 8] = [0; 8];
    roikit_tensor {
        data: NonNull::<u64>::dangling().as_ptr().cast(),
        device_type: ROIKIT_CPU,
        device_id: 0,
        ndim: shape.len() as i32,
        dtype_code,
        dtype_bits,
        dtype_lanes: 1,
        shape: shape.as_ptr(),
        strides: if shape.len() <= NO_STEPS.len() { NO_STEPS.as_ptr() } else { null() },
        byte_offset: 0,
    }
}

/// The index of a dtype in `DTYPES`.
pub fn dtype_index(name: &str) -> usize {
    DTYPES.iter().position(|each| each.0 == name).expect("it is one of these")
}

/// The library reads no bool, but writes it as bytes.
pub fn as_written(dtype: DType) -> DType {
    if dtype.0 == "bool" { ("bool", ROIKIT_UINT, 8) } else { dtype }
}

impl Tensor {
    /// # Safety
    /// `handle` is a tensor's, and nothing else will delete it.
    pub unsafe fn own(handle: Handle) -> Self {
        Self { handle, dtype: "", view: outline(("", 0, 0), &[]) }
    }

    pub fn into_handle(self) -> Handle {
        ManuallyDrop::new(self).handle
    }

    /// Fills in the view. A compiler's tensor has no data, and gets an outline.
    pub fn describe(&mut self, name: &str, has_data: bool) -> Result<()> {
        let (api, handle) = (&torch().tensors, self.handle);
        let (mut rank, mut code, mut sizes, mut device) = (0, 0, null(), 0);
        // SAFETY: the handle is live, and a tensor has as many sizes as dimensions.
        let shape = unsafe {
            let status = (api.aoti_torch_get_dim)(handle, &mut rank)
                | (api.aoti_torch_get_sizes)(handle, &mut sizes)
                | (api.aoti_torch_get_dtype)(handle, &mut code);
            check_torch(status, "describe a tensor")?;
            if rank == 0 { &[] } else { std::slice::from_raw_parts(sizes, rank as usize) }
        };
        let known = torch().dtypes.iter().position(|&each| each == code);
        let dtype = known.map_or(("dtype", 0, 0), |at| DTYPES[at]);
        let dtype = if name == OUTPUT { as_written(dtype) } else { dtype };
        (self.dtype, self.view) = (dtype.0, outline(dtype, shape));
        let view = &mut self.view;
        if view.dtype_bits == 0 {
            fail!(ROIKIT_INVALID_TYPE, "{name}: expected real numbers, got torch.{}", self.dtype);
        }
        if has_data {
            // SAFETY: the handle is live.
            unsafe {
                let status = (api.aoti_torch_get_data_ptr)(handle, &mut view.data)
                    | (api.aoti_torch_get_strides)(handle, &mut view.strides)
                    | (api.aoti_torch_get_device_type)(handle, &mut device);
                check_torch(status, "describe a tensor")?;
                if device == (api.aoti_torch_device_type_cuda)() {
                    view.device_type = ROIKIT_CUDA;
                    (api.aoti_torch_get_device_index)(handle, &mut view.device_id);
                } else if device != (api.aoti_torch_device_type_cpu)() {
                    fail!(ROIKIT_UNSUPPORTED, "{name}: expected it on the CPU or a CUDA device");
                }
            }
        }
        Ok(())
    }

    /// A dense tensor on the device of `self`. Its memory is untouched, so that the kernel's
    /// threads share the page faults.
    pub fn allocate(&self, dtype: &str, shape: &[i64], channels_last: bool) -> Result<Self> {
        let (api, strides) = (&torch().tensors, dense_strides(shape, channels_last));
        let code = torch().dtypes[dtype_index(dtype)];
        let mut handle = null_mut();
        // SAFETY: the shape and the strides have the given length.
        let status = unsafe {
            let (device, index) = match self.is_cpu() {
                true => ((api.aoti_torch_device_type_cpu)(), -1),
                false => ((api.aoti_torch_device_type_cuda)(), self.view.device_id),
            };
            let (rank, sizes) = (shape.len() as i64, shape.as_ptr());
            let empty = api.aoti_torch_empty_strided;
            empty(rank, sizes, strides.as_ptr(), code, device, index, &mut handle)
        };
        if status != 0 {
            let device = if self.is_cpu() { "CPU" } else { "CUDA" };
            fail!(NOT_ALLOCATED, "{device} out of memory. Tried to allocate {shape:?} of {dtype}");
        }
        // SAFETY: PyTorch has just given out this handle.
        let mut tensor = unsafe { Self::own(handle) };
        tensor.describe(OUTPUT, true)?;
        if tensor.is_cpu() && tensor.bytes() >= HUGE_FROM {
            if let Some(reuse) = host().reuse_memory.filter(|_| tensor.bytes() >= REUSED_FROM) {
                tensor = tensor.pass_through(|handle| reuse(handle))?;
            }
            roikit_advise_huge_pages(tensor.view.data, tensor.bytes());
        }
        Ok(tensor)
    }

    /// Lends the tensor to a function of the host, which returns null if it fails.
    pub fn pass_through(self, function: impl Fn(Handle) -> Handle) -> Result<Self> {
        let handle = function(self.into_handle());
        check_torch(handle.is_null().into(), "prepare a result")?;
        // SAFETY: `Host` says that these functions return a tensor, which is then ours.
        let mut tensor = unsafe { Self::own(handle) };
        tensor.describe(OUTPUT, true).map(|()| tensor)
    }

    /// Fills a new tensor with zeros or, if it is int32, each row with 0, 1, 2...
    pub fn filled(self) -> Result<Self> {
        let counts = self.dtype == "int32";
        if !self.is_cpu() {
            return self.pass_through(|handle| (host().fill)(handle, counts));
        }
        let (data, bytes) = (self.view.data, self.bytes());
        let row = 0..self.shape().iter().skip(1).product::<i64>() as i32;
        // SAFETY: the tensor is dense, and has this many bytes.
        unsafe {
            match counts {
                true => row
                    .cycle()
                    .take(bytes / 4)
                    .enumerate()
                    .for_each(|(at, n)| *data.cast::<i32>().add(at) = n),
                false => data.cast::<u8>().write_bytes(0, bytes),
            }
        }
        Ok(self)
    }

    /// The one element of a tensor. On a GPU it waits for the current stream.
    pub fn item(&self) -> Result<i64> {
        let mut value = 0;
        // SAFETY: the handle is live, and PyTorch checks the number of elements.
        let status = unsafe { (torch().tensors.aoti_torch_item_int64)(self.handle, &mut value) };
        check_torch(status, "read a count").map(|()| value)
    }

    /// The first `count` elements of a vector from `allocate`, in the same memory.
    pub fn front(self, count: i64) -> Result<Self> {
        assert!((0..=self.shape()[0]).contains(&count));
        let (cut, mut handle) = (torch().tensors.aoti_torch__reinterpret_tensor, null_mut());
        // SAFETY: the vector is dense and has that many elements, and the new handle is ours.
        unsafe {
            check_torch(cut(self.handle, 1, &count, &1, 0, &mut handle), "shorten a result")?;
            Ok(Self::own(handle))
        }
    }

    pub fn shape(&self) -> &[i64] {
        // SAFETY: the sizes are the tensor's own, or an empty slice, and the handle keeps them.
        unsafe { std::slice::from_raw_parts(self.view.shape, self.view.ndim as usize) }
    }

    /// Of a tensor with data.
    pub fn stride(&self, axis: usize) -> i64 {
        assert!(axis < self.shape().len() && !self.view.strides.is_null());
        // SAFETY: there is a stride for each dimension, and the handle keeps them.
        unsafe { *self.view.strides.add(axis) }
    }

    pub fn bytes(&self) -> usize {
        self.shape().iter().product::<i64>() as usize * usize::from(self.view.dtype_bits / 8)
    }

    pub fn is_cpu(&self) -> bool {
        self.view.device_type == ROIKIT_CPU
    }

    /// That of a result which follows this tensor: the same, but float32 for integers.
    pub fn result_dtype(&self) -> &'static str {
        if matches!(self.view.dtype_code, ROIKIT_INT | ROIKIT_UINT) {
            "float32"
        } else {
            self.dtype
        }
    }

    /// True of a slice of a channels_last tensor too. The fake kernels in Python have this rule.
    pub fn is_channels_last(&self) -> bool {
        let shape = self.shape();
        let differs =
            |at: usize| shape[at] > 1 && self.stride(at) != shape[at + 1..].iter().product();
        shape.len() == 4 && self.stride(1) == 1 && !shape.contains(&0) && (0..4).any(differs)
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own.
        unsafe { (torch().tensors.aoti_torch_delete_tensor_object)(self.handle) };
    }
}

fn dense_strides(shape: &[i64], channels_last: bool) -> Vec<i64> {
    let (mut strides, mut step) = (vec![0; shape.len()], 1i64);
    for place in (0..shape.len()).rev() {
        let axis = if channels_last && shape.len() == 4 { [0, 2, 3, 1][place] } else { place };
        strides[axis] = step;
        step = step.saturating_mul(shape[axis].max(1));
    }
    strides
}
