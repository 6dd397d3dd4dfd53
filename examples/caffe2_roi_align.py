import numpy as np
from caffe2.python import core, workspace

import roikit.caffe2

net = core.Net("head")
pooled = net.RoIAlign(["data", "rois"], "pooled", pooled_h=2, pooled_w=2, aligned=True)
net.AddGradientOperators([net.SumElements(pooled, "loss")])
roikit.caffe2.convert(net)

workspace.FeedBlob("data", np.arange(36, dtype=np.float32).reshape(1, 1, 6, 6))
workspace.FeedBlob("rois", np.float32([[0, 1, 1, 3, 3]]))  # image, x1, y1, x2, y2
workspace.RunNetOnce(net)
print(workspace.FetchBlob("pooled").ravel())  # [ 7.  8. 13. 14.]
print(workspace.FetchBlob("data_grad").sum())  # 4.0
