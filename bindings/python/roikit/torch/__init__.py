"""roikit's operators in PyTorch, with torchvision's signatures and results."""

from . import _version  # noqa: F401
from ._attention import multi_scale_deformable_attention
from ._boxes import box_iou_rotated, nms, nms_rotated, soft_nms
from ._convert import convert, revert
from ._crop import CropAndResize, crop_and_resize
from ._deform_conv import DeformConv2d, deform_conv2d
from ._deform_pool import DeformPSRoIPool, deform_psroi_pool
from ._install import install, uninstall
from ._large_results import release_memory
from ._module import WAS_SERVED as _WAS_SERVED
from ._onnx import onnx_custom_ops
from ._paste import paste_masks
from ._pyramid import MultiScaleRoIAlign, multi_scale_roi_align
from ._roi_align import PSRoIAlign, RoIAlign, ps_roi_align, roi_align
from ._rotated import RoIAlignRotated, roi_align_rotated

__all__ = [
    "CropAndResize",
    "DeformConv2d",
    "DeformPSRoIPool",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "RoIAlign",
    "RoIAlignRotated",
    "box_iou_rotated",
    "convert",
    "crop_and_resize",
    "deform_conv2d",
    "deform_psroi_pool",
    "install",
    "multi_scale_deformable_attention",
    "multi_scale_roi_align",
    "nms",
    "nms_rotated",
    "onnx_custom_ops",
    "paste_masks",
    "ps_roi_align",
    "release_memory",
    "revert",
    "roi_align",
    "roi_align_rotated",
    "soft_nms",
    "uninstall",
]

if _WAS_SERVED:
    install()
