"""The options, inputs and outputs of a deformable convolution, with their checks.

A missing bias or mask is an array of shape `ABSENT`.
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from typing_extensions import NamedTuple

from regionops.core.check import Check, has_shape
from regionops.core.sizes import known, value_of
from regionops.ops.common.arguments import ABSENT, is_absent
from regionops.ops.common.maps import (
    MAX_COUNT,
    MAX_MAP_SIDE,
    check_layout,
    check_map_limits,
    check_maps,
    in_layout,
    like_maps,
    map_sizes,
)
from regionops.runtime.spec import Spec, arithmetic_type

T = TypeVar("T")

NAME = "deform_conv2d"

MAX_TAPS = 2**14  # each takes a CPU thread up to 37 KB of scratch, however small the maps are
MAX_SAMPLES = 2**29 - 1  # of one offset group in one image; the GPU numbers up to four uses of each in an int32
MAX_TAP_PIXELS = 2**33  # and keeps five more for each tap and 64 pixels


class ConvOptions(NamedTuple):
    stride_height: int
    stride_width: int
    padding_height: int
    padding_width: int
    dilation_height: int
    dilation_width: int
    layout: str
    slope_at_border: bool
    """Whether a sample exactly at -1 has the derivative towards pixel 0, as in torchvision, or none, as in DCNv2."""


class BackwardOptions(NamedTuple):
    """The fields of `ConvOptions`, then which gradients to compute. The others come back with the shape `ABSENT`."""

    stride_height: int
    stride_width: int
    padding_height: int
    padding_width: int
    dilation_height: int
    dilation_width: int
    layout: str
    slope_at_border: bool
    needs_grad_input: bool
    needs_grad_offset: bool
    needs_grad_weight: bool
    needs_grad_bias: bool
    needs_grad_mask: bool


AnyOptions = ConvOptions | BackwardOptions


class Inputs(NamedTuple, Generic[T]):
    input: T
    offset: T
    weight: T
    bias: T
    mask: T


class Outputs(NamedTuple, Generic[T]):
    output: T


class BackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    input: T
    offset: T
    weight: T
    mask: T


class Grads(NamedTuple, Generic[T]):
    grad_input: T
    grad_offset: T
    grad_weight: T
    grad_bias: T
    grad_mask: T


def forward(options: AnyOptions, check: Check, x: Inputs[Spec]) -> Outputs[Spec]:
    check_options(check, options)
    check_maps(check, "input", x.input, options.layout)
    _check_types(check, x)
    images, channels, height, width = map_sizes(x.input.shape, options.layout)
    _check_filters(check, x, channels)
    outputs, _, kernel_height, kernel_width = x.weight.shape
    rows, columns = output_sides(options, height, width, kernel_height, kernel_width)
    rule = (
        f"input must have at least one pixel and, once padded, cover the dilated {kernel_height}×{kernel_width} kernel"
    )
    check.require((height > 0) & (width > 0) & (rows > 0) & (columns > 0), rule, x.input.shape)

    taps = kernel_height * kernel_width
    check_samples(check, options.layout, x.offset, x.mask, (images, channels, rows, columns), taps)
    check_map_limits(check, "input", height, width)
    check.at_most(MAX_TAPS, "taps in the kernel", taps)
    check.at_most(MAX_COUNT, "elements in weight", *x.weight.shape)
    check.at_most(MAX_TAP_PIXELS, "taps times pixels in an image of input", taps, height, width)
    check.at_most(MAX_SAMPLES, "taps times positions in an image", taps, rows, columns)
    # JAX cannot tell that a symbolic side from the formula is positive, or that it equals the offset's.
    _, _, offset_rows, offset_columns = map_sizes(x.offset.shape, options.layout)
    rows, columns = rows if known(rows) else offset_rows, columns if known(columns) else offset_columns
    shape = in_layout(options.layout, images, outputs, rows, columns)
    return Outputs(like_maps(x.input, options.layout)._replace(shape=shape))


def backward(options: BackwardOptions, check: Check, x: BackwardInputs[Spec]) -> Grads[Spec]:
    bias = Spec(x.weight.shape[:1], x.weight.dtype)
    y = forward(options, check, Inputs(x.input, x.offset, x.weight, bias, x.mask))
    check.matches("grad_output", x.grad_output, y.output)

    def spec_if(is_needed: bool, spec: Spec) -> Spec:
        return spec if is_needed else Spec(ABSENT, spec.dtype)

    return Grads(
        spec_if(options.needs_grad_input, like_maps(x.input, options.layout)),
        spec_if(options.needs_grad_offset, like_maps(x.offset, options.layout)),
        spec_if(options.needs_grad_weight, x.weight),
        spec_if(options.needs_grad_bias, bias),
        spec_if(options.needs_grad_mask, like_maps(x.mask, options.layout)),
    )


def output_sides(
    options: AnyOptions, height: Any, width: Any, kernel_height: Any, kernel_width: Any
) -> tuple[Any, Any]:
    return (
        _positions(height, kernel_height, options.stride_height, options.padding_height, options.dilation_height),
        _positions(width, kernel_width, options.stride_width, options.padding_width, options.dilation_width),
    )


def _positions(length: Any, kernel: Any, stride: int, padding: int, dilation: int) -> Any:
    return (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def check_options(check: Check, options: AnyOptions) -> None:
    values = (*options,)  # older releases of `torch.compile` cannot slice a named tuple
    for name, pair, lowest in ("stride", values[0:2], 1), ("padding", values[2:4], 0), ("dilation", values[4:6], 1):
        if min(pair) < lowest or max(pair) > MAX_MAP_SIDE:
            check.fail(f"{name} must be between {lowest} and {MAX_MAP_SIDE} on both axes", pair)
    check_layout(check, options.layout)


def _check_types(check: Check, x: Inputs[Spec]) -> None:
    dtype = x.input.dtype
    check.dtype("weight", x.weight, dtype, hint=" like input")
    check.dtype("bias", x.bias, dtype, hint=" like input")
    allowed = dict.fromkeys([dtype, arithmetic_type(dtype)])
    check.dtype("offset", x.offset, *allowed, hint=f" for {dtype} input")
    check.dtype("mask", x.mask, *allowed, hint=f" for {dtype} input")


def _check_filters(check: Check, x: Inputs[Spec], channels: int) -> None:
    check.require(_is_given(channels), "input must have a known number of channels, at least one", x.input.shape)
    shape, rule = x.weight.shape, f"weight must have shape (O, {channels} / groups, kernel height, kernel width)"
    check.require(len(shape) == 4 and all(map(_is_given, shape)), f"{rule} with no empty or unknown axis", shape)
    outputs, group_channels = shape[:2]
    if known(channels, outputs, group_channels):
        divides = channels % group_channels == 0 and outputs % (channels // group_channels) == 0
        check.require(divides, f"{rule}, where groups divides both {channels} and O", shape)
    if not is_absent(x.bias.shape):
        check.shape("bias", x.bias, outputs)


def check_samples(check: Check, layout: str, offset: Spec, mask: Spec, sizes: Sequence[Any], taps: int) -> None:
    """`sizes` are the input's images and channels, and the output's rows and columns."""
    images, channels, rows, columns = sizes
    wanted = ", ".join(map(str, in_layout(layout, images, f"{2 * taps} × offset groups", rows, columns)))
    rule = f"offset must have shape ({wanted}), where the offset groups divide the {channels} channels of input"
    groups = map_sizes(offset.shape, layout)[1] // (2 * taps) if len(offset.shape) == 4 else 0
    check.require(_is_given(groups) and channels % groups == 0, rule, offset.shape)
    shape = in_layout(layout, images, 2 * taps * groups, rows, columns)
    check.require(has_shape(offset.shape, shape), rule, offset.shape, shape)
    if not is_absent(mask.shape):
        check.shape("mask", mask, *in_layout(layout, images, taps * groups, rows, columns))


def _is_given(size: int) -> bool:
    """Whether it is positive or a symbol. The portable path cannot work with `None`."""
    return size > 0 if known(size) else value_of(size) is not None
