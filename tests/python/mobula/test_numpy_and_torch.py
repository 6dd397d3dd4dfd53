"""MobulaOP's ROIAlign under its NumPy and PyTorch glue, against torchvision."""

import numpy as np
import pytest
import torch
import torchvision

from support import assert_close, import_mobula, inputs, noise_like, run_python

DATA, ROIS = inputs()
PARAMS = {"pooled_size": (3, 2), "spatial_scale": 0.5, "sampling_ratio": 2}


def twice(function, device="cpu", dtype=torch.float32):
    """The output, and both gradients after two backward passes."""
    data, rois = (
        torch.tensor(a, dtype=dtype, device=device).requires_grad_() for a in (DATA, ROIS)
    )
    for scale in (1, 2):
        output = function(data, rois)
        dy = noise_like(output.detach().cpu().numpy()) * scale
        output.backward(torch.tensor(dy, device=device))
    grad_rois = torch.zeros_like(rois) if rois.grad is None else rois.grad
    return [tensor.detach().cpu().numpy() for tensor in (output, data.grad, grad_rois)]


def peer(data, rois):
    return torchvision.ops.roi_align(data, rois, *PARAMS.values())


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_accumulates_gradients(device, dtype):
    operator = import_mobula().op.ROIAlign
    got = twice(lambda data, rois: operator(data=data, rois=rois, **PARAMS), device, dtype)
    for pair in zip(got, twice(peer, dtype=dtype)):
        assert_close(*pair)


@pytest.mark.parametrize(("req", "old", "new"), [("write", 0, 1), ("add", 1, 1), ("null", 1, 0)])
def test_numpy(req, old, new):
    operator = import_mobula().op.ROIAlign
    output, grad, _ = twice(peer)
    assert_close(operator(data=DATA, rois=ROIS, **PARAMS), output)

    instance = operator[np.ndarray](**PARAMS)
    assert_close(instance(np.asfortranarray(DATA), ROIS), output)
    grads = [np.ones_like(DATA), np.ones_like(ROIS)]
    instance.backward(3 * noise_like(output), in_grad=grads, req=[req, req])
    assert_close(grads[0], old + new * grad)
    assert_close(grads[1], np.full_like(ROIS, old))


def test_the_image_index_is_truncated_as_mobulaops_kernel_does():
    operator = import_mobula().op.ROIAlign
    shift = np.zeros_like(ROIS)
    shift[:, 0] = np.where(ROIS[:, 0] == 0, -0.00005, 0.5)
    expected = twice(peer)
    got = twice(lambda data, rois: operator(data, rois + torch.tensor(shift), **PARAMS))
    for pair in zip(got, expected):
        assert_close(*pair)
    assert_close(operator(DATA, ROIS + shift, **PARAMS), expected[0])


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_a_bad_row_is_roikits_error(array):
    with pytest.raises(ValueError, match="rois: row 0"):
        import_mobula().op.ROIAlign(array(DATA), array(ROIS * np.nan), **PARAMS)


def test_a_script_run_through_compat_gets_roikits_operator(tmp_path):
    module = import_mobula().op.ROIAlign.op.__module__
    assert module.startswith("roikit")
    script = tmp_path / "script.py"
    script.write_text(
        "import mobula\nmobula.config.CXX = 'false'\nmobula.op.load('ROIAlign')\n"
        "print(mobula.op.ROIAlign.op.__module__)"
    )
    result = run_python("-m", "roikit.compat", script)
    assert result.stdout.split() == [module], result.stderr
