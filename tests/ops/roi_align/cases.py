"""The averaging operators with their options, and their entries in the tests of every operator."""

import numpy as np
import torch

import regionops
from tests.ops.common.pooling import (
    Pooling,
    huge_result,
    huge_scratch,
    large_maps,
    maps_and_rois,
    pooling_limits,
    sampling_limit,
    whole_maps,
)
from tests.ops.roi_align import reference
from tests.support.case import Case, Limit, LongCall, Module, WrongSizes, bound

ALIGN = Pooling("align-2-aligned", "roi_align", reference.roi_align, {"sampling_ratio": 2, "aligned": True})
ADAPTIVE = Pooling("align-adaptive", "roi_align", reference.roi_align)
PRECISE = Pooling("precise", "prroi_pool", reference.prroi_pool)
OTHER_ALIGNS = [
    Pooling("align-adaptive-aligned", "roi_align", reference.roi_align, {"aligned": True}),
    Pooling("align-1", "roi_align", reference.roi_align, {"sampling_ratio": 1}),
    Pooling("align-3-aligned", "roi_align", reference.roi_align, {"sampling_ratio": 3, "aligned": True}),
    Pooling("align-9-aligned", "roi_align", reference.roi_align, {"sampling_ratio": 9, "aligned": True}),
]


def _pyramid(make):
    coarse = make.normal(make.images, make.channels, (make.height + 1) // 2, (make.width + 1) // 2)
    return {"maps": make.maps(), "coarse": coarse, "rois": make.rois()}


def _multiscale(maps, coarse, rois, layout):
    return regionops.multiscale_roi_align([maps, coarse], rois, (3, 2), [0.5, 0.25], canonical_scale=21, layout=layout)


def _pool_what_nms_keeps(maps, boxes, scores):
    kept = [boxes[image][regionops.nms(boxes[image], scores[image], 0.2)] for image in range(2)]
    return regionops.roi_align(maps, kept, 2, 0.5, 2)


def _maps_and_padded_boxes(make):
    return {"maps": make.maps(), "boxes": make.boxes(make.images, make.count)}


ALIGNED = Case(
    "roi_align-aligned",
    lambda maps, rois: regionops.roi_align(maps, rois, (3, 2), 0.5, 2, True, box_grad=True),
    maps_and_rois,
    variables=("maps", "rois"),
)
MULTISCALE = Case("multiscale_roi_align", _multiscale, _pyramid, maps=("maps", "coarse"), variables=("maps", "coarse"))
PRROI_POOL = Case(
    "prroi_pool",
    lambda maps, rois, layout: regionops.prroi_pool(maps, rois, (3, 2), 0.5, layout=layout),
    maps_and_rois,
    maps=("maps",),
    variables=("maps", "rois"),
)
CASES = [
    Case(
        "roi_align",
        lambda maps, rois, layout: regionops.roi_align(maps, rois, (3, 2), 0.5, box_grad=True, layout=layout),
        maps_and_rois,
        maps=("maps",),
        variables=("maps", "rois"),
    ),
    ALIGNED,
    Case(
        "roi_align-list",
        lambda maps, boxes: regionops.roi_align(maps, [boxes[0], boxes[1]], (3, 2), 0.5),
        _maps_and_padded_boxes,
        variables=("maps",),
    ),
    Case(
        "roi_align-after-nms",
        _pool_what_nms_keeps,
        lambda make: _maps_and_padded_boxes(make) | {"scores": make.normal(make.images, make.count)},
        variables=("maps",),
        varies=True,
    ),
    MULTISCALE,
    PRROI_POOL,
]

_SIZE, _SCALE = np.array([3, 2]), np.float32(0.5)
MODULES = [
    Module("RoIAlign", lambda: regionops.torch.RoIAlign(_SIZE, _SCALE, np.int64(2), np.True_, box_grad=True), ALIGNED),
    Module(
        "MultiScaleRoIAlign",
        lambda: regionops.torch.MultiScaleRoIAlign(_SIZE, np.array([0.5, 0.25]), canonical_scale=np.int32(21)),
        MULTISCALE,
        lambda maps, coarse, rois: ([maps, coarse], rois),
    ),
    Module("PrRoIPool", lambda: regionops.torch.PrRoIPool(_SIZE, _SCALE), PRROI_POOL),
]


def _equal_levels(maps, boxes, size, levels=1, **keywords):
    scales = [2.0**-level for level in range(levels)]
    return regionops.multiscale_roi_align([maps] * levels, boxes, size, scales, **keywords)


LIMITS = [
    *pooling_limits(regionops.roi_align),
    *pooling_limits(regionops.prroi_pool),
    *pooling_limits(_equal_levels),
    sampling_limit(regionops.roi_align),
    sampling_limit(_equal_levels),
    Limit(bound(_equal_levels, 1, levels=17), [(1, 1, 8, 8), (1, 5)], "between 1 and 16 levels"),
]

_POOLINGS = regionops.roi_align, regionops.prroi_pool, bound(_equal_levels, levels=2, sampling_ratio=-1)
HUGE_RESULTS = [*map(huge_result, _POOLINGS)]
HUGE_SCRATCH = [*map(huge_scratch, _POOLINGS)]
LONG_CALLS = [
    LongCall(
        ("_fill_weights",), lambda: regionops.roi_align(large_maps(), whole_maps(500_000), 2, sampling_ratio=1024)
    ),
    LongCall(
        ("roi_align_forward_packed", "roi_align_grad_input_packed", "roi_align_grad_boxes"),
        lambda: regionops.prroi_pool(large_maps(), whole_maps(4000).requires_grad_(), 2),
    ),
    LongCall(
        ("average_forward_direct", "average_grad_input_direct"),
        lambda: regionops.prroi_pool(large_maps()[:, :1], whole_maps(40_000), 2),
    ),
    LongCall(
        ("roi_align_forward_channels_last",),
        lambda: regionops.prroi_pool(torch.ones(2**16).expand(1, 1000, 1000, -1), whole_maps(4), (1, 1), layout="NHWC"),
    ),
]


WRONG_SIZES = [
    WrongSizes(
        "prroi_pool",
        lambda maps, boxes: regionops.prroi_pool(maps, boxes, 2),
        [(2, 8, 5, 6), (3, 5)],
        [
            ({1: (3, 6)}, "boxes must have shape (K, 5)"),
            ({0: (2, 8, 0, 0)}, "input must have at least one pixel"),
            ({0: (1, 1, 1, 2**20 + 1)}, "there may be at most 1048576 columns in input"),
        ],
    ),
    WrongSizes(
        "multiscale_roi_align",
        lambda fine, coarse, boxes: regionops.multiscale_roi_align([fine, coarse], boxes, 2, (1, 0.5)),
        [(2, 8, 5, 6), (2, 8, 2, 3), (3, 5)],
        [
            ({1: (1, 8, 2, 3)}, "inputs[1] must have shape (None, None, H, W)"),
            ({1: (2, 8, 0, 3)}, "inputs[1] must have at least one pixel"),
        ],
    ),
]


def _pyramid_in_a_model(model):
    scales = 1, 0.5, 0.25, 0.125
    return regionops.multiscale_roi_align([model.maps()] * 4, model.rois, model.size, scales, layout=model.layout)


MODEL_CALLS = [
    ("roi_align", lambda model: model.pool(regionops.roi_align)),
    ("prroi_pool", lambda model: model.pool(regionops.prroi_pool)),
    ("multiscale_roi_align", _pyramid_in_a_model),
]
