"""`mx.nd.contrib.ModulatedDeformableConvolution`."""

from typing import TypeVar, cast

from regionops.core.namespace import Array
from regionops.core.sizes import differs
from regionops.ops.common.arguments import flag, height_and_width, integer
from regionops.ops.deform_conv.api import Pair, conv_options, convolve

Map = TypeVar("Map")


def ModulatedDeformableConvolution(
    data: Map,
    offset: Array,
    mask: Array,
    weight: Array,
    bias: Array | None = None,
    kernel: Pair | None = None,
    stride: Pair = (1, 1),
    dilate: Pair = (1, 1),
    pad: Pair = (0, 0),
    num_filter: int | None = None,
    num_group: int = 1,
    num_deformable_group: int = 1,
    workspace: int = 1024,
    no_bias: bool = False,
    im2col_step: int = 64,
    layout: str | None = None,
) -> Map:
    """`regionops.deform_conv2d`, where a sample exactly at -1 has a zero offset gradient.

    `kernel` and `num_filter` are required.

    Args:
        data: The maps, `(N, C, H, W)`.
        offset: `(N, 2 * num_deformable_group * kh * kw, H', W')`.
        mask: `(N, num_deformable_group * kh * kw, H', W')`.
        weight: `(num_filter, C / num_group, kh, kw)`.
        bias: `(num_filter,)`. Left out, or ignored, with `no_bias`.
        kernel: `(kh, kw)`.
        stride: `(height, width)`, as are `dilate` and `pad`. An empty tuple stands for the default.
        dilate: The distance between taps.
        pad: Zeros on each side.
        num_filter: The number of output channels.
        num_group: The number of weight groups.
        num_deformable_group: The number of offset groups.
        workspace: Ignored.
        no_bias: Whether to add no bias.
        im2col_step: Ignored.
        layout: `None` or `"NCHW"`.

    Returns:
        `(N, num_filter, H', W')`.
    """
    name = "ModulatedDeformableConvolution"
    if layout not in (None, "NCHW"):
        raise ValueError(f"{name}: layout must be None or 'NCHW', got {layout!r}")
    if flag(name, "no_bias", no_bias):
        bias = None
    elif bias is None:
        raise TypeError(f"{name}: bias must be an array unless no_bias is set, got None")
    channels = _shape(name, "data", data)[1]
    taps = height_and_width(name, "kernel", kernel)
    groups = integer(name, "num_group", num_group)
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        raise ValueError(f"{name}: num_group must be a positive divisor of the {channels} channels, got {groups}")
    samples = integer(name, "num_deformable_group", num_deformable_group) * taps[0] * taps[1]
    for argument, array, wanted in (
        ("weight", weight, (integer(name, "num_filter", num_filter), channels and channels // groups, *taps)),
        ("offset", offset, ("N", 2 * samples, "H'", "W'")),
        ("mask", mask, ("N", samples, "H'", "W'")),
    ):
        if any(map(differs, _shape(name, argument, array), wanted)):
            sizes = ", ".join(map(str, wanted))
            raise ValueError(f"{name}: {argument} must have shape ({sizes}), got {tuple(array.shape)}")
    options = conv_options(name, _or(stride, 1), _or(pad, 0), _or(dilate, 1), "NCHW", slope_at_border=False)
    return cast(Map, convolve(options, data, offset, weight, bias, mask, None))


def _shape(name: str, argument: str, array: Array) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name}: {argument} must be an array, got {type(array).__name__}")
    if len(array.shape) != 4:
        raise ValueError(f"{name}: {argument} must have four axes, got {tuple(array.shape)}")
    return tuple(array.shape)


def _or(sizes: Pair, default: int) -> Pair:
    return default if isinstance(sizes, (tuple, list)) and not sizes else sizes
