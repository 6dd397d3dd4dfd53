"""`roikit.torch` among PyTorch's threads and processes."""

import datetime
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchvision.models import detection

import roikit.torch
from support import run_python
from torch_support import CASES, assert_all_close, assert_all_equal, both_ways


def test_torchvisions_models_accept_our_pooler():
    backbone, pooler = torch.nn.Identity(), roikit.torch.MultiScaleRoIAlign(["0"], 2, 2)
    backbone.out_channels = 3
    assert detection.FasterRCNN(backbone, 2, box_roi_pool=pooler).roi_heads.box_roi_pool is pooler


class Head(torch.nn.Module):
    """Each level has a weight of its own, which gets its gradient through the pooler alone."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(1) for _ in range(4))
        self.pooler = CASES["multi_scale"].ours()

    def forward(self, rois):
        maps = [weight * each for weight, each in zip(self.weights, CASES["multi_scale"].maps)]
        return self.pooler(rois, *maps).square().sum()


def train_on_rank(rank, store):
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=60), world_size=2, rank=rank
    )
    rois, alone = CASES["multi_scale"].rois, Head()
    model = torch.nn.parallel.DistributedDataParallel(Head())
    # A gradient that never arrived would stop the second step.
    for _ in range(2):
        model(rois[:0] if rank else rois).backward()
    alone(rois).backward()
    assert_all_close(*([each.grad for each in head.parameters()] for head in (model, alone)))
    torch.distributed.destroy_process_group()


def test_distributed_training_goes_on_when_one_rank_has_no_boxes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_on_rank, (tmp_path / "store",), nprocs=2)


DATA = torch.randn(2, 64, 40, 40, generator=torch.Generator().manual_seed(0))
ROIS = CASES["roi_align"].rois.repeat(20, 1)


def pool(_=None):
    """Large enough to take several threads."""
    return roikit.torch.roi_align(DATA, ROIS, 7, 2.0, 2)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_calls_work_in_forked_data_loader_workers():
    expected = pool()
    loader = torch.utils.data.DataLoader(
        range(4), collate_fn=pool, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert_all_equal(list(loader), [expected] * 4)


@pytest.mark.usefixtures("two_threads")
def test_a_forked_child_that_keeps_its_threads_does_not_wait_for_its_parents():
    expected = pool().numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((pool().numpy() != expected).any())), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.usefixtures("two_threads")
def test_many_python_threads_get_the_same_bits():
    def run(_):
        pooler = roikit.torch.RoIAlign(7, 2.0, 2)
        return both_ways(
            lambda rois, data: pooler(data, rois), ROIS, [DATA.clone().requires_grad_()]
        )

    with ThreadPoolExecutor(4) as threads:
        assert_all_equal(list(threads.map(run, range(8))), [run(0)] * 8)


THREADS_PROGRAM = """
import os, pathlib, signal, sys, torch
sys.modules["torchvision"] = None  # Slow to import.

def threads_started(limit):
    import roikit.torch
    torch.set_num_threads(limit)
    data, boxes = torch.empty(1, 64, 40, 40), [torch.tensor([[0.0, 0, 30, 30]] * 500)]
    before = set(pathlib.Path("/proc/self/task").iterdir())
    roikit.torch.roi_align(data, boxes, 7)
    new = set(pathlib.Path("/proc/self/task").iterdir()) - before
    return len(new), sum((task / "comm").read_text().startswith("roikit") for task in new)

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
if os.fork() == 0:
    signal.alarm(60)
    print(threads_started(2), flush=True)
    os._exit(0)
os.wait()
print(*map(threads_started, [1, 2, 5]))
"""


def test_calls_follow_torchs_limit_and_run_on_its_threads():
    child = run_python("-c", THREADS_PROGRAM)
    # First a forked child that imports roikit itself, and must start a thread of roikit's own.
    assert child.stdout == "(1, 1)\n(0, 0) (0, 0) (3, 0)\n", child.stderr
