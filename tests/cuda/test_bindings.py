"""The GPU paths of the Python package and MXNet, on device 1 of the stand-in."""

import ctypes as c
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import roikit


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


CUDA, DEVICE = 2, 1
DATA = noise(2, 8, 9, 11)
ROIS = np.array([[1, 0.5, 1, 7, 8], [0, -2, 3, 6, 12]], np.float32)
POOLED = roikit.roi_align(DATA, ROIS, 3)
GRAD = roikit.roi_align_backward(POOLED, ROIS, DATA.shape)
CONV = {
    "data": DATA,
    "offset": noise(2, 4, 9, 10),
    "weight": noise(3, 8, 1, 2),
    "mask": noise(2, 2, 9, 10),
}
CONVOLVED = roikit.deform_conv2d(**CONV)
CONV_GRADS = roikit.deform_conv2d_backward(CONVOLVED, **CONV)

capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)


class OnGpu:
    """A DLPack producer. The stand-in's memory is the host's, so `values` can look into it."""

    def __init__(self, values, ordinal=DEVICE):
        self.values, self.ordinal, self.streams = values.copy(), ordinal, []

    def __dlpack_device__(self):
        return CUDA, self.ordinal

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        capsule = self.values.__dlpack__()
        device = capsule_pointer(capsule, b"dltensor") + c.sizeof(c.c_void_p)
        (c.c_int32 * 2).from_address(device)[:] = self.__dlpack_device__()
        return capsule


def blank(like):
    return OnGpu(np.full_like(like, np.nan))


def launches(driver):
    count = c.c_int()
    assert driver.stand_in_count_launches(c.byref(count)) == 0
    return count.value


