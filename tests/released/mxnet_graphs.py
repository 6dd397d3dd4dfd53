"""The MXNet graphs whose saved files are kept here. As a script, it saves them in a folder."""

import functools
import sys
from pathlib import Path

import mxnet as mx
import numpy as np

import roikit.mxnet as ours
from mxnet_cases import flattened, run

# Two variables of one name would be two inputs.
var = functools.cache(mx.sym.var)


def stand_ins(front):
    """Each operator that both MXNet and roikit have. The second pooling has no `trans_std`."""
    data, rois, trans = var("data"), var("rois"), var("trans")
    offset, weight, bias = var("offset2"), var("weight_wide"), var("bias")
    aligning = {"pooled_size": (3, 2), "spatial_scale": 0.5, "sample_ratio": 2, "aligned": True}
    pooling = {"pooled_size": 2, "spatial_scale": 0.5, "output_dim": 1, "group_size": 2}
    kernel = {"kernel": (1, 2), "num_filter": 2, "pad": (0, 1), "dilate": (1, 2)}
    return [
        front.ROIAlign(data, rois, name="align", **aligning),
        front.DeformablePSROIPooling(data, rois, trans, trans_std=0.125, name="pool", **pooling),
        front.DeformablePSROIPooling(data, rois, trans, name="unmoved", **pooling),
        front.DeformableConvolution(data, offset, weight, bias, name="conv", **kernel),
        front.ModulatedDeformableConvolution(
            data, offset, var("mask2"), weight, bias, name="modulated", **kernel
        ),
    ]


def own_operators():
    data, rois = var("data"), var("rois")
    pyramid = ([data, var("coarse")], rois, 2, (1, 0.5))
    return [
        ours.ROIAlign(data, rois, 2, mode="max", name="maximum"),
        ours.ROIAlign(data, rois, 2, rois_gradient=True, name="learned"),
        ours.ROIAlignRotated(data, var("rotated"), 2, 0.5, 2, name="rotated_align"),
        ours.CropAndResize(data, var("boxes"), var("box_indices"), (3, 2), name="crop"),
        ours.MultiScaleROIAlign(*pyramid, canonical_scale=64, name="pyramid"),
        ours.MultiScaleROIAlign(*pyramid, levels=var("levels"), name="given_levels"),
    ]


def save(folder):
    with mx.AttrScope(ctx_group="head", __mood__="calm"):
        graphs = {
            "wrapped": mx.sym.Group(stand_ins(ours) + own_operators()),
            "converted": ours.convert(mx.sym.Group(stand_ins(mx.sym.contrib))),
        }
    results = {}
    for name, graph in graphs.items():
        graph.save(str(folder / f"mxnet_{name}-symbol.json"))
        results.update({f"{name} {req}": flattened(run(graph, req)) for req in ("write", "add")})
    np.savez_compressed(folder / "mxnet_symbol_results.npz", **results)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    save(folder)
