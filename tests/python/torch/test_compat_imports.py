"""What `roikit.compat.install` makes of each import, and what it leaves to a project."""

import re
import subprocess
import sysconfig
from unittest import mock

import pytest
import torchvision

import roikit.torch
from roikit.compat import _torchvision
from support import run_python

# The files of a project. Its copies of DCNv2 and RoIAlign.pytorch have the imports and the calls
# of each edition.
OLD_FUNCTIONS = """
import torch
from ._ext import dcn_v2 as _backend

class DCNv2Function(torch.autograd.Function):
    def __init__(self, stride, padding, dilation=1, deformable_groups=1): ...
"""
LAYER = """
def layer(*tensors, gain):
    return gain * DCNv2Function(1, 1)(*tensors)
"""
CROP = """
import torch
{}

class CropAndResizeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, image, boxes, indices, height, width, value):
        crops = torch.zeros_like(image)
        kernels.forward(image, boxes, indices, value, height, width, crops)
        ctx.saved = (boxes, indices, image.shape)
        return crops

    @staticmethod
    def backward(ctx, grad):
        boxes, indices, shape = ctx.saved
        by_image = torch.zeros_like(grad).resize_(shape)
        kernels.backward(grad, boxes, indices, by_image)
        return by_image, *[None] * 5
"""
OLD_CROP = """
from torch.autograd import Function
{}
OWN = True

class CropAndResizeFunction(Function):

    def __init__(self, crop_height, crop_width, extrapolation_value=0): ...
"""
PROJECT = {
    "centernet/dcn_v2_func.py": OLD_FUNCTIONS,
    "centernet/dcn_v2.py": f"from .dcn_v2_func import DCNv2Function, DCNv2PoolingFunction{LAYER}",
    "centernet/_ext/__init__.py": "from torch.utils.ffi import _wrap_function",
    "merged/dcn_v2.py": OLD_FUNCTIONS + LAYER,
    "later/dcn_v2.py": "import _ext as _backend",
    "relative/dcn_v2.py": "from . import _ext as _backend",
    "by_name/dcn_v2.py": "from _ext import dcn_v2_forward",
    "unrelated/__init__.py": "",
    "nested/crop_and_resize.py": CROP.format("import roi_align.crop_and_resize_cpu as kernels"),
    "beside/crop_and_resize.py": CROP.format("from . import crop_and_resize_gpu as kernels"),
    "ffi/crop_and_resize.py": OLD_CROP.format("from ._ext import crop_and_resize as _backend"),
    "old/crop_and_resize.py": OLD_CROP.format("import old.crop_and_resize_cpu"),
}


def run_in(folder, files, script):
    for name, text in {**files, "script.py": script}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    result = run_python("-m", "roikit.compat", folder / "script.py")
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


