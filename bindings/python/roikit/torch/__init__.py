"""roikit's operators in PyTorch, with torchvision's signatures and results."""

from ._convert import convert
from ._crop import CropAndResize, crop_and_resize
from ._deform_conv import DeformConv2d, deform_conv2d
from ._deform_pool import DeformPSRoIPool, deform_psroi_pool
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
    "convert",
    "crop_and_resize",
    "deform_conv2d",
    "deform_psroi_pool",
    "multi_scale_roi_align",
    "ps_roi_align",
    "roi_align",
    "roi_align_rotated",
]
