"""Fast R-CNN's compiled module `utils.cython_bbox`, which trackers install as the package `cython_bbox`."""

import numpy as np
from numpy.typing import NDArray

from regionops.compat._arrays import check_rows
from regionops.ops.box_iou.api import box_iou

__all__ = ["bbox_overlaps"]


def bbox_overlaps(boxes: NDArray[np.float64], query_boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """The `(N, K)` IoU of float64 rows that start with `(x1, y1, x2, y2)`. Both ends count as inside a box.

    Boxes that do not intersect give 0, even if neither has an area, and so does a box that is not finite.
    """
    check_rows("bbox_overlaps", "boxes", boxes, "float64", 4)
    check_rows("bbox_overlaps", "query_boxes", query_boxes, "float64", 4)
    if not len(boxes) or not len(query_boxes):
        return np.zeros((len(boxes), len(query_boxes)))
    overlaps = box_iou(boxes[:, :4], query_boxes[:, :4], pixel_offset=1)
    return np.fmax(overlaps, 0, out=overlaps)
