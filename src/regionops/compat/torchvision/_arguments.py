"""torchvision's arguments in the forms that our operators take. All but `for_every_image` is also TorchScript."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def for_every_image(boxes: Any, input: Any) -> Any:
    """torchvision lets a list of boxes stop short of the last images."""
    if isinstance(boxes, (list, tuple)) and isinstance(input, Tensor) and input.ndim == 4:
        return [*boxes, *[input.new_empty(0, 4) for _ in range(input.shape[0] - len(boxes))]]
    return boxes


def widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def as_geometry(values: Tensor, input: Tensor) -> Tensor:
    return values.double() if input.dtype == torch.float64 else values.float()


def as_rois(boxes: Tensor | list[Tensor], input: Tensor) -> Tensor:
    if isinstance(boxes, Tensor):
        rois = boxes
    else:
        # No `input` in this loop: TorchScript's interpreter can drop a value that both a branch and a loop use.
        rois = torch.cat([functional.pad(widened(own), [1, 0], value=float(image)) for image, own in enumerate(boxes)])
    return as_geometry(rois, input)


def overlap_limit(iou_threshold: float, boxes: Tensor) -> float:
    """The threshold at which our NMS decides as torchvision's does.

    On the CPU, torchvision compares float32 overlaps with a float64 threshold. An overlap exceeds that exactly when
    it exceeds the largest float32 that is not above it.
    """
    if not boxes.is_cpu or boxes.dtype == torch.float64 or not abs(iou_threshold) < 1e38:
        return iou_threshold
    _, exponent = math.frexp(iou_threshold)
    last_place = math.ldexp(1.0, max(exponent - 24, -149))
    return math.floor(iou_threshold / last_place) * last_place
