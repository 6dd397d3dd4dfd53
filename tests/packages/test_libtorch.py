"""The CMake target roikit::torch, from build/c installed, in programs without roikit's Python."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision.ops
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import roikit.torch
import support
import support_attention
from commands import ROOT, WARNINGS, run
from libtorch.run_calls import outcome
from support_torch_boxes import detections

PROJECT = ROOT / "tests/packages/libtorch"
TORCH = Path(torch.__file__).parent


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libtorch")
    prefix, build = folder / "prefix", folder / "build"
    run("cmake", "--install", ROOT / "build/c", "--prefix", folder / "installed")
    (folder / "installed").rename(prefix)
    paths = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DTORCH_FOLDER={TORCH}"]
    run("cmake", "-G", "Ninja", "-S", PROJECT, "-B", build, *paths, CXXFLAGS=" ".join(WARNINGS))
    run("cmake", "--build", build)
    return build


@pytest.fixture(autouse=True)
def installed():
    """The expected values are roikit's bits, which are not torchvision's."""
    roikit.torch.install()
    yield
    roikit.torch.uninstall()


class Pooler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pooler = torchvision.ops.MultiScaleRoIAlign(list("abcd"), (3, 2), 2)

    def forward(self, boxes, *maps):
        return self.pooler(dict(zip("abcd", maps)), [boxes], [(160, 192)])


@pytest.mark.parametrize("namespace", ["roikit", "torchvision"])
def test_a_program_runs_an_aotinductor_package_of_a_pooler(build, namespace, tmp_path):
    """The program links no torchvision, so any kernel that it finds is roikit's."""
    maps, rois = support.pyramid()
    maps = [torch.from_numpy(each[:1].copy()) for each in maps]
    boxes = torch.from_numpy(rois[:, 1:].copy())
    model = roikit.torch.convert(Pooler()) if namespace == "roikit" else Pooler()
    model(boxes, *maps)  # It infers its scales.
    # torchvision's pooler fixes the number of boxes, and roikit's does not.
    shapes = ({0: torch.export.Dim.AUTO}, (None,) * len(maps))
    program = torch.export.export(model, (boxes, *maps), dynamic_shapes=shapes)
    assert f"torch.ops.{namespace}." in program.graph_module.code
    package = torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(tmp_path / "pooler.pt2"),
        # A search for the CPU's vector instructions would take longer than the rest.
        inductor_configs={"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False},
    )
    inputs = [boxes[7 if namespace == "roikit" else 0 :].flip(0), *maps]
    torch.save(inputs, tmp_path / "inputs.pt")
    files = (package, tmp_path / "inputs.pt", tmp_path / "output.pt")
    run(build / "run_package", *files, LD_LIBRARY_PATH=TORCH / "lib")
    assert torch.equal(torch.load(tmp_path / "output.pt"), model(*inputs))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def leaf(tensor):
    return tensor.clone().requires_grad_()


DATA, ROIS = map(torch.from_numpy, support.inputs((2, 12, 7, 9), 24, 0.5))
ROTATED = torch.from_numpy(support.rotated(ROIS.numpy()))
IMAGE, BOXES, INDICES = map(torch.from_numpy, support.crops())
MAPS = [DATA, DATA[..., ::2, ::2]]
LEVELS = torch.arange(24) % 2
FLAT = torch.tensor([[0.5, 2, 2, 2, 9], [1, 1, 2, 9, 9]])
OFFSET, WEIGHT, BIAS, MASK = noise(2, 36, 4, 5), noise(4, 6, 2, 3), noise(4), noise(2, 18, 4, 5)
STEPS = ([2, 1], [1, 0], [1, 2])
CONVOLVED = (leaf(DATA), leaf(WEIGHT), leaf(OFFSET), leaf(MASK), leaf(BIAS), 2, 1, 1, 0, 1, 2)
ATTENDED = tuple(map(torch.from_numpy, support_attention.inputs()))

