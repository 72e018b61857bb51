"""The options, inputs and outputs of deformable attention, with their checks."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.core.sizes import as_size, known, value_of
from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.maps import MAX_COUNT
from regionops.runtime.spec import FLOAT_TYPES, Spec, arithmetic_type

T = TypeVar("T")

NAME = "ms_deform_attn"

MODES = ("bilinear", "discrete")
MAX_LEVELS = 64
MAX_PIXELS = 2**30  # of one image, on all levels
MAX_SAMPLES = 2**30  # of one head in one image


class Options(NamedTuple):
    points_per_level: tuple[int, ...]
    """Empty if the locations and weights have an axis for the level and one for the point."""
    mode: str
    like_grid_sample: bool
    """Whether to choose as PyTorch's `grid_sample` does between the two derivatives at a whole coordinate.

    The coordinate is then `fma(((2 * location - 1) + 1) / 2, W, -0.5)`, and -1 has the derivative towards pixel 0.
    """


class BackwardOptions(NamedTuple):
    """The fields of `Options`, then which gradients to compute. The others come back with the shape `ABSENT`."""

    points_per_level: tuple[int, ...]
    mode: str
    like_grid_sample: bool
    needs_grad_value: bool
    needs_grad_locations: bool
    needs_grad_weights: bool


AnyOptions = Options | BackwardOptions


class Inputs(NamedTuple, Generic[T]):
    value: T  # (N, S, M, D)
    spatial_shapes: T  # (L, 2), which may hold anything
    sampling_locations: T  # (N, Q, M, L, P, 2), or (N, Q, M, all points, 2)
    attention_weights: T  # the same without the last axis


class Outputs(NamedTuple, Generic[T]):
    output: T  # (N, Q, M * D)


class BackwardInputs(NamedTuple, Generic[T]):
    grad_output: T
    value: T
    spatial_shapes: T
    sampling_locations: T
    attention_weights: T


class Grads(NamedTuple, Generic[T]):
    grad_value: T
    grad_locations: T
    grad_weights: T


class Names(NamedTuple):
    """What a function or a module calls `value` and `spatial_shapes`, for its errors."""

    value: str
    shapes: str


USUAL_NAMES = Names("value", "spatial_shapes")


def points_of(options: AnyOptions, locations_shape: Sequence[Any]) -> tuple[int, ...]:
    """The number of points on each level, for a call that has been checked."""
    return options.points_per_level or (int(locations_shape[4]),) * int(locations_shape[3])


def forward(options: AnyOptions, check: Check, x: Inputs[Spec]) -> Outputs[Spec]:
    check_options(check, options)
    check.shape("value", x.value, "N", "S", "heads", "channels")
    check.shape("spatial_shapes", x.spatial_shapes, "levels", 2)
    _check_types(check, x)
    images, pixels, heads, channels = x.value.shape
    points = _point_axes(options, check, x)
    check.shape("sampling_locations", x.sampling_locations, images, "Q", heads, *points, 2)
    queries = x.sampling_locations.shape[1]
    check.shape("attention_weights", x.attention_weights, images, queries, heads, *points)

    levels = x.spatial_shapes.shape[0]
    check.require((levels > 0) & (pixels > 0), "there must be at least one level and one pixel", x.value.shape)
    check.at_most(MAX_LEVELS, "levels", levels)
    check.at_most(MAX_PIXELS, "pixels in an image of value", pixels)
    check.at_most(MAX_COUNT, "channels in all heads", heads, channels)
    check.at_most(MAX_SAMPLES, "queries times points", queries, *points)
    return Outputs(Spec((images, queries, heads * channels), x.value.dtype))


def backward(options: BackwardOptions, check: Check, x: BackwardInputs[Spec]) -> Grads[Spec]:
    y = forward(options, check, Inputs(x.value, x.spatial_shapes, x.sampling_locations, x.attention_weights))
    check.matches("grad_output", x.grad_output, y.output)
    if options.mode == "discrete" and options.needs_grad_locations:
        check.fail("locations have a gradient only in the bilinear mode", repr(options.mode))

    def spec_if(is_needed: bool, spec: Spec) -> Spec:
        return Spec(spec.shape if is_needed else ABSENT, spec.dtype)

    return Grads(
        spec_if(options.needs_grad_value, x.value),
        spec_if(options.needs_grad_locations, x.sampling_locations),
        spec_if(options.needs_grad_weights, x.attention_weights),
    )


def check_options(check: Check, options: AnyOptions) -> None:
    if options.mode not in MODES:
        check.fail("mode must be 'bilinear' or 'discrete'", repr(options.mode))
    if any(count < 0 for count in options.points_per_level):
        check.fail("points_per_level must not be negative", options.points_per_level)


def check_layer_inputs(
    check: Check, names: Sequence[str], arrays: Sequence[Any], levels: int, channels: int | str
) -> None:
    """For a module's or layer's query, reference points, flattened pyramid and padding mask, which may be `None`."""
    query, reference_points, pyramid, mask = arrays
    check.shape(names[0], query, "N", "Q", channels)
    images, queries, _ = check.shape_of(query)
    check.shape(names[2], pyramid, images, "S", channels)
    if mask is not None:
        check.shape(names[3], mask, *check.shape_of(pyramid)[:2])
    shape = [as_size(size) for size in check.shape_of(reference_points)]
    rule = f"{names[1]} must have shape (N, Q, {levels}, 2 or 4), or 1 in place of any of the first three"
    if len(shape) != 4:
        check.fail(rule, tuple(shape))
    for size, wanted, other in zip(shape, (images, queries, levels, 2), (1, 1, 1, 4), strict=True):
        if not known(size, wanted) or (size != wanted and size != other):
            check.require((as_size(wanted) == size) | (size == other), rule, tuple(shape))


def _check_types(check: Check, x: Inputs[Spec]) -> None:
    dtype = x.value.dtype
    check.dtype("value", x.value, *FLOAT_TYPES)
    check.dtype("spatial_shapes", x.spatial_shapes, "int32", "int64")
    allowed = dict.fromkeys([dtype, arithmetic_type(dtype)])
    check.dtype("sampling_locations", x.sampling_locations, *allowed, hint=f" for {dtype} value")
    check.dtype("attention_weights", x.attention_weights, *allowed, hint=f" for {dtype} value")


def _point_axes(options: AnyOptions, check: Check, x: Inputs[Spec]) -> tuple[Any, ...]:
    """The sizes that the weights must have after their heads."""
    levels, shape = x.spatial_shapes.shape[0], x.sampling_locations.shape
    if options.points_per_level:
        rule = f"points_per_level must have a count for each of the {levels} levels of spatial_shapes"
        check.require(levels == len(options.points_per_level), rule, options.points_per_level)
        return (sum(options.points_per_level),)
    rule = "sampling_locations must have shape (N, Q, heads, levels, points, 2) unless points_per_level is given"
    check.require(len(shape) == 6, rule, shape)
    are_given = all(known(size) or value_of(size) is not None for size in shape[3:5])
    check.require(are_given, "sampling_locations must have known numbers of levels and points", shape)
    return levels, shape[4]
