"""Proof that roikit did the computing in PyTorch, from the native layer's own counts."""

import contextlib
import re
from collections import Counter


def _computed():
    from roikit.torch import _layer

    counts = Counter()
    for index, schema in enumerate(_layer.SCHEMAS):
        function = re.sub(r"^\w+::_?(ps_)?|_general|_boxes", "", schema.name)
        counts[function] += _layer.native.roikit_torch_computed(index)
    return counts


@contextlib.contextmanager
def library_calls():
    """After the block, counts the calls that the C library computed, by name less "roikit_"."""
    calls, before = Counter(), _computed()
    try:
        yield calls
    finally:
        calls.update(_computed() - before)
