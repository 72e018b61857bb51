"""CenterNet's compiled module `external.nms`.

The soft forms work in place on float32 rows that start with `(x1, y1, x2, y2, score)`, and return `[0, …, kept - 1]`.
CenterNet ignores that list and reads the whole array, so the rows left behind the kept ones are part of the result.
`regionops.soft_nms` has no such rows, and other rules for ties and for low scores, so these have a kernel of their own.
"""

import numpy as np
from numpy.typing import NDArray

from regionops.compat._arrays import check_rows
from regionops.compat.cython_nms import nms
from regionops.ops.common.arguments import integer, number
from regionops.ops.nms.op import soft_nms_in_place
from regionops.ops.nms.shapes import GAUSSIAN, Decay

__all__ = ["nms", "soft_nms", "soft_nms_39", "soft_nms_merge"]

_Floats = NDArray[np.float32]


def soft_nms(
    boxes: _Floats, sigma: float = 0.5, Nt: float = 0.3, threshold: float = 0.001, method: int = 0
) -> list[int]:
    """Move the best box to the front, lower the scores of those that it intersects, and repeat with the rest.

    Args:
        boxes: `(N, 5 or more)`. Only the first five columns move.
        sigma: The width of the Gaussian.
        Nt: Only an IoU strictly above this lowers a score, unless the method is Gaussian.
        threshold: A box that intersects a pick and then scores less is overwritten with the last remaining one.
        method: 1 multiplies a score by `1 - IoU`, 2 by `exp(-IoU² / sigma)`, and any other by 0.
    """
    name = "soft_nms"
    check_rows(name, "boxes", boxes, "float32", 5)
    return _rescore(name, boxes, _decay(name, sigma, Nt, threshold, method))


def soft_nms_39(
    boxes: _Floats, sigma: float = 0.5, Nt: float = 0.3, threshold: float = 0.001, method: int = 0
) -> list[int]:
    """`soft_nms` of `(N, 39 or more)` rows, whose 17 keypoints stay with each kept box."""
    name = "soft_nms_39"
    check_rows(name, "boxes", boxes, "float32", 39)
    return _rescore(name, boxes, _decay(name, sigma, Nt, threshold, method), columns=39)


def soft_nms_merge(
    boxes: _Floats,
    sigma: float = 0.5,
    Nt: float = 0.3,
    threshold: float = 0.001,
    method: int = 0,
    weight_exp: float = 6,
) -> list[int]:
    """`soft_nms` of `(N, 7 or more)` rows, in which a pick's corners become a mean with those that it intersects.

    A box whose score is multiplied by `w` counts `(1 - w) ** weight_exp` times its corner's score: column 5 for the top
    left, and column 6 for the bottom right. As in the original, those two columns do not move with their boxes.
    """
    name = "soft_nms_merge"
    check_rows(name, "boxes", boxes, "float32", 7)
    decay = _decay(name, sigma, Nt, threshold, method)
    return _rescore(name, boxes, decay, merge_exponent=number(name, "weight_exp", weight_exp))


def _decay(operator: str, sigma: float, Nt: float, threshold: float, method: int) -> Decay:
    decay = Decay(
        np.float32(number(operator, "sigma", sigma)),
        np.float32(number(operator, "Nt", Nt)),
        np.float32(number(operator, "threshold", threshold)),
        integer(operator, "method", method),
    )
    if decay.method < 0:
        raise ValueError(f"{operator}: method must not be negative, got {method}")
    if decay.method == GAUSSIAN and decay.sigma == 0:
        raise ValueError(f"{operator}: sigma must not be 0")
    return decay


def _rescore(
    operator: str, boxes: _Floats, decay: Decay, columns: int = 5, merge_exponent: float | None = None
) -> list[int]:
    if not boxes.flags.writeable:
        raise ValueError(f"{operator}: boxes must be writable, since they are changed in place")
    if not len(boxes):
        return []
    rows = np.require(boxes, requirements=["ALIGNED"])
    kept = soft_nms_in_place(rows, decay, columns, merge_exponent)
    boxes[...] = rows
    if kept < 0:
        raise ZeroDivisionError(f"{operator}: the scores of a merged corner sum to 0")
    return list(range(kept))
