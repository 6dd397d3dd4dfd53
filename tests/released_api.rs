//! Uses each item of the Rust API as it was released, with its exact type, so that a change which
//! would break a program does not compile. Lines are added here, and never changed or removed.

#![expect(clippy::type_complexity, reason = "the types are spelled out to pin them")]

use std::ffi::{c_uint, c_void};
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};

use roikit::*;

type Shape = [usize; 4];
type Pair = [usize; 2];
type Input<'a> = Option<Tensor<'a>>;
type Grad<'a> = Option<TensorMut<'a>>;

/// Each function must coerce to a pointer of this type.
macro_rules! functions {
    ($($function:expr => $type:ty;)*) => {$(const _: $type = $function;)*};
}

macro_rules! traits {
    ($($($type:ty),+ => [$($bounds:tt)+];)*) => {$(
        const _: () = {
            const fn implements<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + $($bounds)+>() {}
            $(implements::<$type>();)+
        };
    )*};
}

/// Each field is public with this type, and has a chainable setter of its name.
macro_rules! settable {
    ($($type:ty { $($field:ident: $field_type:ty),* })*) => {$($(
        const _: fn($type) -> $field_type = |params| params.$field;
        const _: fn($type, $field_type) -> $type = <$type>::$field;
    )*)*};
}

