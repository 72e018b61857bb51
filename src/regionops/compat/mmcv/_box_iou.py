"""The overlap of rotated boxes."""

from torch import Tensor

from regionops.compat._tensors import check_tensor, fill
from regionops.ops.box_iou import api

_MODES = {0: "iou", 1: "iof"}


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    """`ious` is flat, and has no gradient. Columns after the fifth are not read: mmrotate leaves its scores there."""
    name = "box_iou_rotated"
    if mode_flag not in _MODES:
        raise ValueError(f"{name}: mode_flag must be 0 for IoU or 1 for IoF, got {mode_flag!r}")
    for argument, boxes in ("boxes1", boxes1), ("boxes2", boxes2):
        check_tensor(name, argument, boxes, "K", "5 or more")
    first, second = boxes1.detach()[:, :5], boxes2.detach()[:, :5]
    fill(ious, api.box_iou_rotated(first, second, mode=_MODES[mode_flag], aligned=bool(aligned)).flatten())
