import mxnet as mx

import roikit.mxnet

data = mx.nd.arange(36).reshape(1, 1, 6, 6)
rois = mx.nd.array([[0, 1, 1, 3, 3]])  # image, x1, y1, x2, y2
data.attach_grad()
with mx.autograd.record():
    pooled = roikit.mxnet.ROIAlign(data, rois, pooled_size=(2, 2), spatial_scale=1.0, aligned=True)
pooled.backward()
print(pooled.asnumpy().ravel(), data.grad.sum().asscalar())  # [ 7.  8. 13. 14.] 4.0
