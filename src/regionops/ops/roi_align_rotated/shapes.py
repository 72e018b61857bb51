"""The options, inputs and outputs of `roi_align_rotated`, with their checks."""

import math
from typing import Generic, TypeVar

from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.ops.common.maps import like_maps
from regionops.ops.common.pooling import MAX_SAMPLING_RATIO, ROTATED, pooled_spec
from regionops.runtime.spec import Spec

T = TypeVar("T")

NAME = "roi_align_rotated"

REGION_MARGIN = 2
"""Beyond a region's outermost pixels: one in which samples still reach them, and one for rounding."""


class Options(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str
    sampling_ratio: int
    aligned: bool
    degrees: bool
    clockwise: bool

    @property
    def samples(self) -> int:
        """For each bin and axis, or 0 if their number depends on the box."""
        return max(self.sampling_ratio, 0)

    @property
    def offset(self) -> float:
        return 0.5 if self.aligned else 0.0

    @property
    def smallest_extent(self) -> float:
        return -math.inf if self.aligned else 1.0


class Inputs(NamedTuple, Generic[T]):
    input: T
    boxes: T


class Outputs(NamedTuple, Generic[T]):
    output: T


class BackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes: T
    input: Spec


class MaxOutputs(NamedTuple, Generic[T]):
    output: T
    argmax_y: T  # like `output`, in the type of the boxes
    argmax_x: T


class MaxBackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes: T
    argmax_y: T
    argmax_x: T
    input: Spec


class Grads(NamedTuple, Generic[T]):
    grad_input: T


def forward(options: Options, check: Check, x: Inputs[Spec]) -> Outputs[Spec]:
    rule = f"sampling_ratio must be at most {MAX_SAMPLING_RATIO}"
    check.require(options.samples <= MAX_SAMPLING_RATIO, rule, options.samples)
    return Outputs(pooled_spec(options, check, x.input, x.boxes, form=ROTATED))


def backward(options: Options, check: Check, x: BackwardInputs[Spec]) -> Grads[Spec]:
    check.matches("grad_output", x.grad_output, forward(options, check, Inputs(x.input, x.boxes)).output)
    return Grads(like_maps(x.input, options.layout))


def max_forward(options: Options, check: Check, x: Inputs[Spec]) -> MaxOutputs[Spec]:
    output = forward(options, check, x).output
    return MaxOutputs(output, Spec(output.shape, x.boxes.dtype), Spec(output.shape, x.boxes.dtype))


def max_backward(options: Options, check: Check, x: MaxBackwardInputs[Spec]) -> Grads[Spec]:
    y = max_forward(options, check, Inputs(x.input, x.boxes))
    check.matches("argmax_y", x.argmax_y, y.argmax_y)
    check.matches("argmax_x", x.argmax_x, y.argmax_x)
    return backward(options, check, BackwardInputs(x.grad_output, x.boxes, x.input))
