"""Sigmoid focal loss (Lin et al., 2017), in stock PyTorch.

With `u` the logit of the wrong answer and `q = sigmoid(u)`, the loss is `a * q**gamma * softplus(u)`. mmcv takes the
logarithm of a rounded probability instead, which is far off once `u` is above 16.
"""

import torch
from torch import Tensor
from torch.nn import functional

from regionops.compat._backward import as_geometry
from regionops.compat._tensors import check_tensor, fill

_LINEAR_FROM = 40  # where softplus equals its argument in float64 too


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """`input` is `(K, C)`, and a `target` of `C` is background. `weight` is empty, or scales each row by its class."""
    wrong, factors = _terms("sigmoid_focal_loss_forward", input, target, weight, alpha, 1 - alpha)
    cross_entropy = functional.softplus(wrong, threshold=_LINEAR_FROM)
    fill(output, wrong.sigmoid_().pow_(gamma).mul_(cross_entropy).mul_(factors))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Each element's derivative. The caller applies the upstream gradient and the reduction."""
    wrong, factors = _terms("sigmoid_focal_loss_backward", input, target, weight, -alpha, 1 - alpha)
    cross_entropy = functional.softplus(wrong, threshold=_LINEAR_FROM)
    error = wrong.sigmoid_()
    slope = torch.addcmul(error, 1 - error, cross_entropy, value=gamma)
    fill(grad_input, error.pow_(gamma).mul_(slope).mul_(factors))


def _terms(
    operator: str, input: Tensor, target: Tensor, weight: Tensor, on_target: float, elsewhere: float
) -> tuple[Tensor, Tensor]:
    """The logits of the wrong answers, and their factors: both new tensors, `(K, C)`."""
    check_tensor(operator, "input", input, "K", "C")
    rows, classes = input.shape
    check_tensor(operator, "target", target, rows)
    logits = as_geometry(input.detach(), input)
    is_target = target[:, None] == torch.arange(classes, device=input.device)
    factors = torch.full_like(logits, elsewhere).masked_fill_(is_target, on_target)
    if weight.numel():
        check_tensor(operator, "weight", weight, classes)
        named = target.clamp(0, classes - 1)
        factors *= weight.detach()[named].where(named == target, 1)[:, None]
    return torch.where(is_target, -logits, logits), factors
