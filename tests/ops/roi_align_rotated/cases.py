"""Inputs for `roi_align_rotated`, and its entries in the tests of every operator."""

import numpy as np
import torch

import regionops
from tests.ops.common.pooling import large_maps, pooling_limits, problem, sampling_limit
from tests.support.case import Case, LongCall, Module, WrongSizes


@np.errstate(invalid="ignore")
def turned(rois, angles):
    """Upright `(K, 5)` boxes, turned about their centres."""
    return np.column_stack([rois[:, 0], (rois[:, 1:3] + rois[:, 3:]) / 2, rois[:, 3:] - rois[:, 1:3], angles]).astype(
        rois.dtype
    )


def rotated_problem(seed, *arguments, **keywords):
    """`problem`, with any angles."""
    maps, boxes, gradient = problem(seed, *arguments, **keywords)
    return maps, turned(boxes, np.random.default_rng(seed).uniform(-4, 4, len(boxes))), gradient


def _maps_and_rois(make):
    rois = make.rois()
    return {"maps": make.maps(), "rois": turned(rois, make.normal(len(rois)))}


FIXED = Case(
    "roi_align_rotated-fixed",
    lambda maps, rois: regionops.roi_align_rotated(maps, rois, (3, 2), 0.5, 2, False, degrees=True, clockwise=False),
    _maps_and_rois,
    variables=("maps",),
)
ADAPTIVE = Case(
    "roi_align_rotated",
    lambda maps, rois, layout: regionops.roi_align_rotated(maps, rois, (3, 2), 0.5, layout=layout),
    _maps_and_rois,
    maps=("maps",),
    variables=("maps",),
)
CASES = [ADAPTIVE, FIXED]


def _module():
    angles = {"degrees": np.True_, "clockwise": np.False_}
    return regionops.torch.RoIAlignRotated(np.array([3, 2]), np.float32(0.5), np.int64(2), np.False_, **angles)


MODULES = [Module("RoIAlignRotated", _module, FIXED)]

LIMITS = [
    limit._replace(shapes=[limit.shapes[0], (limit.shapes[1][0], 6)])
    for limit in (*pooling_limits(regionops.roi_align_rotated), sampling_limit(regionops.roi_align_rotated))
]
HUGE_RESULTS = [lambda ones: regionops.roi_align_rotated(ones(1, 4096, 8, 8), 0 * ones(2**16, 6), 2)]
HUGE_SCRATCH = [
    lambda ones: regionops.roi_align_rotated(ones(1, 32, 2**15, 2**15), torch.tensor([[0, 1e4, 1e4, 3e4, 3e4, 1]]), 2)
]
LONG_CALLS = [
    LongCall(
        ("roi_align_rotated_forward", "roi_align_rotated_backward"),
        lambda: regionops.roi_align_rotated(
            large_maps(), torch.tensor([0.0, 500, 500, 900, 900, 1]).repeat(8000, 1), 2
        ),
    )
]

WRONG_SIZES = [
    WrongSizes(
        "roi_align_rotated",
        lambda maps, boxes: regionops.roi_align_rotated(maps, boxes, 2, sampling_ratio=1),
        [(2, 8, 5, 6), (3, 6)],
        [({1: (3, 7)}, "boxes must have shape (K, 6)"), ({0: (2, 8, 0, 0)}, "input must have at least one pixel")],
    )
]


def _in_a_model(model):
    rois = regionops.to_rois(model.rotated[None], rotated=True)
    return regionops.roi_align_rotated(model.maps(), rois, model.size, 0.5, 2, layout=model.layout)


MODEL_CALLS = [("roi_align_rotated", _in_a_model)]
