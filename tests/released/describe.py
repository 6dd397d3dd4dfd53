"""Prints the public names of the given modules, one a line, in the form of interface.txt.

It runs in the environment of each host, the oldest of which has Python 3.8.
"""

import importlib
import inspect
import sys


def signature(function):
    """Without annotations, which no caller depends on."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def methods(cls):
    """The names of the public methods that roikit defines for `cls`, in it or in a base."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("roikit.")]
    names = {name for base in own for name in vars(base)}
    public = [name for name in names if not name.startswith("_") or name == "__call__"]
    return sorted(name for name in public if inspect.isroutine(getattr(cls, name)))


def describe(module):
    defined = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    for name in getattr(module, "__all__", defined):
        value = getattr(module, name)
        path = f"{module.__name__}.{name}"
        yield f"{path}{signature(value)}" if callable(value) else f"{path} = {value!r}"
        if inspect.isclass(value):
            for method in methods(value):
                yield f"{path}.{method}{signature(getattr(value, method))}"


def schemas():
    import torch

    found = torch._C._dispatch_get_all_op_names()
    for name in sorted(name for name in found if name.startswith("roikit::")):
        operator, _, overload = name.partition(".")
        yield str(torch._C._get_schema(operator, overload))


if __name__ == "__main__":
    for module_name in sys.argv[1:]:
        print(*describe(importlib.import_module(module_name)), sep="\n")
        if module_name == "roikit.torch":
            print(*schemas(), sep="\n")
