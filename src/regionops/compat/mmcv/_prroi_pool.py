"""Precise RoI pooling."""

from torch import Tensor

from regionops.compat._backward import backward
from regionops.compat._tensors import fill
from regionops.compat.mmcv._rois import as_boxes, fill_grad_input
from regionops.ops.roi_align.api import prroi_pool
from regionops.ops.roi_align.op import PRROI_POOL
from regionops.ops.roi_align.shapes import PreciseOptions


def prroi_pool_forward(
    input: Tensor, rois: Tensor, output: Tensor, pooled_height: int, pooled_width: int, spatial_scale: float
) -> None:
    boxes = as_boxes("prroi_pool_forward", rois, input)
    fill(output, prroi_pool(input, boxes, (pooled_height, pooled_width), spatial_scale))


def prroi_pool_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, pooled_height: int, pooled_width: int, spatial_scale: float
) -> None:
    options = PreciseOptions(int(pooled_height), int(pooled_width), float(spatial_scale), "NCHW")
    fill_grad_input(PRROI_POOL, options, grad_output, as_boxes("prroi_pool_backward", rois, grad_input), grad_input)


def prroi_pool_coor_backward(
    output: Tensor,
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    grad_rois: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    options = PreciseOptions(int(pooled_height), int(pooled_width), float(spatial_scale), "NCHW")
    tensors = input, as_boxes("prroi_pool_coor_backward", rois, input)
    grad_rois.copy_(backward(PRROI_POOL, options, grad_output.to(input.dtype), tensors, (False, True))[0])
