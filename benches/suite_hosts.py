"""What each host adds to the bare C call."""

from __future__ import annotations

import importlib.util
from typing import Any, Callable, Iterator, NamedTuple

import runners_hosts as runners
import runners_roi_align
from measure import Bench, Contender, Job
from report import figure, ratio, table
from suite_roi_align import COLUMNS, HEADER, TOLERANCE

ROWS = ("box", "deep")
SMOKE_ROWS = ("deep",)
PEERS = ()
# On `box`, the most time as a multiple of the bare call plus the host's allocation of the result.
TARGET = 1.3


class Host(NamedTuple):
    name: str
    env: str
    runner: Callable[..., Any]
    options: tuple[Any, ...] = ()
    # The package that allocates a result in each call, or "executor"; None for neither.
    allocator: str | None = None
    nhwc: bool = False


HOSTS = [
    Host("NumPy", "torch", runners.numpy, allocator="numpy", nhwc=True),
    Host("MXNet, NDArray", "mxnet", runners.mxnet_ndarray, (False,), "mxnet"),
    Host("MXNet, Symbol", "mxnet", runners.mxnet_symbol, (False,), "executor"),
    Host("MXNet, Symbol, bare operator", "mxnet", runners.mxnet_bare, allocator="executor"),
    Host("Caffe2", "caffe2", runners.caffe2, nhwc=True),
]
MOBULA = [
    Host("MobulaOP, NDArray", "mxnet", runners.mxnet_ndarray, (True,), "mxnet"),
    Host("MobulaOP, Symbol", "mxnet", runners.mxnet_symbol, (True,), "executor"),
    Host("MobulaOP, NumPy", "torch", runners.mobula_numpy, allocator="numpy"),
    Host("MobulaOP, PyTorch", "torch", runners.mobula_torch, allocator="torch"),
]


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]

    def time(host: Host, **changes: Any) -> dict[Job, float]:
        who = Contender(host.name, host.env, host.runner, TOLERANCE, options=host.options)
        wanted = [job for job in jobs if host.nhwc or job.layout == "NCHW"]
        return bench.time("hosts", who._replace(**changes), wanted)

    def allocation(host: Host) -> dict[Job, float]:
        if not host.allocator:
            return {}
        if host.allocator == "executor":
            return time(host, name=f"{host.name}, copy", runner=runners.gradient_copy, options=())
        fresh, old = (
            time(host, name=f"{host.name}, {name}", runner=runners.allocation, options=options)
            for name, options in [("new", (host.allocator, True)), ("old", (host.allocator, False))]
        )
        return {job: max(0.0, fresh[job] - old[job]) for job in fresh}

    oracle = Contender("torchvision", "torch", runners_roi_align.torchvision, TOLERANCE, seconds=0)
    bench.time("hosts", oracle, jobs, reference=True)
    bare = time(Host("C", "torch", runners.bare, nhwc=True))
    has_mobula = importlib.util.find_spec("mobula") is not None
    timed = [(host.name, time(host), allocation(host)) for host in HOSTS + MOBULA * has_mobula]

    def cell(job: Job, times: dict[Job, float], allocations: dict[Job, float]) -> str:
        if job not in times:
            return "-"
        extra = allocations.get(job, 0.0)
        verdict = ratio(times[job] / (bare[job] + extra), most=TARGET if job.row == "box" else None)
        return (
            f"{figure(times[job])}{f' ({figure(extra)})' if job in allocations else ''}, {verdict}"
        )

    yield (
        "## Hosts\n\nEach cell has the time through the host, in brackets its allocation of a new "
        "result, and the time over the bare C call plus that allocation. A Symbol's executor "
        "allocates nothing, but copies the output's gradient, and its brackets hold that. Every "
        "result is checked against torchvision's."
    )
    for row in rows:
        columns = [job for job in jobs if job.row == row]
        lines = [["C", *(figure(bare[job]) for job in columns)]]
        lines += [[name, *(cell(job, *times) for job in columns)] for name, *times in timed]
        yield table(f"`{row}` through each host, ms", ["Host", *HEADER[1:]], lines)
    if not has_mobula:
        yield "MobulaOP was not timed: `make bench MOBULA=checkout` adds it."