def test_a_projects_copies_keep_their_python_and_get_roikits_kernels(tmp_path):
    script = """
import importlib.util, sys, torch
import roikit.compat.dcn_v2, roikit.torch
import by_name.dcn_v2, centernet.dcn_v2, later.dcn_v2, merged.dcn_v2, relative.dcn_v2
import beside.crop_and_resize, ffi.crop_and_resize, nested.crop_and_resize, old.crop_and_resize
import dcn_v2

assert dcn_v2 is roikit.compat.dcn_v2
assert later.dcn_v2._backend is relative.dcn_v2._backend is roikit.compat._ext
assert by_name.dcn_v2.dcn_v2_forward is roikit.compat._ext.dcn_v2_forward
assert importlib.util.find_spec("unrelated._ext") is None

shapes = [(2, 4, 6, 6), (2, 18, 6, 6), (2, 9, 6, 6), (3, 4, 3, 3), (3,)]
image, *_ = tensors = [torch.rand(shape, requires_grad=True) for shape in shapes]
for project in (centernet, merged):
    expected = 2 * dcn_v2.dcn_v2_conv(*tensors, 1, 1, 1, 1)
    assert torch.equal(project.dcn_v2.layer(*tensors, gain=2), expected)
pooling = (image, torch.tensor([[1.0, 1, 1, 4, 5]]), image.new())
expected = dcn_v2.dcn_v2_pooling(*pooling, 1.0, 2, 4, True)
assert torch.equal(centernet.dcn_v2.DCNv2PoolingFunction(1.0, 2, 4, True)(*pooling), expected)

def with_gradient(crops):
    return crops, *torch.autograd.grad(crops.square().sum(), image)

crop = (image, torch.tensor([[0.1, 0.2, 1.3, 0.9]]), torch.tensor([1], dtype=torch.int32))
expected = with_gradient(roikit.torch.crop_and_resize(*crop, (3, 2), extrapolation_value=7))
for project in (beside, nested):
    got = project.crop_and_resize.CropAndResizeFunction.apply(*crop, 3, 2, 7)
    assert type(got.grad_fn).__name__ == "CropAndResizeFunctionBackward"
    torch.testing.assert_close(with_gradient(got), expected)
for project in (ffi, old):
    assert project.crop_and_resize.OWN
    got = project.crop_and_resize.CropAndResizeFunction(3, 2, 7)(*crop)
    torch.testing.assert_close(with_gradient(got), expected)
"""
    run_in(tmp_path, PROJECT, script)


# Each has the imports and the names of its namesake.
HOSTS = {
    "groundingdino/models/GroundingDINO/ms_deform_attn.py": """
from groundingdino import _C
from roikit.torch._attention import by_grid_sample

def multi_scale_deformable_attn_pytorch(
    value, value_spatial_shapes, sampling_locations, attention_weights
):
    return by_grid_sample(value, value_spatial_shapes, sampling_locations, attention_weights)
""",
    "DCNv4/functions/flash_deform_attn_func.py": """
import torch
from DCNv4 import ext
torch.cuda.get_device_properties(0).major
""",
    "basicsr/ops/dcn/deform_conv.py": """
from . import deform_conv_ext
deform_conv = modulated_deform_conv = lambda *arguments: "the original's"
""",
    # setuptools no longer has it.
    "pkg_resources.py": """
working_set = set()
def Distribution(location, project_name, version):
    return project_name, version
""",
}


def test_grounding_dino_internimage_dcn_v4_and_basicsr_need_nothing_compiled(tmp_path):
    script = """
import torch
look_up = torch.cuda.get_device_properties
import DCNv3, pkg_resources
from basicsr.ops.dcn import deform_conv as basicsr
from DCNv4.functions.flash_deform_attn_func import ext
from groundingdino.models.GroundingDINO import ms_deform_attn as dino

assert torch.cuda.get_device_properties is look_up
assert pkg_resources.working_set == {("DCNv3", "1.1")}

# Each samples a row of 2 and 6 a quarter of the way along, with a weight of 3.
row, weight, xy = torch.tensor([2.0, 6]), torch.tensor([3.0]), torch.tensor([0.25, 0])
levels = (row.view(1, 2, 1, 1), torch.tensor([[1, 2]]))
points = (torch.tensor([0.375, 0.5]).view(1, 1, 1, 1, 1, 2), weight.view(1, 1, 1, 1, 1))
window = (1, 1, 2, 2, 0, 0, 1, 1, 1, 1, 1.0, 64)
input, offset, mask = row.view(1, 1, 1, 2), xy.flip(0).view(1, 2, 1, 1), weight.view(1, 1, 1, 1)
one, output, none = torch.ones_like(mask), torch.zeros_like(mask), torch.empty(0)
with torch.profiler.profile() as profile:
    results = [dino.multi_scale_deformable_attn_pytorch(*levels, *points)]
assert "roikit::multi_scale_deformable_attention" in {event.name for event in profile.events()}
results += [
    dino._C.ms_deform_attn_forward(*levels, torch.tensor([0]), *points, 64),
    DCNv3.dcnv3_forward(input.mT, xy.view(1, 1, 1, 2), mask, *window),
    ext.dcnv4_forward(input.mT, torch.cat([xy, weight]).view(1, 1, 1, 3), *window, 0, 8, 64, False),
    basicsr.deform_conv(input, offset, mask, 2),
    basicsr.modulated_deform_conv(input, offset, mask, one, None, 2),
    output,
]
basicsr.deform_conv_ext.modulated_deform_conv_forward(
    input, one, none, none, offset, mask, output, none, *window[:10], False
)
torch.testing.assert_close([each.item() for each in results], [9.0] * 7, rtol=1e-5, atol=0)
assert basicsr.deform_conv(input.to("meta")) == "the original's"
"""
    run_in(tmp_path, HOSTS, script)


