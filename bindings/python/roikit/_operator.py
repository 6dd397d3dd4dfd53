"""The description of an operator, from which each host's adapter calls the C library.

The C functions of an operator X all follow one pattern:

    roikit_X_params_init(params, size)
    roikit_X_output_shape(shapes..., params, output_shape)
    roikit_X(inputs..., params, output, req, options)
    roikit_X_backward(grad_output, inputs..., params, (gradient, req)..., options)

An operator without parameters has no such struct, and its functions take none. One without
gradients has no backward function.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, List, Literal, NamedTuple, Union

from ._arguments import items
from ._ffi import ffi
from ._library import ADD, SKIP, WRITE, check, lib
from ._tensor import Tensor, outline

# One tensor argument of a C function. None is passed as a null pointer.
Operand = Union[Tensor, List[Tensor], None]

# `Operator.check` runs before a result of this many elements is allocated. A smaller one costs
# less to allocate than its arguments cost to check twice.
CHECKED_FROM = 1 << 20

_SHAPE = ffi.typeof("int64_t[]")


class Input(NamedTuple):
    name: str
    rank: int
    # Boxes are rows of this many numbers.
    columns: int = 0
    # It holds integers, so a Python list is not read as floats.
    indices: bool = False
    # It is (N, C, H, W), and follows the caller's `layout`.
    has_layout: bool = False
    optional: bool = False
    # It is a list with one tensor for each map of a pyramid.
    per_map: bool = False
    # What the backward function writes for it. With None, that function has no such argument.
    gradient: Literal["computed", "zeros", None] = "computed"


class Parameters:
    """The parameter struct of the operator `name`. `fields` are as for `Operator`."""

    def __init__(self, name: str, fields: Mapping[str, Callable[[Any, str], Any]]) -> None:
        self.name = name
        self.fields = fields
        if fields:
            self._struct = ffi.typeof(f"roikit_{name}_params *")
            self._struct_size = ffi.sizeof(self._struct.item)
            self._init = getattr(lib, f"roikit_{name}_params_init")

    def params(self, settings: Sequence[Any]) -> Any:
        """The parameter struct, from a value for each field in order. The rest keep C's default."""
        if not self.fields:
            return None
        params = ffi.new(self._struct)
        self._init(params, self._struct_size)
        for (name, convert), given in zip(self.fields.items(), settings):
            value = convert(given, name)
            if isinstance(value, list):  # A number for each map. The struct must keep them alive.
                value = ffi.new("double[]", value)
                params.num_maps = len(value)
                params = ffi.gc(params, lambda _, owned=value: None)
            setattr(params, name, value)
        return params


class Operator(Parameters):
    """
    Args:
        name: The X in the names of the C functions.
        inputs: The tensors, in the order of the C functions. The result has the first one's dtype.
        fields: The fields of the parameter struct, each with the function of `_arguments` that
            converts a value for it. With boxes, the first is the result's height and width.
        shape_from: The inputs whose shapes `roikit_X_output_shape` takes; of boxes, their number.
        workspace_from: The inputs that `roikit_X_workspace_size` takes, if there is one.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Input],
        fields: Mapping[str, Callable[[Any, str], Any]],
        shape_from: Sequence[str],
        workspace_from: Sequence[str] = (),
        output_rank: int = 4,
    ) -> None:
        super().__init__(name, fields)
        self.inputs = inputs
        self.output_rank = output_rank
        self.has_boxes = any(each.columns for each in inputs)
        self.with_gradient = [each for each in inputs if each.gradient]
        names = [each.name for each in inputs]
        self._shape_from = [names.index(each) for each in shape_from]
        self._workspace_from = [names.index(each) for each in workspace_from]
        self._output_shape = getattr(lib, f"roikit_{name}_output_shape")
        self._forward = getattr(lib, f"roikit_{name}")
        if self.with_gradient:
            self._backward = getattr(lib, f"roikit_{name}_backward")

    def check_params(self, params: Any) -> None:
        """Raise for a parameter that would give boxes an impossible result, whatever the inputs."""
        if self.has_boxes:
            check(self._output_shape([0] * 4, 0, params, ffi.new(_SHAPE, self.output_rank)))

    def output_shape(self, inputs: Sequence[Any], params: Any) -> list[int]:
        shapes = []
        for index in self._shape_from:
            described = self.inputs[index]
            if described.per_map:
                shape = inputs[index][0].require_rank(described.rank, f"{described.name}[0]")
            else:
                shape = inputs[index].require_rank(described.rank, described.name)
            shapes.append(shape[0] if described.columns else shape)
        result = ffi.new(_SHAPE, self.output_rank)
        check(self._output_shape(*shapes, *_given(params), result))
        return list(result)

    def workspace_size(self, inputs: Sequence[Operand], params: Any, backward: bool) -> int:
        if not self._workspace_from:
            return 0
        tensors = _pointers([inputs[index] for index in self._workspace_from])
        size = ffi.new("size_t *")
        query = getattr(lib, f"roikit_{self.name}_workspace_size")
        check(query(*tensors, *_given(params), backward, size))
        return int(size[0])

    def check(self, output: Tensor, inputs: Sequence[Operand], params: Any) -> None:
        """Raise unless the shapes and dtypes fit, in either direction. No element is read.

        A wrong argument can imply a result too large for memory, and the error must then name that
        argument. A backward call for no gradient checks every tensor and computes nothing.
        """
        outlines = [_outline(each) for each in inputs]
        self.backward(_outline(output), outlines, params, {}, ffi.NULL)

    def forward(
        self,
        inputs: Sequence[Operand],
        params: Any,
        output: Tensor,
        options: Any,
        add: bool = False,
    ) -> None:
        req = ADD if add else WRITE
        check(self._forward(*_pointers(inputs), *_given(params), output.c, req, options))

    def backward(
        self,
        grad_output: Operand,
        inputs: Sequence[Operand],
        params: Any,
        grads: Mapping[str, Operand],
        options: Any,
        add: bool = False,
    ) -> None:
        """Compute the gradients that `grads` has a tensor for, under the name of their input."""
        req = ADD if add else WRITE
        targets: list[Any] = []
        for each in self.with_gradient:
            grad = grads.get(each.name)
            if isinstance(grad, Tensor):
                targets += (grad.c, req)
            elif each.per_map:
                targets += (_pointers(grad or [None] * params.num_maps), [req] * params.num_maps)
            else:
                targets += (ffi.NULL, SKIP)
        sources = _pointers([grad_output, *inputs])
        check(self._backward(*sources, *_given(params), *targets, options))


def for_each_map(values: Any, name: str, params: Any) -> list[Any]:
    """`values` as a list, of the length that the library will read."""
    listed = items(values, name)
    if len(listed) != params.num_maps:
        raise ValueError(
            f"{name}: has {len(listed)} maps, expected {params.num_maps} as spatial_scales has"
        )
    return listed


def _given(params: Any) -> tuple[Any, ...]:
    return () if params is None else (params,)


def _pointers(operands: Sequence[Operand]) -> list[Any]:
    return [
        each.c if isinstance(each, Tensor) else ffi.NULL if each is None else _pointers(each)
        for each in operands
    ]


def _outline(operand: Operand) -> Operand:
    if isinstance(operand, list):
        return [outline(each.dtype, each.shape) for each in operand]
    return None if operand is None else outline(operand.dtype, operand.shape)
