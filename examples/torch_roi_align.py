import torch
import torchvision

import roikit.torch

pooler = torchvision.ops.RoIAlign(2, spatial_scale=1.0, sampling_ratio=-1, aligned=True)
roikit.torch.convert(pooler)  # Or a whole model that holds it.

data = torch.arange(36.0).reshape(1, 1, 6, 6).requires_grad_()
boxes = [torch.tensor([[1.0, 1, 3, 3]])]  # For each image: x1, y1, x2, y2
pooled = pooler(data, boxes)
pooled.sum().backward()
print(pooled.flatten().tolist())  # [7.0, 8.0, 13.0, 14.0]
print(data.grad.sum().item())  # 4.0
