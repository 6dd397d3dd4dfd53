"""roikit's operators in PyTorch, with torchvision's signatures and results."""

from ._convert import convert
from ._crop import CropAndResize, crop_and_resize
from ._pyramid import MultiScaleRoIAlign, multi_scale_roi_align
from ._roi_align import PSRoIAlign, RoIAlign, ps_roi_align, roi_align
from ._rotated import RoIAlignRotated, roi_align_rotated

__all__ = [
    "CropAndResize",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "RoIAlign",
    "RoIAlignRotated",
    "convert",
    "crop_and_resize",
    "multi_scale_roi_align",
    "ps_roi_align",
    "roi_align",
    "roi_align_rotated",
]
