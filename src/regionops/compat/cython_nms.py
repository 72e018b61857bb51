"""Faster R-CNN's compiled modules `utils.cython_nms`, `nms.cpu_nms` and `nms.gpu_nms`.

`dets` has float32 rows of `(x1, y1, x2, y2, score)`, and both ends count as inside a box. Each function returns a list
of the kept rows' indices, by falling score.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from regionops.compat._arrays import check_rows
from regionops.compat._thresholds import just_below
from regionops.ops.box_iou.api import box_iou
from regionops.ops.common.arguments import number
from regionops.ops.nms import api

__all__ = ["cpu_nms", "gpu_nms", "nms", "nms_new"]

_MOSTLY_INSIDE = 0.95


def nms(dets: NDArray[np.float32], thresh: float) -> list[int]:
    """NMS in which an IoU of `thresh` or more suppresses a box.

    The IoU is computed in float32. `thresh` is not rounded to float32.
    """
    return _suppress_above("nms", dets, just_below(number("nms", "thresh", thresh)))


def cpu_nms(dets: NDArray[np.float32], thresh: float) -> list[int]:
    """The same as `nms`."""
    return _suppress_above("cpu_nms", dets, just_below(number("cpu_nms", "thresh", thresh)))


def gpu_nms(dets: NDArray[np.float32], thresh: float, device_id: int = 0) -> list[int]:
    """NMS in which only an IoU strictly above `thresh` suppresses a box.

    The comparison is in float32. Despite its name, the function runs on the CPU, and ignores `device_id`.
    """
    check_rows("gpu_nms", "dets", dets, "float32", 5)
    if len(dets) and dets.shape[1] != 5:  # the original would read its rows out of step
        raise ValueError(f"gpu_nms: dets must have shape (N, 5), got {dets.shape}")
    return _suppress_above("gpu_nms", dets, number("gpu_nms", "thresh", thresh))


def nms_new(dets: NDArray[np.float32], thresh: float) -> list[int]:
    """Like `nms`, but a kept box also suppresses a box if more than 95% of either one lies inside the other."""
    limit = just_below(number("nms_new", "thresh", thresh))
    order, keep = _order("nms_new", dets), []
    while len(order):
        keep.append(int(order[0]))
        best, others = dets[order[:1], :4], dets[order[1:], :4]
        covered = np.fmax(
            box_iou(best, others, mode="iof", pixel_offset=1)[0],
            box_iou(others, best, mode="iof", pixel_offset=1)[:, 0],
        )
        overlaps = box_iou(best, others, pixel_offset=1)[0]
        order = order[1:][~((overlaps > limit) | (covered.astype(np.float64) > _MOSTLY_INSIDE))]
    return keep


def _suppress_above(operator: str, dets: NDArray[np.float32], threshold: float) -> list[int]:
    order = _order(operator, dets)
    if not len(order):
        return []
    equal_scores = np.zeros(len(order), np.float32)  # which leave the boxes in this order
    boxes: NDArray[Any] = dets[order, :4]
    keep: list[int] = order[api.nms(boxes, equal_scores, threshold, pixel_offset=1)].tolist()
    return keep


def _order(operator: str, dets: NDArray[np.float32]) -> NDArray[np.intp]:
    """The originals reverse NumPy's default sort, which is not stable. Only that sort breaks ties as they do."""
    check_rows(operator, "dets", dets, "float32", 5)
    return dets[:, 4].argsort()[::-1] if len(dets) else np.zeros(0, np.intp)
