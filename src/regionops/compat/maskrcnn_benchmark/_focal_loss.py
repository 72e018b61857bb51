"""RetinaNet's sigmoid focal loss: mmcv's, with other targets.

Target `k` marks column `k - 1`, 0 is the background, and a row with a negative target is ignored.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from regionops.compat._backward import as_geometry
from regionops.compat._tensors import check_tensor
from regionops.compat.mmcv._focal_loss import sigmoid_focal_loss_backward, sigmoid_focal_loss_forward

# The original keeps p above the smallest normal float32 before taking its logarithm, but not 1 - p.
_LOWEST_LOGIT = math.log(torch.finfo(torch.float32).tiny)


def sigmoid_focalloss_forward(logits: Tensor, targets: Tensor, num_classes: int, gamma: float, alpha: float) -> Tensor:
    """The `(N, num_classes)` losses."""
    name = "sigmoid_focalloss_forward"
    return _by_element(name, sigmoid_focal_loss_forward, logits, targets, num_classes, gamma, alpha).to(logits.dtype)


def sigmoid_focalloss_backward(
    logits: Tensor, targets: Tensor, d_losses: Tensor, num_classes: int, gamma: float, alpha: float
) -> Tensor:
    """The gradient of `logits`."""
    name = "sigmoid_focalloss_backward"
    slopes = _by_element(name, sigmoid_focal_loss_backward, logits, targets, num_classes, gamma, alpha)
    check_tensor(name, "d_losses", d_losses, *logits.shape)
    return (slopes * d_losses).to(logits.dtype)


def _by_element(
    operator: str, compute: Callable[..., None], logits: Tensor, targets: Tensor, classes: int, *settings: float
) -> Tensor:
    check_tensor(operator, "logits", logits, "N", classes)
    check_tensor(operator, "targets", targets, logits.shape[0])
    if targets.is_floating_point():
        raise TypeError(f"{operator}: targets must be integers, got {targets.dtype}")
    logits, columns = as_geometry(logits, logits), targets.long() - 1
    is_positive = columns[:, None] == torch.arange(classes, device=logits.device)
    result, no_weights = torch.empty_like(logits), logits.new_empty(0)
    compute(torch.where(is_positive, logits.clamp(min=_LOWEST_LOGIT), logits), columns, no_weights, result, *settings)
    return result.masked_fill_(targets[:, None] < 0, 0)