def assert_all_arrive(driver, stream, arrays, all_wanted):
    """The call has not waited, and its work is on `stream`."""
    assert all(np.isnan(array.values).all() for array in arrays)
    assert driver.cuStreamSynchronize(stream) == 0
    for array, wanted in zip(arrays, all_wanted):
        np.testing.assert_allclose(array.values, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


def assert_arrives(driver, stream, array, wanted):
    assert_all_arrive(driver, stream, [array], [wanted])


@pytest.fixture
def stream(driver, context):
    """One that does not wait for the default stream."""
    handle = c.c_void_p()
    assert driver.cuStreamCreate(c.byref(handle), 1) == 0
    return handle


def test_dlpack_arrays_use_the_stream_that_their_producer_is_told(driver, context):
    data, rois, pooled, grad = OnGpu(DATA), OnGpu(ROIS), blank(POOLED), blank(DATA)
    assert roikit.roi_align(data, rois, 3, out=pooled) is pooled
    assert data.streams == rois.streams == pooled.streams == [1]
    assert_arrives(driver, c.c_void_p(1), pooled, POOLED)
    roikit.roi_align_backward(pooled, rois, DATA.shape, out=grad)
    assert_arrives(driver, c.c_void_p(1), grad, GRAD)
    assert roikit.info()["gpu"].startswith("available: 2 device")


def test_dlpack_arrays_use_the_stream_of_the_enclosing_block(driver, stream):
    data, rois, pooled = OnGpu(DATA), OnGpu(ROIS), blank(POOLED)
    with roikit.cuda_stream(stream.value):
        roikit.roi_align(data, rois, 3, out=pooled)
    assert data.streams == rois.streams == pooled.streams == [stream.value]
    assert_arrives(driver, stream, pooled, POOLED)


def test_deformable_pooling_takes_one_launch_for_all_classes(driver, context):
    arrays, settings = (DATA, ROIS, noise(2, 8, 3, 3)), {"sample_per_part": 2, "trans_std": 0.1}
    pooled = roikit.deform_psroi_pool(*arrays, 3, **settings)
    wanted = roikit.deform_psroi_pool_backward(pooled, *arrays, **settings)
    inputs, out = list(map(OnGpu, arrays)), blank(pooled)
    grads = {name: blank(grad) for name, grad in wanted.items()}
    before = launches(driver)
    roikit.deform_psroi_pool(*inputs, 3, **settings, out=out)
    assert launches(driver) == before + 1
    roikit.deform_psroi_pool_backward(out, *inputs, **settings, out=grads)
    assert launches(driver) == before + 1 + len(grads) == before + 3
    assert_all_arrive(driver, c.c_void_p(1), [out, *grads.values()], [pooled, *wanted.values()])


ATTENTION = {
    "value": noise(2, 16, 2, 8),
    "spatial_shapes": np.array([[3, 4], [2, 2]]),
    "sampling_locations": noise(2, 5, 2, 2, 3, 2) / 3 + 0.5,
    "attention_weights": noise(2, 5, 2, 2, 3),
}


@pytest.mark.parametrize("place", [OnGpu, np.array, np.ndarray.tolist])
def test_dlpack_attention_takes_its_shapes_from_either_device(driver, stream, place):
    attended = roikit.multi_scale_deformable_attention(**ATTENTION)
    wanted = roikit.multi_scale_deformable_attention_backward(attended, **ATTENTION)
    inputs = {name: OnGpu(array) for name, array in ATTENTION.items()}
    inputs["spatial_shapes"] = place(ATTENTION["spatial_shapes"])
    out, grads = blank(attended), {name: blank(grad) for name, grad in wanted.items()}
    size_of = roikit.multi_scale_deformable_attention_workspace_size
    assert size_of(ATTENTION["value"], ATTENTION["sampling_locations"], backward=True) == 0
    sizes = [
        size_of(inputs["value"], inputs["sampling_locations"], backward=b) for b in (False, True)
    ]
    with pytest.raises(ValueError, match=f"workspace: has 0 bytes, expected the {sizes[0]}"):
        roikit.multi_scale_deformable_attention(**inputs, out=out)
    small, large = (OnGpu(np.empty(size, np.uint8)) for size in sizes)
    with roikit.cuda_stream(stream.value):
        roikit.multi_scale_deformable_attention(**inputs, out=out, workspace=small)
        roikit.multi_scale_deformable_attention_backward(out, **inputs, out=grads, workspace=large)
    assert_all_arrive(driver, stream, [out, *grads.values()], [attended, *wanted.values()])


def test_dlpack_nms_leaves_its_count_on_the_device_after_eight_launches(driver, stream):
    corners = 9 * noise(2000, 2)
    boxes, scores, classes = np.hstack([corners, corners + 5]), noise(2000), np.arange(2000) % 3
    wanted = roikit.nms(boxes, scores, 0.5, classes=classes).tolist()
    boxes, scores, classes = map(OnGpu, (boxes, scores, classes))
    indices, count = OnGpu(np.full(2000, 7)), OnGpu(np.full(1, 7))
    workspace = OnGpu(np.empty(roikit.nms_workspace_size(boxes), np.uint8))
    before = launches(driver)
    with roikit.cuda_stream(stream.value):
        roikit.nms(boxes, scores, 0.5, classes=classes, out=(indices, count), workspace=workspace)
    assert launches(driver) == before + 8 and count.values == 7
    assert driver.cuStreamSynchronize(stream) == 0
    assert count.values == len(wanted) < 2000
    assert indices.values.tolist() == wanted + [-1] * (2000 - len(wanted))


def test_nms_compares_no_more_once_it_has_its_limit_or_one_box_suppresses_all(driver, context):
    def barriers(step, limit):
        """Three chunks of boxes, which are apart or, with a `step` of 0, equal."""
        left = step * np.arange(3 * 4096, dtype=np.float32)[:, None]
        boxes, scores = OnGpu(left + np.float32([0, 0, 1, 1])), OnGpu(-left[:, 0])
        out = OnGpu(np.full(limit, 7)), OnGpu(np.full(1, 7))
        workspace = OnGpu(np.empty(roikit.nms_workspace_size(boxes), np.uint8))
        roikit.nms(boxes, scores, 0.5, out=out, workspace=workspace)
        before, after = c.c_int(), c.c_int()
        assert driver.stand_in_count_barriers(c.byref(before)) == 0
        assert driver.cuStreamSynchronize(c.c_void_p(1)) == 0
        assert driver.stand_in_count_barriers(c.byref(after)) == 0
        assert out[1].values == (limit if step else 1)
        return after.value - before.value

    # The first chunk's pairs are always compared, and are a ninth of all.
    for_all = barriers(2, 3 * 4096)
    assert barriers(2, 10) < for_all / 6 and barriers(0, 3 * 4096) < for_all / 3


def test_dlpack_masks_are_pasted(driver, stream):
    inputs = (noise(2, 4, 4), np.float32([[1, 2, 9, 7], [-3, 0, 5, 11]]))
    wanted = roikit.paste_masks(*inputs, (10, 13))
    with pytest.raises(TypeError, match="out: required"):
        roikit.paste_masks(*map(OnGpu, inputs), (10, 13), threshold=0.5)
    with roikit.cuda_stream(stream.value):
        out = roikit.paste_masks(*map(OnGpu, inputs), (10, 13), out=blank(wanted))
    assert_arrives(driver, stream, out, wanted)


def test_a_module_is_loaded_at_its_first_use_even_during_a_capture(driver):
    def modules():
        count = c.c_int()
        assert driver.stand_in_count_modules(c.byref(count)) == 0
        return count.value

    context, stream, graph = c.c_void_p(), c.c_void_p(), c.c_void_p()
    assert driver.cuCtxCreate_v2(c.byref(context), 0, DEVICE) == 0
    assert driver.cuStreamCreate(c.byref(stream), 1) == 0
    attended = roikit.multi_scale_deformable_attention(**ATTENTION)
    data, rois, pooled, out = OnGpu(DATA), OnGpu(ROIS), blank(POOLED), blank(attended)
    arrays = {**ATTENTION, "workspace": np.empty(1 << 10, np.uint8)}
    arrays = {name: OnGpu(array) for name, array in arrays.items()}
    before = modules()
    with roikit.cuda_stream(stream.value):
        for _ in range(2):
            roikit.roi_align(data, rois, 3, out=pooled)
            assert modules() == before + 1
        assert_arrives(driver, stream, pooled, POOLED)
        assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
        roikit.multi_scale_deformable_attention(**arrays, out=out)
        assert driver.cuStreamEndCapture(stream, c.byref(graph)) == 0
    assert modules() == before + 2
    assert driver.cuGraphLaunch(graph, stream) == 0
    assert_arrives(driver, stream, out, attended)
    assert driver.cuCtxPopCurrent_v2(c.byref(context)) == 0


class Temporaries:
    """Makes arrays that only the call refers to, and tells how many of them still have memory."""

    def __init__(self):
        self.made = []

    def __call__(self, values):
        array = OnGpu(values)
        self.made.append(weakref.ref(array.values))
        return array

    def held(self):
        return sum(each() is not None for each in self.made)

    def assert_held(self):
        time.sleep(0.02)  # Many times as long as a release takes.
        assert self.held() == len(self.made) > 0

    def assert_released(self):
        deadline = time.monotonic() + 60
        while self.held():
            assert time.monotonic() < deadline
            time.sleep(0.001)


def test_dlpack_arrays_are_held_until_their_work_has_run(driver, cublas, stream):
    dropped, elsewhere, pooled = Temporaries(), Temporaries(), blank(POOLED)
    roikit.roi_align(elsewhere(DATA), elsewhere(ROIS), 3, out=elsewhere(POOLED))
    with roikit.cuda_stream(stream.value):
        roikit.roi_align(dropped(DATA), dropped(ROIS), 3, out=pooled)
        roikit.roi_align_backward(dropped(POOLED), dropped(ROIS), DATA.shape, out=dropped(GRAD))
        roikit.deform_conv2d_backward(
            dropped(CONVOLVED),
            **{name: dropped(array) for name, array in CONV.items()},
            out={"mask": dropped(CONV["mask"])},
            workspace=dropped(np.empty(1 << 20, np.uint8)),
        )
    dropped.assert_held()
    assert_arrives(driver, stream, pooled, POOLED)
    dropped.assert_released()
    elsewhere.assert_held()
    assert driver.cuStreamSynchronize(None) == 0
    elsewhere.assert_released()


def test_held_arrays_do_not_disturb_a_capture(driver, stream):
    earlier, pooled, graph = Temporaries(), blank(POOLED), c.c_void_p()
    inputs = OnGpu(DATA), OnGpu(ROIS)
    with roikit.cuda_stream(stream.value):
        roikit.roi_align(earlier(DATA), earlier(ROIS), 3, out=earlier(POOLED))
        assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
        try:
            roikit.roi_align(*inputs, 3, out=pooled)
            earlier.assert_held()
        finally:
            assert driver.cuStreamEndCapture(stream, c.byref(graph)) == 0
    assert driver.cuGraphInstantiateWithFlags(c.byref(graph), graph, c.c_ulonglong()) == 0
    assert driver.cuGraphLaunch(graph, stream) == 0
    assert_arrives(driver, stream, pooled, POOLED)
    earlier.assert_released()


def test_an_argument_that_is_not_on_the_gpu_is_named(driver):
    with pytest.raises(TypeError, match="out: required"):
        roikit.roi_align(OnGpu(DATA), OnGpu(ROIS), 3)
    with pytest.raises(ValueError, match="rois: is on cpu, expected cuda:1"):
        roikit.roi_align(OnGpu(DATA), ROIS, 3, out=blank(POOLED))


@pytest.fixture
def cublas(driver, context, stand_in):
    """Loaded as a host loads its own: from a folder where the library would not look."""
    c.CDLL(str(stand_in / "plain/libcublas.so.13"))
    # The first convolution settles on a copy, before importing PyTorch brings the real one.
    inputs, out = {name: OnGpu(array) for name, array in CONV.items()}, blank(CONVOLVED)
    workspace = OnGpu(np.empty(1 << 20, np.uint8))
    roikit.deform_conv2d(**inputs, out=out, workspace=workspace)
    assert_arrives(driver, c.c_void_p(1), out, CONVOLVED)


@pytest.mark.parametrize(("layout", "copies"), [("NHWC", 0), ("NCHW", 2)])
def test_a_convolution_uses_nhwc_in_place(driver, cublas, layout, copies):
    def aligned(values):
        array, room = OnGpu(values), np.empty(values.nbytes + 256, np.uint8)
        array.values = np.ndarray(values.shape, values.dtype, room, -room.ctypes.data % 256)
        array.values[...] = values
        return array

    order = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    inputs = {name: aligned(CONV[name].transpose(order)) for name in ("data", "offset", "mask")}
    out = aligned(CONVOLVED.transpose(order) * np.nan)
    rest = {"weight": OnGpu(CONV["weight"]), "workspace": OnGpu(np.empty(1 << 20, np.uint8))}
    before = launches(driver)
    roikit.deform_conv2d(**inputs, **rest, layout=layout, out=out)
    # One launch packs the weights, and one samples the columns.
    assert launches(driver) - before == 2 + copies
    assert_arrives(driver, c.c_void_p(1), out, CONVOLVED.transpose(order))


def test_a_dlpack_convolution_is_lent_its_workspace(driver, cublas, stream):
    (data, offset, weight, mask), out, grad = (
        map(OnGpu, CONV.values()),
        blank(CONVOLVED),
        blank(DATA),
    )
    inputs = (data, offset, weight)
    sizes = [roikit.deform_conv2d_workspace_size(*inputs, backward=b) for b in (False, True)]
    for bad in (None, np.empty(sizes[0], np.uint8), OnGpu(np.empty(sizes[0] - 1, np.uint8))):
        with pytest.raises(ValueError, match="workspace: "):
            roikit.deform_conv2d(*inputs, out=out, workspace=bad)
    rest = {"mask": mask, "workspace": OnGpu(np.empty(max(sizes), np.uint8))}
    roikit.deform_conv2d(*inputs, out=out, **rest)
    assert_arrives(driver, c.c_void_p(1), out, CONVOLVED)
    with roikit.cuda_stream(stream.value):
        roikit.deform_conv2d_backward(out, *inputs, out={"data": grad}, **rest)
    assert rest["workspace"].streams == [1, stream.value]
    assert_arrives(driver, stream, grad, CONV_GRADS["data"])


@pytest.mark.parametrize(("ordinal", "waits"), [(0, False), (DEVICE, True)])
def test_only_convolutions_in_one_context_take_turns(driver, cublas, stand_in, ordinal, waits):
    """A second thread convolves while this one is inside cuBLAS."""

    def convolve(ordinal):
        arrays = {**CONV, "out": CONVOLVED * np.nan, "workspace": np.empty(1 << 20, np.uint8)}
        arrays = {name: OnGpu(array, ordinal) for name, array in arrays.items()}
        roikit.deform_conv2d(**arrays)
        return arrays

    with ThreadPoolExecutor(1) as other_thread:
        seen = SimpleNamespace()

        @c.CFUNCTYPE(None)
        def meanwhile():
            seen.call = other_thread.submit(convolve, ordinal)
            seen.waited = not wait([seen.call], timeout=0.5 if waits else 60).done

        c.CDLL(str(stand_in / "plain/libcublas.so.13")).stand_in_before_next_product(meanwhile)
        calls = [(DEVICE, convolve(DEVICE)), (ordinal, seen.call.result())]
    for device, arrays in calls:
        context = c.c_void_p()
        assert driver.cuDevicePrimaryCtxRetain(c.byref(context), device) == 0
        assert driver.cuCtxPushCurrent_v2(context) == driver.cuStreamSynchronize(None) == 0
        assert driver.cuCtxPopCurrent_v2(c.byref(context)) == 0
        np.testing.assert_allclose(arrays["out"].values, CONVOLVED, rtol=0, atol=1e-4)
    assert seen.waited == waits


def array_of(kind, items):
    return (kind * len(items))(*items)


def as_mxnet_passes(arrays):
    values, count = [array.values for array in arrays], len(arrays)
    return (
        array_of(c.POINTER(c.c_int64), [array_of(c.c_int64, v.shape) for v in values]),
        array_of(c.c_int, [v.ndim for v in values]),
        array_of(c.c_void_p, [v.ctypes.data for v in values]),
        array_of(c.c_int, [{"float32": 0, "int32": 4}[v.dtype.name] for v in values]),
        None,
        array_of(c.c_char_p, [b"gpu"] * count),
        array_of(c.c_int, [DEVICE] * count),
        count,
    )


class MxnetOperator:
    """MXNet's GPU build needs a real driver, so its calls to the library are made here."""

    def __init__(self, name, stream, **attributes):
        self.library = c.CDLL(str(Path(roikit.get_library()).with_name("libroikit_mxnet.so")))
        self.stream, self.lent = stream, []
        # As roikit.mxnet marks a node that may be trained.
        self.attributes = {**attributes, "__guarded__": True}
        self.fields = [c.c_void_p() for _ in range(16)]
        for index in range(self.library._opRegSize()):
            self.library._opRegGet(index, *map(c.byref, self.fields))
            if c.string_at(self.fields[0]).decode() == f"roikit_{name}":
                return
        raise LookupError(name)

    def allocate(self, allocator, size):
        self.lent.append(np.empty(size, np.uint8))
        return self.lent[-1].ctypes.data

    def compute(self, contexts, kernels, inputs, outputs):
        index = c.cast(contexts, c.POINTER(c.c_char_p))[:2].index(b"gpu")
        kernel = c.c_void_p(c.cast(kernels, c.POINTER(c.c_void_p))[index])
        texts = (self.attributes, self.attributes.values())
        attributes = [array_of(c.c_char_p, [str(each).encode() for each in t]) for t in texts]
        arrays = (*as_mxnet_passes(inputs), *as_mxnet_passes(outputs))
        allocate = c.CFUNCTYPE(c.c_void_p, c.c_void_p, c.c_int)(self.allocate)
        rest = (None, None, allocate, None, self.stream, *[None] * 14)
        count = len(self.attributes)
        assert self.library._opCallFCompute(kernel, *attributes, count, *arrays, *rest) == 1

    def check(self, driver, inputs, output, grads):
        """Forward, then backward with the output as its own gradient."""
        inputs, out, results = list(map(OnGpu, inputs)), blank(output), list(map(blank, grads))
        self.compute(*self.fields[2:4], inputs, [out])
        assert_arrives(driver, self.stream, out, output)
        self.compute(*self.fields[5:7], [out, *inputs, out], results)
        assert_all_arrive(driver, self.stream, results, grads)


def test_the_mxnet_library_runs_on_the_stream_it_is_given(driver, stream):
    operator = MxnetOperator("ROIAlign", stream, pooled_size=(3, 3))
    operator.check(driver, [DATA, ROIS], POOLED, [GRAD, 0 * ROIS])


def test_mxnet_pools_with_offsets(driver, stream):
    inputs, settings = (DATA, ROIS, noise(2, 2, 3, 3)), {"sample_per_part": 2, "trans_std": 0.1}
    pooled = roikit.deform_psroi_pool(*inputs, 3, **settings)
    grads = roikit.deform_psroi_pool_backward(pooled, *inputs, **settings)
    operator = MxnetOperator("DeformablePSROIPooling", stream, pooled_size=(3, 3), **settings)
    operator.check(driver, inputs, pooled, [grads["data"], 0 * ROIS, grads["offset"]])


@pytest.mark.parametrize(("mode", "loans"), [("avg", 0), ("max", 2)])
def test_mxnet_lends_room_for_a_copy_of_the_map(driver, stream, mode, loans):
    pooled = roikit.roi_align(DATA, ROIS, 7, mode=mode)
    grad = roikit.roi_align_backward(pooled, ROIS, DATA.shape, data=DATA, mode=mode)
    operator = MxnetOperator("ROIAlign", stream, pooled_size=(7, 7), mode=mode)
    operator.check(driver, [DATA, ROIS], pooled, [grad, 0 * ROIS])
    assert [each.size for each in operator.lent] == [DATA.nbytes + 255] * loans


def test_mxnet_lends_a_convolution_its_workspace(driver, cublas, stream):
    settings = {"kernel": (1, 2), "num_filter": 3, "no_bias": True}
    operator = MxnetOperator("ModulatedDeformableConvolution", stream, **settings)
    order = ("data", "offset", "mask", "weight")
    operator.check(driver, map(CONV.get, order), CONVOLVED, [CONV_GRADS[n] for n in order])
    assert len(operator.lent) == 2


MAPS, SCALES = [DATA, noise(2, 8, 5, 6)], (1.0, 0.5)
LEVELS = INDICES = np.array([1, 0], np.int32)
TURNED = np.array([[1, 4, 5, 6, 3, 30], [0, 6, 3, 4, 9, -100]], np.float32)
CROPS = np.array([[0.1, 0.2, 0.9, 0.7], [0.8, -0.1, 0.3, 0.6]], np.float32)


@pytest.mark.parametrize(
    ("name", "arrays", "rest", "keywords"),
    [
        ("roi_align", (DATA, ROIS), (3,), {"mode": "onnx_max"}),
        ("roi_align_backward", (POOLED, ROIS), (DATA.shape,), {"mode": "max", "data": DATA}),
        ("roi_align_backward_rois", (POOLED, DATA, ROIS), (), {}),
        ("roi_align_rotated", (DATA, TURNED), (3,), {}),
        ("roi_align_rotated_backward", (POOLED, TURNED), (DATA.shape,), {}),
        ("crop_and_resize", ((DATA**2 * 9).astype(np.uint8), CROPS, INDICES), (3,), {}),
        ("crop_and_resize_backward", (POOLED, CROPS, INDICES), (DATA.shape,), {}),
        ("crop_and_resize_backward_boxes", (POOLED, DATA, CROPS, INDICES), (), {}),
        ("multi_scale_roi_align", (MAPS, ROIS), (3, SCALES), {"levels": LEVELS}),
        (
            "multi_scale_roi_align_backward",
            (POOLED, ROIS),
            (tuple(m.shape for m in MAPS), SCALES),
            {},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dlpack_arrays_reach_every_pooling_operator(driver, stream, name, arrays, rest, keywords):
    def each(make, value):
        if isinstance(value, list):
            return list(map(make, value))
        return make(value) if isinstance(value, np.ndarray) else value

    function = getattr(roikit, name)
    wanted = function(*arrays, *rest, **keywords)
    inputs, out = [each(OnGpu, array) for array in arrays], each(blank, wanted)
    keywords = {key: each(OnGpu, value) for key, value in keywords.items()}
    with roikit.cuda_stream(stream.value):
        function(*inputs, *rest, **keywords, out=out)
    (assert_all_arrive if isinstance(out, list) else assert_arrives)(driver, stream, out, wanted)


# For each operator or mode: PyTorch's call, the inputs, and MXNet's operator with its attributes.
OPERATORS = {
    "max": (
        lambda *inputs: roikit.torch.roi_align(*inputs, 3, mode="max"),
        [DATA, ROIS],
        ("ROIAlign", {"pooled_size": (3, 3), "mode": "max"}),
    ),
    "rois_gradient": (
        lambda *inputs: roikit.torch.roi_align(*inputs, 3, rois_gradient=True),
        [DATA, ROIS],
        ("ROIAlign", {"pooled_size": (3, 3), "rois_gradient": True}),
    ),
    "rotated": (
        lambda *inputs: roikit.torch.roi_align_rotated(*inputs, 3),
        [DATA, TURNED],
        ("ROIAlignRotated", {"pooled_size": (3, 3)}),
    ),
    "crop": (
        lambda *inputs: roikit.torch.crop_and_resize(*inputs, 3),
        [DATA, CROPS, INDICES],
        ("CropAndResize", {"crop_size": (3, 3)}),
    ),
    "pyramid": (
        lambda *a: roikit.torch.multi_scale_roi_align(a[:2], a[2], 3, SCALES, levels=a[3]),
        [*MAPS, ROIS, LEVELS],
        (
            "MultiScaleROIAlign",
            {"pooled_size": (3, 3), "spatial_scales": SCALES, "use_levels": True},
        ),
    ),
}


def through_pytorch(function, arrays, grad_output=None):
    """The output, then the gradients of the inputs that have one."""
    import torch

    import roikit.torch  # noqa: F401  For OPERATORS.

    inputs = [torch.from_numpy(a).requires_grad_(a.dtype.kind == "f") for a in arrays]
    output, leaves = function(*inputs), [each for each in inputs if each.requires_grad]
    grad = output.detach() if grad_output is None else torch.from_numpy(grad_output)
    grads = torch.autograd.grad(output, leaves, grad, allow_unused=True)
    return [each.detach().numpy() for each in (output, *grads) if each is not None]


# Autograd looks for GPUs, and the stand-in is not enough of a driver for the CUDA runtime.
@pytest.mark.filterwarnings("ignore:CUDA initialization")
@pytest.mark.parametrize("operator", OPERATORS)
def test_mxnet_reaches_every_pooling_operator(driver, stream, operator):
    function, arrays, (name, attributes) = OPERATORS[operator]
    output, *grads = through_pytorch(function, arrays)
    # Constants come last, and are given zeros.
    grads += [np.zeros(array.shape, np.float32) for array in arrays[len(grads) :]]
    MxnetOperator(name, stream, **attributes).check(driver, arrays, output, grads)
