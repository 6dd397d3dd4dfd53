"""The operators and the graphs of the releases, in today's library."""

import json

import mxnet as mx
import numpy as np
import pytest

import roikit.mxnet
from mxnet_cases import HERE, RESULTS, array, flattened, lines, run

STORED = dict(np.load(RESULTS))
LINES = list(lines())


def matches(got, expected):
    """Within the contract's tolerance."""
    limit = 1e-4 * np.abs(expected).max()
    return got.shape == expected.shape and bool((np.abs(got - expected) <= limit).all())


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.text)
def test_each_line_has_its_released_result(line):
    got = line.call.run()
    assert matches(got, STORED[line.text])
    assert matches(got, line.base.run()) == (line.kind != "attribute")


def test_no_line_was_removed():
    assert sorted(line.text for line in LINES) == sorted(STORED)


def test_every_operator_is_recorded():
    roikit.mxnet.load()
    registered = {name for name in dir(mx.sym) if name.startswith("roikit_")}
    assert registered == {line.call.operator for line in LINES}


@pytest.mark.parametrize(
    ("folder", "name", "operators"),
    [
        (".", "wrapped", 6),
        (".", "converted", 3),
        ("mxnet-0.1.1", "wrapped", 7),
        ("mxnet-0.1.1", "converted", 4),
    ],
)
@pytest.mark.parametrize("req", ["write", "add"])
def test_a_saved_symbol_runs_in_both_directions(folder, name, operators, req):
    path = HERE / folder / f"mxnet_{name}-symbol.json"
    nodes = json.loads(path.read_text())["nodes"]
    assert len({node["op"] for node in nodes if node["op"].startswith("roikit_")}) == operators
    roikit.mxnet.load()
    expected = np.load(path.with_name("mxnet_symbol_results.npz"))[f"{name} {req}"]
    assert matches(flattened(run(mx.sym.load(str(path)), req)), expected)


@pytest.mark.parametrize("folder", [".", "mxnet-0.1.1"])
def test_a_saved_converted_symbol_can_be_reverted(folder):
    roikit.mxnet.load()
    symbol = mx.sym.load(str(HERE / folder / "mxnet_converted-symbol.json"))
    reverted = roikit.mxnet.revert(symbol)
    assert "roikit" not in reverted.tojson()
    assert "_guard" not in reverted.tojson()
    given = {name: array(name) for name in symbol.list_arguments()}
    outputs = [[each.asnumpy() for each in graph.eval(**given)] for graph in (reverted, symbol)]
    assert matches(*map(flattened, outputs))
