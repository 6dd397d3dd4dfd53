"""roikit's operators inside MXNet, through a native extension library."""

from ._convert import convert
from ._install import install, uninstall
from ._loading import library_path, load
from ._operators import (
    CropAndResize,
    DeformableConvolution,
    DeformablePSROIPooling,
    ModulatedDeformableConvolution,
    MultiScaleROIAlign,
    ROIAlign,
    ROIAlignRotated,
)
from ._revert import revert
from ._saved import upgrade_on_loading as _upgrade_on_loading

__all__ = [
    "CropAndResize",
    "DeformableConvolution",
    "DeformablePSROIPooling",
    "ModulatedDeformableConvolution",
    "MultiScaleROIAlign",
    "ROIAlign",
    "ROIAlignRotated",
    "convert",
    "install",
    "library_path",
    "load",
    "revert",
    "uninstall",
]

# Not left to `load`, since `mx.library.load` may register the operators in its place.
_upgrade_on_loading()
