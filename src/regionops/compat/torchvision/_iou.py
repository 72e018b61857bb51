"""The IoU functions. Python calls our public ones, and TorchScript the registered operators."""

import math

import torch
from torch import Tensor

import regionops
import regionops.torch  # registers the operators, which TorchScript looks up as it compiles
from regionops.compat.torchvision._box_formats import as_rotated, as_upright, columns_of
from regionops.compat.torchvision._fx import fx_leaf


@fx_leaf
def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """`torchvision.ops.box_iou`, which gives float32 for all rotated boxes.

    See `regionops.box_iou` and `regionops.box_iou_rotated`.
    """
    columns = columns_of(fmt)
    if columns == 0:
        raise ValueError(f"box_iou: fmt must be xyxy, xywh, cxcywh, cxcywhr, xywhr or xyxyxyxy, got '{fmt}'")
    boxes1, boxes2 = _checked("box_iou", boxes1, boxes2, columns)
    if columns == 4:
        return _upright(as_upright(boxes1, fmt), as_upright(boxes2, fmt), "iou")
    return _rotated(as_rotated(boxes1, fmt), as_rotated(boxes2, fmt)).float()


@fx_leaf
def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """`torchvision.ops.generalized_box_iou`. See `regionops.box_iou`."""
    boxes1, boxes2 = _checked("generalized_box_iou", boxes1, boxes2, 4)
    return _upright(boxes1, boxes2, "giou")


@fx_leaf
def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`torchvision.ops.distance_box_iou`. See `regionops.box_iou`."""
    boxes1, boxes2 = _checked("distance_box_iou", boxes1, boxes2, 4)
    return _penalised(boxes1, boxes2, "diou", eps)


@fx_leaf
def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`torchvision.ops.complete_box_iou`. See `regionops.box_iou`."""
    boxes1, boxes2 = _checked("complete_box_iou", boxes1, boxes2, 4)
    return _penalised(boxes1, boxes2, "ciou", eps)


def _checked(operator: str, boxes1: Tensor, boxes2: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Both in the type of the arithmetic."""
    for name, boxes in ("boxes1", boxes1), ("boxes2", boxes2):
        if not isinstance(boxes, Tensor):
            raise TypeError(f"{operator}: {name} must be a PyTorch tensor, got {type(boxes).__name__}")
        if boxes.dim() < 2 or boxes.shape[-1] != columns:
            raise ValueError(f"{operator}: {name} must have shape (..., N, {columns}), got {list(boxes.shape)}")
    if boxes1.dtype == torch.float64 or boxes2.dtype == torch.float64:
        return boxes1.double(), boxes2.double()
    return boxes1.float(), boxes2.float()


def _upright(boxes1: Tensor, boxes2: Tensor, mode: str) -> Tensor:
    if not torch.jit.is_scripting():
        return regionops.box_iou(boxes1, boxes2, mode=mode)
    boxes1, boxes2 = _broadcast(boxes1, boxes2)
    overlaps: Tensor = torch.ops.regionops.box_iou(boxes1, boxes2, mode, False, 0, "auto")
    return overlaps


def _rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return regionops.box_iou_rotated(boxes1, boxes2, degrees=True, clockwise=False)
    boxes1, boxes2 = _broadcast(boxes1, boxes2)
    overlaps: Tensor = torch.ops.regionops.box_iou_rotated(boxes1, boxes2, "iou", False, True, False, "auto")
    return overlaps


def _broadcast(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """The registered operators need equal leading axes."""
    batch = list((boxes1[..., :0, :] + boxes2[..., :0, :]).shape[:-2])
    return boxes1.expand(batch + list(boxes1.shape[-2:])), boxes2.expand(batch + list(boxes2.shape[-2:]))


def _penalised(boxes1: Tensor, boxes2: Tensor, mode: str, eps: float) -> Tensor:
    """DIoU or CIoU. The kernels have one epsilon, so with any other the penalties are stock PyTorch."""
    if eps == 1e-7:
        return _upright(boxes1, boxes2, mode)
    iou = _upright(boxes1, boxes2, "iou")
    start1, end1 = boxes1.unsqueeze(-2).chunk(2, -1)
    start2, end2 = boxes2.unsqueeze(-3).chunk(2, -1)
    hull = (end1.maximum(end2) - start1.minimum(start2)).clamp(min=0)
    apart = (start1 + end1) / 2 - (start2 + end2) / 2
    diou = iou - apart.square().sum(-1) / (hull.square().sum(-1) + eps)
    if mode == "diou":
        return diou
    v = (_aspect(end1 - start1) - _aspect(end2 - start2)).square() * (4 / math.pi**2)
    return diou - v * (v / (1 - iou + v + eps)).detach()


def _aspect(sizes: Tensor) -> Tensor:
    return (sizes[..., 0] / sizes[..., 1]).atan()
