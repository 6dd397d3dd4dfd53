"""NMS against torchvision and ONNX Runtime; soft-NMS and rotated boxes against mmcv."""

from __future__ import annotations

from itertools import groupby
from typing import Iterator, NamedTuple

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.nms import runners
from suites.nms.runners import size_of

ROWS = tuple(f"{scene}_{10**power}" for scene in ("sparse", "crowded") for power in range(1, 6))
SMOKE_ROWS = ("sparse_100", "crowded_1000")
PEERS = {
    "torchvision": Contender("torchvision", "torch", runners.torchvision, 0, 0.3),
    "onnxruntime": Contender("ONNX Runtime", "torch", runners.onnxruntime, 0, 0.3),
    "mmcv": Contender("mmcv", "mmcv", runners.mmcv, 0, 0.3),
}
# With fewer boxes than this, the target is to be no slower than the peer.
TARGETS_FROM = 1000


class Operator(NamedTuple):
    title: str
    # The speed-up to reach over each peer. The first is the reference.
    targets: dict[str, float]
    most_boxes: int = 100_000


OPERATORS = {
    "nms": Operator("NMS", {"torchvision": 8, "onnxruntime": 2}),
    "classes": Operator(f"NMS in {runners.CLASSES} classes", {"torchvision": 8}),
    "soft": Operator("Linear soft-NMS", {"mmcv": 1}, most_boxes=10_000),
    "rotated": Operator("Rotated NMS", {"mmcv": 10}),
    "pairwise": Operator(f"Rotated IoU with {runners.TRUTHS} boxes", {"mmcv": 10}),
    "aligned": Operator("Aligned rotated IoU", {"mmcv": 10}),
}
OURS = [
    Contender("roikit", "torch", runners.roikit, 0, 0.3, options=(True,)),
    Contender("roikit, NumPy", "torch", runners.roikit, 0, 0.3, options=(False,)),
]


def speed_up(job: Job, theirs: float | None, ours: float, target: float) -> str:
    if theirs is None:
        return "-"
    target = target if size_of(job.row) >= TARGETS_FROM else 1
    return ratio(theirs / ours) + ("" if theirs / ours >= target else f", short of {target}x")


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    tables = []
    # Operators with the same reference share their processes.
    for _, group in groupby(OPERATORS, lambda name: next(iter(OPERATORS[name].targets))):
        names = list(group)
        jobs = [
            Job(row, name, "")
            for name in names
            for row in rows
            if size_of(row) <= OPERATORS[name].most_boxes
        ]
        peers = bench.wanted({key: PEERS[key] for key in OPERATORS[names[0]].targets})
        times = bench.race("nms", peers + OURS, jobs)
        for name in names:
            targets = {PEERS[key].name: target for key, target in OPERATORS[name].targets.items()}
            header = ["Row", *(who.name for who in OURS)]
            header += [title for peer in targets for title in (peer, "Speed-up")]
            lines = []
            for job in (job for job in jobs if job.direction == name):
                ours = [times[who.name][job] for who in OURS]
                line = [job.row, *(figure(1e3 * ms) for ms in ours)]
                for peer, target in targets.items():
                    ms = times.get(peer, {}).get(job)
                    line += [figure(ms and 1e3 * ms), speed_up(job, ms, ours[0], target)]
                lines.append(line)
            tables.append(table(f"{OPERATORS[name].title}, µs", header, lines))
    yield (
        f"## NMS and rotated boxes\n\n{bench.versions(who.name for who in PEERS.values())}. Kept "
        "indices and soft-NMS's scores equal the first peer's. Each call allocates its result, and "
        "speed-ups are those of `roikit.torch`."
    )
    yield from tables
