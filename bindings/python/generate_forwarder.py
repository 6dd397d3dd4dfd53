"""Write the functions of forwarder.c from the C header: generate_forwarder.py HEADER OUT."""

import re
import sys
from pathlib import Path

from generate_ffi import declarations

PROTOTYPE = re.compile(r"^(\w[\w *]*?)\b(roikit_\w+)\(([^;]*)\);", flags=re.MULTILINE)


def definition(result: str, name: str, parameters: str) -> str:
    """A function that calls its namesake in the real library."""
    arguments = [] if parameters == "void" else re.findall(r"(\w+)(?:,|$)", parameters)
    keyword = "" if result.strip() == "void" else "return "
    return (
        f"{result}{name}({parameters}) {{\n"
        "  static void* _Atomic cache;\n"
        f"  {keyword}REAL({name}, cache)({', '.join(arguments)});\n"
        "}\n"
    )


if __name__ == "__main__":
    header = declarations(Path(sys.argv[1]).read_text(encoding="utf-8"))
    Path(sys.argv[2]).write_text("".join(definition(*each) for each in PROTOTYPE.findall(header)))
