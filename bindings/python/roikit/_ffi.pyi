# The module itself is generated from roikit.h when the wheel is built.
from typing import Any

ffi: Any
