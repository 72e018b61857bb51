"""Deformable DETR's compiled module `MultiScaleDeformableAttention`, which GroundingDINO builds as its `_C`."""

from itertools import accumulate

from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor
from regionops.frameworks.torch import TORCH
from regionops.ops.ms_deform_attn.api import attend, attention_options
from regionops.ops.ms_deform_attn.op import MS_DEFORM_ATTN
from regionops.ops.ms_deform_attn.shapes import NAME

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]

_OPTIONS = attention_options(NAME, None, "bilinear")


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    """`regionops.ms_deform_attn`, gradients included. Each level must start where the one before it ends.

    `im2col_step` is ignored, so it need not divide the batch.
    """
    _check_levels("ms_deform_attn_forward", value, spatial_shapes, level_start_index)
    output: Tensor = attend(_OPTIONS, value, spatial_shapes, sampling_loc, attn_weight, None)
    return output


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    """The gradients of `value`, `sampling_loc` and `attn_weight`, each in its tensor's type."""
    name = "ms_deform_attn_backward"
    _check_levels(name, value, spatial_shapes, level_start_index)
    check_tensor(name, "sampling_loc", sampling_loc, "N", "Q", "heads", "levels", "points", 2)
    check_tensor(name, "attn_weight", attn_weight, "N", "Q", "heads", "levels", "points")
    check_tensor(name, "grad_output", grad_output, "N", "Q", "heads * channels")
    shapes = spatial_shapes.long().to(value.device, non_blocking=value.is_cuda)
    samples = [each if each.dtype == value.dtype else as_geometry(each, value) for each in (sampling_loc, attn_weight)]
    gradients = backward(
        MS_DEFORM_ATTN, _OPTIONS, grad_output.to(value.dtype), [value, shapes, *samples], (True, False, True, True)
    )
    return [gradients[0], gradients[1].to(sampling_loc.dtype), gradients[2].to(attn_weight.dtype)]


def _check_levels(operator: str, value: Tensor, shapes: Tensor, starts: Tensor) -> None:
    """The kernels take the starts from the shapes, so any others are refused wherever looking takes no wait."""
    check_tensor(operator, "value", value, "N", "S", "heads", "channels")
    check_tensor(operator, "spatial_shapes", shapes, "levels", 2)
    check_tensor(operator, "level_start_index", starts, shapes.shape[0])
    if starts.device != shapes.device:
        raise ValueError(
            f"{operator}: level_start_index must be on the device of spatial_shapes, {shapes.device}, "
            f"got {starts.device}"
        )
    seen_shapes, seen_starts = TORCH.peek(shapes), TORCH.peek(starts)
    if seen_shapes is None or seen_starts is None:
        return
    *wanted, total = accumulate([height * width for height, width in seen_shapes.tolist()], initial=0)
    if seen_starts.tolist() != wanted:
        raise ValueError(
            f"{operator}: level_start_index must be the running sum of the levels' sizes, {wanted}, "
            f"got {seen_starts.tolist()}"
        )
    if value.shape[1] != total:
        raise ValueError(
            f"{operator}: value must have the {total} rows that spatial_shapes add up to, got {value.shape[1]}"
        )