# Each case's operator and arguments.
CALLS = {
    "align": ("roikit::roi_align", (DATA.bfloat16(), ROIS, [3, 2], 0.5, 2, True, True, True)),
    "threads": (
        "roikit::roi_align",
        (noise(2, 256, 30, 30), ROIS.repeat(8, 1), [7, 7], 2.0, 2, False, False, False),
    ),
    "maximum": (
        "roikit::roi_align_general",
        (DATA, ROIS, [3, 2], 0.5, 2, False, False, "onnx_max", False, False),
    ),
    "rotated": ("roikit::roi_align_rotated", (DATA, ROTATED, [3, 2], 0.5, 0, True, False)),
    "pyramid": (
        "roikit::multi_scale_roi_align",
        (MAPS, ROIS, None, [3, 2], [0.5, 0.25], 2, True, 6.0, 2, True),
    ),
    "levels": (
        "roikit::multi_scale_roi_align",
        (MAPS, ROIS, LEVELS, [3, 2], [0.5, 0.25], 2, False, 224.0, 4, False),
    ),
    "crop": (
        "roikit::crop_and_resize",
        ((IMAGE * 9).char(), BOXES, INDICES, [3, 2], "nearest", 0.5, False),
    ),
    "deformable pooling": (
        "roikit::deform_psroi_pool",
        (DATA, ROIS, noise(24, 2, 3, 3), [4, 4], 0.5, 3, 2, 3, 2, 0.1, False),
    ),
    "convolution": ("roikit::deform_conv2d", (DATA, OFFSET, WEIGHT, None, MASK, *STEPS, True)),
    "attention": ("roikit::multi_scale_deformable_attention", ATTENDED),
    "roi_align": ("torchvision::roi_align", (leaf(DATA), ROIS, 0.5, 3, 2, -1, False)),
    "no boxes": ("torchvision::roi_align", (leaf(DATA), ROIS[:0], 0.5, 3, 2, -1, True)),
    "ps_roi_align": ("torchvision::ps_roi_align", (leaf(DATA), ROIS, 0.5, 3, 2, 2)),
    "modulated": ("torchvision::deform_conv2d", (*CONVOLVED, 2, 3, True)),
    "unmodulated": ("torchvision::deform_conv2d", (*CONVOLVED, 2, 3, False)),
}
CALLS["an index above -1"] = (
    "torchvision::roi_align",
    (leaf(DATA), FLAT * torch.tensor([-0.5, 1, 1, 1, 1]), 0.5, 3, 2, 2, False),
)


