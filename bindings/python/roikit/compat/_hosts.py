"""The table of what `install` replaces. `python -m roikit` prints it."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple


class How(enum.Enum):
    """What becomes of a host's module. The value says when."""

    # The adapter's `serve(module, compiled)` fills it in. An empty module takes the place of one
    # that is missing or does not load. A package or a Python file of that name is left alone.
    FILLED = "compiled or missing"
    # The adapter is imported in its place if it is missing, or is compiled and has the row's mark.
    SUPPLIED = "missing"
    # Its Python runs, under the adapter's `importing()` if it has one, and then `serve(module)`.
    PATCHED = "imported"


class Host(NamedTuple):
    # "*." stands for any packages or none, and another "*" for any text.
    module: str
    how: How
    # A module of this package.
    adapter: str
    what: str
    # Tells the host's file from another of the same name.
    mark: bytes = b""

    @property
    def pattern(self) -> str:
        return re.escape(self.module).replace(r"\*\.", r"(?:.+\.)?").replace(r"\*", ".*")

    @property
    def when(self) -> str:
        return (FILLED if self.how is SUPPLIED and self.mark else self.how).value


FILLED, SUPPLIED, PATCHED = How
_ATTENTION = "deformable attention"
_CROP = "RoIAlign.pytorch's kernels"
_ATTENTION_LAYER = rb"(?m)^class \w*Multi[Ss]caleDeformableAttention\b"
_DCN_FFI = rb"(?m)^from \.?_ext import dcn_v2(_double)?\b"
_CROP_INSTANCES = rb"(?m)^class CropAndResizeFunction\((\w+\.)*Function\):\s+def __init__"

# A module takes the first row that fits it.
HOSTS = (
    Host(
        "torchvision",
        PATCHED,
        "_torchvision",
        "ROIAlign, deformable convolution, NMS and pasting, as by roikit.torch.install()",
    ),
    # It imports torchvision, and can serve that only once it is complete itself.
    Host("roikit.torch", PATCHED, "_torchvision", ""),
    Host("mobula", PATCHED, "_mobula", "as by roikit.mobula.load()"),
    Host("mmcv._ext", FILLED, "_mmcv", "ROI, deformable, NMS, rotated IoU and focal loss kernels"),
    Host("mmcv.ops.multi_scale_deform_attn", PATCHED, "_mmcv.attention", _ATTENTION),
    Host("mmcv.ops.roi_align", PATCHED, "_mmcv.functions", "the call of its kernel"),
    Host("mmcv.ops.deform_roi_pool", PATCHED, "_mmcv.functions", "the call of its kernel"),
    Host("mmcv.ops.nms", PATCHED, "_mmcv.nms", "nms, soft_nms, nms_rotated and batched_nms"),
    Host(
        "detectron2.layers",
        PATCHED,
        "_detectron2",
        "rotated ROIAlign and IoU, NMS, deformable convolution",
    ),
    Host("detectron2.layers.mask_ops", PATCHED, "_detectron2_masks", "pasting masks"),
    Host("mmdet.*.fcn_mask_head", PATCHED, "_mmdet_masks", "pasting masks"),
    Host("transformers.*.modeling_*", PATCHED, "_transformers", _ATTENTION, _ATTENTION_LAYER),
    Host("MultiScaleDeformableAttention", FILLED, "_deformable_detr", _ATTENTION),
    Host("*.groundingdino._C", FILLED, "_deformable_detr", _ATTENTION),
    Host("*.groundingdino.*.ms_deform_attn", PATCHED, "_mmcv.attention", _ATTENTION),
    Host("DCNv3", FILLED, "_dcn_v3", "InternImage's kernels"),
    Host("DCNv4.ext", FILLED, "_dcn_v4", "DCNv4's kernels, with its attention"),
    Host(
        "DCNv4.*.flash_deform_attn_func",
        PATCHED,
        "_dcn_v4_import",
        "an import with any GPU or none",
    ),
    Host("*.basicsr.*.deform_conv_ext", FILLED, "_mmcv", "deformable convolution"),
    Host("*.basicsr.*.dcn.deform_conv", PATCHED, "_basicsr", "deformable convolution on the CPU"),
    Host("*.dcn_v2*", PATCHED, "_dcn_v2_ffi", "DCNv2's functions for PyTorch 0.4", _DCN_FFI),
    Host("dcn_v2", SUPPLIED, "dcn_v2", "DCNv2's layers"),
    Host("*._ext", SUPPLIED, "_ext", "DCNv2's kernels", rb"dcn_v2_forward"),
    Host("*.crop_and_resize", PATCHED, "_crop", "RoIAlign.pytorch's old function", _CROP_INSTANCES),
    Host("*.crop_and_resize_*pu", SUPPLIED, "_crop", _CROP, rb"crop_and_resize_(gpu_)?forward"),
    Host("roi_align", SUPPLIED, "roi_align", "RoIAlign.pytorch's layers"),
)
