"""`roi_pool`, and its entries in the tests of every operator."""

import numpy as np

import regionops
from tests.ops.common.pooling import (
    Pooling,
    huge_result,
    huge_scratch,
    large_maps,
    maps_and_rois,
    pooling_limits,
    whole_maps,
)
from tests.ops.roi_pool import reference
from tests.support.case import Case, LongCall, Module, WrongSizes

MAXIMUM = Pooling("maximum", "roi_pool", reference.roi_pool)


ROI_POOL = Case(
    "roi_pool",
    lambda maps, rois, layout: regionops.roi_pool(maps, rois, (3, 2), 0.5, layout=layout),
    maps_and_rois,
    maps=("maps",),
    variables=("maps",),
)
WITH_INDICES = Case(
    "roi_pool-indices",
    lambda maps, rois: regionops.roi_pool(maps, rois, (3, 2), 0.5, return_indices=True),
    maps_and_rois,
    variables=("maps",),
)
CASES = [ROI_POOL, WITH_INDICES]
MODULES = [Module("RoIPool", lambda: regionops.torch.RoIPool(np.array([3, 2]), np.float32(0.5)), ROI_POOL)]

LIMITS = pooling_limits(regionops.roi_pool)
HUGE_RESULTS = [huge_result(regionops.roi_pool)]
HUGE_SCRATCH = [huge_scratch(regionops.roi_pool)]
LONG_CALLS = [LongCall(("roi_pool_forward_packed",), lambda: regionops.roi_pool(large_maps(), whole_maps(20_000), 2))]


WRONG_SIZES = [
    WrongSizes(
        "roi_pool",
        lambda maps, boxes: regionops.roi_pool(maps, [boxes, boxes], 2),
        [(2, 8, 5, 6), (3, 4)],
        [
            ({0: (3, 8, 5, 6)}, "input must have an image for each of the 2 arrays"),
            ({1: (3, 5)}, "boxes[0] must have shape (K, 4)"),
        ],
    )
]


MODEL_CALLS = [("roi_pool", lambda model: model.pool(regionops.roi_pool))]