class Recorder(TorchDispatchMode):
    """Adds each call of a backward operator to the cases."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "roikit" and "backward" in op.name():
            plain = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
            CALLS[op.name()] = (op.name(), plain)
        return op(*args, **(kwargs or {}))


def as_leaf(tensor):
    return leaf(tensor) if tensor.is_floating_point() else tensor


CALLS["bilinear"] = (
    "roikit::crop_and_resize",
    (IMAGE, BOXES, INDICES, [3, 2], "bilinear", 0.5, False),
)
for name, args in list(CALLS.values()):
    if name.startswith("roikit::"):
        result = getattr(torch.ops.roikit, name[8:])(*tree_map_only(torch.Tensor, as_leaf, args))
        with Recorder():
            result.sum().backward()

# These have no gradient.
UPRIGHT, SCORES, CLASSES = detections()
TURNED = detections(rotated=True)[0]
SCORED = (SCORES, CLASSES, 0.3, 50)
CALLS |= {
    "torchvision's nms": ("torchvision::nms", (UPRIGHT, SCORES, 0.3)),
    "nms": ("roikit::nms", (UPRIGHT, *SCORED, 0.1, False, True)),
    "nms_rotated": ("roikit::nms_rotated", (TURNED, *SCORED, 0.1, True, False, True)),
    "soft_nms": ("roikit::soft_nms", (UPRIGHT, *SCORED, "gaussian", 0.5, 0.1, False)),
    "overlap": ("roikit::box_iou_rotated", (TURNED, TURNED[:9], False, True, False, False)),
}
CALLS["pasting"] = (
    "roikit::paste_masks",
    (DATA[:, 0], ROIS[:2, 1:], [14, 18], "mmdetection", 0.25, 1, True),
)

WITHOUT_SAMPLES = ("torchvision::ps_roi_align", (DATA, FLAT, 0.5, 3, 2, -1))
# By the start of the error's message.
REFUSED = {
    "rois: row 1 is on image -1": (
        "torchvision::roi_align",
        (DATA, FLAT * torch.tensor([-1, 1, 1, 1, 1]), 0.5, 3, 2, 2, False),
    ),
    "rois: row 1": ("torchvision::roi_align", (DATA, FLAT * 2, 0.5, 3, 2, 2, False)),
    "input: expected 4": ("torchvision::roi_align", (DATA[0], ROIS, 0.5, 3, 2, 2, False)),
    "groups: expected": ("torchvision::deform_conv2d", (*CONVOLVED, 0, 3, True)),
    "sampling_locations: expected 6": (
        "roikit::multi_scale_deformable_attention",
        (*ATTENDED[:2], ATTENDED[3], ATTENDED[3]),
    ),
    "inputs: has 2 maps, expected 1": (
        "roikit::multi_scale_roi_align",
        (MAPS, ROIS, None, [3, 2], [0.5], 2, True, 6.0, 2, True),
    ),
}


@pytest.fixture(scope="module")
def outcomes(build):
    torch.save({**CALLS, **REFUSED, "without samples": WITHOUT_SAMPLES}, build / "calls.pt")
    files = [build / name for name in ("libkernels.so", "calls.pt", "results.pt")]
    command = [sys.executable, PROJECT / "run_calls.py", *files]
    child = subprocess.run(command, capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    return torch.load(files[-1])


@pytest.mark.parametrize("case", CALLS)
def test_schemas_and_results_are_those_of_the_python_binding(outcomes, case):
    schema, expected = outcome(*CALLS[case])
    assert outcomes[case][0] == schema
    torch.testing.assert_close(outcomes[case][1], expected, rtol=0, atol=0, check_stride=True)


def test_every_operator_is_among_the_cases():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("roikit::")]
    assert set(names) <= {op for op, _ in CALLS.values()}


def test_a_box_without_samples_gives_nan_as_in_torchvision(outcomes):
    _, expected = outcome(*WITHOUT_SAMPLES)
    assert expected[0][0].isnan().all()
    torch.testing.assert_close(outcomes["without samples"][1], expected, equal_nan=True)


@pytest.mark.parametrize("message", REFUSED)
def test_an_error_names_the_argument(outcomes, message):
    assert outcomes[message][1].startswith(message)


SHARING = """
import sys, torch
def load():
    torch.ops.load_library(sys.argv[1])
if sys.argv[2] == "first":
    load()
import roikit.torch, torchvision
from support_layer import library_calls
if sys.argv[2] == "last":
    load()
data, rois = torch.ones(1, 1, 2, 2, requires_grad=True), torch.zeros(1, 5)
with library_calls() as calls:
    for ops in (roikit.torch, torchvision.ops):
        ops.roi_align(data, rois, 1).backward()
layers = {line.split()[-1] for line in open("/proc/self/maps") if "libroikit_torch" in line}
print(data.grad.sum().item(), *calls.values(), len(layers))
"""


@pytest.mark.parametrize("order", ["first", "last"])
def test_the_library_shares_a_process_with_the_python_package(build, order):
    program = f"import sys; sys.path.append({str(ROOT / 'tests/python/support')!r})\n{SHARING}"
    child = support.run_python("-c", program, build / "libkernels.so", order)
    assert (child.stdout, child.stderr) == ("2.0 2 2 1\n", "")


def test_the_layer_carries_no_second_core():
    (layer,) = Path(roikit.get_library()).parent.glob("libroikit_torch-*.so")
    imported = run("nm", "--dynamic", "--undefined-only", layer).split()
    assert {"roikit_roi_align", "roikit_deform_conv2d_backward"} <= set(imported)
    assert layer.stat().st_size < Path(roikit.get_library()).stat().st_size / 10
