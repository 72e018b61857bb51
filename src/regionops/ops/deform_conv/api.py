"""`deform_conv2d`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from regionops.core.namespace import Array
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments
from regionops.ops.common.arguments import ABSENT, height_and_width, is_absent, layout_name
from regionops.ops.deform_conv.op import DEFORM_CONV
from regionops.ops.deform_conv.shapes import NAME, ConvOptions, Inputs

Map = TypeVar("Map")
Pair = int | Sequence[int]


def deform_conv2d(
    input: Map,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Array | None = None,
    *,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """Deformable convolution: each kernel tap samples the input at a learnt offset from its usual position.

    From "Deformable Convolutional Networks" (Dai et al., 2017) and, with a mask, "Deformable ConvNets v2" (Zhu et al.,
    2019). The arguments and results match `torchvision.ops.deform_conv2d`. Sampling is bilinear, and pixels outside the
    feature map count as zero. `input`, `offset`, `weight`, `bias` and `mask` all get gradients.

    There are two kinds of groups, and the shapes determine both. `g` is the number of weight groups, as in an ordinary
    convolution. `D` is the number of offset groups, which are runs of adjacent input channels that share their offsets.

    Under PyTorch's autocast, `input`, `weight` and `bias` are first cast as they are for `conv2d`.

    Args:
        input: The feature maps, `(N, C, H, W)`, in float32, float64, float16 or bfloat16, with any strides.
        offset: The offsets in pixels, `(N, 2 * D * kh * kw, H', W')`. The channels are ordered by offset group, then by
            tap in row-major order, then as `(y, x)`. The dtype may differ from that of `input`, and offsets are never
            rounded to half precision. A NaN offset gives NaN in the outputs that use it.
        weight: The kernel, `(O, C / g, kh, kw)` whatever the `layout`, in the dtype of `input`.
        bias: `(O,)` in the dtype of `input`, or `None`.
        stride: The stride, as an int or as `(height, width)`.
        padding: The zero padding on each side, as an int or as `(height, width)`.
        dilation: The spacing of the kernel's taps, as an int or as `(height, width)`.
        mask: A factor for each sample, `(N, D * kh * kw, H', W')`, or `None`. No sigmoid is applied. The dtype may
            differ from that of `input`.
        layout: The axis order of `input`, `offset`, `mask` and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The output, `(N, O, H', W')`, with `H'` and `W'` as in an ordinary convolution. It has the framework, dtype,
        device and memory format of `input`.

    Examples:
        >>> import numpy as np
        >>> from regionops import deform_conv2d
        >>> ramp = np.arange(4, dtype=np.float32).reshape(1, 1, 1, 4)
        >>> half_right = np.zeros((1, 2, 1, 4), np.float32)
        >>> half_right[:, 1] = 0.5
        >>> deform_conv2d(ramp, half_right, np.ones((1, 1, 1, 1), np.float32))[0, 0]
        array([[0.5, 1.5, 2.5, 1.5]], dtype=float32)
    """
    options = conv_options(NAME, stride, padding, dilation, layout)
    return cast(Map, convolve(options, input, offset, weight, bias, mask, backend))


def conv_options(
    operator: str, stride: Any, padding: Any, dilation: Any, layout: Any, *, slope_at_border: bool = True
) -> ConvOptions:
    layout = layout_name(operator, layout)
    strides, paddings = height_and_width(operator, "stride", stride), height_and_width(operator, "padding", padding)
    return ConvOptions(*strides, *paddings, *height_and_width(operator, "dilation", dilation), layout, slope_at_border)


def convolve(
    options: ConvOptions, input: Array, offset: Array, weight: Array, bias: Array, mask: Array, backend: str | None
) -> Array:
    """`deform_conv2d`, for callers that make their own options."""
    backend = resolve_backend(NAME, backend)
    framework = framework_of(NAME, "input", input)
    input = framework.as_factor(input)
    dtype = framework.namespace.dtype(input)
    offset = arguments.geometry(NAME, "offset", _adopt(framework, "offset", offset), framework, dtype)
    weight = framework.as_factor(_adopt(framework, "weight", weight))
    absent = framework.namespace.full(ABSENT, 0, dtype, input) if bias is None or mask is None else None
    bias = absent if bias is None else framework.as_factor(_adopt(framework, "bias", bias))
    mask = (
        absent if mask is None else arguments.geometry(NAME, "mask", _adopt(framework, "mask", mask), framework, dtype)
    )
    return framework.apply(DEFORM_CONV, options, backend, Inputs(input, offset, weight, bias, mask)).output


def _adopt(framework: Framework, argument: str, value: object) -> Array:
    array = arguments.array(NAME, argument, value, framework, "input")
    if argument in ("bias", "mask") and is_absent(array.shape):
        raise ValueError(f"{NAME}: {argument} must be None if there is none, got an array of shape {ABSENT}")
    return array
