"""In the place of `mmcv.ops.diff_iou_rotated`, whose Python loses accuracy as boxes lie farther from the origin."""

import torch
from torch import Tensor

from regionops.ops.box_iou.api import box_iou_rotated

__all__ = ["diff_iou_rotated_2d", "diff_iou_rotated_3d"]


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """The `(B, K)` overlaps of two `(B, K, 5)` tensors of rotated boxes, row by row. Both get gradients."""
    return box_iou_rotated(box1, box2, aligned=True)


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    """The same for `(B, K, 7)` rows of a centre `(x, y, z)`, the sides along those axes, and an angle about z."""
    columns = [0, 1, 3, 4, 6]
    covered = box_iou_rotated(box3d1[..., columns], box3d2[..., columns], mode="iof", aligned=True)
    first, second = box3d1.to(covered.dtype), box3d2.to(covered.dtype)
    distance, reach, other_reach = second[..., 2] - first[..., 2], first[..., 5] / 2, second[..., 5] / 2
    height = torch.minimum(reach, distance + other_reach) - torch.maximum(-reach, distance - other_reach)
    intersection = covered * first[..., 3] * first[..., 4] * height.clamp(min=0)
    return intersection / (first[..., 3:6].prod(-1) + second[..., 3:6].prod(-1) - intersection)
