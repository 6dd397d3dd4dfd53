"""Checks the Python package on a device against its own results on the CPU: package.py DEVICE."""

from __future__ import annotations

import sys
from functools import partial
from typing import Callable, NamedTuple

import torch
from rows import has_torchvision

import roikit
import roikit.torch as ops
from harness import Tensors, agrees, attempt


class Operator(NamedTuple):
    function: Callable[..., torch.Tensor]
    # The inputs that have a gradient, and then those that have none.
    variables: Tensors
    constants: Tensors

    def inputs(self, device: str) -> Tensors:
        variables = [each.to(device, copy=True).requires_grad_() for each in self.variables]
        return [*variables, *(each.to(device) for each in self.constants)]

    def results(self, inputs: Tensors) -> Tensors:
        """The output, and the gradients of half its sum of squares."""
        output = self.function(*inputs)
        grads = torch.autograd.grad(output, inputs[: len(self.variables)], output.detach())
        return [output.detach(), *grads]

    def is_right(self, got: Tensors, device: str) -> bool:
        pairs = zip(got, self.results(self.inputs("cpu")))
        return all(a.device == torch.device(device) and agrees(a, b, 1e-4) for a, b in pairs)


def operators() -> dict[str, Operator]:
    torch.manual_seed(0)
    data, coarse = torch.randn(2, 24, 20, 28), torch.randn(2, 24, 10, 14)
    corner, size = 12 * torch.rand(9, 2), 2 + 10 * torch.rand(9, 2)
    image = torch.arange(9)[:, None] % 2
    rois = torch.cat([image, corner, corner + size], 1)
    turned = torch.cat([image, corner + size / 2, size, 360 * torch.rand(9, 1)], 1)
    convolution = [data, torch.randn(2, 18, 18, 26), torch.randn(8, 24, 3, 3), torch.randn(8)]

    def pyramid(fine, coarse, rois, levels):
        return ops.multi_scale_roi_align([fine, coarse], rois, 5, [1.0, 0.5], levels=levels)

    value, points = torch.randn(2, 30, 2, 16), [torch.rand(2, 7, 2, 2, 3, *xy) for xy in ([2], [])]

    def attention(value, locations, weights, shapes):
        return ops.multi_scale_deformable_attention(value, shapes, locations, weights)

    def deform_pool(data, offset, rois):
        return ops.deform_psroi_pool(data, rois, offset, 5, sample_per_part=2, trans_std=0.1)

    return {
        "roi_align": Operator(lambda *a: ops.roi_align(*a, 5), [data], [rois]),
        "rois_gradient": Operator(
            lambda *a: ops.roi_align(*a, 5, rois_gradient=True), [data, rois], []
        ),
        "rotated": Operator(lambda *a: ops.roi_align_rotated(*a, 5), [data], [turned]),
        "crop": Operator(
            lambda *a: ops.crop_and_resize(*a, 5), [data, rois[:, 1:] / 28], [image[:, 0].int()]
        ),
        "pyramid": Operator(pyramid, [data, coarse], [rois, torch.arange(9) // 5]),
        "deform_pool": Operator(deform_pool, [data, torch.randn(9, 4, 5, 5)], [rois]),
        "deform_conv": Operator(ops.deform_conv2d, convolution, []),
        "attention": Operator(attention, [value, *points], [torch.tensor([[4, 6], [2, 3]])]),
    }


def stand_ins(every: dict[str, Operator]) -> dict[str, Operator]:
    """torchvision's own operators, which `install` serves."""
    import torchvision.ops as vision

    roikit.torch.install()
    data, rois = torch.randn(2, 100, 40, 48), every["roi_align"].constants[0].repeat(3, 1)
    pooler = vision.MultiScaleRoIAlign(["a", "b"], 5, 2, canonical_scale=8, canonical_level=1)

    def pyramid(fine, coarse, rois):
        return pooler({"a": fine, "b": coarse}, list(rois[:, 1:].chunk(2)), [(20, 28)])

    return {
        "torchvision's roi_align": Operator(lambda *a: vision.roi_align(*a, 5), [data], [rois]),
        "torchvision's ps_roi_align": Operator(
            lambda *a: vision.ps_roi_align(*a, 5), [data], [rois]
        ),
        "torchvision's deform_conv2d": every["deform_conv"]._replace(function=vision.deform_conv2d),
        "torchvision's pooler": Operator(pyramid, every["pyramid"].variables, [rois]),
    }


def autograd(operator: Operator, device: str) -> bool:
    return operator.is_right(operator.results(operator.inputs(device)), device)


def deterministic(operator: Operator, device: str) -> bool:
    """Any kernel of torchvision's own would refuse, and any wait for the device is an error."""
    inputs = operator.inputs(device)
    torch.use_deterministic_algorithms(True)
    if device != "cpu":
        torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = operator.results(inputs), operator.results(inputs)
    finally:
        torch.use_deterministic_algorithms(False)
        if device != "cpu":
            torch.cuda.set_sync_debug_mode("default")
    return all(map(torch.equal, first, second)) and operator.is_right(first, device)


def fill_late(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Queues the copy behind a long wait, so that work on any other stream would come too soon."""
    torch.cuda._sleep(100_000_000)
    tensor.detach().copy_(values)


def blanked(tensor: torch.Tensor) -> torch.Tensor:
    """Zeroes the tensor, and returns what it held."""
    values = tensor.detach().clone()
    tensor.detach().zero_()
    torch.cuda.synchronize()
    return values


def side_stream(operator: Operator, device: str) -> bool:
    inputs = operator.inputs(device)
    values = blanked(inputs[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        fill_late(inputs[0], values)
        got = operator.results(inputs)
    torch.cuda.synchronize()
    return operator.is_right(got, device)


def graph(operator: Operator, device: str) -> bool:
    """The graph is captured on zeros, so only a replay can give the right results."""
    # The first call loads the kernels and cuBLAS, which a capture does not allow.
    operator.results(operator.inputs(device))
    inputs = operator.inputs(device)
    values = blanked(inputs[0])
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        got = operator.results(inputs)
    inputs[0].detach().copy_(values)
    captured.replay()
    torch.cuda.synchronize()
    return operator.is_right(got, device)


def compiled(backend: str, operator: Operator, device: str) -> bool:
    torch.compiler.reset()
    function = torch.compile(operator.function, fullgraph=True, backend=backend)
    got = operator._replace(function=function).results(operator.inputs(device))
    return operator.is_right(got, device)


def through_dlpack(data: torch.Tensor, rois: torch.Tensor) -> Tensors:
    pooled, grad = data.new_empty(len(rois), data.shape[1], 5, 5), torch.empty_like(data)
    roikit.roi_align(data.detach(), rois, 5, out=pooled)
    roikit.roi_align_backward(pooled, rois, tuple(data.shape), out=grad)
    return [pooled, grad]


def dlpack(roi_align: Operator, device: str) -> bool:
    return roi_align.is_right(through_dlpack(*roi_align.inputs(device)), device)


def dlpack_stream(roi_align: Operator, device: str) -> bool:
    """The producer works on one stream, and must make the call's wait for it."""
    data, rois = roi_align.inputs(device)
    values, consumer = blanked(data), torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream()), roikit.cuda_stream(consumer.cuda_stream):
        fill_late(data, values)
        got = through_dlpack(data, rois)
    consumer.synchronize()
    return roi_align.is_right(got, device)


def main(device: str) -> int:
    print(f"{roikit.__file__}: {roikit.info()}, PyTorch {torch.__version__}")
    every = operators()
    one = {"roi_align": every["roi_align"]}
    served = {**every, **(stand_ins(every) if has_torchvision() else {})}
    # Each check, its operators, and whether it needs a GPU. Inductor is slow, and so comes last.
    checks = [
        ("autograd", autograd, served, False),
        ("deterministic, with no wait", deterministic, served, False),
        ("DLPack", dlpack, one, False),
        ("DLPack on a stream", dlpack_stream, one, True),
        ("side stream", side_stream, served, True),
        ("CUDA graph", graph, served, True),
        ("torch.compile, aot_eager", partial(compiled, "aot_eager"), every, False),
        ("torch.compile, inductor", partial(compiled, "inductor"), one, True),
    ]
    good = True
    for title, check, chosen, needs_gpu in checks:
        if needs_gpu and device == "cpu":
            print(f"{title}: skipped without a GPU")
            continue
        for name, operator in chosen.items():
            right = attempt(f"{title}, {name}", partial(check, operator, device))
            print(f"{title}, {name}: {'ok' if right else 'WRONG'}")
            good &= right
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
