"""Puts MXNet's own operators back in place of roikit's in a graph."""

from __future__ import annotations

from typing import Any

from ._attributes import GUARDED, OPERATORS, UNSET, parse
from ._graph import Entry, Graph, Node, to_graph, to_symbol
from ._guards import DENSE, OUTPUT, OUTPUT_MARK, ZEROS, guard_steps, is_step
from ._loading import operator_handle

# Attributes that the built-in operator lacks, each with the value at which the two agree.
_EXTENSIONS: dict[str, dict[str, Any]] = {
    "roikit_ROIAlign": {"mode": "avg", "rois_gradient": False},
    "roikit_ROIAlignRotated": {"aligned": False},
    "roikit_ModulatedDeformableConvolution": {"no_mask": False},
}
# Attributes that the built-in operator requires, with roikit's defaults.
_REQUIRED = {
    "roikit_ROIAlign": {"spatial_scale": "1.0"},
    "roikit_ROIAlignRotated": {"spatial_scale": "1.0"},
    "roikit_DeformablePSROIPooling": {"spatial_scale": "1.0", "group_size": "1"},
}
# roikit's operators take both spellings.
_RENAMED = {
    "roikit_ROIAlign": {"sampling_ratio": "sample_ratio"},
    "roikit_ROIAlignRotated": {"sample_ratio": "sampling_ratio"},
}
_PAIRS = ("pooled_size", "kernel", "stride", "dilate", "pad")


def revert(symbol: Any) -> Any:
    """A copy of `symbol` with the built-in operators in place of roikit's, as for ONNX export.

    It undoes `convert`, and takes graphs from this package's operators too. A node that no
    built-in operator can compute is a ValueError.
    """
    graph = to_graph(symbol)
    _revert_graph(graph)
    return to_symbol(graph, symbol)


def _revert_graph(graph: Graph) -> None:
    """The guards stay in the list of nodes, but nothing uses them any more."""
    nodes = graph["nodes"]
    graph.pop("node_row_ptr", None)  # MXNet recomputes it.
    guarded = set()  # The nodes whose output has a guard.
    for index, node in enumerate(nodes):
        for subgraph in node.get("subgraphs", ()):
            _revert_graph(subgraph)
        if node["op"] in OPERATORS:
            if OUTPUT_MARK.keys() <= node["attrs"].keys():
                guarded.add(index)
            nodes[index] = _builtin(nodes, node)
        elif node["op"] == OUTPUT.op and node["inputs"][0][0] in guarded:
            nodes[index] = {**nodes[node["inputs"][0][0]], "name": node["name"]}


def _builtin(nodes: list[Node], node: Node) -> Node:
    operator = OPERATORS[node["op"]]
    builtin = next(filter(operator_handle, operator.replaces), None)
    if builtin is None:
        raise ValueError(f"{node['name']}: MXNet has no operator like {node['op']}")
    attrs = _attributes(node)
    inputs = [_unguarded(nodes, *each) for each in zip(operator.inputs, node["inputs"])]
    return {**node, "op": builtin, "attrs": attrs, "inputs": inputs}


def _attributes(node: Node) -> dict[str, str]:
    op = node["op"]
    attrs = dict(_REQUIRED.get(op, {}))
    for key, text in node["attrs"].items():
        if key not in (*OUTPUT_MARK, GUARDED) and text not in UNSET:
            attrs[_RENAMED.get(op, {}).get(key, key)] = text

    def refuse(key: str) -> ValueError:
        value = node["attrs"].get(key)
        return ValueError(f"{node['name']}: MXNet's own operator cannot take {key}={value}")

    for key, value in _EXTENSIONS.get(op, {}).items():
        if key in attrs and parse(attrs.pop(key), key) != value:
            raise refuse(key)
    for key in _PAIRS:
        size = parse(attrs[key], key) if key in attrs else None
        if isinstance(size, int):
            attrs[key] = str((size, size))
    if op == "roikit_DeformablePSROIPooling":
        height, width = parse(attrs["pooled_size"], "pooled_size")
        if height != width:
            raise refuse("pooled_size")
        if not parse(attrs.get("output_dim", "0"), "output_dim"):
            raise refuse("output_dim")
        attrs["pooled_size"] = str(height)
    return attrs


def _unguarded(nodes: list[Node], kind: str, entry: Entry) -> Entry:
    """What enters the guard that ends at `entry`. A bare operator's input has none."""
    node = nodes[entry[0]]
    if node["op"] == "add_n" and nodes[node["inputs"][-1][0]]["op"] == ZEROS:
        parameter: Entry = node["inputs"][0]
        return parameter
    bfloat16 = node["op"] == "Cast" and node["name"].endswith(f"_{kind}_narrow")
    for step in reversed(guard_steps(kind, bfloat16)):
        node = nodes[entry[0]]
        if is_step(node, step):
            entry = node["inputs"][0]
    node = nodes[entry[0]]
    if node["name"].endswith(f"_{kind}_{DENSE.role}") and is_step(node, DENSE):
        entry = node["inputs"][0]
    return entry
