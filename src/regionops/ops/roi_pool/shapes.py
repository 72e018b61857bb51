"""The options, inputs and outputs of `roi_pool`, with their checks."""

from typing import Generic, TypeVar

from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.ops.common.maps import like_maps, map_sizes
from regionops.ops.common.pooling import pooled_spec
from regionops.runtime.spec import Spec

T = TypeVar("T")


class PoolOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str


class Inputs(NamedTuple, Generic[T]):
    input: T
    boxes: T


class Outputs(NamedTuple, Generic[T]):
    output: T


class OutputsWithArgmax(NamedTuple, Generic[T]):
    output: T
    argmax: T  # int32 `(K, height, width, C)` in either layout, which is how kernels make and use it


class BackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    boxes: T
    argmax: T
    input: Spec


class Grads(NamedTuple, Generic[T]):
    grad_input: T


def forward(options: PoolOptions, check: Check, x: Inputs[Spec]) -> Outputs[Spec]:
    return Outputs(pooled_spec(options, check, x.input, x.boxes))


def forward_with_argmax(options: PoolOptions, check: Check, x: Inputs[Spec]) -> OutputsWithArgmax[Spec]:
    output = pooled_spec(options, check, x.input, x.boxes)
    count, channels, height, width = map_sizes(output.shape, options.layout)
    return OutputsWithArgmax(output, Spec((count, height, width, channels), "int32"))


def backward(options: PoolOptions, check: Check, x: BackwardInputs[Spec]) -> Grads[Spec]:
    y = forward_with_argmax(options, check, Inputs(x.input, x.boxes))
    check.matches("grad_output", x.grad_output, y.output)
    check.matches("argmax", x.argmax, y.argmax)
    return Grads(like_maps(x.input, options.layout))
