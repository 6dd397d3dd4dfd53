"""Times or checks tables of workloads: rows.py DEVICE time|targets|check TABLE..."""

from __future__ import annotations

import sys
from functools import partial

import attention
import deformable
import pooling
import torch

from harness import Problem, Row, Timing, agrees, attempt, library, microseconds, place

TABLES = {
    "roi_align": pooling.roi_align_rows,
    "pooling": pooling.other_rows,
    "deformable": deformable.rows,
    "attention": attention.rows,
}


def has_torchvision() -> bool:
    try:
        import torchvision  # noqa: F401  Registers its operators.
    except (ImportError, RuntimeError) as error:
        print(f"torchvision: skipped, {error}")
        return False
    return True


def time(row: Row, problem: Problem, direction: str, device: str, has_peer: bool) -> bool:
    """Prints a line for each layout, and tells whether torchvision's results were ours."""
    same = True
    for layout in row.layouts:
        inputs, grad, results = place(problem, direction, device, layout, torch.float32)
        ours = microseconds(problem.ours(inputs, grad, results), device)
        # It moves as many bytes as reading the sources and writing the results.
        size = sum(each.numel() for each in [*inputs, problem.grad]) // 2
        halves = torch.zeros(2, size, device=device)
        copy = microseconds(partial(halves[0].copy_, halves[1]), device)
        line = f"{row.name:17}{direction:10}{layout:7}{ours:10.1f}{copy:10.1f}"
        try:
            if has_peer and hasattr(problem, "torchvision"):
                theirs = problem.torchvision(inputs, grad)
                peer = microseconds(theirs, device)
                line += f"{peer:13.1f}{peer / ours:9.2f}x" + ("  SHORT" if peer < ours else "")
                # Only to know that both did the same work: its GPU kernel fuses the positions.
                if not all(agrees(a, b, 1e-2) for a, b in zip(results, theirs())):
                    line += "  WRONG: not torchvision's result"
                    same = False
        finally:
            print(line)
    return same


def time_targets(
    row: Row,
    problem: Problem,
    direction: str,
    device: str,
    times: dict[Timing, float],
    short: list[str],
) -> bool:
    """Adds to `short` what is slower than its target. That is not a failure."""

    def measure(timing: Timing) -> float:
        key = timing._replace(row=timing.row or row.name)
        if key not in times:
            assert key.row == row.name, f"{key} has not been timed"
            tensors = place(problem, key.direction, device, key.layout, key.dtype)
            times[key] = microseconds(problem.ours(*tensors), device)
        return times[key]

    for timing, most, other in row.targets:
        if timing.direction != direction:
            continue
        ours, limit = measure(timing), most * (measure(other) if other else 1)
        line = f"{row.name:17}{name_of(timing):26}{ours:10.1f}{limit:10.1f}{ours / limit:9.2f}x"
        line += f"  {most}x {other.row or 'its'} {name_of(other)}" if other else ""
        if ours > limit:
            short.append(f"{row.name} {name_of(timing)}")
        print(f"{line}  SHORT" if ours > limit else line)
    return True


def name_of(timing: Timing) -> str:
    return f"{timing.direction} {timing.layout} {str(timing.dtype).split('.')[1]}"


def check(row: Row, problem: Problem, direction: str, device: str) -> bool:
    """Prints the types and layouts in which the device differs from the CPU, or from itself."""

    def results(*where: object) -> list[torch.Tensor]:
        tensors = place(problem, direction, *where)
        problem.ours(*tensors)()
        return tensors[2]

    wrong = []
    for dtype in row.dtypes:
        tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        tolerance = getattr(problem, "tolerances", {}).get(dtype, tolerance)
        wanted = results("cpu", "NCHW", dtype)
        for layout in row.layouts:
            runs = zip(wanted, *(results(device, layout, dtype) for _ in range(2)))
            if not all(agrees(a, cpu, tolerance) and torch.equal(a, b) for cpu, a, b in runs):
                wrong.append(f"{dtype} {layout}")
    print(f"{row.name:17}{direction:10}" + (f"WRONG for {', '.join(wrong)}" if wrong else "ok"))
    return not wrong


def main(device: str, action: str, *tables: str) -> int:
    print("roikit's GPU:", library.roikit_gpu_state().decode())
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU; --cpu rehearses without one")
    print("device:", "cpu" if device == "cpu" else torch.cuda.get_device_name(0))
    act = partial(check, device=device)
    rows = [row for table in tables for row in TABLES[table](small=device == "cpu")]
    short: list[str] = []
    if action == "targets":
        rows = [row for row in rows if row.targets]
        act = partial(time_targets, device=device, times={}, short=short)
        print(f"{'microseconds':43}    roikit    target     ratio")
    if action == "time":
        act = partial(time, device=device, has_peer=has_torchvision())
        print(f"{'microseconds, float32':34}    roikit      copy  torchvision  speed-up")

    def run(row: Row) -> bool:
        torch.manual_seed(0)
        problem = row.make()
        calls = {f"{row.name} {way}": partial(act, row, problem, way) for way in row.directions}
        return all([attempt(*each) for each in calls.items()])

    passed = all([attempt(row.name, partial(run, row)) for row in rows])
    if action == "targets":
        print("short of the targets, which are for an H200:", ", ".join(short) or "none")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
