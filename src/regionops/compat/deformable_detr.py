"""Deformable DETR's compiled module `MultiScaleDeformableAttention`, which GroundingDINO builds as its `_C`."""

from itertools import accumulate

from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor
from regionops.frameworks.torch import TORCH
from regionops.ops.ms_deform_attn.api import apply, as_spatial_shapes, attention_options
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
    shapes = _checked_shapes("ms_deform_attn_forward", value, spatial_shapes, level_start_index)
    output: Tensor = apply(TORCH, _OPTIONS, value, shapes, sampling_loc, attn_weight, None)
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
    shapes = _checked_shapes(name, value, spatial_shapes, level_start_index)
    check_tensor(name, "sampling_loc", sampling_loc, "N", "Q", "heads", "levels", "points", 2)
    check_tensor(name, "attn_weight", attn_weight, "N", "Q", "heads", "levels", "points")
    check_tensor(name, "grad_output", grad_output, "N", "Q", "heads * channels")
    samples = [each if each.dtype == value.dtype else as_geometry(each, value) for each in (sampling_loc, attn_weight)]
    gradients = backward(
        MS_DEFORM_ATTN, _OPTIONS, grad_output.to(value.dtype), [value, shapes, *samples], (True, False, True, True)
    )
    return [gradients[0], gradients[1].to(sampling_loc.dtype), gradients[2].to(attn_weight.dtype)]


def _checked_shapes(operator: str, value: Tensor, shapes: Tensor, starts: Tensor) -> Tensor:
    """The kernels take the starts from the shapes, so any others raise, or give NaN where looking would stall."""
    check_tensor(operator, "value", value, "N", "S", "heads", "channels")
    check_tensor(operator, "spatial_shapes", shapes, "levels", 2)
    check_tensor(operator, "level_start_index", starts, shapes.shape[0])
    if starts.device != shapes.device:
        raise ValueError(
            f"{operator}: level_start_index must be on the device of spatial_shapes, {shapes.device}, "
            f"got {starts.device}"
        )
    seen_shapes, seen_starts = TORCH.peek_list(shapes), TORCH.peek_list(starts)
    are_seen = seen_shapes is not None and seen_starts is not None
    if not are_seen:
        sizes = shapes[:, 0] * shapes[:, 1]
        shapes = shapes * (sizes.cumsum(0) - sizes == starts)[:, None]  # a level with no pixels is what gives NaN
    checked: Tensor = as_spatial_shapes(TORCH.check(operator), shapes, TORCH, value)
    if are_seen:
        wanted = [*accumulate([height * width for height, width in seen_shapes[:-1]], initial=0)]
        if seen_starts != wanted:
            raise ValueError(
                f"{operator}: level_start_index must be the running sum of the levels' sizes, {wanted}, "
                f"got {seen_starts}"
            )
    return checked
