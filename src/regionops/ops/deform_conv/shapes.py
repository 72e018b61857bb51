"""The options of a deformable convolution, the sizes that follow from its arrays, and the checks on both.

A missing bias or mask is an array of shape `ABSENT`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from regionops.ops.checks import (
    ABSENT,
    MAX_COUNT,
    MAX_MAP_SIDE,
    check_layout,
    check_matches,
    differs,
    in_layout,
    known,
    like_maps,
    map_sizes,
)
from regionops.runtime.spec import FLOAT_TYPES, Spec, arithmetic_type

NAME = "deform_conv2d"

MAX_TAPS = 2**14  # each takes a CPU thread up to 37 KB of scratch, however small the maps are
MAX_SAMPLES = 2**29 - 1  # of one offset group in one image; the GPU numbers up to four uses of each in an int32
MAX_TAP_CELLS = 2**33  # and keeps five more for each tap and 64 cells


class ConvOptions(NamedTuple):
    stride_height: int
    stride_width: int
    padding_height: int
    padding_width: int
    dilation_height: int
    dilation_width: int
    layout: str
    slope_at_border: bool
    """Whether a sample exactly at -1 has the slope towards cell 0, as in torchvision, or none, as in DCNv2."""


class GradientOptions(NamedTuple):
    """The fields of `ConvOptions`, then which gradients to compute. The others come back with the shape `ABSENT`."""

    stride_height: int
    stride_width: int
    padding_height: int
    padding_width: int
    dilation_height: int
    dilation_width: int
    layout: str
    slope_at_border: bool
    to_input: bool
    to_offset: bool
    to_weight: bool
    to_bias: bool
    to_mask: bool


AnyOptions = ConvOptions | GradientOptions


def convolved(options: AnyOptions, input: Spec, offset: Spec, weight: Spec, bias: Spec, mask: Spec) -> tuple[Spec]:
    """Check a call, and describe its result."""
    check_options(NAME, options)
    _check_types(input, offset, weight, bias, mask)
    _check_filters(options, input, weight, bias)
    images, _, height, width = map_sizes(input.shape, options.layout)
    outputs, _, kernel_height, kernel_width = weight.shape
    rows, columns = result_sides(options, height, width, kernel_height, kernel_width)
    if any(known(size) and size < 1 for size in (height, width, rows, columns)):
        raise ValueError(
            f"{NAME}: input must have at least one cell and, once padded, cover the dilated "
            f"{kernel_height}×{kernel_width} kernel, got {input.shape}"
        )
    taps = kernel_height * kernel_width
    check_samples(options.layout, input, offset, mask, taps, rows, columns)
    for subject, sizes, limit in (
        ("rows in input", (height,), MAX_MAP_SIDE),
        ("columns in input", (width,), MAX_MAP_SIDE),
        ("cells in an image of input", (height, width), MAX_COUNT),
        ("taps in the kernel", (taps,), MAX_TAPS),
        ("elements in weight", weight.shape, MAX_COUNT),
        ("taps times cells in an image of input", (taps, height, width), MAX_TAP_CELLS),
        ("taps times positions in an image", (taps, rows, columns), MAX_SAMPLES),
    ):
        if known(*sizes) and math.prod(sizes) > limit:
            raise ValueError(f"{NAME}: there may be at most {limit} {subject}, got {math.prod(sizes)}")
    shape = in_layout(options.layout, images, outputs, rows, columns)
    return (like_maps(input, options.layout)._replace(shape=shape),)


def gradients(
    options: GradientOptions, gradient: Spec, input: Spec, offset: Spec, weight: Spec, mask: Spec
) -> tuple[Spec, ...]:
    """Check a backward call, and describe the gradients of input, offset, weight, bias and mask."""
    bias = Spec(weight.shape[:1], weight.dtype)
    check_matches(NAME, "gradient", gradient, *convolved(options, input, offset, weight, bias, mask))
    wanted = options.to_input, options.to_offset, options.to_weight, options.to_bias, options.to_mask
    input, offset, mask = (like_maps(maps, options.layout) for maps in (input, offset, mask))
    pairs = zip((input, offset, weight, bias, mask), wanted, strict=True)
    return tuple(spec if asked else Spec(ABSENT, spec.dtype) for spec, asked in pairs)


def result_sides(
    options: AnyOptions, height: Any, width: Any, kernel_height: Any, kernel_width: Any
) -> tuple[Any, Any]:
    return (
        _positions(height, kernel_height, options.stride_height, options.padding_height, options.dilation_height),
        _positions(width, kernel_width, options.stride_width, options.padding_width, options.dilation_width),
    )


def _positions(length: Any, kernel: Any, stride: int, padding: int, dilation: int) -> Any:
    return None if length is None else (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def check_options(operator: str, options: AnyOptions) -> None:
    for name, pair, lowest in ("stride", options[0:2], 1), ("padding", options[2:4], 0), ("dilation", options[4:6], 1):
        if min(pair) < lowest or max(pair) > MAX_MAP_SIDE:
            raise ValueError(f"{operator}: {name} must be between {lowest} and {MAX_MAP_SIDE} on both axes, got {pair}")
    check_layout(operator, options.layout)


def _check_types(input: Spec, offset: Spec, weight: Spec, bias: Spec, mask: Spec) -> None:
    if input.dtype not in FLOAT_TYPES:
        raise TypeError(f"{NAME}: input must be float32, float64, float16 or bfloat16, got {input.dtype}")
    for name, spec in ("weight", weight), ("bias", bias):
        if spec.dtype != input.dtype:
            raise TypeError(f"{NAME}: {name} must be {input.dtype} like input, got {spec.dtype}")
    allowed = dict.fromkeys([input.dtype, arithmetic_type(input.dtype)])
    for name, spec in ("offset", offset), ("mask", mask):
        if spec.dtype not in allowed:
            raise TypeError(f"{NAME}: {name} must be {' or '.join(allowed)} for {input.dtype} input, got {spec.dtype}")


def _check_filters(options: AnyOptions, input: Spec, weight: Spec, bias: Spec) -> None:
    if len(input.shape) != 4:
        raise ValueError(f"{NAME}: input must have shape ({', '.join(options.layout)}), got {input.shape}")
    channels = map_sizes(input.shape, options.layout)[1]
    if channels is None or (known(channels) and channels < 1):
        raise ValueError(f"{NAME}: input must have a known number of channels, at least one, got {input.shape}")
    wanted = f"{NAME}: weight must have shape (O, {channels} / groups, kernel height, kernel width)"
    if len(weight.shape) != 4 or any(size is None or (known(size) and size < 1) for size in weight.shape):
        raise ValueError(f"{wanted} with no empty or unknown axis, got {weight.shape}")
    outputs, group_channels = weight.shape[:2]
    if known(channels, outputs, group_channels) and (
        channels % group_channels or outputs % (channels // group_channels)
    ):
        raise ValueError(f"{wanted}, where groups divides both {channels} and O, got {weight.shape}")
    if not _fits(bias.shape, ABSENT) and not _fits(bias.shape, (outputs,)):
        raise ValueError(f"{NAME}: bias must have shape ({outputs},), got {bias.shape}")


def check_samples(layout: str, input: Spec, offset: Spec, mask: Spec, taps: Any, rows: Any, columns: Any) -> None:
    images, channels, _, _ = map_sizes(input.shape, layout)
    given = map_sizes(offset.shape, layout)[1] if len(offset.shape) == 4 else None
    groups = None if given is None else given // (2 * taps)
    if (
        groups is None
        or (known(groups, channels) and (groups < 1 or channels % groups))
        or not _fits(offset.shape, in_layout(layout, images, 2 * taps * groups, rows, columns))
    ):
        wanted = ", ".join(map(str, in_layout(layout, images, f"{2 * taps} × offset groups", rows, columns)))
        raise ValueError(
            f"{NAME}: offset must have shape ({wanted}), where the offset groups divide the {channels} channels of "
            f"input, got {offset.shape}"
        )
    mask_shape = in_layout(layout, images, taps * groups, rows, columns)
    if not _fits(mask.shape, ABSENT) and not _fits(mask.shape, mask_shape):
        raise ValueError(f"{NAME}: mask must have shape {mask_shape}, got {mask.shape}")


def _fits(shape: Sequence[Any], wanted: Sequence[Any]) -> bool:
    return len(shape) == len(wanted) and not any(map(differs, shape, wanted))
