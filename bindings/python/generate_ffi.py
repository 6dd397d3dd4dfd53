"""Turn the C header into the cffi module that the package imports: generate_ffi.py HEADER OUT."""

import re
import sys
from pathlib import Path

import cffi


def declarations(header: str) -> str:
    """The header as cffi reads it: plain C, with no directive but integer constants."""
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    header = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
    return re.sub(r"^#(?!define \w+ +-?\d+\s*$).*", "", header, flags=re.MULTILINE)


if __name__ == "__main__":
    ffi = cffi.FFI()
    ffi.cdef(declarations(Path(sys.argv[1]).read_text(encoding="utf-8")))
    ffi.set_source("roikit._ffi", None)
    ffi.emit_python_code(sys.argv[2])
