"""Fast, deterministic ROIAlign for NumPy and DLPack arrays.

Host modules, such as `roikit.mxnet`, are imported on first use.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from ._attention import (
    multi_scale_deformable_attention,
    multi_scale_deformable_attention_backward,
    multi_scale_deformable_attention_workspace_size,
)
from ._crop import crop_and_resize, crop_and_resize_backward, crop_and_resize_backward_boxes
from ._deform_conv import deform_conv2d, deform_conv2d_backward, deform_conv2d_workspace_size
from ._deform_pool import deform_psroi_pool, deform_psroi_pool_backward
from ._detection import (
    box_iou_rotated,
    nms,
    nms_rotated,
    nms_rotated_workspace_size,
    nms_workspace_size,
    soft_nms,
)
from ._library import get_include, get_library, get_num_threads, info, set_num_threads, version
from ._paste import paste_masks
from ._pyramid import multi_scale_roi_align, multi_scale_roi_align_backward
from ._roi_align import roi_align, roi_align_backward, roi_align_backward_rois
from ._rotated import roi_align_rotated, roi_align_rotated_backward
from ._stream import cuda_stream

__all__ = [
    "box_iou_rotated",
    "crop_and_resize",
    "crop_and_resize_backward",
    "crop_and_resize_backward_boxes",
    "cuda_stream",
    "deform_conv2d",
    "deform_conv2d_backward",
    "deform_conv2d_workspace_size",
    "deform_psroi_pool",
    "deform_psroi_pool_backward",
    "get_include",
    "get_library",
    "get_num_threads",
    "info",
    "multi_scale_deformable_attention",
    "multi_scale_deformable_attention_backward",
    "multi_scale_deformable_attention_workspace_size",
    "multi_scale_roi_align",
    "multi_scale_roi_align_backward",
    "nms",
    "nms_rotated",
    "nms_rotated_workspace_size",
    "nms_workspace_size",
    "paste_masks",
    "roi_align",
    "roi_align_backward",
    "roi_align_backward_rois",
    "roi_align_rotated",
    "roi_align_rotated_backward",
    "set_num_threads",
    "soft_nms",
]
__version__ = version()

_HOSTS = ("caffe2", "compat", "mobula", "mxnet", "onnxruntime", "torch")


def __getattr__(name: str) -> ModuleType:
    if name in _HOSTS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
