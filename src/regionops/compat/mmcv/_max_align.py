"""mmcv's RoI align with `pool_mode="max"`, on the kernels of rotated RoI align, which visit every sample."""

import torch
from torch import Tensor

from regionops.compat._backward import as_geometry
from regionops.compat._tensors import check_tensor, fill, with_whole_indices
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.torch import TORCH
from regionops.frameworks.torch.execution import spec_of
from regionops.ops.common import pooling
from regionops.ops.roi_align_rotated.op import MAX_BACKWARD, MAX_FORWARD
from regionops.ops.roi_align_rotated.shapes import Inputs, MaxBackwardInputs, Options

_NAME = "roi_align"


def forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    height: int,
    width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> None:
    check_tensor(_NAME, "input", input, "N", "C", "H", "W")
    options, boxes = _translate(input, rois, (height, width), spatial_scale, sampling_ratio, aligned)
    results = TORCH.call(MAX_FORWARD, options, resolve_backend(_NAME, None), Inputs(input, boxes))
    fill(output, results.output)
    # The caller made these in the type of `input`, and a half type would round the positions.
    argmax_y.data, argmax_x.data = results.argmax_y, results.argmax_x


def backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    height: int,
    width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> None:
    options, boxes = _translate(grad_input, rois, (height, width), spatial_scale, sampling_ratio, aligned)
    argmax = as_geometry(argmax_y, grad_input), as_geometry(argmax_x, grad_input)
    inputs = MaxBackwardInputs(grad_output.to(grad_input.dtype), boxes, *argmax, spec_of(grad_input))
    grad_input.add_(TORCH.call(MAX_BACKWARD, options, resolve_backend(_NAME, None), inputs).grad_input)


def _translate(
    maps: Tensor, rois: Tensor, size: tuple[int, int], scale: float, sampling_ratio: int, aligned: bool
) -> tuple[Options, Tensor]:
    """Boxes at angle 0, in pixels. Their sides are rounded as mmcv rounds them, since they decide the sample counts."""
    index, corners = as_geometry(with_whole_indices(_NAME, rois).detach(), maps).split_with_sizes([1, 4], 1)
    starts, ends = (corners * scale - (0.5 if aligned else 0.0)).split_with_sizes([2, 2], 1)
    sides = ends - starts if aligned else (ends - starts).clamp(min=1)
    boxes = torch.cat([index, starts + sides / 2 + 0.5, sides, torch.zeros_like(index)], 1)
    options = Options(*pooling.pooling_options(_NAME, size, 1.0, "NCHW"), sampling_ratio, True, False, True)
    return options, pooling.map_and_boxes(_NAME, maps, boxes, pooling.ROTATED)[1]
