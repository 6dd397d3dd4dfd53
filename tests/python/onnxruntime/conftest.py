import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def mask_rcnn(tmp_path_factory):
    """The file of a small Mask R-CNN that torchvision alone exported, and a feed for it."""
    import torch
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    sizes = {"min_size": 160, "max_size": 224, "rpn_post_nms_top_n_test": 50}
    model = MaskRCNN(backbone, 3, box_detections_per_img=8, **sizes).eval()
    image = torch.rand(3, 160, 224)
    path = tmp_path_factory.mktemp("detector") / "mask_rcnn.onnx"
    torch.onnx.export(
        model, ([image],), path, input_names=["image"], opset_version=11, dynamo=False
    )
    return path, {"image": image.numpy()}
