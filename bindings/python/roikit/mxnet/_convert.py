"""Puts roikit's operators in place of MXNet's own in a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mxnet as mx

from ._attributes import GUARDED, OPERATORS, UNSET, replacements
from ._graph import Entry, Graph, Node, to_graph, to_symbol
from ._guards import DENSE, OUTPUT, OUTPUT_MARK, PARAMETER_RANKS, STEPS, ZEROS, zeros_settings
from ._loading import load, plain_function

_CPU_ONLY = ("roikit_DeformableConvolution",)


def convert(symbol: Any) -> Any:
    """A copy of `symbol` with roikit's operators in place of the built-in ones.

    Arguments and outputs keep their names and order, so saved parameters still load. A node that
    roikit cannot compute stays as it is.
    """
    graph = to_graph(symbol)
    load()
    conversion = Conversion(gradients=True, partial_shapes=True, gpu=mx.context.num_gpus() > 0)
    return to_symbol(conversion.apply(graph), symbol)


@dataclass
class Conversion:
    """What the converted graph must be ready for, which decides its guards."""

    gradients: bool
    partial_shapes: bool
    gpu: bool
    # The built-in node that means the same as a given one, or None if that must stay as it is.
    select: Callable[[Node], Node | None] | None = None
    replaced: int = 0  # The number of nodes so far.

    def apply(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        moved: list[int] = []  # The new index of each old node.

        def entries(old: list[Entry]) -> list[Entry]:
            return [[moved[index], *rest] for index, *rest in old]

        builtins = replacements()
        for node in graph["nodes"]:
            node["inputs"] = entries(node["inputs"])
            if "control_deps" in node:
                node["control_deps"] = [moved[index] for index in node["control_deps"]]
            if "subgraphs" in node:
                node["subgraphs"] = [self.apply(subgraph) for subgraph in node["subgraphs"]]
            builtin = self.select(node) if self.select else node
            if builtin and builtin["op"] in builtins:
                node = self._replace(nodes, builtin, builtins[builtin["op"]])
            moved.append(len(nodes))
            nodes.append(node)
        graph.pop("node_row_ptr", None)  # MXNet recomputes it.
        arg_nodes = [moved[index] for index in graph["arg_nodes"]]
        return {**graph, "nodes": nodes, "arg_nodes": arg_nodes, "heads": entries(graph["heads"])}

    def _replace(self, nodes: list[Node], builtin: Node, op: str) -> Node:
        """The node that takes the place of `builtin`. Those that feed it are added to `nodes`."""
        attrs = {key: text for key, text in builtin["attrs"].items() if text not in UNSET}
        node = {**builtin, "op": op, "attrs": attrs}
        if (self.gpu and op in _CPU_ONLY) or not _is_supported(node):
            return builtin
        self.replaced += 1
        node["inputs"] = [
            _append_guard(nodes, node, kind, source, self.gradients)
            for kind, source in zip(OPERATORS[op].inputs, node["inputs"])
        ]
        marked = {**attrs, GUARDED: str(self.gradients)}
        if not self.partial_shapes:
            return {**node, "attrs": marked}
        name = f"{node['name']}_{OUTPUT.role}"
        nodes.append({**node, "name": name, "attrs": {**marked, **OUTPUT_MARK}})
        settings = {**_scope(node), **OUTPUT.settings}
        return {**node, "op": OUTPUT.op, "attrs": settings, "inputs": [[len(nodes) - 1, 0, 0]]}


def _is_supported(node: Node) -> bool:
    """Whether the attributes are within the library's limits."""
    placeholders = [mx.sym.var("input") for _ in node["inputs"]]
    try:
        plain_function(mx.sym, node["op"])(*placeholders, name="probe", **node["attrs"])
    except mx.MXNetError:
        return False
    return True


def _scope(node: Node) -> dict[str, str]:
    """Scope attributes, such as the device group, which apply to the guards too."""
    return {key: value for key, value in node["attrs"].items() if key.startswith("__")}


def _append_guard(
    nodes: list[Node], user: Node, kind: str, source: Entry, gradients: bool
) -> Entry:
    """`guard_symbol` in a graph's JSON, for one input of the node `user`."""
    scope = _scope(user)

    def append(op: str, role: str, settings: dict[str, str], *inputs: Entry) -> Entry:
        name = f"{user['name']}_{kind}_{role}"
        nodes.append({"op": op, "name": name, "attrs": {**scope, **settings}, "inputs": inputs})
        return [len(nodes) - 1, 0, 0]

    if kind in PARAMETER_RANKS:
        zeros = append(ZEROS, "zeros", zeros_settings(kind))
        return append("add_n", "guard", {"num_args": "2"}, source, zeros)
    steps = [DENSE] if kind == "rois" else []
    for step in steps + (STEPS[kind] if gradients else []):
        source = append(step.op, step.role, step.settings, source)
    return source
