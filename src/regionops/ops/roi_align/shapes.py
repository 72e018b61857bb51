"""Options, inputs and outputs, with their checks, and the rule for weights that each operator comes down to."""

import math
from itertools import pairwise
from typing import Generic, TypeVar

from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.ops.common.maps import in_layout, like_maps, map_sizes
from regionops.ops.common.pooling import FARTHEST, MAX_SAMPLING_RATIO, pooled_spec
from regionops.runtime.spec import Spec, Specs

T = TypeVar("T")

MAX_LEVELS = 16
_FARTHEST_LEVEL = 64

NEARBY_SAMPLES = 7
"""Adaptive samples lie over half a pixel apart, so at most five weigh on one pixel. Two more allow for rounding."""


class Rule(NamedTuple):
    """How a box becomes weights."""

    precise: bool
    """Whether bins are integrated rather than sampled."""
    samples: int
    """For each bin and axis, or 0 if their number depends on the box."""
    offset: float
    """Subtracted from the scaled coordinates."""
    smallest_extent: float
    """What a box's height and width are raised to, in pixels."""


class Level(NamedTuple):
    """One map of a pyramid. A box is pooled from the last level whose `min_area` it has, or else from the first."""

    scale: float
    min_area: float = 0.0


class AlignOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    sampling_ratio: int
    aligned: bool
    box_grad: bool

    def rule(self) -> Rule:
        samples = max(self.sampling_ratio, 0)
        return Rule(False, samples, 0.5, -math.inf) if self.aligned else Rule(False, samples, 0.0, 1.0)

    def levels(self) -> tuple[Level, ...]:
        return (Level(self.spatial_scale),)


class PreciseOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str

    def rule(self) -> Rule:
        return Rule(True, 0, 0.0, 0.0)

    def levels(self) -> tuple[Level, ...]:
        return (Level(self.spatial_scale),)


class PyramidOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scales: tuple[float, ...]
    layout: str
    sampling_ratio: int
    aligned: bool
    canonical_scale: float
    canonical_level: int

    def rule(self) -> Rule:
        return self.of_level(0).rule()

    def levels(self) -> tuple[Level, ...]:
        """As in torchvision, a millionth of a level is given away, so that rounding keeps no box below a boundary."""
        pixels = self.canonical_scale * 2 ** (-self.canonical_level - 1e-6)
        return tuple(Level(scale, min((pixels / scale) * (pixels / scale), FARTHEST)) for scale in self.spatial_scales)

    def of_level(self, level: int) -> AlignOptions:
        bins = self.pooled_height, self.pooled_width
        return AlignOptions(*bins, self.spatial_scales[level], self.layout, self.sampling_ratio, self.aligned, False)


SingleMapOptions = AlignOptions | PreciseOptions
AnyOptions = SingleMapOptions | PyramidOptions


class Inputs(NamedTuple, Generic[T]):
    input: T
    boxes: T

    @property
    def inputs(self) -> tuple[T, ...]:
        """A single map is a pyramid of one level."""
        return (self.input,)


class PyramidInputs(NamedTuple, Generic[T]):
    inputs: tuple[T, ...]
    boxes: T


class Outputs(NamedTuple, Generic[T]):
    output: T


class BackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes: T
    input: Spec

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return (self.input,)


class PyramidBackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes: T
    inputs: Specs


class GradInput(NamedTuple, Generic[T]):
    grad_input: T

    @property
    def grad_inputs(self) -> tuple[T, ...]:
        return (self.grad_input,)


class GradInputs(NamedTuple, Generic[T]):
    grad_inputs: tuple[T, ...]


class BoxBackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    input: T
    boxes: T


class GradBoxes(NamedTuple, Generic[T]):
    grad_boxes: T


def forward(options: SingleMapOptions, check: Check, x: Inputs[Spec], argument: str = "input") -> Outputs[Spec]:
    samples = options.rule().samples
    check.require(samples <= MAX_SAMPLING_RATIO, f"sampling_ratio must be at most {MAX_SAMPLING_RATIO}", samples)
    return Outputs(pooled_spec(options, check, x.input, x.boxes, argument))


def backward_input(options: SingleMapOptions, check: Check, x: BackwardInputs[Spec]) -> GradInput[Spec]:
    check.matches("grad_output", x.grad_output, forward(options, check, Inputs(x.input, x.boxes)).output)
    return GradInput(like_maps(x.input, options.layout))


def backward_boxes(options: SingleMapOptions, check: Check, x: BoxBackwardInputs[Spec]) -> GradBoxes[Spec]:
    check.matches("grad_output", x.grad_output, forward(options, check, Inputs(x.input, x.boxes)).output)
    return GradBoxes(Spec(x.boxes.shape, x.boxes.dtype))


def pyramid_forward(options: PyramidOptions, check: Check, x: PyramidInputs[Spec]) -> Outputs[Spec]:
    check_level_count(check.operator, options, len(x.inputs))
    scales, scale, level = options.spatial_scales, options.canonical_scale, options.canonical_level
    is_falling = all(finer > coarser for finer, coarser in pairwise(scales))
    check.require(is_falling, "spatial_scales must fall from each level to the next", scales)
    check.require(0 < scale <= FARTHEST, "canonical_scale must be positive and finite", scale)
    check.require(abs(level) <= _FARTHEST_LEVEL, f"canonical_level must be within ±{_FARTHEST_LEVEL}", level)

    finest, outputs = x.inputs[0], []
    for level, maps in enumerate(x.inputs):
        name = f"inputs[{level}]"
        check.dtype(name, maps, finest.dtype)
        outputs.append(forward(options.of_level(level), check, Inputs(maps, x.boxes), name))
        images, channels, _, _ = map_sizes(finest.shape, options.layout)
        check.shape(name, maps, *in_layout(options.layout, images, channels, "H", "W"))
    return outputs[0]


def pyramid_backward(options: PyramidOptions, check: Check, x: PyramidBackwardInputs[Spec]) -> GradInputs[Spec]:
    y = pyramid_forward(options, check, PyramidInputs(x.inputs, x.boxes))
    check.matches("grad_output", x.grad_output, y.output)
    return GradInputs(tuple(like_maps(maps, options.layout) for maps in x.inputs))


def check_level_count(operator: str, options: PyramidOptions, count: int) -> None:
    scales = len(options.spatial_scales)
    if count != scales:
        raise ValueError(f"{operator}: inputs must have a map for each of the {scales} spatial_scales, got {count}")
    if not 0 < count <= MAX_LEVELS:
        raise ValueError(f"{operator}: there must be between 1 and {MAX_LEVELS} levels, got {count}")
