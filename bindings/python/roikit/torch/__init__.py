"""roikit's operators in PyTorch, with torchvision's signatures and results."""

from ._convert import convert
from ._pyramid import MultiScaleRoIAlign, multi_scale_roi_align
from ._roi_align import PSRoIAlign, RoIAlign, ps_roi_align, roi_align

__all__ = [
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "RoIAlign",
    "convert",
    "multi_scale_roi_align",
    "ps_roi_align",
    "roi_align",
]
