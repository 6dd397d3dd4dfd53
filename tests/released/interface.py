"""The record of the Python interface, interface.txt: signatures, operator schemas and commands.

`make abi` appends what the package has gained. A signature that has grown gets a new line, and
must still take every call that its earlier lines took.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
RECORD = HERE / "interface.txt"
ENVS = Path(os.environ.get("ROIKIT_ENVS", HERE.parents[1] / "build/envs"))

# The public modules, by the environment that has their host.
MODULES = {
    "torch": [
        "roikit",
        "roikit.torch",
        "roikit.onnxruntime",
        "roikit.compat",
        "roikit.compat._ext",
        "roikit.compat.dcn_v2",
        "roikit.compat.roi_align",
        "roikit.compat.roi_align.crop_and_resize",
        "roikit.compat.roi_align.roi_align",
    ],
    "mxnet": ["roikit.mxnet", "roikit.mobula"],
    "caffe2": ["roikit.caffe2"],
}
COMMANDS = ["roikit", "roikit.compat"]


def run(env, *arguments):
    command = [ENVS / env / "bin/python", *arguments]
    variables = {**os.environ, "COLUMNS": "1000"}  # Keeps a usage message on one line.
    return subprocess.check_output(command, env=variables, text=True).splitlines()


def command_lines(module):
    """One line with the command's positional arguments, and one for each of its flags."""
    command = f"python -m {module}"
    first = run("torch", "-m", module, "--help")[0]
    usage = first.partition(f"usage: {command}")[2]
    flag = r" \[-[^]]*\]"
    return [command + each for each in (re.sub(flag, "", usage), *re.findall(flag, usage))]


def current():
    """The installed package as lines of the record."""
    described = [run(env, HERE / "describe.py", *names) for env, names in MODULES.items()]
    return [line for lines in (*described, *map(command_lines, COMMANDS)) for line in lines]


class Parameter(NamedTuple):
    name: str
    default: str | None
    # Only a schema has types.
    type: str = ""


class Signature(NamedTuple):
    positional: list[Parameter]
    keyword_only: list[Parameter]
    # Which of "*" and "**" gather further arguments.
    variadic: frozenset[str] = frozenset()
    positional_only: int = 0
    returns: str = ""


def parse_function(line):
    arguments = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args

    def parameters(names, defaults):
        defaults = [None] * (len(names) - len(defaults)) + defaults
        return [
            Parameter(name.arg, default and ast.unparse(default))
            for name, default in zip(names, defaults)
        ]

    stars = {"*": arguments.vararg, "**": arguments.kwarg}
    return Signature(
        parameters(arguments.posonlyargs + arguments.args, arguments.defaults),
        parameters(arguments.kwonlyargs, arguments.kw_defaults),
        frozenset(star for star, name in stars.items() if name),
        len(arguments.posonlyargs),
    )


def parse_schema(line):
    def parameters(text):
        found = re.findall(r"([^\s,]+) (\w+)(?:=(\[[^]]*\]|[^,]+))?", text)
        return [Parameter(name, default or None, type) for type, name, default in found]

    arguments, returns = re.fullmatch(r"[^(]+\((.*)\) -> (.+)", line).groups()
    positional, _, keyword_only = arguments.partition("*, ")
    return Signature(parameters(positional), parameters(keyword_only), returns=returns)


def keeps(old, new):
    """Whether the parameter `new` means what `old` did. It may gain a default, or take SymInts."""
    return (
        new.name == old.name
        and old.default in (None, new.default)
        and new.type in (old.type, re.sub(r"^int\b", "SymInt", old.type))
    )


def accepts(old, new):
    """Whether every call that fits the signature `old` fits `new`, and means the same."""
    count = len(old.positional)
    if len(new.positional) < count or not all(map(keeps, old.positional, new.positional)):
        return False
    if "*" in old.variadic and len(new.positional) > count:
        return False
    added = {each.name: each for each in (*new.positional[count:], *new.keyword_only)}
    for parameter in old.keyword_only:
        if parameter.name not in added or not keeps(parameter, added.pop(parameter.name)):
            return False
    return (
        all(parameter.default is not None for parameter in added.values())
        and old.variadic <= new.variadic
        and old.positional_only >= new.positional_only
        and old.returns == new.returns
    )


def holds(recorded, lines):
    if recorded in lines:
        return True
    name = re.match(r"[\w.:]+\(", recorded)
    if not name:
        return False
    parse = parse_schema if "::" in name[0] else parse_function
    return any(accepts(parse(recorded), parse(line)) for line in lines if line.startswith(name[0]))


def compare(recorded, lines):
    """The recorded lines that no longer hold, and the lines that are not recorded."""
    lost = [line for line in recorded if not holds(line, lines)]
    return lost, [line for line in lines if line not in recorded]


if __name__ == "__main__":
    lost, added = compare(RECORD.read_text().splitlines(), current())
    if lost:
        sys.exit("Nothing was recorded. These were removed or changed:\n" + "\n".join(lost))
    with RECORD.open("a") as record:
        record.writelines(f"{line}\n" for line in added)
    print("\n".join(added) or "The record is up to date.")
