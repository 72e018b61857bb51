"""The same boxes through each operator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regionops import prroi_pool, roi_align, roi_pool

Floats = NDArray[np.float32]

BINS = 14


class Spot(NamedTuple):
    """A square box. The centre is a share of the width and height, and the side of the shorter."""

    x: float
    y: float
    side: float


# Bins of many pixels tell the operators' averages apart, and bins of less than one show their rounding.
PORTRAIT_SPOTS = (Spot(0.436, 0.21, 0.38), Spot(0.335, 0.753, 0.18), Spot(0.398, 0.198, 0.02))
ANY_SPOTS = (Spot(0.5, 0.5, 0.6), Spot(0.35, 0.6, 0.2), Spot(0.55, 0.45, 0.02))


def place_boxes(photograph: Floats, spots: Sequence[Spot]) -> Floats:
    """Rows of `(0, x1, y1, x2, y2)`, where pixel `k` reaches from `k` to `k + 1`."""
    height, width = photograph.shape[:2]
    boxes = []
    for spot in spots:
        x, y, reach = spot.x * width, spot.y * height, spot.side * min(height, width) / 2
        boxes.append((0, x - reach, y - reach, x + reach, y + reach))
    return np.array(boxes, np.float32)


def pool_with_each_operator(photograph: Floats, boxes: Floats) -> dict[str, Floats]:
    """`(K, BINS, BINS, 3)` for each operator's name, with the boxes put into that operator's coordinates."""
    maps = photograph[None]
    first_and_last_pixels = np.maximum(boxes - np.array([0, 0, 0, 1, 1], np.float32), 0)
    from_pixel_centres = boxes - np.array([0, 0.5, 0.5, 0.5, 0.5], np.float32)
    return {
        "roi_pool": roi_pool(maps, first_and_last_pixels, BINS, layout="NHWC"),
        "roi_align": roi_align(maps, boxes, BINS, sampling_ratio=2, aligned=True, layout="NHWC"),
        "prroi_pool": prroi_pool(maps, from_pixel_centres, BINS, layout="NHWC"),
    }
