"""Which calls of torchvision's IoU functions the patch takes: those for which the kernels give its numbers.

Its upright IoU is stock PyTorch, which every compiler, exporter, transform and tensor subclass can follow. So only
plain eager calls are taken, and TorchScript compiles torchvision's own source.
"""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import boxes as box_ops

from regionops.compat._devices import has_kernels
from regionops.compat._redirect import Call, Redirect
from regionops.compat.torchvision import _iou
from regionops.compat.torchvision._box_formats import columns_of
from regionops.compat.torchvision._layout import has_own_iou
from regionops.frameworks.torch.autograd import needs_stock_operations
from regionops.frameworks.torch.execution import is_plain_eager
from regionops.ops.box_iou.shapes import EPSILON

_NAMES = "box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"
_NEWER_FORMATS = "xywh", "cxcywh", "cxcywhr", "xywhr", "xyxyxyxy"


def iou_redirects() -> list[Redirect]:
    if not has_own_iou():
        return []
    functions = {name: getattr(box_ops, name) for name in _NAMES}
    return [
        Redirect(function, getattr(_iou, name), _suitability(function), None) for name, function in functions.items()
    ]


def _suitability(function: FunctionType) -> Call:
    """Releases differ in their formats and in whether they take batches, so the function itself is asked."""
    has_formats = function.__name__ == "box_iou"
    formats = {"xyxy": 4}
    if has_formats:
        formats |= {fmt: columns_of(fmt) for fmt in _NEWER_FORMATS if _takes(function, (), columns_of(fmt), fmt)}
    takes_batches, has_our_gradient = _takes(function, (2,), 4), _clamp_is_flat_at_its_bound()

    def suits(boxes1: Tensor, boxes2: Tensor, fmt: object = "xyxy") -> bool:
        if not _are_ordinary(boxes1, boxes2) or not isinstance(fmt, str):
            return False
        columns = formats.get(fmt)
        is_upright = columns == 4  # torchvision's rotated IoU has neither batches nor a gradient
        for boxes in boxes1, boxes2:
            if not (boxes.ndim == 2 or (boxes.ndim > 2 and is_upright and takes_batches)) or boxes.shape[-1] != columns:
                return False
            if boxes.requires_grad and torch.is_grad_enabled() and not (is_upright and has_our_gradient):
                return False
        # With one box to compare with, converting costs more than the kernel saves: 1.4 against 1.3 ms for 200,000.
        if fmt == "xywh" and boxes2.is_cpu and boxes2.shape[-2] == 1:
            return False
        return has_kernels(boxes1, "torchvision's GPU kernels")

    def suits_with_epsilon(boxes1: Tensor, boxes2: Tensor, eps: object = EPSILON) -> bool:
        return suits(boxes1, boxes2) and isinstance(eps, float) and eps == EPSILON

    return suits if has_formats else suits_with_epsilon


def _are_ordinary(boxes1: Tensor, boxes2: Tensor) -> bool:
    """With integers, half types or a mix, torchvision takes some steps in a box's own type, and rounds otherwise."""
    return (
        is_plain_eager((boxes1, boxes2))
        and not needs_stock_operations((boxes1, boxes2))
        and boxes1.dtype == boxes2.dtype
        and boxes1.dtype in (torch.float32, torch.float64)
        and boxes1.device == boxes2.device
    )


def _takes(function: FunctionType, batch: tuple[int, ...], columns: int, *options: str) -> bool:
    boxes1, boxes2 = (torch.ones(*batch, rows, columns, dtype=torch.float32, device="cpu") for rows in (3, 5))
    try:
        return bool(function(boxes1, boxes2, *options).shape == (*batch, 3, 5))
    except (TypeError, ValueError, IndexError, RuntimeError):
        return False


def _clamp_is_flat_at_its_bound() -> bool:
    """Where it is not, as in older PyTorch, torchvision gives boxes that only touch a gradient that ours do not get."""
    with torch.inference_mode(False), torch.enable_grad():
        zero = torch.zeros((), device="cpu", requires_grad=True)
        # Not `backward`, which on a machine with a GPU starts threads that a forked child would lack.
        derivative: Any = zero.clamp(min=0).grad_fn
        return not derivative(torch.ones_like(zero))
