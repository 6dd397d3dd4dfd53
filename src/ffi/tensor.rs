//! Tensors as C sees them.

use std::ffi::c_void;

use super::sized::{check_pointer, count, counts, pointee};
use crate::dtype::DType;
use crate::error::{Result, fail};
use crate::tensor::{Device, MAX_RANK, Tensor, TensorMut};

/// `device_type`: ordinary memory.
pub const ROIKIT_CPU: i32 = 1;
/// `device_type`: memory of the CUDA device `device_id`.
pub const ROIKIT_CUDA: i32 = 2;
/// DLPack's pinned host memory, which the CPU reads like any other.
const CUDA_HOST: i32 = 3;
/// DLPack's managed memory, which is handled on its device.
const CUDA_MANAGED: i32 = 13;

/// `dtype_code`: signed integers of 8, 16, 32 or 64 bits.
pub const ROIKIT_INT: u8 = 0;
/// `dtype_code`: unsigned integers of 8, 16, 32 or 64 bits.
pub const ROIKIT_UINT: u8 = 1;
/// `dtype_code`: IEEE floating point of 16, 32 or 64 bits.
pub const ROIKIT_FLOAT: u8 = 2;
/// `dtype_code`: bfloat16.
pub const ROIKIT_BFLOAT: u8 = 4;

/// An output's `req`: overwrite every element.
pub const ROIKIT_WRITE: i32 = 0;
/// An output's `req`: add to every element.
pub const ROIKIT_ADD: i32 = 1;
/// An output's `req`: leave it alone. Its tensor may be NULL. A forward call then has nothing to
/// do, and succeeds without looking at its other arguments. A backward call that skips every
/// gradient only checks its arguments, and reads no element.
pub const ROIKIT_SKIP: i32 = 2;

/// A view of the caller's memory. It has the layout and the codes of DLPack's `DLTensor`, so a
/// pointer to one may be cast. Feature maps always have the dimensions (N, C, H, W): NHWC storage
/// is the strides {H*W*C, 1, W*C, C}. An input may have any strides; an output's elements are
/// distinct, and its range of addresses meets no other argument's.
#[repr(C)]
pub struct roikit_tensor {
    /// Aligned to one element. May be NULL if a dimension is 0.
    pub data: *mut c_void,
    /// `ROIKIT_CPU` or `ROIKIT_CUDA`.
    pub device_type: i32,
    /// The CUDA device's ordinal.
    pub device_id: i32,
    /// The number of dimensions.
    pub ndim: i32,
    /// `ROIKIT_FLOAT`, `ROIKIT_BFLOAT`, `ROIKIT_INT` or `ROIKIT_UINT`.
    pub dtype_code: u8,
    /// Bits in one element.
    pub dtype_bits: u8,
    /// Always 1.
    pub dtype_lanes: u16,
    /// `ndim` sizes.
    pub shape: *const i64,
    /// `ndim` steps in elements, or NULL for dense row-major.
    pub strides: *const i64,
    /// Added to `data`.
    pub byte_offset: u64,
}

impl roikit_tensor {
    fn dtype(&self) -> Result<DType> {
        Ok(match (self.dtype_code, self.dtype_bits, self.dtype_lanes) {
            (ROIKIT_FLOAT, 16, 1) => DType::F16,
            (ROIKIT_FLOAT, 32, 1) => DType::F32,
            (ROIKIT_FLOAT, 64, 1) => DType::F64,
            (ROIKIT_BFLOAT, 16, 1) => DType::BF16,
            (ROIKIT_INT, 8, 1) => DType::I8,
            (ROIKIT_INT, 16, 1) => DType::I16,
            (ROIKIT_INT, 32, 1) => DType::I32,
            (ROIKIT_INT, 64, 1) => DType::I64,
            (ROIKIT_UINT, 8, 1) => DType::U8,
            (ROIKIT_UINT, 16, 1) => DType::U16,
            (ROIKIT_UINT, 32, 1) => DType::U32,
            (ROIKIT_UINT, 64, 1) => DType::U64,
            (code, bits, lanes) => fail!(
                InvalidType,
                "has dtype code {code} with {bits} bits and {lanes} lanes, expected one lane of a \
                 floating-point or integer type"
            ),
        })
    }

    fn device(&self) -> Result<Device> {
        match self.device_type {
            ROIKIT_CPU | CUDA_HOST => Ok(Device::Cpu),
            ROIKIT_CUDA | CUDA_MANAGED => {
                Ok(Device::Cuda(count("device_id", self.device_id)? as u32))
            }
            other => fail!(
                InvalidArgument,
                "has device type {other}, expected {ROIKIT_CPU} (CPU) or {ROIKIT_CUDA} (CUDA)"
            ),
        }
    }

