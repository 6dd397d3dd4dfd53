"""`roikit.torch.paste_masks`, and torchvision's pasting under `install`."""

import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.models import detection
from torchvision.models.detection import roi_heads, transform

import roikit.torch
from support_layer import library_calls
from support_paste import SIZE, detections, left_to_the_host, pasted_by_roikit
from test_whole_models import rcnn

ORIGINAL = roi_heads.paste_masks_in_image
MASKS, BOXES = detections()


@pytest.fixture
def paste():
    """torchvision's function under `install`, as its detectors find it."""
    roikit.torch.install()
    yield transform.paste_masks_in_image
    roikit.torch.uninstall()


def assert_same(got, expected, atol=1e-5):
    torch.testing.assert_close(got, expected, rtol=0, atol=atol, check_stride=True)


class Pasting(torch.nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, masks, boxes):
        options = {"rule": "detectron2", "threshold": self.threshold}
        return roikit.torch.paste_masks(masks, boxes, SIZE, **options)


@pytest.mark.parametrize("threshold", [None, 0.4])
@pytest.mark.parametrize("rule", ["torchvision", "detectron2", "mmdetection"])
def test_the_function_is_numpys(rule, threshold):
    options = {"rule": rule, "threshold": threshold, "padding": 2, "skip_empty": True}
    expected = torch.from_numpy(roikit.paste_masks(MASKS, BOXES, SIZE, **options))
    got = roikit.torch.paste_masks(MASKS.clone().requires_grad_(), BOXES, SIZE, **options)
    assert expected.any() and not got.requires_grad
    assert_same(got, expected, 0)
    out = torch.ones_like(got)
    assert_same(roikit.paste_masks(MASKS, BOXES, SIZE, **options, out=out), expected, 0)


