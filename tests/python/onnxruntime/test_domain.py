"""The operators of the domain `roikit`, which give the bits of the NumPy functions."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import roikit
import support
import support_attention
from support_onnxruntime import node_model, on_roikit

DATA, ROIS = support.inputs((2, 12, 11, 13))
ROIS[1, 0] = -1  # Padding.
MAPS, PYRAMID_ROIS = support.pyramid()
PYRAMID = {f"map{index}": each for index, each in enumerate(MAPS)}
LEVELS = np.arange(len(PYRAMID_ROIS)) % len(MAPS)
IMAGE, BOXES, INDICES = support.crops()
OFFSET = np.random.default_rng(0).standard_normal((len(ROIS), 2, 3, 3)).astype(np.float32)
SIZE = {"pooled_size": (3, 2)}
SCALES = {**SIZE, "spatial_scales": support.PYRAMID_SCALES}
SAMPLING = {"sampling_ratio": 3, "aligned": True}


def pyramid(*arrays, **attributes):
    rois, *levels = arrays[len(MAPS) :]
    levels = levels[0] if levels else None
    return roikit.multi_scale_roi_align(arrays[: len(MAPS)], rois, levels=levels, **attributes)


def deform_pool(data, rois, offset=None, **attributes):
    return roikit.deform_psroi_pool(data, rois, offset, **attributes)


FUNCTIONS = {
    "RoiAlign": roikit.roi_align,
    "MultiScaleRoiAlign": pyramid,
    "RoiAlignRotated": roikit.roi_align_rotated,
    "CropAndResize": roikit.crop_and_resize,
    "DeformPsroiPool": deform_pool,
    "MultiScaleDeformableAttention": roikit.multi_scale_deformable_attention,
}
PLAIN = {"data": DATA, "rois": ROIS}
ROTATED = {"data": DATA, "rois": support.rotated(ROIS)}
CROPS = {"image": IMAGE, "boxes": BOXES, "box_indices": INDICES}
ATTENDED = dict(zip(support_attention.NAMES, support_attention.inputs()))
# Each operator with its defaults, and with none of them.
CASES = [
    ("RoiAlign", PLAIN, SIZE),
    ("RoiAlign", PLAIN, {**SIZE, **SAMPLING, "spatial_scale": 0.5, "position_sensitive": True}),
    ("RoiAlign", PLAIN, {**SIZE, "mode": "max"}),
    ("RoiAlign", PLAIN, {**SIZE, "mode": "onnx_max"}),
    ("MultiScaleRoiAlign", {**PYRAMID, "rois": PYRAMID_ROIS}, SCALES),
    ("MultiScaleRoiAlign", {**PYRAMID, "rois": PYRAMID_ROIS, "levels": LEVELS}, SCALES),
    (
        "MultiScaleRoiAlign",
        {**PYRAMID, "rois": PYRAMID_ROIS},
        {**SCALES, **SAMPLING, "canonical_scale": 40.0, "canonical_level": 3},
    ),
    ("RoiAlignRotated", ROTATED, SIZE),
    ("RoiAlignRotated", ROTATED, {**SIZE, **SAMPLING, "spatial_scale": 0.5}),
    ("CropAndResize", CROPS, {"crop_size": (3, 2)}),
    (
        "CropAndResize",
        CROPS,
        {"crop_size": (3, 2), "method": "nearest", "extrapolation_value": 2.0},
    ),
    ("MultiScaleDeformableAttention", ATTENDED, {}),
    ("DeformPsroiPool", PLAIN, SIZE),
    (
        "DeformPsroiPool",
        {**PLAIN, "offset": OFFSET},
        {
            "pooled_size": (4, 4),
            "spatial_scale": 0.5,
            "output_dim": 3,
            "group_size": 2,
            "part_size": 3,
            "sample_per_part": 2,
            "trans_std": 0.125,
        },
    ),
]


def check(op, feed, attributes):
    output = on_roikit(node_model(op, feed, domain="roikit", **attributes), feed)
    np.testing.assert_array_equal(output, FUNCTIONS[op](*feed.values(), **attributes), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(("op", "feed", "attributes"), CASES)
def test_values(op, feed, attributes, dtype):
    """Boxes, offsets and points keep their own type."""
    features = [name for name in feed if name in ("data", "image", "value", *PYRAMID)]
    check(op, {**feed, **{name: feed[name].astype(dtype) for name in features}}, attributes)


def test_an_integer_image_gives_float32():
    image = (np.abs(IMAGE) * 50).astype(np.uint8)
    check("CropAndResize", {**CROPS, "image": image}, {"crop_size": (3, 2)})


@pytest.mark.parametrize(
    ("op", "feed", "attributes", "message"),
    [
        ("RoiAlign", PLAIN, {}, "pooled_size: is missing"),
        ("RoiAlign", PLAIN, {"pooled_size": 3}, "pooled_size: is Int.*expected 2 integers"),
        ("RoiAlign", PLAIN, {**SIZE, "spatial_scale": 2}, "spatial_scale: .* expected a float"),
        ("RoiAlign", PLAIN, {**SIZE, "mode": "sum"}, 'mode: is "sum", expected one of'),
        ("RoiAlign", {**PLAIN, "data": DATA[0]}, SIZE, "data: has shape .* expected 4 dim"),
        ("RoiAlign", {**PLAIN, "rois": ROIS > 0}, SIZE, "rois: has ONNX's element type 9"),
        ("RoiAlign", {**PLAIN, "rois": ROIS + 5}, SIZE, "rois: row 0 names image"),
        ("MultiScaleRoiAlign", PLAIN, SCALES, "spatial_scales: has 4 entries for 2 inputs"),
        (
            "DeformPsroiPool",
            {**PLAIN, "offset": OFFSET},
            {"pooled_size": (3, 3)},
            "trans_std: is not set",
        ),
        (
            "MultiScaleDeformableAttention",
            {**ATTENDED, "spatial_shapes": np.ones((3, 2), np.int32)},
            {},
            "spatial_shapes: the levels add up to 3 pixels, expected the 56",
        ),
    ],
)
def test_errors_name_the_argument(op, feed, attributes, message):
    with pytest.raises(InvalidArgument, match=f"roikit: {message}"):
        on_roikit(node_model(op, feed, domain="roikit", **attributes), feed)
