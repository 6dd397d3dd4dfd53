"""What holds for every operator and module of `roikit.torch` and `roikit.compat`."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torchvision.ops
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

import roikit.torch as ops
from roikit.compat import _ext, dcn_v2, roi_align
from test_graphs import check_onnx, fresh_compiler  # noqa: F401
from torch_support import OneMap, assert_all_close, assert_all_equal


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


DATA, WEIGHT = noise(2, 4, 5, 6), noise(3, 4, 2, 2)
ROIS = torch.tensor([[0, 1, 0, 4, 3], [1, 0, 1, 5, 5], [1, 2, 2, 3, 4.0]])
TURNED = torch.cat([ROIS, 20 * ROIS[:, 1:2]], 1)
BOXES, INDICES = ROIS[:, 1:] / 5.3, ROIS[:, 0].int()


def pyramid(data, rois, size):
    maps = [data, 2 * data[:, :, 1:, 1:]]
    return ops.multi_scale_roi_align(
        maps, rois, size, [1, 0.5], canonical_scale=3, canonical_level=1
    )


# The operators whose rows of boxes begin with an image: (boxes, function of data, boxes and size).
POOLINGS = {
    "roi_align": (ROIS, ops.roi_align),
    "maximum": (ROIS, partial(ops.roi_align, mode="max")),
    "rotated": (TURNED, ops.roi_align_rotated),
    "pyramid": (ROIS, pyramid),
    "deformable": (ROIS, lambda data, rois, size: ops.deform_psroi_pool(data, rois, None, size)),
}
each_pooling = pytest.mark.parametrize(("rois", "pool"), POOLINGS.values(), ids=POOLINGS)


def both_ways(function, data, *args):
    data = data.clone().requires_grad_()
    result = function(data, *args)
    return [result.detach(), *torch.autograd.grad(result.square().sum(), data)]


@each_pooling
def test_an_image_index_is_truncated_toward_zero(rois, pool):
    moved = rois.clone()
    moved[:, 0] += torch.tensor([-5e-5, 0.5, 0.9])
    assert_all_equal(both_ways(pool, DATA, moved, 2), both_ways(pool, DATA, rois, 2))


@pytest.mark.parametrize("name", ["roi_align", "ps_roi_align"])
def test_fractional_image_indices_mean_what_they_do_in_torchvision(name):
    rois = ROIS + torch.tensor([0.9, 0, 0, 0, 0])
    got, expected = (
        both_ways(getattr(each, name), DATA, rois, 2) for each in (ops, torchvision.ops)
    )
    assert_all_close(got, expected)


@each_pooling
def test_a_tangent_on_the_gradient_is_refused(rois, pool):
    data = DATA.clone().requires_grad_()
    result = pool(data, rois, 2)
    ones = torch.ones_like(result)
    refused = pytest.raises(NotImplementedError, match="grad_output: forward-mode")
    with forward_ad.dual_level(), refused:
        torch.autograd.grad(result, data, forward_ad.make_dual(ones, ones))


def test_batched_gradients_work_beside_forward_mode():
    data = DATA.clone().requires_grad_()
    result = ops.roi_align(data, ROIS, 2)
    gradient = partial(torch.autograd.grad, result, data, retain_graph=True)
    batch = noise(3, *result.shape)
    expected = torch.stack([gradient(each)[0] for each in batch])
    with forward_ad.dual_level():
        assert_all_equal(gradient(batch, is_grads_batched=True)[0], expected)
        assert_all_equal(torch.vmap(gradient)(batch)[0], expected)


def test_onnx_truncates_an_image_index_too(tmp_path):
    class Both(torch.nn.Module):
        def forward(self, data, rois):
            return ops.roi_align(data, rois, 2) + pyramid(data, rois, 2)

    rois = ROIS.clone()
    rois[:, 0] = torch.tensor([-0.5, 1.9, -1])
    check_onnx(Both(), (DATA, rois), [], tmp_path / "model.onnx")


@each_pooling
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_integer_boxes_are_their_floats(rois, pool, dtype):
    assert_all_equal(both_ways(pool, DATA, rois.to(dtype), 2), both_ways(pool, DATA, rois, 2))


@pytest.mark.parametrize("rois", [ROIS.long(), ROIS + torch.tensor([0.5, 0, 0, 0, 0])])
def test_the_boxes_of_dcn_v2s_compiled_functions(rois):
    def run(rois):
        unused, settings = DATA.new(), (1, 1.0, 4, 1, 2, 2, 2, 0.0)
        result, counts = _ext.dcn_v2_psroi_pooling_forward(DATA, rois, unused, *settings)
        grads = _ext.dcn_v2_psroi_pooling_backward(result, DATA, rois, unused, counts, *settings)
        return [result, grads[0]]

    assert_all_equal(run(rois), run(ROIS))


@each_pooling
def test_an_empty_vector_is_no_boxes(rois, pool):
    for empty in (torch.tensor([]), [torch.tensor([])] * 2):
        assert_all_equal(both_ways(pool, DATA, empty, 2), both_ways(pool, DATA, rois[:0], 2))


def test_crops_take_integer_boxes_and_empty_vectors():
    whole, empty = torch.tensor([[0, 0, 1, 1]] * 3), torch.tensor([])
    for crop in (ops.CropAndResize(2), roi_align.CropAndResize(2, 2), roi_align.RoIAlign(2, 2)):
        assert_all_equal(crop(DATA, whole, INDICES), crop(DATA, whole.float(), INDICES))
        assert crop(DATA, empty, empty).shape == (0, 4, 2, 2)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint16, torch.int32, torch.int64], ids=str)
def test_a_crop_of_integers_is_that_of_their_floats(dtype):
    def crop(boxes, image):
        return ops.crop_and_resize(image, boxes, INDICES, 3)

    image = (DATA * 1000).abs().long().to(dtype)
    assert_all_close(both_ways(crop, BOXES, image), both_ways(crop, BOXES, image.float()))


def convolve(data, size):
    """Padded by `size`."""
    offset = data.new_full(
        (2, 8, data.shape[2] + 2 * size[0] - 1, data.shape[3] + 2 * size[1] - 1), 0.3
    )
    return ops.deform_conv2d(data, offset, WEIGHT, padding=size)


def pool_parts(data, size):
    offset = data.new_full((3, 2, size[0], size[0]), 0.3)
    return ops.deform_psroi_pool(data, ROIS, offset, size, part_size=size[0], trans_std=0.1)


# Functions of the data and a pair of sizes.
SIZED = {
    **{
        name: lambda data, size, rois=rois, pool=pool: pool(data, rois, size)
        for name, (rois, pool) in POOLINGS.items()
    },
    "one_integer": lambda data, size: ops.roi_align(data, ROIS, size[0]),
    "position_sensitive": lambda data, size: ops.ps_roi_align(
        data.repeat(1, size[0] * size[1], 1, 1), ROIS, size
    ),
    "crop": lambda data, size: ops.crop_and_resize(data, BOXES, INDICES, size),
    "parts": pool_parts,
    "convolution": convolve,
}
each_sized = pytest.mark.parametrize("function", SIZED.values(), ids=SIZED)
MAPS = [noise(2, 4, *size) for size in [(10, 14), (12, 17), (15, 9)]]


class Halving(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, data):
        return self.function(data, (data.shape[2] // 2, data.shape[3] // 2))


@each_sized
def test_one_compiled_graph_takes_every_size(function):
    module, counter = Halving(function), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, fullgraph=True, backend=counter, dynamic=True)
    graphs = []
    for data in MAPS:
        assert_all_equal(both_ways(compiled, data), both_ways(module, data))
        graphs.append(counter.frame_count)
    assert 0 < graphs[0] == graphs[-1]


@each_sized
def test_one_exported_program_takes_every_size(function):
    module, file = Halving(function), io.BytesIO()
    sides = dict.fromkeys([2, 3], torch.export.Dim.DYNAMIC)
    torch.export.save(torch.export.export(module, (MAPS[0],), dynamic_shapes=[sides]), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for data in MAPS:
        assert_all_equal(loaded(data), module(data))


@each_sized
def test_a_vectorized_jacobian(function):
    run = partial(function, size=(2, 1))
    assert_all_equal(jacobian(run, DATA, vectorize=True), jacobian(run, DATA))


def test_a_vectorized_jacobian_by_every_input_of_a_convolution_is_torchvisions():
    tensors = (DATA, noise(2, 8, 4, 5), WEIGHT, noise(3), noise(2, 4, 4, 5))

    def of(package):
        def run(*tensors):
            return package.deform_conv2d(*tensors[:4], mask=tensors[4])

        return jacobian(run, tensors, vectorize=True)

    assert_all_close(of(ops), of(torchvision.ops))


def test_a_vectorized_hessian_through_a_pyramid():
    def loss(data):
        return pyramid(data, ROIS, 2).square().sum()

    assert_all_close([hessian(loss, DATA, vectorize=True)], [hessian(loss, DATA)])


@each_sized
def test_vmap_in_both_directions(function):
    run, batch = partial(function, size=(2, 1)), noise(*DATA.shape, 3)
    results = torch.vmap(run, in_dims=4)(batch)
    assert_all_equal(list(results), [run(each) for each in batch.unbind(4)])
    data = DATA.clone().requires_grad_()
    pull_back = partial(torch.autograd.grad, run(data), data, retain_graph=True)
    assert_all_equal(list(torch.vmap(pull_back)(results)[0]), [pull_back(g)[0] for g in results])


LAST = {"memory_format": torch.channels_last}
OFFSET, MASK = noise(2, 8, 4, 5), noise(2, 4, 4, 5)
PYRAMID = ({"a": DATA}, [ROIS[:, 1:]], [(5, 6)])
MODULES = [
    (ops.RoIAlign(3, 1.0, 2), (DATA, ROIS)),
    (ops.RoIAlign(3, 1.0, 2, mode="max", **LAST), (DATA, ROIS)),
    (ops.PSRoIAlign(2, 1.0, 2, memory_format=torch.preserve_format), (DATA, ROIS)),
    (ops.RoIAlignRotated(2, 1.0, 2, **LAST), (DATA, TURNED)),
    (ops.MultiScaleRoIAlign(["a"], 2, 2, **LAST), PYRAMID),
    (ops.CropAndResize(2, **LAST), (DATA, BOXES, INDICES)),
    (ops.DeformConv2d(4, 3, 2, **LAST), (DATA, OFFSET)),
    (ops.DeformPSRoIPool(2, 1.0, **LAST), (DATA, ROIS)),
    (ops.convert(torchvision.ops.MultiScaleRoIAlign(["a"], 2, 2)), PYRAMID),
    (ops.convert(torchvision.ops.DeformConv2d(4, 3, 2)), (DATA, OFFSET)),
    (torch.fx.symbolic_trace(OneMap(ops.RoIAlign(3, 1.0, 2, **LAST))), (ROIS, DATA)),
    (dcn_v2.DCN(4, 3, 2, 1, 0), (DATA,)),
    (dcn_v2.DCNv2(4, 3, 2, 1, 0), (DATA, OFFSET, MASK)),
    (dcn_v2.DCNPooling(1.0, 2, 4, False, deform_fc_dim=3), (DATA, ROIS)),
    (dcn_v2.DCNv2Pooling(1.0, 2, 4, True), (DATA, ROIS, None)),
    (roi_align.RoIAlign(2, 2), (DATA, ROIS[:, 1:], INDICES)),
    (roi_align.CropAndResize(2, 2), (DATA, BOXES, INDICES)),
]


@pytest.mark.parametrize(("module", "args"), MODULES, ids=[type(m).__name__ for m, _ in MODULES])
def test_a_module_is_saved_pickled_and_copied(module, args):
    file = io.BytesIO()
    torch.save(module, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (loaded, pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        torch.testing.assert_close(other(*args), module(*args), rtol=0, atol=0, check_stride=True)


def test_a_saved_module_loads_with_weights_only():
    file = io.BytesIO()
    torch.save(ops.RoIAlign(3, 1.0, 2, **LAST), file)
    with torch.serialization.safe_globals([ops.RoIAlign]):
        assert torch.load(io.BytesIO(file.getvalue())).memory_format == torch.channels_last


# With this many boxes, the largest bins would need more memory than can be addressed.
MANY, LARGEST = 1 << 20, 1 << 14


def many(rows):
    return rows[:1].expand(MANY, *rows.shape[1:])


@each_pooling
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.complex64], ids=str)
def test_data_of_a_wrong_dtype_is_named(rois, pool, dtype, device):
    data = DATA.to(device, dtype)
    for boxes, size in [(rois, 2), (many(rois), LARGEST)]:
        with pytest.raises(TypeError, match=r"^(input|data)"):
            pool(data, boxes.to(device), size)


def huge_convolution(**tensors):
    offset = torch.zeros(1).expand(2, 8, 4 + 2 * MANY, 5 + 2 * MANY)
    return ops.deform_conv2d(DATA, offset, WEIGHT, padding=MANY, **tensors)


def deformable(data, offset, **options):
    return ops.deform_psroi_pool(data, many(ROIS), offset, LARGEST, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.roi_align(DATA, [ROIS[:, 1:] > 0], 2), TypeError, r"^boxes\[0\]"),
        (lambda: ops.roi_align(DATA, ROIS, 2, torch.ones(2)), TypeError, "^spatial_scale"),
        (lambda: ops.ps_roi_align(DATA, many(ROIS), 3), ValueError, "^data: has 4 channels"),
        (lambda: ops.crop_and_resize(DATA > 0, BOXES, INDICES, 2), TypeError, "^image"),
        (lambda: ops.crop_and_resize(DATA, many(BOXES), INDICES, LARGEST), ValueError, "^box_ind"),
        (lambda: ops.deform_conv2d(DATA > 0, OFFSET, WEIGHT), TypeError, "^(input|data)"),
        (
            lambda: ops.deform_conv2d(DATA, torch.zeros(1).expand(2, 8, MANY, MANY), WEIGHT),
            ValueError,
            "^offset",
        ),
        (lambda: huge_convolution(bias=torch.zeros(2)), ValueError, "^bias"),
        (lambda: huge_convolution(mask=MASK), ValueError, "^mask"),
        (lambda: deformable(DATA, OFFSET, trans_std=1), ValueError, "^offset"),
        (lambda: deformable(DATA, None, output_dim=3), ValueError, "^data: .*output_dim"),
        (lambda: deformable(DATA[:, :3], None, group_size=2), ValueError, "^data: .*group_size"),
        (
            lambda: ops.multi_scale_roi_align([DATA, DATA > 0], ROIS, 2, [1, 0.5]),
            TypeError,
            r"^inputs\[1\]",
        ),
        (
            lambda: ops.multi_scale_roi_align([DATA], many(ROIS), LARGEST, [1], levels=INDICES),
            ValueError,
            "^levels",
        ),
    ],
)
def test_a_wrong_argument_is_named_before_a_result_is_allocated(call, error, words):
    with pytest.raises(error, match=words):
        call()


def wide_convolution(data):
    return ops.deform_conv2d(
        data, torch.full((2, 8, 63, 63), 0.3), torch.full((32, 128, 2, 2), 0.7)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda data: ops.roi_align(data, ROIS.repeat(60, 1), 7, 9.7),
        lambda data: ops.crop_and_resize(data, BOXES.repeat(60, 1), INDICES.repeat(60), 14),
        wide_convolution,
    ],
)
def test_every_thread_flushes_denormals_as_the_caller_does(function):
    data, threads = noise(2, 128, 64, 64) * 1e-37, torch.get_num_threads()

    def run(count, flush):
        torch.set_num_threads(count)
        assert torch.set_flush_denormal(flush)
        return function(data).view(torch.int32)  # A comparison of floats would flush them too.

    try:
        kept = run(2, False)  # The second thread now exists, in the default mode.
        flushed = run(1, True)
        for _ in range(10):
            assert torch.equal(run(2, True), flushed)
        assert torch.equal(run(2, False), kept)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
    assert not torch.equal(kept, flushed)
