"""Inputs for proposals, and their entries in the tests of every operator."""

import numpy as np

import regionops
from regionops.compat import mxnet
from tests.ops.nms.cases import MANY, TOO_MANY
from tests.support.case import Case, Limit, WrongSizes, as_integers, bound


def rpn_outputs(seed, images, sides, dtype=np.float32, decimals=2):
    """Scores with many ties, deltas and anchors for each level, and image sizes."""
    random = np.random.default_rng(seed)
    scores = [random.normal(size=(images, 3, *side)).round(decimals).astype(dtype) for side in sides]
    deltas = [random.normal(0, 0.3, (images, 12, *side)).astype(dtype) for side in sides]
    anchors = [regionops.anchor_grid(side, 8 << level, [32 << level]) for level, side in enumerate(sides)]
    return scores, deltas, anchors, random.integers(5, 9, (images, 2)).astype(np.int32) * np.int32(sides[0])


def _image_sizes(make):
    return 4.0 * np.array([make.height, make.width]) - make.random.integers(0, 4, (make.images, 2))


def _rpn(make):
    anchors = 2 * make.boxes(make.height, make.width, 3)
    return {
        "scores": make.maps(3),
        "deltas": 0.2 * make.maps(12),
        "anchors": anchors,
        "image_sizes": _image_sizes(make),
    }


def _mxnet_rpn(make):
    im_info = np.column_stack([_image_sizes(make), np.ones(make.images)])
    return {"cls_prob": make.maps(6), "bbox_pred": 0.2 * make.maps(12), "im_info": im_info}


def _two_levels(scores, deltas):
    height, width = scores.shape[2:]
    anchors = regionops.anchor_grid((height, width), 4, 8, 1, like=scores)
    levels = [scores[:, :1], scores[:, 1:]], [deltas, deltas], [anchors, anchors + 1]
    return regionops.proposal(*levels, [(4 * height, 4 * width)] * 2, pre_nms_top_n=20, post_nms_top_n=30)


def _anchor_grid(like):
    height, width = like.shape[1], like.shape[2]
    if height is None:
        import tensorflow as tf

        height, width = tf.shape(like)[1], tf.shape(like)[2]
    return regionops.anchor_grid((height, width), 4, 8, 1, like=like)


def _multi_proposal(cls_prob, bbox_pred, im_info):
    return mxnet.MultiProposal(cls_prob, bbox_pred, im_info, 30, 9, 0.7, 1, scales=[2], feature_stride=4)


CASES = [
    Case("proposal", lambda **given: regionops.proposal(**given, post_nms_top_n=9), _rpn, maps=("scores", "deltas")),
    Case("proposal-levels", _two_levels, lambda make: {"scores": make.maps(2), "deltas": make.maps(4)}),
    Case("MultiProposal", _multi_proposal, _mxnet_rpn),
    Case("anchor_grid", _anchor_grid, lambda make: {"like": make.maps(1)[:, 0]}, has_kernel=False),
    Case(
        "to_rois",
        regionops.to_rois,
        lambda make: {"boxes": make.boxes(make.images, make.count)},
        variables=("boxes",),
        has_kernel=False,
    ),
]


def _anchors(map_size, count):
    return lambda like: regionops.anchor_grid(map_size, 1, range(1, count + 1), range(1, count + 1), like=like)


_ONE_ANCHOR = [(1, 1, 1, 1), (1, 4, 1, 1), (1, 1, 1, 4), (1, 2)]
LIMITS = [
    Limit(regionops.proposal, [(1, 1, 8193, 8192), (1, 4, 8193, 8192), (8193, 8192, 1, 4), (1, 2)], TOO_MANY),
    Limit(bound(regionops.proposal, post_nms_top_n=MANY), _ONE_ANCHOR, "post_nms_top_n must be between 0 and 67108864"),
    Limit(mxnet.MultiProposal, [(1, 24, 4096, 4096), (1, 48, 4096, 4096), (1, 3)], TOO_MANY),
    Limit(
        bound(mxnet.MultiProposal, scales=range(1, 87)),
        [(1, 516, 1, 1), (1, 1032, 1, 1), (1, 3)],
        "at most 256 anchors",
    ),
    Limit(_anchors((1, 2**20 + 1), 1), [(1,)], "map_size must be between 0 and 1048576"),
    Limit(_anchors(4096, 3), [(1,)], TOO_MANY),
    Limit(_anchors(1, 10_000), [(1,)], "at most 65536 anchors at a pixel"),
]

HUGE_RESULTS = [
    lambda ones: regionops.proposal(ones(1, 1, 2, 2), ones(1, 4, 2, 2), ones(2, 2, 1, 4), (8, 8), post_nms_top_n=2**26)
]
HUGE_SCRATCH = [
    lambda ones: regionops.proposal(ones(2, 1, 8192, 8192), ones(2, 4, 8192, 8192), ones(8192, 8192, 1, 4), (8, 8))
]


WRONG_SIZES = [
    WrongSizes(
        "proposal",
        lambda *arrays: regionops.proposal(*arrays, post_nms_top_n=2),
        [(2, 1, 2, 3), (2, 4, 2, 3), (2, 3, 1, 4), (2, 2)],
        [
            ({1: (2, 4, 3, 2)}, "deltas must have shape"),
            ({2: (3, 2, 1, 4)}, "anchors must have shape (None, None, None, 4)"),
            ({3: (1, 2)}, "image_sizes must have shape (None, 2)"),
        ],
    ),
    WrongSizes(
        "to_rois",
        lambda boxes, counts: regionops.to_rois(boxes, as_integers(counts)),
        [(2, 3, 4), (2,)],
        [({1: (1,)}, "counts must have shape (None,)"), ({0: (2, 3, 5)}, "boxes must have shape (N, n, 4)")],
    ),
    WrongSizes(
        "Proposal",
        lambda *arrays: mxnet.Proposal(*arrays, scales=(1,), ratios=(1,), rpn_post_nms_top_n=2),
        [(1, 2, 2, 3), (1, 4, 2, 3), (1, 3)],
        [
            ({0: (2, 2, 2, 3), 1: (2, 4, 2, 3), 2: (2, 3)}, "cls_prob must hold one image"),
            ({1: (1, 4, 3, 2)}, "bbox_pred must have shape (None, 4, None, None)"),
            ({2: (1, 4)}, "im_info must have shape (None, 3)"),
        ],
    ),
]


def _in_a_model(model):
    levels = [model.maps(3)] * 5, [model.maps(12)] * 5, [model.rand(model.height, model.width, 3, 4)] * 5
    return regionops.proposal(*levels, (99, 99), layout=model.layout).boxes


MODEL_CALLS = [("proposal", _in_a_model)]
