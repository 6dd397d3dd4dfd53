"""run_calls.py LIBRARY CALLS RESULTS: runs saved calls on the C++ kernels, beside torchvision."""

import sys

import torch
import torchvision  # noqa: F401


def outcome(name, args):
    """The schema, and the result or the error's message. Only torchvision's have autograd."""
    namespace, operator = name.split("::")
    op = getattr(getattr(torch.ops, namespace), operator).default
    try:
        result = op(*args)
    except RuntimeError as error:
        return str(op._schema), str(error)
    results = list(result) if isinstance(result, (list, tuple)) else [result]
    if leaves := [each for each in args if getattr(each, "requires_grad", False)]:
        results += torch.autograd.grad(results[0], leaves, results[0].detach().cos())
    return str(op._schema), results


if __name__ == "__main__":
    library, calls, results = sys.argv[1:]
    torch.ops.load_library(library)
    torch.save({key: outcome(*call) for key, call in torch.load(calls).items()}, results)
