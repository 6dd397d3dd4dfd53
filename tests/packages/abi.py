"""The record of the C ABI, abi.txt: every function, constant and struct field ever published.

`make abi` appends what the header has gained. Nothing rewrites a line, so a removal or a change
keeps failing test_abi.py until it is undone.
"""

import re
import runpy
import sys
from pathlib import Path

import cffi

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "include/roikit.h"
RECORD = Path(__file__).with_name("abi.txt")

declarations = runpy.run_path(str(ROOT / "bindings/python/generate_ffi.py"))["declarations"]


def functions(header):
    """Each prototype by name. It keeps its parameters' names, so that a swap of two ints shows."""
    text = declarations(header).replace("struct ", "")
    found = re.findall(r"^(\w[\w *]*?\b(roikit_\w+)\([^;]*\));", text, flags=re.MULTILINE)
    return {name: " ".join(prototype.split()) for prototype, name in found}


def facts(header):
    """The header as lines of the record. Offsets are those of a 64-bit system."""
    text = declarations(header)
    constants = re.findall(r"#define (\w+) +(\S+)", text)
    lines = [f"constant {name} = {value}" for name, value in constants]
    ffi = cffi.FFI()
    ffi.cdef(text)
    for name in ffi.list_types()[0]:
        ctype = ffi.typeof(name)
        if ctype.kind != "struct":
            lines.append(f"type {name} = {ctype.cname}")
            continue
        for field, place in ctype.fields:
            lines.append(f"field {name}.{field}: {place.type.cname} at {place.offset}")
        if ctype.fields[0][0] != "size":
            lines.append(f"size {name} = {ffi.sizeof(ctype)}")
        elif ffi.sizeof(ctype) != sum(ffi.sizeof(place.type) for _, place in ctype.fields):
            raise ValueError(f"{name} has padding, where a later field would find junk")
    return lines + [f"function {prototype}" for prototype in functions(header).values()]


def compare(header):
    """What the record has and the header lacks, and the other way round."""
    recorded, current = RECORD.read_text().splitlines(), facts(header)
    return [f for f in recorded if f not in current], [f for f in current if f not in recorded]


if __name__ == "__main__":
    lost, added = compare(HEADER.read_text())
    if lost:
        sys.exit("Nothing was recorded. These were removed or changed:\n" + "\n".join(lost))
    with RECORD.open("a") as record:
        record.writelines(f"{fact}\n" for fact in added)
    print("\n".join(added) or "The record is up to date.")
