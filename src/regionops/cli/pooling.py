"""The same boxes through each operator, and a rotated box beside the upright box that encloses it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regionops import prroi_pool, roi_align, roi_align_rotated, roi_pool

Floats = NDArray[np.float32]

BINS = 14
ROTATED_BINS = (42, 28)
"""Rows and columns. A rotated box has the same proportions, so that its bins are square."""


class Spot(NamedTuple):
    """A square box. The centre is a share of the width and height, and the side of the shorter."""

    x: float
    y: float
    side: float


class RotatedSpot(NamedTuple):
    """The centre is a share of the width and height, and the box's height of the shorter."""

    x: float
    y: float
    height: float
    degrees: float


class RotatedBox(NamedTuple):
    """In pixels, where pixel `k` reaches from `k` to `k + 1`. A positive angle turns it clockwise on the screen."""

    x: float
    y: float
    width: float
    height: float
    degrees: float

    def corners(self) -> Floats:
        """`(4, 2)` rows of `(x, y)`, clockwise from the box's own top left corner."""
        cosine, sine = np.cos(np.radians(self.degrees)), np.sin(np.radians(self.degrees))
        upright = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (self.width / 2, self.height / 2)
        return np.asarray(upright @ [(cosine, sine), (-sine, cosine)] + (self.x, self.y), np.float32)

    def enclosing(self) -> Floats:
        """The smallest upright box around it, as `(0, x1, y1, x2, y2)`."""
        corners = self.corners()
        return np.array([0, *corners.min(axis=0), *corners.max(axis=0)], np.float32)


class RotatedPooling(NamedTuple):
    """The bins are `(rows, columns, 3)`."""

    box: RotatedBox
    bins: Floats
    enclosing_bins: Floats


# Bins of many pixels tell the operators' averages apart, and bins of less than one show their rounding.
PORTRAIT_SPOTS = (Spot(0.436, 0.21, 0.38), Spot(0.335, 0.753, 0.18), Spot(0.398, 0.198, 0.02))
ANY_SPOTS = (Spot(0.5, 0.5, 0.6), Spot(0.35, 0.6, 0.2), Spot(0.55, 0.45, 0.02))
# The space shuttle on the mission patch, with its nose at the box's top.
PORTRAIT_ROTATED_SPOT = RotatedSpot(0.335, 0.768, 0.114, 74)
ANY_ROTATED_SPOT = RotatedSpot(0.5, 0.5, 0.6, 30)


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


def place_rotated_box(photograph: Floats, spot: RotatedSpot) -> RotatedBox:
    height, width = photograph.shape[:2]
    rows, columns = ROTATED_BINS
    box_height = spot.height * min(height, width)
    return RotatedBox(spot.x * width, spot.y * height, box_height * columns / rows, box_height, spot.degrees)


def pool_rotated_box(photograph: Floats, box: RotatedBox) -> RotatedPooling:
    """The box through `roi_align_rotated`, and the upright box around it through `roi_align`, in bins of one size."""
    maps, enclosing = photograph[None], box.enclosing()
    bins = roi_align_rotated(maps, np.array([(0, *box)], np.float32), ROTATED_BINS, degrees=True, layout="NHWC")
    bin_size = box.height / ROTATED_BINS[0]
    columns, rows = (round(side / bin_size) for side in enclosing[3:] - enclosing[1:3])
    enclosing_bins = roi_align(maps, enclosing[None], (rows, columns), aligned=True, layout="NHWC")
    return RotatedPooling(box, bins[0], enclosing_bins[0])
