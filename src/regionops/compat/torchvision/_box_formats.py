"""torchvision's formats of boxes, as the rows that our operators take. This is also TorchScript."""

import torch
from torch import Tensor


def columns_of(fmt: str) -> int:
    """4 for upright boxes, more for rotated ones, and 0 for an unknown format."""
    if fmt in ("xyxy", "xywh", "cxcywh"):
        return 4
    if fmt in ("cxcywhr", "xywhr"):
        return 5
    return 8 if fmt == "xyxyxyxy" else 0


def as_upright(boxes: Tensor, fmt: str) -> Tensor:
    """Rows of `(x1, y1, x2, y2)`."""
    if fmt == "xyxy":
        return boxes
    point, size = boxes.split_with_sizes([2, 2], -1)
    if fmt == "xywh":
        return torch.cat([point, point + size], -1)
    return torch.cat([point.sub(size, alpha=0.5), point.add(size, alpha=0.5)], -1)


def as_rotated(boxes: Tensor, fmt: str) -> Tensor:
    """Rows of `(cx, cy, w, h, angle)`, with the angle in degrees and anticlockwise.

    Four corners stand for the rectangle that has their first edge, and the length of their second.
    """
    if fmt == "cxcywhr":
        return boxes
    if fmt == "xywhr":
        x, y, width, height, degrees = boxes.unbind(-1)
        angle = degrees.deg2rad()
    else:
        x, y, x2, y2, x3, y3, _, _ = boxes.unbind(-1)
        across, up = x2 - x, y - y2
        width, height, angle = across.hypot(up), (x3 - x2).hypot(y3 - y2), up.atan2(across)
        degrees = angle.rad2deg()
    cos, sin = angle.cos(), angle.sin()
    centre_x = x.add(width * cos + height * sin, alpha=0.5)
    centre_y = y.add(height * cos - width * sin, alpha=0.5)
    return torch.stack([centre_x, centre_y, width, height, degrees], -1)