#[rustfmt::skip]
functions! {
    roi_align => fn(Tensor, Tensor, &RoiAlignParams, TensorMut, &Options) -> Result<()>;
    roi_align_backward => fn(Tensor, Input, Tensor, &RoiAlignParams, Grad, Grad, &Options) -> Result<()>;
    roi_align_output_shape => fn(Shape, usize, &RoiAlignParams) -> Result<Shape>;
    RoiAlignParams::new => fn(Pair) -> RoiAlignParams;
    |params| params.pooled_size => fn(RoiAlignParams) -> Pair;

    roi_align_rotated => fn(Tensor, Tensor, &RoiAlignRotatedParams, TensorMut, &Options) -> Result<()>;
    roi_align_rotated_backward => fn(Tensor, Input, Tensor, &RoiAlignRotatedParams, Grad, Grad, &Options) -> Result<()>;
    roi_align_rotated_output_shape => fn(Shape, usize, &RoiAlignRotatedParams) -> Result<Shape>;
    RoiAlignRotatedParams::new => fn(Pair) -> RoiAlignRotatedParams;
    |params| params.pooled_size => fn(RoiAlignRotatedParams) -> Pair;

    multi_scale_roi_align => fn(&[Tensor], Tensor, Input, &MultiScaleRoiAlignParams, TensorMut, &Options) -> Result<()>;
    multi_scale_roi_align_backward => fn(Tensor, Option<&[Tensor]>, Tensor, Input, &MultiScaleRoiAlignParams, &mut [Grad], Grad, &Options) -> Result<()>;
    multi_scale_roi_align_output_shape => fn(Shape, usize, &MultiScaleRoiAlignParams) -> Result<Shape>;
    |size, scales| MultiScaleRoiAlignParams::new(size, scales) => fn(Pair, &[f64]) -> MultiScaleRoiAlignParams;
    |params| (params.pooled_size, params.spatial_scales) => fn(MultiScaleRoiAlignParams) -> (Pair, &[f64]);

    crop_and_resize => fn(Tensor, Tensor, Tensor, &CropAndResizeParams, TensorMut, &Options) -> Result<()>;
    crop_and_resize_backward => fn(Tensor, Input, Tensor, Tensor, &CropAndResizeParams, Grad, Grad, &Options) -> Result<()>;
    crop_and_resize_output_shape => fn(Shape, usize, &CropAndResizeParams) -> Result<Shape>;
    CropAndResizeParams::new => fn(Pair) -> CropAndResizeParams;
    |params| params.crop_size => fn(CropAndResizeParams) -> Pair;

    deform_psroi_pool => fn(Tensor, Tensor, Input, &DeformPsroiPoolParams, TensorMut, &Options) -> Result<()>;
    deform_psroi_pool_backward => fn(Tensor, Input, Tensor, Input, &DeformPsroiPoolParams, Grad, Grad, Grad, &Options) -> Result<()>;
    deform_psroi_pool_output_shape => fn(Shape, usize, &DeformPsroiPoolParams) -> Result<Shape>;
    DeformPsroiPoolParams::new => fn(Pair) -> DeformPsroiPoolParams;
    |params| params.pooled_size => fn(DeformPsroiPoolParams) -> Pair;

    deform_conv2d => fn(&DeformConv2dInputs, &DeformConv2dParams, TensorMut, &Options) -> Result<()>;
    deform_conv2d_backward => fn(Tensor, &DeformConv2dInputs, &DeformConv2dParams, DeformConv2dGrads, &Options) -> Result<()>;
    deform_conv2d_output_shape => fn(Shape, Shape, &DeformConv2dParams) -> Result<Shape>;
    deform_conv2d_workspace_size => fn(&DeformConv2dInputs, &DeformConv2dParams, bool) -> Result<usize>;
    |[data, offset, weight], [bias, mask]| DeformConv2dInputs { data, offset, weight, bias, mask } => for<'a> fn([Tensor<'a>; 3], [Input<'a>; 2]) -> DeformConv2dInputs<'a>;
    |[data, offset, weight, bias, mask]| DeformConv2dGrads { data, offset, weight, bias, mask } => fn([Grad; 5]) -> DeformConv2dGrads;

    multi_scale_deformable_attention => fn(&DeformableAttentionInputs, TensorMut, &Options) -> Result<()>;
    multi_scale_deformable_attention_backward => fn(Tensor, &DeformableAttentionInputs, DeformableAttentionGrads, &Options) -> Result<()>;
    multi_scale_deformable_attention_output_shape => fn(Shape, [usize; 6]) -> Result<[usize; 3]>;
    |[value, spatial_shapes, sampling_locations, attention_weights]| DeformableAttentionInputs { value, spatial_shapes, sampling_locations, attention_weights } => fn([Tensor; 4]) -> DeformableAttentionInputs;
    |[value, sampling_locations, attention_weights]| DeformableAttentionGrads { value, sampling_locations, attention_weights } => fn([Grad; 3]) -> DeformableAttentionGrads;

    advise_huge_pages => fn(*const u8, usize);
    get_num_threads => fn() -> usize;
    set_num_threads => fn(usize);
    gpu_state => fn() -> String;
    isa => fn() -> Result<Isa>;
    Isa::is_available => fn(Isa) -> bool;
    Isa::name => fn(Isa) -> &'static str;
    DType::is_float => fn(DType) -> bool;
    DType::size => fn(DType) -> usize;
    Error::kind => fn(&Error) -> ErrorKind;
    Device::Cuda => fn(u32) -> Device;
    Error::from => fn(std::collections::TryReserveError) -> Error;
    |result| result => fn(Result<u8>) -> std::result::Result<u8, Error>;
    |result| result => fn(Result<u8, i8>) -> std::result::Result<u8, i8>;
    |halves| halves => fn((f16, bf16)) -> (half::f16, half::bf16);

    Options::num_threads => fn(Options, usize) -> Options;
    Options::isa => fn(Options, Isa) -> Options;
    Options::parallel => unsafe fn(Options, Option<Parallel>) -> Options;
    Options::stream => unsafe fn(Options, *mut c_void) -> Options;
    Options::workspace => unsafe fn(Options, *mut c_void, usize) -> Options;
    |host| host => fn(unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint)) -> Parallel;
    Options::truncate_image_index => fn(Options, bool) -> Options;
    Options::skip_non_finite_points => fn(Options, bool) -> Options;
    Options::parallel_for => unsafe fn(Options, Option<ParallelFor>, *mut c_void) -> Options;
    |host| host => fn(unsafe extern "C" fn(*mut c_void, usize, unsafe extern "C" fn(*mut c_void, usize), *mut c_void)) -> ParallelFor;

    Tensor::new => fn(&'static [f32], &[usize]) -> Result<Tensor<'static>>;
    Tensor::nhwc => fn(&'static [f32], Shape) -> Result<Tensor<'static>>;
    Tensor::strided => fn(&'static [f32], usize, &[usize], &[isize]) -> Result<Tensor<'static>>;
    Tensor::from_raw => unsafe fn(*const u8, DType, Device, &[usize], Option<&[isize]>) -> Result<Tensor<'static>>;
    Tensor::shape => for<'a> fn(&'a Tensor<'static>) -> &'a [usize];
    Tensor::strides => for<'a> fn(&'a Tensor<'static>) -> &'a [isize];
    Tensor::dtype => fn(&Tensor<'static>) -> DType;
    Tensor::device => fn(&Tensor<'static>) -> Device;
    Tensor::len => fn(&Tensor<'static>) -> usize;
    Tensor::is_empty => fn(&Tensor<'static>) -> bool;
    TensorMut::new => fn(&'static mut [f32], &[usize]) -> Result<TensorMut<'static>>;
    TensorMut::nhwc => fn(&'static mut [f32], Shape) -> Result<TensorMut<'static>>;
    TensorMut::strided => fn(&'static mut [f32], usize, &[usize], &[isize]) -> Result<TensorMut<'static>>;
    TensorMut::from_raw => unsafe fn(*mut u8, DType, Device, &[usize], Option<&[isize]>) -> Result<TensorMut<'static>>;
    TensorMut::accumulate => fn(TensorMut<'static>, bool) -> TensorMut<'static>;
}

settable! {
    RoiAlignParams {
        spatial_scale: f64, sampling_ratio: usize, aligned: bool, position_sensitive: bool,
        mode: RoiAlignMode, rois_gradient: bool
    }
    RoiAlignRotatedParams { spatial_scale: f64, sampling_ratio: usize, aligned: bool }
    MultiScaleRoiAlignParams<'static> {
        sampling_ratio: usize, aligned: bool, canonical_scale: f64, canonical_level: i64
    }
    CropAndResizeParams { method: CropMethod, extrapolation_value: f64 }
    DeformPsroiPoolParams {
        spatial_scale: f64, output_dim: usize, group_size: usize, part_size: usize,
        sample_per_part: usize, trans_std: f64
    }
    DeformConv2dParams { stride: Pair, padding: Pair, dilation: Pair, extra_padding: [isize; 2] }
}

traits! {
    RoiAlignParams, RoiAlignRotatedParams, MultiScaleRoiAlignParams => [Copy + Debug + PartialEq];
    CropAndResizeParams, DeformPsroiPoolParams => [Copy + Debug + PartialEq];
    DeformConv2dParams, RoiAlignMode, CropMethod => [Copy + Debug + Eq + Default];
    DType, Isa => [Copy + Debug + Display + Eq + Hash];
    Device => [Copy + Debug + Display + Eq];
    ErrorKind => [Copy + Debug + Eq];
    Error => [Clone + Eq + std::error::Error];
    Options => [Copy + Debug + Default];
    Tensor, DeformConv2dInputs => [Copy + Debug];
    TensorMut => [Debug];
    DeformConv2dGrads => [Debug + Default];
    DeformableAttentionInputs => [Copy + Debug];
    DeformableAttentionGrads => [Debug + Default];
}

const _: (usize, bool, Device) = (DType::F32.size(), DType::F32.is_float(), Device::Cpu);

#[test]
fn variants_keep_their_numbers() {
    use ErrorKind::*;
    let kinds = [InvalidArgument, InvalidType, Unsupported, OutOfMemory, Device, Internal];
    assert_eq!(kinds.map(|kind| kind as u8), [0, 1, 2, 3, 4, 5]);
    let modes = [RoiAlignMode::Avg, RoiAlignMode::Max, RoiAlignMode::OnnxMax];
    assert_eq!(modes.map(|mode| mode as u8), [0, 1, 2]);
    assert_eq!([CropMethod::Bilinear as u8, CropMethod::Nearest as u8], [0, 1]);
    let isas = [Isa::Avx512, Isa::Avx2, Isa::Portable];
    assert_eq!(
        isas.map(|isa| (isa as u8, isa.name())),
        [(0, "avx512"), (1, "avx2"), (2, "portable")]
    );
    assert!(isas.iter().all(|isa| Isa::ALL.contains(isa)));
}

#[test]
fn each_element_type_keeps_its_dtype() {
    use DType::*;
    assert_eq!([f32::DTYPE, f64::DTYPE, f16::DTYPE, bf16::DTYPE], [F32, F64, F16, BF16]);
    assert_eq!([i8::DTYPE, i16::DTYPE, i32::DTYPE, i64::DTYPE], [I8, I16, I32, I64]);
    assert_eq!([u8::DTYPE, u16::DTYPE, u32::DTYPE, u64::DTYPE], [U8, U16, U32, U64]);
}
