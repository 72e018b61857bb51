"""Both passes of deformable convolution as DCNv2 and the extensions that descend from it read their arguments."""

from typing import cast

from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor, read_as, write_back
from regionops.core.check import Check
from regionops.core.sizes import known
from regionops.ops.common.arguments import ABSENT, count
from regionops.ops.deform_conv.api import Pair, conv_options, convolve
from regionops.ops.deform_conv.op import DEFORM_CONV
from regionops.ops.deform_conv.shapes import ConvOptions, check_options, output_sides

Geometry = tuple[tuple[int, int], tuple[int, int], tuple[int, int], int]
"""Stride, padding, dilation and the number of offset groups."""


def deform(
    operator: str,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    *,
    by_image: bool = True,
    weight_groups: int = 1,
) -> Tensor:
    """`groups` are those of the offsets. A sample exactly at -1 gives its offset no gradient, as in the originals."""
    options = conv_options(operator, stride, padding, dilation, "NCHW", slope_at_border=False)
    offset, mask = samples_as_read(operator, options, input, offset, mask, weight, (weight_groups, groups), by_image)
    return cast(Tensor, convolve(options, input, offset, weight, bias, mask, None))


def samples_as_read(
    operator: str,
    options: ConvOptions,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    groups: tuple[int, int],  # of the weights, and of the offsets
    by_image: bool,
) -> tuple[Tensor, Tensor | None]:
    """Check a call, and give its offsets and mask in the shapes that the operator takes.

    The operator would infer both kinds of groups, and so hide a wrong shape. The originals never look at the shapes
    of a modulated convolution's offsets and mask, and weights trained with a dilated `DCN` rely on that.
    """
    check_tensor(operator, "weight", weight, "O", "C", "kh", "kw")
    _, channels, kernel_height, kernel_width = weight.shape
    check_tensor(operator, "input", input, "N", channels * count(operator, "the number of groups", groups[0]), "H", "W")
    samples = count(operator, "the number of deformable groups", groups[1]) * kernel_height * kernel_width
    if mask is None:
        check_tensor(operator, "offset", offset, "N", 2 * samples, "H'", "W'")
        return offset, None
    for argument, tensor in ("offset", offset), ("mask", mask):
        check_tensor(operator, argument, tensor, "N", "C'", "H'", "W'")
    check_options(Check(operator), options)
    images, _, height, width = input.shape
    sides = output_sides(options, height, width, kernel_height, kernel_width)
    if any(known(side) and side < 1 for side in sides):
        return offset, mask  # the operator says what is wrong
    return (
        read_as(operator, "offset", offset, (images, 2 * samples, *sides), by_row=by_image),
        read_as(operator, "mask", mask, (images, samples, *sides), by_row=by_image),
    )


def convolution_backward(
    operator: str,
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    settings: Geometry,
    *,
    by_image: bool = True,
    weight_groups: int = 1,
    needs_grad: tuple[bool, ...] = (True,) * 5,
) -> list[Tensor]:
    """The needed gradients of these five tensors, each in its tensor's shape and type."""
    options = conv_options(operator, *settings[:3], "NCHW", slope_at_border=False)
    samples = samples_as_read(operator, options, input, offset, mask, weight, (weight_groups, settings[3]), by_image)
    # Under autocast the forward pass had the type of its result.
    dtype, absent = grad_output.dtype, grad_output.new_zeros(ABSENT)
    read_offset, read_mask = (
        absent if each is None else each if each.dtype == dtype else as_geometry(each, grad_output) for each in samples
    )
    tensors = input.to(dtype), read_offset, weight.to(dtype), absent if bias is None else bias.to(dtype), read_mask
    originals = zip((input, offset, weight, bias, mask), needs_grad, strict=True)
    given = [tensor for tensor, asked in originals if asked and tensor is not None]
    gradients = backward(DEFORM_CONV, options, grad_output, tensors, needs_grad)
    return [write_back(gradient, tensor, by_row=by_image) for gradient, tensor in zip(gradients, given, strict=True)]
