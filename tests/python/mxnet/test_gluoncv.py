"""GluonCV's Mask R-CNN, small and with random weights, under `install`."""

from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from gluoncv.model_zoo import MaskRCNN, resnet18_v1b
from gluoncv.nn.feature import FPNFeatureExpander

from support import assert_close
from support_mxnet import installed, kernels

RANDOM = np.random.default_rng(0)
IMAGE = mx.nd.array(RANDOM.standard_normal((1, 3, 160, 192)))
BOXES = mx.nd.array([[[10, 20, 150, 150], [100, 10, 150, 70]]])
LABELS = mx.nd.array([[[0], [1]]])
MASKS = mx.nd.array(RANDOM.random((1, 2, 160, 192)))


@pytest.fixture(scope="module")
def net():
    mx.random.seed(0)
    features = FPNFeatureExpander(
        resnet18_v1b(use_global_stats=True),
        [f"layers{stage}_relu3_fwd" for stage in range(1, 5)],
        num_filters=[16] * 4,
        use_p6=True,
        no_bias=False,
    )
    net = MaskRCNN(
        features,
        top_features=None,
        classes=["cat", "dog"],
        box_features=mx.gluon.nn.Dense(32, "relu"),
        min_stage=2,
        max_stage=6,
        strides=(4, 8, 16, 32, 64),
        scales=(2, 4, 8, 16, 32),
        roi_size=(7, 7),
        target_roi_scale=2,
        mask_channels=8,
        rpn_channel=16,
        rpn_min_size=1,
        rpn_train_pre_nms=200,
        rpn_train_post_nms=40,
        rpn_test_pre_nms=200,
        rpn_test_post_nms=20,
        rcnn_max_dets=8,
        num_sample=16,
        max_num_gt=2,
        post_nms=-1,
    )
    net.collect_params(".*weight").initialize(mx.init.Xavier())
    net.collect_params("(?!.*weight)").initialize()
    return net


def masked_builtin():
    """MXNet's operator, with zeros for the padding rows, which it leaves unwritten."""
    builtin = mx.nd.contrib.ROIAlign

    def roi_align(data, rois, *args, **kwargs):
        output = builtin(data, mx.nd.concat(rois[:, :1].relu(), rois[:, 1:]), *args, **kwargs)
        return mx.nd.where(rois[:, 0] >= 0, output, mx.nd.zeros_like(output))

    return mock.patch.object(mx.nd.contrib, "ROIAlign", roi_align)


def infer(net):
    return [output.asnumpy() for output in net(IMAGE)]


def gradients(net):
    """The three losses of the heads, and each parameter's gradient."""
    mx.random.seed(0)  # For the sampler of boxes.
    with mx.autograd.record():
        outputs = net(IMAGE, BOXES, LABELS)
        classes, boxes, masks, rois, _, matches, *_, targets, box_targets, box_masks, kept = outputs
        positives = [each[:, kept[0]] for each in (rois, matches, targets)]
        mask_targets, mask_masks = net.mask_target(positives[0], MASKS, *positives[1:])
        losses = [
            mx.gluon.loss.SoftmaxCELoss()(classes, targets),
            mx.gluon.loss.HuberLoss()(boxes, box_targets, box_masks),
            mx.gluon.loss.SigmoidBCELoss()(masks, mask_targets, mask_masks),
        ]
    mx.autograd.backward(losses)
    learned = [each for each in net.collect_params().values() if each.grad_req != "null"]
    return [loss.asnumpy() for loss in losses], {p.name: p.grad().asnumpy() for p in learned}


@pytest.mark.parametrize("hybrid", [False, True])
def test_inference(net, hybrid):
    net.hybridize(False)
    with masked_builtin():
        expected = infer(net)
    net.hybridize(hybrid)
    with installed(), kernels() as ran:
        got = infer(net)
    assert ran == {"roikit_ROIAlign"}
    assert (expected[0] >= 0).any()  # Something was detected.
    for pair in zip(got, expected):
        assert_close(*pair)


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_training_step(net, hybrid):
    net.hybridize(False)
    with masked_builtin():
        expected_losses, expected_grads = gradients(net)
    net.hybridize(hybrid, static_alloc=True)
    with installed(), kernels() as ran:
        losses, grads = gradients(net)
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
        trainer.step(1, ignore_stale_grad=True)  # No loss here reaches the proposal network.
        later_losses, _ = gradients(net)
    assert ran == {"roikit_ROIAlign", "_backward_roikit_ROIAlign"}
    assert_close(losses, expected_losses)
    assert expected_grads["resnetv1b_conv0_weight"].any()
    for name, grad in expected_grads.items():
        assert_close(grads[name], grad)
    assert sum(later_losses) < sum(losses)
