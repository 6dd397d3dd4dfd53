"""Replaces the package `roi_align` of longcw/RoIAlign.pytorch."""

from .crop_and_resize import CropAndResize, CropAndResizeFunction
from .roi_align import RoIAlign

__all__ = ["CropAndResize", "CropAndResizeFunction", "RoIAlign"]
