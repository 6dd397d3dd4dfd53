"""A Symbol as MXNet's JSON, in which nodes can be edited."""

from __future__ import annotations

import json
from typing import Any, Dict, List

import mxnet as mx

Graph = Dict[str, Any]
Node = Dict[str, Any]
# One output of a node: the node's index, the output's index and a version.
Entry = List[int]


def to_graph(symbol: Any) -> Graph:
    if not isinstance(symbol, mx.sym.Symbol):
        raise TypeError(f"symbol: expected a Symbol, got {type(symbol).__name__}")
    graph: Graph = json.loads(symbol.tojson(remove_amp_cast=False))
    return graph


def to_symbol(graph: Graph, like: Any) -> Any:
    """A classic Symbol or one of `mx.np`, as `like` is. Nodes that no output needs are dropped."""
    from_json = mx.sym.fromjson if hasattr(mx.sym, "fromjson") else mx.sym.load_json
    symbol = from_json(json.dumps(graph))
    return symbol.as_np_ndarray() if isinstance(like, mx.sym.np._Symbol) else symbol
