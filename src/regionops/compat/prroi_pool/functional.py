"""The PyTorch names, where the original keeps its function."""

from typing import Any

import torch
from torch import Tensor

from regionops.compat.prroi_pool._prroi_pooling import prroi_pooling_backward_cuda, prroi_pooling_coor_backward_cuda
from regionops.compat.prroi_pool._torch import PrRoIPool2D, prroi_pool2d

__all__ = ["PrRoIPool2D", "prroi_pool2d"]


class PrRoIPool2DFunction(torch.autograd.Function):
    """`prroi_pool2d` as an autograd function, for code that calls its `apply` or derives from it."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, rois: Tensor, pooled_height: int, pooled_width: int, spatial_scale: float
    ) -> Tensor:
        ctx.params = pooled_height, pooled_width, spatial_scale
        output = prroi_pool2d(features, rois, *ctx.params)
        ctx.save_for_backward(features, rois, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        arguments = *ctx.saved_tensors, grad_output, *ctx.params
        grad_features = prroi_pooling_backward_cuda(*arguments) if ctx.needs_input_grad[0] else None
        grad_rois = prroi_pooling_coor_backward_cuda(*arguments) if ctx.needs_input_grad[1] else None
        return grad_features, grad_rois, None, None, None