def test_a_projects_own_modules_of_the_same_names_stay_its_own(tmp_path):
    files = {name: "OWN = True" for name in ("roi_align.py", "_ext.py", "dcn_v2.py", "mobula.py")}
    script = "import _ext, dcn_v2, mobula, roi_align\n"
    run_in(
        tmp_path, files, script + "assert _ext.OWN and dcn_v2.OWN and roi_align.OWN and mobula.OWN"
    )


@pytest.mark.parametrize("name", ["DCNv3", "MultiScaleDeformableAttention"])
@pytest.mark.parametrize(
    ("files", "module"),
    [
        ({"{}.py": "import sys; OWN = sys.modules[__name__]"}, "{}"),
        ({"{}/__init__.py": "from .layers import OWN", "{}/layers.py": "OWN = True"}, "{}"),
        ({"{}/layers.py": "OWN = True"}, "{}.layers"),
    ],
)
def test_python_that_is_named_like_an_extension_stays_its_own(name, files, module, tmp_path):
    files = {path.format(name): text for path, text in files.items()}
    run_in(tmp_path, files, f"from {module.format(name)} import OWN")


def test_a_compiled_ext_is_replaced_only_if_it_is_dcn_v2s(tmp_path):
    for package, function in {"first": "dcn_v2_forward", "second": "solve"}.items():
        (tmp_path / package).mkdir()
        source = f"""#include <Python.h>
            static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "_ext", "Has {function}."}};
            PyMODINIT_FUNC PyInit__ext(void) {{ return PyModule_Create(&module); }}"""
        command = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-xc", "-"]
        subprocess.run(
            [*command, "-o", tmp_path / package / "_ext.so"], input=source.encode(), check=True
        )
    script = """
import importlib.util, second._ext
assert second._ext.__doc__ == "Has solve."
assert importlib.util.find_spec("first._ext").loader.target == "_ext"
"""
    run_in(tmp_path, {}, script)


@pytest.mark.parametrize(
    "program",
    [
        "install(); assert 'torch' not in sys.modules; import torchvision",
        "install(); import roikit.torch, torchvision",
        "import torchvision; install()",
    ],
)
def test_torchvision_is_served_once_it_is_imported(program):
    result = run_python(
        "-c",
        f"import sys; from roikit.compat import install; {program}; import torch\n"
        # roikit refuses this box. torchvision's kernel would read the image beyond the slice.
        "data = torch.ones(2, 1, 4, 4)[:1]\n"
        "torchvision.ops.roi_align(data, torch.tensor([[1.0, 0, 0, 3, 3]]), 1)",
    )
    assert re.search(r"^RuntimeError: .*row 0", result.stderr, re.MULTILINE), result.stderr
    assert "Warning" not in result.stderr


def test_a_programs_own_choice_of_devices_holds():
    roikit.torch.install(cuda=False)
    try:
        with mock.patch("roikit.torch._install.install") as install:
            _torchvision.serve(torchvision)
    finally:
        roikit.torch.uninstall()
    assert not install.called
