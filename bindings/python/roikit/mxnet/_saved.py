"""Brings a saved graph up to date as MXNet loads it.

- The library trains only a node that is marked as guarded, and roikit 0.1.0 saved no mark.
- MXNet 1.9 frees its copy of an MKL-DNN input before a `Custom` node has read it. So after
  `roikit.mobula.load()`, the node of MobulaOP's ROIAlign becomes the native operator.
"""

from __future__ import annotations

import ctypes
import json
from typing import Any

from mxnet.base import _LIB

from ..mobula import _saved_attributes
from ._attributes import GUARDED, OPERATORS
from ._convert import Conversion
from ._graph import Graph, Node
from ._guards import OUTPUT_MARK, is_guard
from ._loading import load


def upgrade_on_loading() -> None:
    """Wrap the two C functions that every loader in MXNet's Python package ends in."""
    from_json = _LIB.MXSymbolCreateFromJSON
    from_file = _LIB.MXSymbolCreateFromFile

    def create_from_json(text: Any, handle: Any) -> Any:
        return from_json(_upgraded(ctypes.string_at(text)), handle)

    def create_from_file(path: Any, handle: Any) -> Any:
        try:
            with open(ctypes.string_at(path), "rb") as file:
                text = file.read()
        except OSError:  # MXNet reads a URL, or raises its own error.
            return from_file(path, handle)
        return create_from_json(text, handle)

    _LIB.MXSymbolCreateFromJSON = create_from_json
    _LIB.MXSymbolCreateFromFile = create_from_file


def _upgraded(text: bytes) -> bytes:
    if b'"roikit_' not in text and b'"mobula_pars"' not in text:
        return text
    try:
        graph = json.loads(text)
    except ValueError:  # MXNet raises its own error.
        return text
    _mark(graph)
    conversion = Conversion(gradients=True, partial_shapes=True, gpu=False, select=_mobula_node)
    return json.dumps(conversion.apply(graph)).encode()


def _mark(graph: Graph) -> None:
    nodes = graph["nodes"]
    for node in nodes:
        for subgraph in node.get("subgraphs", ()):
            _mark(subgraph)
        if (
            node["op"] in OPERATORS
            and not OUTPUT_MARK.keys() <= node.setdefault("attrs", {}).keys()
        ):
            guarded = all(is_guard(nodes[index]) for index, *_ in node["inputs"])
            node["attrs"].setdefault(GUARDED, str(guarded))


def _mobula_node(node: Node) -> Node | None:
    """The node of MXNet's own that computes what this one of MobulaOP's does."""
    attrs = dict(node.get("attrs", {}))
    is_mobulas = node["op"] == "Custom" and "mobula_pars" in attrs
    settings = is_mobulas and _saved_attributes(attrs.pop("op_type"), attrs.pop("mobula_pars"))
    if not settings:
        return None
    load()
    hints = {key: text for key, text in attrs.items() if key.startswith("__")}
    return {**node, "op": "_contrib_ROIAlign", "attrs": {**hints, **settings}}
