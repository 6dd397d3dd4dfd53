"""A small rotated Faster R-CNN with DCN, which must run on roikit."""

import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import Instances, RotatedBoxes
from detectron2.utils.events import EventStorage

from support_layer import library_calls


def train_and_predict():
    torch.manual_seed(0)
    config = get_cfg()
    settings = {
        "DEVICE": "cpu",
        "BACKBONE.FREEZE_AT": 0,
        "RESNETS.NORM": "BN",
        "RESNETS.STEM_OUT_CHANNELS": 8,
        "RESNETS.WIDTH_PER_GROUP": 4,
        "RESNETS.RES2_OUT_CHANNELS": 8,
        "RESNETS.DEFORM_ON_PER_STAGE": [False, False, True, False],
        "RESNETS.DEFORM_MODULATED": True,
        "PROPOSAL_GENERATOR.NAME": "RRPN",
        "ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
        "RPN.BBOX_REG_WEIGHTS": (1.0,) * 5,
        "RPN.PRE_NMS_TOPK_TRAIN": 30,
        "RPN.PRE_NMS_TOPK_TEST": 30,
        "ROI_HEADS.NAME": "RROIHeads",
        "ROI_HEADS.NUM_CLASSES": 2,
        "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "ROI_BOX_HEAD.NUM_FC": 1,
        "ROI_BOX_HEAD.FC_DIM": 8,
        "ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
        "ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (10.0, 10.0, 5.0, 5.0, 1.0),
    }
    for key, value in settings.items():
        config.merge_from_list([f"MODEL.{key}", value])
    model = build_model(config)
    boxes = RotatedBoxes(torch.tensor([[40.0, 30, 50, 30, 20]]))
    truth = Instances((64, 96), gt_boxes=boxes, gt_classes=torch.tensor([1]))
    batch = [{"image": 255 * torch.rand(3, 64, 96), "instances": truth}]
    with EventStorage(), library_calls() as calls:
        sum(model(batch).values()).backward()
    operators = ("deform_conv2d", "roi_align_rotated")
    assert set(calls) == {name + way for name in operators for way in ("", "_backward")} | {
        "nms_rotated",
        "box_iou_rotated",
    }
    assert model.backbone.res4[0].conv2_offset.weight.grad.any()
    with torch.no_grad():
        assert len(model.eval()(batch)[0]["instances"]) > 0
