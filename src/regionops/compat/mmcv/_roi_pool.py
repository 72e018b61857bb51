"""RoI pooling. mmcv does not round a box's corners, so its bins are not those of `regionops.roi_pool`.

Each bin goes to the kernels as a box of its own, which covers whole pixels and has a single bin.
"""

import math

import torch
from torch import Tensor

from regionops.compat._tensors import check_tensor, fill
from regionops.compat.mmcv._rois import as_boxes
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.torch import autograd, execution
from regionops.ops.common import pooling
from regionops.ops.roi_pool.api import roi_pool
from regionops.ops.roi_pool.op import BACKWARD
from regionops.ops.roi_pool.shapes import PoolOptions

_ONE_BIN = PoolOptions(1, 1, 1.0, "NCHW")
_OFF_THE_MAP = -1


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    """`argmax` gets `y * W + x`, or -1 for an empty bin."""
    bins = _bins("roi_pool_forward", rois, input, pooled_height, pooled_width, spatial_scale)
    for result, values in zip((output, argmax), roi_pool(input, bins, 1, return_indices=True), strict=True):
        fill(result, values.reshape(len(rois), pooled_height, pooled_width, input.shape[1]).permute(0, 3, 1, 2))


def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    name = "roi_pool_backward"
    bins = _bins(name, rois, grad_input, pooled_height, pooled_width, spatial_scale)
    channels = grad_input.shape[1]
    for argument, tensor in ("grad_output", grad_output), ("argmax", argmax):
        check_tensor(name, argument, tensor, len(rois), channels, pooled_height, pooled_width)
    grad_bins = grad_output.to(grad_input.dtype).permute(0, 2, 3, 1).reshape(len(bins), channels, 1, 1)
    winners = argmax.int().permute(0, 2, 3, 1).reshape(len(bins), 1, 1, channels)
    tensors, specs = (grad_bins, bins, winners), (execution.spec_of(grad_input),)
    grad_input.copy_(autograd.run_backward(resolve_backend(name, None), BACKWARD, _ONE_BIN, tensors, specs)[0])


def _bins(operator: str, rois: Tensor, maps: Tensor, rows: int, columns: int, scale: float) -> Tensor:
    """`(K * rows * columns, 5)`: each bin's image, and its first and last pixel on both axes."""
    pooling.grid(operator, "pooled_height and pooled_width", (rows, columns))
    _, boxes = pooling.map_and_boxes(operator, maps, as_boxes(operator, rois, maps))  # so that errors name its rows
    left, right = (each[:, None, :] for each in _pixels(boxes[:, 1:2], boxes[:, 3:4], columns, maps.shape[3], scale))
    top, bottom = (each[:, :, None] for each in _pixels(boxes[:, 2:3], boxes[:, 4:5], rows, maps.shape[2], scale))
    bins = torch.stack(torch.broadcast_tensors(boxes[:, 0, None, None], left, top, right, bottom), 3)
    bins[..., 1:].masked_fill_(~boxes.isfinite().all(1)[:, None, None, None], math.nan)
    return bins.flatten(0, 2)


def _pixels(start: Tensor, end: Tensor, bins: int, length: int, scale: float) -> tuple[Tensor, Tensor]:
    """The first and last pixel of each bin along one axis, `(K, bins)`."""
    start = start * scale
    extent = (end + 1) * scale - start
    size = extent / torch.full_like(extent, bins)  # on a GPU, PyTorch multiplies by a plain number's reciprocal
    edges = torch.arange(bins + 1, dtype=start.dtype, device=start.device) * size + start
    first, last = edges[:, :-1].floor().clamp(min=0), edges[:, 1:].ceil().clamp(max=length) - 1
    has_pixels = (extent > 0) & (first <= last)
    return first.where(has_pixels, _OFF_THE_MAP), last.where(has_pixels, _OFF_THE_MAP)
