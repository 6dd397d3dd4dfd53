"""Whole mmdetection models from its own configurations, narrowed and with random weights."""

from pathlib import Path

import mmdet
import numpy as np
import pytest
import torch
from mmcv.ops.nms import NMSop
from mmdet.models.roi_heads.mask_heads import FCNMaskHead
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.structures import InstanceData

from support_compat import assert_each_same, library_calls

CONFIGS = Path(mmdet.__file__).parent / ".mim/configs"
WIDTH = 16
SHAPE = (96, 128)
LEVELS = [4 * WIDTH * 2**level for level in range(4)]

register_all_modules()


def narrowed(name):
    model = Config.fromfile(CONFIGS / name).model
    model.backbone.update(base_channels=WIDTH, stem_channels=WIDTH, init_cfg=None)
    return model


def faster_rcnn(name):
    model = narrowed(name)
    model.neck.update(in_channels=LEVELS, out_channels=WIDTH)
    model.rpn_head.update(in_channels=WIDTH, feat_channels=WIDTH)
    model.roi_head.bbox_roi_extractor.out_channels = WIDTH
    model.roi_head.bbox_head.update(in_channels=WIDTH, fc_out_channels=WIDTH, num_classes=3)
    model.train_cfg.rpn_proposal.max_per_img = 30
    model.test_cfg.rpn.max_per_img = 30
    return model


def faster_rcnn_with_dcn():
    return faster_rcnn("dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py")


def mask_rcnn_with_soft_nms():
    model = faster_rcnn("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py")
    model.roi_head.mask_roi_extractor.out_channels = WIDTH
    model.roi_head.mask_head.update(in_channels=WIDTH, conv_out_channels=WIDTH, num_classes=3)
    model.test_cfg.rcnn.update(nms={"type": "soft_nms", "iou_threshold": 0.5}, max_per_img=5)
    return model


def dyhead():
    model = narrowed("dyhead/atss_r50_fpn_dyhead_1x_coco.py")
    width = 2 * WIDTH  # Its group norms have 16 groups.
    model.neck[0].update(in_channels=LEVELS, out_channels=width)
    model.neck[1].update(in_channels=width, out_channels=width, num_blocks=1)
    model.bbox_head.update(in_channels=width, feat_channels=width, num_classes=3)
    model.test_cfg.score_thr = 0
    return model


def batch(model, training, images=2, dtype=torch.float64):
    samples = []
    for boxes in ([[8.0, 8, 70, 60], [50, 30, 120, 90]], [[20.0, 10, 100, 85]])[:images]:
        metainfo = {"img_shape": SHAPE, "ori_shape": SHAPE, "scale_factor": (1.0, 1.0)}
        sample = DetDataSample(metainfo=metainfo)
        labels = torch.arange(len(boxes))
        sample.gt_instances = InstanceData(bboxes=torch.tensor(boxes), labels=labels)
        sample.gt_instances.masks = BitmapMasks(np.tri(*SHAPE)[None].repeat(len(boxes), 0), *SHAPE)
        samples.append(sample)
    images = [255 * torch.rand(3, *SHAPE) for _ in samples]
    prepared = model.data_preprocessor({"inputs": images, "data_samples": samples}, training)
    return {**prepared, "inputs": prepared["inputs"].to(dtype)}


def train_and_infer(config, images):
    """By name: the losses, each parameter's gradient, and the detections' scores.

    In float64, as fifty layers with random weights amplify float32's rounding past the tolerance.
    """
    torch.manual_seed(0)
    model = MODELS.build(config).double()
    losses = model(**batch(model, True, images), mode="loss")
    total, logged = model.parse_losses(losses)
    total.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    assert {bool(grads[name].any()) for name in grads if "offset" in name} == {True}
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    with torch.no_grad():
        results = model.eval()(**batch(model, False, images), mode="predict")
    scores = [each.pred_instances.scores for each in results]
    assert all(len(each) for each in scores)
    return {"losses": torch.stack(list(logged.values())), "scores": torch.cat(scores), **grads}


@pytest.mark.parametrize(
    ("config", "operators"),
    [(faster_rcnn_with_dcn, ["deform_conv2d", "roi_align"]), (dyhead, ["deform_conv2d"])],
)
@pytest.mark.parametrize("images", [1, 2])
def test_a_step_of_training_and_an_inference_match_mmcvs(
    images, config, operators, on_mmcv, monkeypatch
):
    # mmcv's own NMS takes only float32.
    nms = NMSop.apply
    monkeypatch.setattr(
        NMSop, "apply", lambda boxes, scores, *rest: nms(boxes.float(), scores.float(), *rest)
    )
    with library_calls() as calls:
        got = train_and_infer(config(), images)
    assert set(calls) == {name + way for name in operators for way in ("", "_backward")} | {"nms"}
    assert_each_same(got, on_mmcv(train_and_infer, config(), images))


def test_deformable_pooling_trains_where_mmcv_has_no_kernel():
    config = faster_rcnn("dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py")
    config.roi_head.bbox_roi_extractor.roi_layer.update(output_channels=WIDTH, deform_fc_channels=8)
    model = MODELS.build(config).double()
    with library_calls() as calls:
        total, _ = model.parse_losses(model(**batch(model, True), mode="loss"))
        total.backward()
    assert set(calls) == {"deform_psroi_pool", "deform_psroi_pool_backward", "nms"}
    assert model.roi_head.bbox_roi_extractor.roi_layers[0].offset_fc[-1].weight.grad.any()


def test_mask_rcnn_trains_and_predicts(on_mmcv, monkeypatch):
    def run():
        torch.manual_seed(0)
        model = MODELS.build(mask_rcnn_with_soft_nms())
        losses = model(**batch(model, True, dtype=torch.float32), mode="loss")
        total, logged = model.parse_losses(losses)
        total.backward()
        assert model.roi_head.mask_head.conv_logits.weight.grad.any()
        with torch.no_grad():
            results = model.eval()(**batch(model, False, 1, torch.float32), mode="predict")
        found = results[0].pred_instances
        assert found.masks.shape == (5, *SHAPE)
        return logged, found.bboxes, found.scores, found.labels, found.masks

    with library_calls() as calls:
        got = run()
    assert set(calls) == {"nms", "soft_nms", "roi_align", "roi_align_backward", "paste_masks"}
    original = FCNMaskHead._predict_by_feat_single.__wrapped__
    monkeypatch.setattr(FCNMaskHead, "_predict_by_feat_single", original)
    torch.testing.assert_close(got, on_mmcv(run), rtol=1e-4, atol=0)
