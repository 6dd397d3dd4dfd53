"""The calls that mxnet_operators.txt lists, and the saved symbol's inputs.

Run as a script, it adds the results of new lines to mxnet_results.npz and keeps the others.
"""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

import mxnet as mx
import numpy as np

import roikit.mxnet

HERE = Path(__file__).parent
RESULTS = HERE / "mxnet_results.npz"

GIVEN = {
    "rois": [[0, 0.3, 0.6, 4.9, 3.7], [1, -1.2, 1.1, 7.4, 6.3], [1, 2.2, 0.4, 5.1, 2.6]],
    "rotated": [[0, 2.7, 2.1, 4.3, 3.2, 25], [1, 3.1, 1.8, 6.6, 4.9, -110]],
    "boxes": [[0.1, 0.23, 0.8, 0.91], [0.7, -0.2, 0.15, 0.67]],
    "box_indices": [1, 0],
    "levels": [1, 0, 1],
}
NOISE = {
    "data": (2, 4, 5, 6),
    "coarse": (2, 4, 3, 3),
    "trans": (3, 2, 2, 2),
    "trans3": (3, 2, 3, 3),
    "offset": (2, 2, 5, 6),
    "offset2": (2, 4, 5, 6),
    "offset_small": (2, 2, 3, 3),
    "offset_tall": (2, 2, 7, 6),
    "mask": (2, 1, 5, 6),
    "mask2": (2, 2, 5, 6),
    "mask_small": (2, 1, 3, 3),
    "mask_tall": (2, 1, 7, 6),
    "weight": (2, 4, 1, 1),
    "weight4": (4, 4, 1, 1),
    "weight_grouped": (2, 2, 1, 1),
    "weight_wide": (2, 4, 1, 2),
    "bias": (2,),
    "bias4": (4,),
}


def noise(name, shape):
    """NumPy keeps the stream of `RandomState` the same in every version."""
    return mx.nd.array(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))


def array(name):
    if name in NOISE:
        return noise(name, NOISE[name])
    return mx.nd.array(GIVEN[name], dtype="int32" if name == "box_indices" else "float32")


def run(symbol, req="write"):
    """Every output, then the gradient of every argument, which starts as ones."""
    arguments = {name: array(name) for name in symbol.list_arguments()}
    grads = {name: mx.nd.ones_like(each) for name, each in arguments.items()}
    bind = symbol._bind if mx.__version__.startswith("2.") else symbol.bind
    executor = bind(mx.cpu(), arguments, grads, req)
    outputs = executor.forward(is_train=True)
    results = [output.asnumpy() for output in outputs]
    executor.backward([noise("gradient", output.shape) for output in outputs])
    return results + [grad.asnumpy() for grad in grads.values()]


def flattened(results):
    return np.concatenate([each.ravel() for each in results], dtype=np.float32)


class Call(NamedTuple):
    operator: str
    inputs: list
    attributes: dict

    def run(self):
        roikit.mxnet.load()
        build = getattr(mx.sym, self.operator)
        # No input is shared and no gradient is added to, so the bare operator needs no guards.
        symbol = build(*map(mx.sym.var, self.inputs), **self.attributes, __guarded__=True)
        return flattened(run(symbol))


class Line(NamedTuple):
    text: str
    kind: str
    call: Call
    base: Call


def lines():
    base = None
    for text in (HERE / "mxnet_operators.txt").read_text().splitlines():
        if text.startswith("#"):
            continue
        kind, operator = re.match(r"(\w+) (\w+)", text).groups()
        attributes = dict(re.findall(r"(\w+)=(\S+)", text))
        listed = re.search(r"(?<!=)\((.*?)\)", text)
        inputs = listed[1].split(",") if listed else base.inputs
        if kind == "operator":
            base = Call(operator, inputs, attributes)
        yield Line(text, kind, Call(operator, inputs, {**base.attributes, **attributes}), base)


if __name__ == "__main__":
    stored = dict(np.load(RESULTS)) if RESULTS.exists() else {}
    added = {line.text: line.call.run() for line in lines() if line.text not in stored}
    np.savez_compressed(RESULTS, **stored, **added)
    print("\n".join(added) or "The record is up to date.")
