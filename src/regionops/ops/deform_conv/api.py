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
    """A convolution in which each tap, at each position, reads the input at a location of its own.

    From "Deformable Convolutional Networks" (Dai et al., 2017) and, with a mask, "Deformable ConvNets v2" (Zhu et
    al., 2019), with the arguments and numbers of `torchvision.ops.deform_conv2d`. Taps read bilinearly, and pixels
    off the map hold zero. All five arrays get gradients. The shapes decide both kinds of groups: `g` groups of
    weights as in an ordinary convolution, and `D` groups of adjacent input channels that share their offsets.

    Args:
        input: The maps, `(N, C, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        offset: `(N, 2 * D * kh * kw, H', W')`, in pixels. Channels run over offset groups, then over taps in
            row-major order, then over `(y, x)`. It may have another type than `input`, and is never rounded to a
            half type. A NaN gives NaN in the outputs that use it.
        weight: `(O, C / g, kh, kw)` in either layout, of the type of `input`.
        bias: `(O,)`, of the type of `input`.
        stride: An int, or `(height, width)`. So are `padding` and `dilation`.
        padding: Zeros on each side.
        dilation: The distance between taps.
        mask: `(N, D * kh * kw, H', W')`, a factor for each tap, used as given. It may have another type too.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input`, `offset`, `mask` and the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(N, O, H', W')`, sized as in an ordinary convolution, in the framework, type, device and memory format of
        `input`. Under PyTorch's autocast, `input`, `weight` and `bias` are first cast as `conv2d`'s are.

    Example:
        >>> import numpy as np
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
