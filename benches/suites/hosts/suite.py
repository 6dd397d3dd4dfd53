"""What each host adds to the bare C call."""

from __future__ import annotations

import importlib.util
from typing import Any, Callable, Iterator, NamedTuple

from harness.measure import Bench, Contender, Job, Times
from harness.report import figure, ratio, table
from suites.hosts import runners
from suites.roi_align import runners as peers
from suites.roi_align.suite import COLUMNS, HEADER, TOLERANCE

ROWS = ("box", "deep")
SMOKE_ROWS = ("deep",)
PEERS = ()


class Host(NamedTuple):
    name: str
    env: str
    runner: Callable[..., Any]
    options: tuple[Any, ...] = ()
    # The package that allocates a result in each call, or "executor"; None for neither.
    allocator: str | None = None
    nhwc: bool = False

    def contenders(self) -> list[Contender]:
        """The host's call, and then those that measure its allocation."""
        call = Contender(self.name, self.env, self.runner, TOLERANCE, 0.3, options=self.options)
        if self.allocator == "executor":
            return [call, call._replace(name="Copy", runner=runners.gradient_copy, options=())]
        return [call] + [
            call._replace(name=name, runner=runners.allocation, options=(self.allocator, is_new))
            for name, is_new in [("New", True), ("Old", False)]
            if self.allocator
        ]


HOSTS = [
    Host("NumPy", "torch", runners.numpy, allocator="numpy", nhwc=True),
    Host("MXNet, NDArray", "mxnet", runners.mxnet_ndarray, (False,), "mxnet"),
    Host("MXNet, Symbol", "mxnet", runners.mxnet_symbol, (False,), "executor"),
    Host("MXNet, Symbol, bare operator", "mxnet", runners.mxnet_bare, allocator="executor"),
    Host("MXNet, Gluon under install()", "mxnet", runners.gluon, allocator="mxnet"),
    Host("Caffe2", "caffe2", runners.caffe2, nhwc=True),
]
MOBULA = [
    Host("MobulaOP, NDArray", "mxnet", runners.mxnet_ndarray, (True,), "mxnet"),
    Host("MobulaOP, Symbol", "mxnet", runners.mxnet_symbol, (True,), "executor"),
    Host("MobulaOP, NumPy", "torch", runners.mobula_numpy, allocator="numpy"),
    Host("MobulaOP, PyTorch", "torch", runners.mobula_torch, allocator="torch"),
]
ORACLE = Contender("torchvision", "torch", peers.torchvision, TOLERANCE, seconds=0)
BARE = Contender("C", "torch", runners.bare, TOLERANCE, 0.3)


def cells(bench: Bench, host: Host, jobs: list[Job]) -> tuple[Times, dict[Job, str]]:
    """The times of the bare call beside the host, and the host's cell for each job it can do."""
    jobs = [job for job in jobs if host.nhwc or job.layout == "NCHW"]
    times = bench.race("hosts", [ORACLE, BARE, *host.contenders()], jobs)
    texts = {}
    for job, ms in times[host.name].items():
        extra = times.get("Copy", {}).get(job)
        if job in times.get("New", {}):
            extra = max(0.0, times["New"][job] - times["Old"][job])
        brackets = "" if extra is None else f" ({figure(extra)})"
        texts[job] = f"{figure(ms)}{brackets}, {ratio(ms / (times[BARE.name][job] + (extra or 0)))}"
    return times[BARE.name], texts


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]
    has_mobula = importlib.util.find_spec("mobula") is not None
    timed = {host.name: cells(bench, host, jobs) for host in HOSTS + MOBULA * has_mobula}
    bare = timed["NumPy"][0]

    yield (
        "## Hosts\n\nEach cell has the time through the host, in brackets its allocation of a new "
        "result, and the time over the bare C call plus that allocation. A Symbol's executor "
        "allocates nothing, but copies the output's gradient, and its brackets hold that. Every "
        "result is checked against torchvision's."
    )
    for row in rows:
        columns = [job for job in jobs if job.row == row]
        lines = [["C", *(figure(bare[job]) for job in columns)]]
        lines += [
            [name, *(texts.get(job, "-") for job in columns)] for name, (_, texts) in timed.items()
        ]
        yield table(f"`{row}` through each host, ms", ["Host", *HEADER[1:]], lines)
    if not has_mobula:
        yield "MobulaOP was not timed: `make bench MOBULA=checkout` adds it."