@pytest.mark.parametrize("threshold", [None, 0.4])
def test_tracers_keep_the_operator_for_any_number_of_masks(threshold):
    module = Pasting(threshold)
    count = {0: torch.export.Dim("count")}
    graphs = [
        torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
        torch.export.export(module, (MASKS, BOXES), dynamic_shapes=(count, count)).module(),
        torch.fx.symbolic_trace(module),
    ]
    fewer = detections(7)
    for graph in graphs:
        assert_same(pasted_by_roikit(graph, *fewer), module(*fewer), 0)
    expected = module(MASKS, BOXES)
    fake = module(MASKS.to("meta"), BOXES.to("meta"))
    assert (fake.shape, fake.dtype) == (expected.shape, expected.dtype)
    batched = torch.vmap(module)(MASKS.view(4, 10, 14, 14), BOXES.view(4, 10, 4))
    assert torch.equal(batched.flatten(0, 1), expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_error_names_its_argument_before_a_vast_result_is_allocated(device):
    def call(masks=MASKS, boxes=BOXES, size=(1 << 20, 1 << 20), **options):
        roikit.torch.paste_masks(masks.to(device), boxes.to(device), size, **options)

    for error, words, options in [
        (ValueError, "masks: expected 3", {"masks": MASKS[:, None]}),
        (TypeError, "masks: has dtype uint8", {"masks": MASKS.byte()}),
        (TypeError, "masks: expected real", {"masks": MASKS.bool()}),
        (ValueError, "boxes: has 3 rows", {"boxes": BOXES[:3]}),
        (ValueError, "boxes: has shape", {"boxes": BOXES[:, :3]}),
        (ValueError, "image_size", {"size": (-1, 4)}),
        (ValueError, "rule", {"rule": "mmdet"}),
        (ValueError, "threshold", {"threshold": -0.5}),
        (ValueError, "padding", {"padding": -1}),
    ]:
        with pytest.raises(error, match=words):
            call(**options)


def test_a_large_result_that_takes_earlier_memory_keeps_nothing_of_it():
    def call(box):
        return roikit.torch.paste_masks(torch.ones(1, 1, 1), box, 6000, threshold=0.5, padding=0)

    assert call(torch.tensor([[0.0, 0, 5999, 5999]])).all()
    assert call(torch.tensor([[7.0, 7, 8, 9]])).count_nonzero() == 6
    roikit.torch.release_memory()


@pytest.mark.parametrize("padding", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torchvisions_results(paste, dtype, padding):
    # Masks that are not square, with a second channel that it ignores, and an inverted box.
    masks = torch.stack([MASKS, 1 - MASKS], 1)[:, :, :9].to(dtype)
    boxes = BOXES.to(dtype, copy=True)
    boxes[0] = torch.tensor([30, 10, 20, 40])
    got = pasted_by_roikit(paste, masks, boxes, torch.Size(SIZE), padding)
    assert_same(
        got, ORIGINAL(masks, boxes, SIZE, padding), 1e-5 if dtype == torch.float32 else 1e-12
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_corners_are_truncated_as_torchvision_rounds_them(paste, dtype):
    """These boxes grow to within a rounding of whole pixels."""
    ends = torch.randint(0, 400, (300, 2), generator=torch.Generator().manual_seed(0)).sort().values
    center, half = ends.double().mean(1), ends.diff()[:, 0].double() / 2 * 28 / 30
    boxes = torch.stack([center - half, 0 * half, center + half, 0 * half], 1).to(dtype)
    masks = torch.ones(300, 1, 28, 28)
    got = pasted_by_roikit(paste, masks, boxes, (1, 410))
    assert_same(got, ORIGINAL(masks, boxes, (1, 410)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_have_torchvisions_dtype(paste, dtype, autocast):
    masks = MASKS[:, None].to(dtype)
    with torch.autocast("cpu", dtype, autocast):
        got, theirs = pasted_by_roikit(paste, masks, BOXES, SIZE), ORIGINAL(masks, BOXES, SIZE)
    assert got.dtype == theirs.dtype
    assert_same(got.float(), ORIGINAL(masks.float(), BOXES, SIZE), torch.finfo(dtype).eps / 2)


def test_a_box_off_the_image_gives_zeros_where_torchvision_fails(paste):
    arguments = (MASKS[:1, None], torch.tensor([[-30.0, 5, -10, 25]]), SIZE)
    with pytest.raises(RuntimeError, match="size"):
        ORIGINAL(*arguments)
    assert not pasted_by_roikit(paste, *arguments).any()


def test_what_roikit_cannot_compute_stays_with_torchvision(paste):
    masks = MASKS[:, None]
    for arguments in [
        (masks[:0], BOXES[:0], SIZE),
        (masks, BOXES[:3], SIZE),
        (masks, BOXES.long(), SIZE),
        (masks, BOXES, SIZE, -1),
        ((masks * 255).byte(), BOXES, SIZE),
    ]:
        assert_same(left_to_the_host(paste, *arguments), ORIGINAL(*arguments), 0)
    with pytest.raises(IndexError):
        paste(masks, BOXES[:, :3], SIZE)


def test_derivatives_stay_torchvisions(paste):
    masks = MASKS[:4, None].clone().requires_grad_()
    grads = [torch.autograd.grad(f(masks, BOXES[:4], SIZE).sum(), masks) for f in (paste, ORIGINAL)]
    assert grads[0][0].any() and torch.equal(grads[0][0], grads[1][0])
    with torch.no_grad():
        expected = pasted_by_roikit(paste, masks, BOXES[:4], SIZE)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(masks.detach(), masks.detach())
        assert_same(forward_ad.unpack_dual(paste(dual, BOXES[:4], SIZE)).tangent, expected)


def test_tracers_see_torchvisions_code(paste):
    inputs = (MASKS[:2, None], BOXES[:2])
    expected = ORIGINAL(*inputs, SIZE)

    def graph(function):
        traced = make_fx(
            lambda masks, boxes: function(masks, boxes, SIZE), _error_on_data_dependent_ops=False
        )
        return traced(*inputs).code

    assert left_to_the_host(graph, paste) == graph(ORIGINAL)
    compiled = torch.compile(lambda *each: paste(*each, SIZE), backend="eager")
    assert_same(left_to_the_host(compiled, *inputs), expected)


# PyTorch 2.16 has no `script`. The suite also runs under 2.6.
if hasattr(torch.jit, "script"):

    def test_torchscript_compiles_torchvisions_code(paste):
        resizing = transform.GeneralizedRCNNTransform(8, 8, [0.0], [1.0]).eval()

        class Postprocessing(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.resizing = resizing

            def forward(self, masks: torch.Tensor, boxes: torch.Tensor):
                found = [{"masks": masks, "boxes": boxes}]
                return self.resizing.postprocess(found, [(60, 83)], [(60, 83)])[0]["masks"]

        got = left_to_the_host(torch.jit.script(Postprocessing()), MASKS[:, None], BOXES)
        assert_same(got, ORIGINAL(MASKS[:, None], BOXES, SIZE))


def test_a_mask_rcnn_pastes_on_roikit_until_uninstall():
    torch.manual_seed(0)
    model, images = rcnn(detection.MaskRCNN).eval(), [torch.rand(3, 70, 100).double()] * 2

    @torch.no_grad()
    def masks():
        with library_calls() as calls:
            return model(images)[1]["masks"], calls

    roikit.torch.install()
    try:
        got, calls = masks()
    finally:
        roikit.torch.uninstall()
    assert calls["paste_masks"] == 2
    assert roi_heads.paste_masks_in_image is transform.paste_masks_in_image is ORIGINAL
    expected, calls = masks()
    assert expected.any() and not calls
    assert_same(got, expected, 1e-9)


def test_torchvisions_function_pickles_under_both_its_names(paste):
    for module in (roi_heads, transform):
        assert pickle.loads(pickle.dumps(module.paste_masks_in_image)) is paste
