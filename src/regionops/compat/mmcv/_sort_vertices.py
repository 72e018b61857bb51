"""The one compiled step of mmcv's differentiable IoU: putting the vertices of an intersection in order."""

import math

import torch
from torch import Tensor

from regionops.compat._tensors import check_tensor

_CORNERS = 8
"""Of both boxes. They come first, and the crossings of their edges follow. An intersection has no more vertices."""
_CANDIDATES = 24


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """int32 `(B, K, 9)`: the distinct valid vertices by their angle about the origin, and then the first again.

    The rest, or all if there are fewer than three, is the index of an invalid crossing. The caller has put that at the
    origin, where it adds no area.
    """
    name = "diff_iou_rotated_sort_vertices_forward"
    check_tensor(name, "vertices", vertices, "B", "K", _CANDIDATES, 2)
    check_tensor(name, "mask", mask, *vertices.shape[:3])
    vertices, mask = vertices.detach(), mask.bool()
    places = torch.arange(_CANDIDATES, device=mask.device)
    order = torch.atan2(vertices[..., 1], vertices[..., 0]).where(mask, math.inf).argsort(dim=2, stable=True)
    ring, count = vertices.take_along_dim(order[..., None], 2), mask.sum(2, keepdim=True)

    # Rounding can split one vertex into several. Those that lie nearest to the one before them are left out.
    before = ring.take_along_dim(((places - 1) % count.clamp(min=1))[..., None], 2)
    gaps = (ring - before).abs().sum(3).where(places < count, 0)
    widest, chosen = (each[..., :_CORNERS] for each in gaps.sort(dim=2, descending=True, stable=True))
    count = (widest > 0).sum(2, keepdim=True)
    polygon = order.gather(2, chosen.where(widest > 0, _CANDIDATES - 1).sort(2).values)

    slots = places[: _CORNERS + 1]
    closed = polygon.gather(2, slots % count.clamp(min=1))
    padding = _CORNERS + mask[..., _CORNERS:].int().argmin(2, keepdim=True)
    return closed.where((slots <= count) & (count >= 3), padding).int()
