"""In the place of `mmcv.ops.diff_iou_rotated`, whose Python loses accuracy as boxes lie farther from the origin."""

from torch import Tensor

from regionops.ops.box_iou.api import box_iou_rotated

__all__ = ["diff_iou_rotated_2d"]


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """The `(B, K)` overlaps of two `(B, K, 5)` tensors of rotated boxes, row by row. Both get gradients."""
    return box_iou_rotated(box1, box2, aligned=True)