    /// # Safety
    /// The fields describe live memory, as the header asks.
    unsafe fn view<'a>(&self) -> Result<Tensor<'a>> {
        let rank = count("ndim", self.ndim)?;
        if rank > MAX_RANK {
            fail!(InvalidArgument, "has {rank} dimensions, expected at most {MAX_RANK}");
        }
        let list = |name, at: *const i64| -> Result<[i64; MAX_RANK]> {
            let mut all = [0; MAX_RANK];
            if rank > 0 {
                check_pointer(name, at)?;
                // SAFETY: `shape` and `strides` have `ndim` entries.
                all[..rank].copy_from_slice(unsafe { std::slice::from_raw_parts(at, rank) });
            }
            Ok(all)
        };
        let sizes = list("shape", self.shape)?;
        if sizes.iter().any(|&size| usize::try_from(size).is_err()) {
            fail!(InvalidArgument, "shape: is {:?}, expected no negative number", &sizes[..rank]);
        }
        let shape = sizes.map(|size| size as usize);
        let strides = (!self.strides.is_null()).then(|| list("strides", self.strides));
        let strides =
            strides.transpose()?.map(|all| all.map(|s| s.try_into().unwrap_or(isize::MAX)));
        let offset = if self.data.is_null() { 0 } else { self.byte_offset as usize };
        let data = self.data.cast::<u8>().wrapping_add(offset);
        let strides = strides.as_ref().map(|strides| &strides[..rank]);
        // SAFETY: the fields describe live memory, and the view has the same address, shape and
        // strides.
        unsafe { Tensor::from_raw(data, self.dtype()?, self.device()?, &shape[..rank], strides) }
    }
}

/// # Safety
/// `tensor` is null, or describes memory that is readable for `'a`.
pub(super) unsafe fn input<'a>(name: &str, tensor: *const roikit_tensor) -> Result<Tensor<'a>> {
    // SAFETY: a tensor that is not null is readable, and so is the memory that it describes.
    unsafe { pointee(name, tensor)?.view() }.map_err(|error| error.about(name))
}

/// # Safety
/// As for [`input`].
pub(super) unsafe fn optional_input<'a>(
    name: &str,
    tensor: *const roikit_tensor,
) -> Result<Option<Tensor<'a>>> {
    // SAFETY: `input` has the same precondition as this function.
    (!tensor.is_null()).then(|| unsafe { input(name, tensor) }).transpose()
}

/// An output, or `None` if `req` skips it.
///
/// # Safety
/// `tensor` is null, or describes memory that is writable for `'a`.
pub(super) unsafe fn output<'a>(
    name: &str,
    tensor: *const roikit_tensor,
    req: i32,
) -> Result<Option<TensorMut<'a>>> {
    match req {
        ROIKIT_SKIP => return Ok(None),
        ROIKIT_WRITE | ROIKIT_ADD => {}
        _ => fail!(
            InvalidArgument,
            "{name}_req: is {req}, expected ROIKIT_WRITE, ROIKIT_ADD or ROIKIT_SKIP"
        ),
    }
    // SAFETY: `overwritten` has the same precondition as this function.
    Ok(Some(unsafe { overwritten(name, tensor) }?.accumulate(req == ROIKIT_ADD)))
}

/// An output that has no `req`.
///
/// # Safety
/// As for [`output`].
pub(super) unsafe fn overwritten<'a>(
    name: &str,
    tensor: *const roikit_tensor,
) -> Result<TensorMut<'a>> {
    // SAFETY: the memory is writable for `'a`. No one else uses it, as operators refuse an output
    // that overlaps another argument.
    unsafe { TensorMut::from_view(input(name, tensor)?) }.map_err(|error| error.about(name))
}

/// As [`output`], but a null tensor is skipped too.
///
/// # Safety
/// As for [`output`].
pub(super) unsafe fn optional_output<'a>(
    name: &str,
    tensor: *const roikit_tensor,
    req: i32,
) -> Result<Option<TensorMut<'a>>> {
    let absent = tensor.is_null() && matches!(req, ROIKIT_WRITE | ROIKIT_ADD);
    // SAFETY: `output` has the same precondition as this function.
    unsafe { output(name, tensor, if absent { ROIKIT_SKIP } else { req }) }
}

/// `N` sizes from C.
///
/// # Safety
/// `at` is null or has `N` entries.
pub(super) unsafe fn read_shape<const N: usize>(name: &str, at: *const i64) -> Result<[usize; N]> {
    // SAFETY: `at` is null or has `N` entries, which have the layout of the array.
    counts(name, *unsafe { pointee(name, at.cast::<[i64; N]>()) }?)
}

/// Hands `N` sizes to C.
///
/// # Safety
/// `at` is null or has room for `N` entries.
pub(super) unsafe fn write_shape<const N: usize>(
    name: &str,
    at: *mut i64,
    shape: [usize; N],
) -> Result<()> {
    check_pointer(name, at)?;
    // SAFETY: `at` is neither null nor misaligned, so it has room for `N` entries.
    unsafe { at.cast::<[i64; N]>().write(shape.map(|size| size as i64)) };
    Ok(())
}
