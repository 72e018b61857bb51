"""R3Det's feature alignment: each pixel gains the features at the centre, and perhaps the corners, of its own box.

That is deformable attention with one level and one head, in which the pixels are the queries and all weights are 1.
"""

import math

import torch
from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor, fill, without_autocast
from regionops.frameworks.torch import TORCH
from regionops.ops.ms_deform_attn.api import apply, as_spatial_shapes, attention_options
from regionops.ops.ms_deform_attn.op import MS_DEFORM_ATTN
from regionops.ops.ms_deform_attn.shapes import NAME

_OPTIONS = attention_options(NAME, None, "bilinear")


def rotated_feature_align_forward(
    features: Tensor, best_rbboxes: Tensor, output: Tensor, spatial_scale: float, points: int
) -> None:
    """`best_rbboxes` is `(N, H, W, 5)`. As in mmcv, whose trained weights expect it, a centre is read with y first."""
    inputs = _attention_inputs("rotated_feature_align_forward", features, best_rbboxes, spatial_scale, points)
    with without_autocast(features):
        samples = apply(TORCH, _OPTIONS, *inputs, None)
    fill(output, features + samples.mT.reshape(features.shape))


def rotated_feature_align_backward(
    grad_output: Tensor, best_rbboxes: Tensor, grad_input: Tensor, spatial_scale: float, points: int
) -> None:
    # The values' gradient needs only their shape, so `grad_output` serves as them too.
    inputs = _attention_inputs("rotated_feature_align_backward", grad_output, best_rbboxes, spatial_scale, points)
    (grad_value,) = backward(MS_DEFORM_ATTN, _OPTIONS, inputs[0][:, :, 0], inputs, (True, False, False, False))
    fill(grad_input, grad_output + grad_value[:, :, 0].mT.reshape(grad_output.shape))


def _attention_inputs(
    operator: str, maps: Tensor, boxes: Tensor, scale: float, points: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Value, shapes, locations and weights."""
    check_tensor(operator, "the features", maps, "N", "C", "H", "W")
    images, _, height, width = maps.shape
    if boxes.shape[-1:] != (5,) or boxes.numel() != images * height * width * 5:
        check_tensor(operator, "best_rbboxes", boxes, images, height, width, 5)
    if points not in (1, 5):
        raise ValueError(f"{operator}: points must be 1 or 5, got {points!r}")
    x, y = _points(as_geometry(boxes.detach(), maps).reshape(images, height * width, 1, 1, 5), scale, points)
    # As in RoI align, a point within one pixel of the map reads its edge, and any other reads nothing.
    weights = ((x >= -1) & (x <= width) & (y >= -1) & (y <= height)).to(x.dtype)
    locations = torch.stack([(x.clamp(0, width - 1) + 0.5) / width, (y.clamp(0, height - 1) + 0.5) / height], 5)
    value = maps.flatten(2).mT.contiguous()[:, :, None]
    shapes = as_spatial_shapes(TORCH.check(operator), [(height, width)], TORCH, value)
    return value, shapes, locations, weights.where(x.isfinite() & y.isfinite(), math.nan)


def _points(boxes: Tensor, scale: float, points: int) -> tuple[Tensor, Tensor]:
    """Their x and y, along the boxes' last axis."""
    y, x, width, height = (boxes[..., :4] * scale).split(1, -1)
    if points == 1:
        return x, y
    cos, sin, zero = boxes[..., 4:].cos(), boxes[..., 4:].sin(), torch.zeros_like(x)
    u, v = torch.cat([zero, width, -width, -width, width], -1), torch.cat([zero, height, height, -height, -height], -1)
    return x + (u * cos - v * sin) / 2, y + (u * sin + v * cos) / 2
