"""The adapter for NumPy and DLPack arrays: runs any `Operator` in either direction.

`arrays` are in the order of the operator's inputs, and `settings` in that of its fields. Backward,
an operator with boxes takes its pooled size from `grad_output`, so `settings` leaves that out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ._arguments import flag, wanted_gradients
from ._ffi import ffi
from ._in_flight import hold
from ._operator import CHECKED_FROM, Input, Operator, for_each_map
from ._stream import array_options
from ._tensor import (
    CPU,
    NCHW,
    Tensor,
    as_boxes,
    as_indices,
    as_input,
    as_output,
    as_shape,
    layout_axes,
    outline,
    result_dtype,
)


class Call:
    """One call of `operator`, with the keyword arguments that the array functions share."""

    __slots__ = ("accumulate", "axes", "operator", "workspace")

    def __init__(
        self, operator: Operator, layout: str, accumulate: bool, workspace: Any = None
    ) -> None:
        self.operator = operator
        self.axes = layout_axes(layout)
        self.accumulate = flag(accumulate, "accumulate")
        self.workspace = workspace

    def forward(self, arrays: Sequence[Any], settings: Sequence[Any], out: Any) -> Any:
        operator = self.operator
        params = operator.params(settings)
        inputs = self.inputs(arrays, params)
        first = inputs[0][0] if operator.inputs[0].per_map else inputs[0]
        shape = operator.output_shape(inputs, params)
        if out is None and math.prod(shape) >= CHECKED_FROM:
            operator.check(outline(result_dtype(first.dtype), shape), inputs, params)
        out, output = as_output(out, self.accumulate, first, shape, self.axes)
        self.run_forward(inputs, params, output)
        return out

    def run_forward(self, inputs: list[Any], params: Any, output: Tensor) -> None:
        options = self._options(inputs[0][0] if self.operator.inputs[0].per_map else inputs[0])
        self.operator.forward(inputs, params, output, options, self.accumulate)
        self._hold(output, inputs, options)

    def gradients(
        self, grad_output: Any, arrays: Sequence[Any], settings: Sequence[Any], wrt: Any, out: Any
    ) -> dict[str, Any]:
        """The gradients that `wrt` and `out` ask for, by name, each shaped like its input."""
        grad, params = self._start_backward(grad_output, settings)
        inputs = self.inputs(arrays, params)
        known = {
            each.name: (each, tensor)
            for each, tensor in zip(self.operator.inputs, inputs)
            if each.gradient == "computed" and tensor is not None
        }
        results = wanted_gradients(wrt, out, known)
        grads = {}
        for name, array in results.items():
            each, tensor = known[name]
            shape = tensor.require_rank(each.rank, name)
            axes = self.axes if each.has_layout else NCHW
            results[name], grads[name] = as_output(array, self.accumulate, tensor, shape, axes)
        self._backward(grad, inputs, params, grads)
        return results

    def transpose(
        self, grad_output: Any, arrays: Sequence[Any], shape: Any, settings: Sequence[Any], out: Any
    ) -> Any:
        """The gradient of the first input from its `shape`. That input itself may be None.

        For a pyramid, `shape`, `out` and the result are lists.
        """
        operator = self.operator
        first = operator.inputs[0]
        grad, params = self._start_backward(grad_output, settings)
        inputs = self.inputs(arrays, params, first_optional=True)
        name = f"{first.name}_shape"
        if first.per_map:
            listed = enumerate(for_each_map(shape, f"{name}s", params))
            shapes = [as_shape(each, f"{name}s[{index}]", self.axes) for index, each in listed]
            outs = [None for _ in shapes] if out is None else for_each_map(out, "out", params)
        else:
            shapes = [as_shape(shape, name, self.axes)]
            outs = [out]
        if inputs[0] is not None and list(inputs[0].require_rank(4, first.name)) != shapes[0]:
            raise ValueError(f"{name}: is {tuple(shape)}, expected the shape of {first.name}")
        if max(map(math.prod, shapes)) >= CHECKED_FROM and any(each is None for each in outs):
            maps = [outline(result_dtype(grad.dtype), each) for each in shapes]
            operator.check(grad, [maps if first.per_map else maps[0], *inputs[1:]], params)
        results = []
        tensors = []
        for array, each in zip(outs, shapes):
            result, tensor = as_output(array, self.accumulate, grad, each, self.axes)
            results.append(result)
            tensors.append(tensor)
        grads = {first.name: tensors if first.per_map else tensors[0]}
        self._backward(grad, inputs, params, grads)
        return results if first.per_map else results[0]

    def inputs(self, arrays: Sequence[Any], params: Any, first_optional: bool = False) -> list[Any]:
        """An `Operand` for each of `arrays`."""
        operands: list[Any] = []
        for each, array in zip(self.operator.inputs, arrays):
            if array is None and (each.optional or (first_optional and not operands)):
                operands.append(None)
            elif each.columns:
                operands.append(as_boxes(array, each.name, each.columns))
            elif each.indices:
                operands.append(as_indices(array, each.name))
            elif each.per_map:
                operands.append(self._maps(each, array, params))
            else:
                operands.append(as_input(array, each.name, self.axes if each.has_layout else NCHW))
        return operands

    def _maps(self, described: Input, arrays: Any, params: Any) -> list[Tensor]:
        maps = enumerate(for_each_map(arrays, described.name, params))
        return [as_input(each, f"{described.name}[{index}]", self.axes) for index, each in maps]

    def _start_backward(self, grad_output: Any, settings: Sequence[Any]) -> tuple[Tensor, Any]:
        """The tensor of `grad_output`, and the parameter struct."""
        grad = as_input(grad_output, "grad_output", self.axes)
        if self.operator.has_boxes:
            settings = (grad.require_rank(4, "grad_output")[2:], *settings)
        return grad, self.operator.params(settings)

    def _backward(self, grad: Tensor, inputs: list[Any], params: Any, grads: Any) -> None:
        options = self._options(grad)
        self.operator.backward(grad, inputs, params, grads, options, self.accumulate)
        if grads:
            self._hold(grad, (inputs, grads), options)

    def _hold(self, first: Tensor, others: Any, options: Any) -> None:
        if first.device != CPU:
            hold((first, others, self.workspace), first.device[1], options)

    def _options(self, data: Tensor) -> Any:
        # Stored, so that a DLPack capsule or a converted copy outlives the C call.
        self.workspace, options = lend(self.workspace, data, self.operator.inputs[0].name)
        return options


def lend(workspace: Any, data: Tensor, name: str) -> tuple[Tensor | None, Any]:
    """The tensor of a `workspace` for a call on `data`, and the options that lend it."""
    if workspace is None:
        return None, array_options()
    lent = as_input(workspace, "workspace")
    [length] = lent.require_rank(1, "workspace")
    if lent.device != data.device or (length > 1 and lent.c.strides[0] != 1):
        raise ValueError(f"workspace: expected a dense array on the device of {name}")
    address = int(ffi.cast("uintptr_t", lent.c.data))
    return lent, array_options(address, length * lent.dtype[1] // 8)
