"""What the averaging operators refuse, beyond what all pooling does."""

import numpy as np
import pytest
import torch

import regionops
from regionops import multiscale_roi_align
from tests.ops.roi_align.multiscale import SCALES, problem

MAPS, BOXES = np.ones((2, 4, 8, 8), np.float32), np.array([[0, 1, 1, 6, 6]], np.float32)


@pytest.mark.parametrize("operator", [regionops.roi_align, regionops.prroi_pool], ids=lambda each: each.__name__)
def test_options_of_one_operator(operator):
    wrong = {
        regionops.roi_align: [{"sampling_ratio": 2.0}, {"sampling_ratio": 1025}, {"aligned": "no"}, {"box_grad": None}],
        regionops.prroi_pool: [{"layout": None}],
    }
    for keywords in wrong[operator]:
        with pytest.raises((TypeError, ValueError), match=f"{operator.__name__}: {next(iter(keywords))} must be"):
            operator(MAPS, BOXES, 2, **keywords)


def _with(level, change):
    return lambda maps: [change(each) if place == level else each for place, each in enumerate(maps)]


@pytest.mark.parametrize(
    ("change", "keywords", "error", "message"),
    [
        (lambda maps: maps[0], {}, TypeError, "inputs must be a list of maps, got numpy.ndarray"),
        (lambda maps: maps[:2], {}, ValueError, "a map for each of the 3 spatial_scales, got 2"),
        (lambda maps: [], {"spatial_scales": []}, ValueError, "spatial_scales must be one or more positive"),
        (lambda maps: maps[:1] * 17, {"spatial_scales": range(17, 0, -1)}, ValueError, "between 1 and 16 levels"),
        (_with(1, torch.tensor), {}, TypeError, r"inputs\[1\] must be a NumPy array like inputs\[0\]"),
        (_with(2, np.float64), {}, TypeError, r"inputs\[2\] must be float32, got float64"),
        (_with(1, lambda each: each[:1]), {}, ValueError, r"inputs\[1\] must have shape \(2, 3, H, W\)"),
        (_with(1, lambda each: each[:, :2]), {}, ValueError, r"inputs\[1\] must have shape \(2, 3, H, W\)"),
        (_with(0, lambda each: each[0]), {}, ValueError, r"inputs\[0\] must have shape \(N, C, H, W\)"),
        (_with(2, lambda each: each[..., :0]), {}, ValueError, r"inputs\[2\] must have at least one pixel"),
        (list, {"spatial_scales": SCALES[::-1]}, ValueError, "spatial_scales must fall"),
        (list, {"spatial_scales": (1, 0.5, np.nan)}, ValueError, "spatial_scales must be one or more positive"),
        (list, {"canonical_scale": np.nan}, ValueError, "canonical_scale must be positive"),
        (list, {"canonical_level": -5000}, ValueError, "canonical_level must be within"),
        (list, {"sampling_ratio": 5000}, ValueError, "sampling_ratio must be at most"),
    ],
)
def test_errors(change, keywords, error, message):
    maps, boxes, _ = problem(8)
    with pytest.raises(error, match=f"multiscale_roi_align: .*{message}"):
        multiscale_roi_align(change(maps), boxes, 2, **{"spatial_scales": SCALES} | keywords)
