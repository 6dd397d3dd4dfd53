"""Checks that the NEON kernels' inner loops are vector code without spills: `make arm-loops`.

Reads the output of `objdump -dC --no-show-raw-insn`, for a library with Rust's v0 symbol names.
For each kernel it prints the innermost loops that multiply vectors, over all dtypes.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Iterator

import networkx

FUNCTION = re.compile(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)*)", re.MULTILINE)
KERNEL = re.compile(r"Instance<[\w:]*Neon<.* as roikit::cpu::(\w+)::.*>::(\w+)$")
BRANCH = re.compile(r"(?:b|b\.\w+|[ct]bn?z)\s(?:.*, )?([0-9a-f]+) <")
LEAVES = re.compile(r"(?:b|br|brk|ret)(?:\s|$)")
VECTOR_PRODUCT = re.compile(r"(?:fmla|fmul)\sv")
# A load or store of a floating-point or vector register, in the stack frame.
SPILL = re.compile(r"(?:ld|st)u?[rp]\s[qds]\d.*\[(?:sp|x29)\b")

# The vector products in the largest loop of each main kernel, if it has its whole register tile.
TILES = {
    "attention::sum": 4 * 8,
    "deform_conv::gemm": 6 * 4,
    "pooling::gather": 5 * 8,
    "pooling::gather_rows": 5 * 8,
    "pooling::scatter": 16,
    "pooling::scatter_rows": 16,
}


@dataclass
class Loop:
    products: int
    spills: int


def control_flow(code: dict[int, str]) -> networkx.DiGraph:
    graph = networkx.DiGraph()
    for address, text in code.items():
        if branch := BRANCH.match(text):
            graph.add_edge(address, int(branch[1], 16))
        if not LEAVES.match(text):
            graph.add_edge(address, address + 4)
    return graph


def innermost(graph: networkx.DiGraph, nodes: set[int]) -> Iterator[set[int]]:
    """The loops among `nodes` that have no loop left in them once their entries are removed."""
    for loop in networkx.strongly_connected_components(graph.subgraph(nodes).copy()):
        if len(loop) > 1:
            entries = {node for node in loop if not loop.issuperset(graph.pred[node])}
            yield from list(innermost(graph, loop - (entries or {min(loop)}))) or [loop]


def vector_loops(listing: str) -> Iterator[Loop]:
    lines = (line.split(":\t", 1) for line in listing.splitlines() if ":\t" in line)
    code = {int(address, 16): text for address, text in lines}
    graph = control_flow(code)
    for loop in innermost(graph, set(code)):
        body = [code[address] for address in loop]
        if products := sum(bool(VECTOR_PRODUCT.match(text)) for text in body):
            yield Loop(products, spills=sum(bool(SPILL.match(text)) for text in body))


def main() -> None:
    kernels: dict[str, list[Loop]] = defaultdict(list)
    for name, listing in FUNCTION.findall(sys.stdin.read()):
        if (kernel := KERNEL.search(name)) and "OneLane" not in name:
            kernels["::".join(kernel.groups())] += vector_loops(listing)
    print(f"{'kernel':32}{'loops':>8}{'most products':>16}{'loops that spill':>20}")
    faults = []
    for name in sorted({*kernels, *TILES}):
        loops = kernels[name]
        most = max((loop.products for loop in loops), default=0)
        spilling = sum(loop.spills > 0 for loop in loops)
        if loops:
            print(f"{name:32}{len(loops):8}{most:16}{spilling:20}")
        if most < TILES.get(name, 0):
            faults.append(f"{name}: has no loop of {TILES[name]} vector products")
        if spilling and name in TILES:
            faults.append(f"{name}: spills in {spilling} loops")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
