"""Options, inputs and outputs, with their checks, and the rule for weights that each operator comes down to."""

import math
from typing import Generic, TypeVar

from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.core.sizes import known
from regionops.ops.common.maps import MAX_COUNT, in_layout, like_maps, map_sizes
from regionops.ops.common.pooling import FARTHEST, MAX_SAMPLING_RATIO, check_grid, pooled_spec
from regionops.runtime.spec import Spec, arithmetic_type

T = TypeVar("T")

# How a box becomes weights:
WHOLE_PIXELS = 0
"""torchvision's whole pixels, from corners that are scaled and then rounded."""
MXNET_WHOLE_PIXELS = 1
"""MXNet's whole pixels, from corners that are rounded and then scaled."""
ALIGNED = 2
"""The samples of an aligned `roi_align`."""
DEFORMED = 3
"""Samples that start at a shifted bin's corner, in MXNet's box. Those off the map are left out of the mean."""

SMALLEST_MXNET_EXTENT = 0.1
"""In pixels."""


class Rule(NamedTuple):
    kind: int
    samples: int
    """For each bin and axis, or 0 if there are none or their number depends on the box."""
    bin_rows: int
    bin_columns: int
    group_rows: int
    """With `group_columns`, the grid of positions."""
    group_columns: int
    has_offset: bool = False
    """Always with `DEFORMED`. With `ALIGNED`, each bin has an offset of its own."""


class PoolOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str

    def rule(self) -> Rule:
        bins = self.pooled_height, self.pooled_width
        return Rule(WHOLE_PIXELS, 0, *bins, *bins)


class MXNetOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    group_size: int

    def rule(self) -> Rule:
        return Rule(MXNET_WHOLE_PIXELS, 0, self.pooled_height, self.pooled_width, self.group_size, self.group_size)


class AlignOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    sampling_ratio: int

    def rule(self) -> Rule:
        bins = self.pooled_height, self.pooled_width
        return Rule(ALIGNED, max(self.sampling_ratio, 0), *bins, *bins)


class DeformOptions(NamedTuple):
    """The grid of parts is not among these: the offsets' shape gives it."""

    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    group_height: int
    group_width: int
    sample_per_part: int
    trans_std: float

    def rule(self) -> Rule:
        bins = self.pooled_height, self.pooled_width
        return Rule(DEFORMED, self.sample_per_part, *bins, self.group_height, self.group_width, has_offset=True)


class DeformAlignOptions(NamedTuple):
    """mmcv's `deform_roi_pool`: an aligned `roi_align` whose bins are shifted. It has a single position."""

    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    sampling_ratio: int
    trans_std: float

    def rule(self) -> Rule:
        return Rule(ALIGNED, max(self.sampling_ratio, 0), self.pooled_height, self.pooled_width, 1, 1, has_offset=True)


OffsetOptions = DeformOptions | DeformAlignOptions
AnyOptions = PoolOptions | MXNetOptions | AlignOptions | OffsetOptions


class Inputs(NamedTuple, Generic[T]):
    input: T
    boxes: T

    @property
    def offset(self) -> None:
        return None


class DeformInputs(NamedTuple, Generic[T]):
    input: T
    boxes: T
    offset: T


class Outputs(NamedTuple, Generic[T]):
    output: T


class BackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes: T
    input: Spec

    @property
    def offset(self) -> None:
        return None


class DeformBackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes: T
    offset: T
    input: Spec


class GradInput(NamedTuple, Generic[T]):
    grad_input: T


class OffsetBackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    input: T
    boxes: T
    offset: T


class GradOffset(NamedTuple, Generic[T]):
    grad_offset: T


def forward(options: AnyOptions, check: Check, x: Inputs[Spec] | DeformInputs[Spec]) -> Outputs[Spec]:
    count, channels, *bins = map_sizes(pooled_spec(options, check, x.input, x.boxes).shape, options.layout)
    rule = options.rule()
    groups = check_grid(check.operator, "group_size", (rule.group_rows, rule.group_columns))
    if isinstance(options, DeformOptions):
        is_in_range = 1 <= rule.samples <= MAX_SAMPLING_RATIO
        check.require(is_in_range, f"sample_per_part must be between 1 and {MAX_SAMPLING_RATIO}", rule.samples)
    elif rule.samples > MAX_SAMPLING_RATIO:
        check.fail(f"sampling_ratio must be at most {MAX_SAMPLING_RATIO}", rule.samples)
    if isinstance(options, OffsetOptions):
        check.require(abs(options.trans_std) <= FARTHEST, "trans_std must be finite", options.trans_std)

    positions = math.prod(groups)
    grid = "output_size" if isinstance(options, (PoolOptions, AlignOptions)) else "group_size"
    wanted = f"({', '.join(options.layout)}) with C a multiple of {positions} for {grid} {groups}"
    check.require(channels % positions == 0, f"input must have shape {wanted}", x.input.shape)
    output = Spec(in_layout(options.layout, count, channels // positions, *bins), x.input.dtype)
    if x.offset is not None:
        if isinstance(options, DeformAlignOptions):
            check.shape("offset", x.offset, *in_layout(options.layout, count, 2, *bins))
        _check_offset(check, x.offset, output, options.layout)
    return Outputs(output)


def backward_input(
    options: AnyOptions, check: Check, x: BackwardInputs[Spec] | DeformBackwardInputs[Spec]
) -> GradInput[Spec]:
    inputs = Inputs(x.input, x.boxes) if x.offset is None else DeformInputs(x.input, x.boxes, x.offset)
    check.matches("grad_output", x.grad_output, forward(options, check, inputs).output)
    return GradInput(like_maps(x.input, options.layout))


def backward_offset(options: OffsetOptions, check: Check, x: OffsetBackwardInputs[Spec]) -> GradOffset[Spec]:
    check.matches(
        "grad_output", x.grad_output, forward(options, check, DeformInputs(x.input, x.boxes, x.offset)).output
    )
    return GradOffset(Spec(x.offset.shape, x.offset.dtype))


def _check_offset(check: Check, offset: Spec, output: Spec, layout: str) -> None:
    check.dtype("offset", offset, arithmetic_type(output.dtype), hint=f" for {output.dtype} input")
    check.shape("offset", offset, "K", *layout[1:])
    count, outputs, *bins = map_sizes(output.shape, layout)
    _, channels, *parts = map_sizes(offset.shape, layout)
    wanted = in_layout(layout, count, "2 * classes", *parts)
    check.shape("offset", offset, *wanted)
    rule = f"offset must have shape ({', '.join(map(str, wanted))})"
    check.require((channels > 0) & (channels % 2 == 0), rule, offset.shape)
    if known(*parts):
        check_grid(check.operator, "part_size", (parts[0], parts[1]))
    rule = (
        f"offset must have two channels for each class, and the classes must share the {outputs} output channels evenly"
    )
    check.require(2 * outputs % channels == 0, rule, offset.shape)
    check.at_most(MAX_COUNT, "bins in all boxes and classes together", count, channels // 2, *bins)
    check.at_most(MAX_COUNT, "parts in all boxes and classes together", count, channels // 2, *parts)
