import mobula
import mxnet as mx

import roikit.mobula

roikit.mobula.load()
mobula.op.load("ROIAlign")  # An existing script's own line can stay.

data = mx.nd.arange(36).reshape(1, 1, 6, 6)
rois = mx.nd.array([[0, 1, 1, 3, 3]])  # image, x1, y1, x2, y2
pooled = mobula.op.ROIAlign(
    data=data, rois=rois, pooled_size=(2, 2), spatial_scale=1.0, sampling_ratio=1
)
print(pooled.asnumpy().ravel())  # [10.5 11.5 16.5 17.5]
