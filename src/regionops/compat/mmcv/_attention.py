"""The backward pass of multi-scale deformable attention. The forward pass is Deformable DETR's."""

from torch import Tensor

from regionops.compat import deformable_detr


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    inputs = value, spatial_shapes, level_start_index, sampling_loc, attn_weight
    gradients = deformable_detr.ms_deform_attn_backward(*inputs, grad_output, im2col_step)
    for result, gradient in zip((grad_value, grad_sampling_loc, grad_attn_weight), gradients, strict=True):
        result.copy_(gradient)
