"""Inputs of deformable convolution that the tests of every host share."""

import numpy as np
from hypothesis import strategies as st


def conv_inputs(
    shape=(2, 6, 7, 9), outputs=4, kernel=(3, 3), groups=(1, 2), dtype=np.float32, seed=0, **steps
):
    """The five arrays by name. `groups` counts the weight's and the offsets'.

    A third of the offsets are whole, which puts samples exactly on pixels and on the border tests.
    """
    rng = np.random.default_rng(seed)
    stride, padding, dilation = (
        np.array(steps.get(name, default))
        for name, default in [("stride", 1), ("padding", 0), ("dilation", 1)]
    )
    size = (shape[2:] + 2 * padding - dilation * (np.array(kernel) - 1) - 1) // stride + 1
    taps = groups[1] * kernel[0] * kernel[1]
    offset = 2 * rng.standard_normal((shape[0], 2 * taps, *size))
    arrays = {
        "data": rng.standard_normal(shape),
        "offset": np.where(rng.random(offset.shape) < 1 / 3, offset.round(), offset),
        "weight": rng.standard_normal((outputs, shape[1] // groups[0], *kernel)),
        "bias": rng.standard_normal(outputs),
        "mask": rng.random((shape[0], taps, *size)),
    }
    return {name: array.astype(dtype) for name, array in arrays.items()}


@st.composite
def conv_problems(draw):
    """The arrays, perhaps without a bias or a mask, and the stride, padding and dilation."""

    def pair(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * 2))

    kernel, groups, spare = pair(1, 3), pair(1, 3), pair(1, 9)
    steps = {"stride": pair(1, 3), "padding": pair(0, 2), "dilation": pair(1, 2)}
    size = [step * (side - 1) + more for step, side, more in zip(steps["dilation"], kernel, spare)]
    channels = int(np.lcm(*groups)) * draw(st.sampled_from([1, 3, 8, 17]))
    outputs = groups[0] * draw(st.sampled_from([1, 5, 16, 17]))
    shape = (draw(st.integers(1, 3)), channels, *size)
    dtype, seed = draw(st.sampled_from([np.float32, np.float64])), draw(st.integers(0, 999))
    arrays = conv_inputs(shape, outputs, kernel, groups, dtype, seed, **steps)
    for name in draw(st.sets(st.sampled_from(["bias", "mask"]))):
        del arrays[name]
    return arrays, steps
