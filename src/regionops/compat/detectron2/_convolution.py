"""Where detectron2's deformable convolution departs from the extensions that it is related to."""

from typing import Any

from torch import Tensor

from regionops.compat import _deform_conv_ext
from regionops.compat._tensors import check_tensor


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *sizes: Any,
) -> None:
    """The forward pass of modulated deformable convolution.

    As in detectron2, an `offset` or `mask` that is too large is refused. The other projects read its leading elements.
    """
    name = "modulated_deform_conv_forward"
    kernel_h, kernel_w, *_, deformable_group, _with_bias = sizes
    samples = deformable_group * kernel_h * kernel_w
    check_tensor(name, "output", output, "N", "O", "H'", "W'")
    check_tensor(name, "offset", offset, "N", 2 * samples, *output.shape[2:])
    check_tensor(name, "mask", mask, "N", samples, *output.shape[2:])
    _deform_conv_ext.modulated_deform_conv_forward(input, weight, bias, ones, offset, mask, output, columns, *sizes)
