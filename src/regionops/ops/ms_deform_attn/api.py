"""`ms_deform_attn`, and what its PyTorch module and Keras layer share."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from regionops.core.namespace import Array
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments
from regionops.ops.ms_deform_attn.op import MS_DEFORM_ATTN
from regionops.ops.ms_deform_attn.shapes import NAME, USUAL_NAMES, Inputs, Names, Options
from regionops.ops.ms_deform_attn.spatial_shapes import as_spatial_shapes

__all__ = [
    "apply",
    "as_spatial_shapes",
    "attend",
    "attend_around",
    "attention_options",
    "initial_offsets",
    "ms_deform_attn",
]

Value = TypeVar("Value")


def ms_deform_attn(
    value: Value,
    spatial_shapes: Sequence[Sequence[int]] | Array,
    sampling_locations: Array,
    attention_weights: Array,
    *,
    points_per_level: Sequence[int] | None = None,
    mode: str = "bilinear",
    backend: str | None = None,
) -> Value:
    """Multi-scale deformable attention: for each query and head, a weighted sum of samples from a feature pyramid.

    From "Deformable DETR" (Zhu et al., 2020). The results match that paper's CUDA extension. Sampling is bilinear, and
    pixels outside a level count as zero. `value`, `sampling_locations` and `attention_weights` get gradients.

    In the shapes, `Q` is the number of queries, `L` the number of levels, and `P` the number of points on a level.

    Args:
        value: The flattened pyramid, `(N, S, heads, channels)`, in float32, float64, float16 or bfloat16, with any
            strides. The `S` rows are the pixels of all levels, each level in row-major order.
        spatial_shapes: Each level's `(height, width)`, as a list or as an `(L, 2)` array of integers. The levels must
            have `S` pixels in all. Wrong shapes raise `ValueError`. If they are on a GPU or being traced, they make the
            output NaN instead.
        sampling_locations: `(N, Q, heads, L, P, 2)` points `(x, y)`, where 0 and 1 are a level's outer edges. The dtype
            may differ from that of `value`, and locations are never rounded to half precision. A NaN location gives NaN
            in that head of that query.
        attention_weights: `(N, Q, heads, L, P)`. No softmax is applied. The dtype may differ from that of `value`.
        points_per_level: The number of points on each level, for levels that differ in it. `sampling_locations` and
            `attention_weights` then have one axis for all points in place of the axes `L` and `P`.
        mode: `"bilinear"`, or `"discrete"` to read a single pixel for each point, as RT-DETRv2 does. In the discrete
            mode, the locations get no gradient.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The attended values, `(N, Q, heads * channels)`, with the framework, dtype and device of `value`.

    Examples:
        >>> import numpy as np
        >>> from regionops import ms_deform_attn
        >>> value = np.float32([0, 1, 2, 3, 10, 11, 12, 13]).reshape(1, 8, 1, 1)
        >>> centre = np.full((1, 1, 1, 1, 1, 2), 0.5, np.float32)
        >>> ms_deform_attn(value, [(2, 4)], centre, np.ones((1, 1, 1, 1, 1), np.float32))
        array([[[6.5]]], dtype=float32)
    """
    options = attention_options(NAME, points_per_level, mode)
    return cast(Value, attend(options, value, spatial_shapes, sampling_locations, attention_weights, backend))


def attention_options(operator: str, points_per_level: Any, mode: Any, *, like_grid_sample: bool = False) -> Options:
    if not isinstance(mode, str):
        raise TypeError(f"{operator}: mode must be 'bilinear' or 'discrete', got {mode!r}")
    if points_per_level is None:
        return Options((), mode, like_grid_sample)
    is_sequence = isinstance(points_per_level, (list, tuple)) or getattr(points_per_level, "ndim", 0) == 1
    if not is_sequence or not len(points_per_level):
        raise TypeError(f"{operator}: points_per_level must list a count for each level, got {points_per_level!r}")
    counts = tuple([arguments.integer(operator, "points_per_level", count) for count in points_per_level])
    return Options(counts, mode, like_grid_sample)


def attend(
    options: Options, value: Array, spatial_shapes: Any, locations: Array, weights: Array, backend: str | None
) -> Array:
    """`ms_deform_attn`, for callers that make their own options."""
    framework = framework_of(NAME, "value", value)
    check = framework.check(NAME)
    shapes = as_spatial_shapes(check, spatial_shapes, framework, value)
    return apply(framework, options, check.guard(value), shapes, locations, weights, backend)


def attend_around(
    layer: str,
    value: Array,
    spatial_shapes: Any,
    reference_points: Array,
    offsets: Array,
    weights: Array,
    backend: str | None,
    names: Names = USUAL_NAMES,
) -> Array:
    """The attention of a module or layer, whose samples lie at `offsets` from the queries' reference points.

    `weights` is `(N, Q, heads, L, P)` and `offsets` `(N, Q, heads, L, 2 * P)`, in the type of the locations. An offset
    counts pixels from a point `(x, y)`, or from a box `(x, y, w, h)` steps of which `P` reach its edge.
    """
    framework = framework_of(layer, "value", value)
    xp, dtype, points = framework.namespace, framework.namespace.dtype(offsets), int(weights.shape[4])
    check = framework.check(layer)
    shapes = as_spatial_shapes(check, spatial_shapes, framework, value, names)
    check.shape(names.shapes, shapes, int(weights.shape[3]), 2)
    reference = arguments.real(layer, "reference_points", reference_points, framework, dtype)

    # Broadcasting along an axis before a last one of 2 is several times as slow on a CPU.
    def for_each_point(pairs: Array) -> Array:
        return xp.expand_dims(xp.concatenate([pairs] * points, 3), 2)

    if reference.shape[3] == 2:
        sides = xp.astype(shapes, dtype)
        moves = offsets / xp.concatenate([sides[:, 1:], sides[:, :1]] * points, 1)
    else:
        moves = offsets * for_each_point(reference[:, :, :, 2:] / (2 * points))
    locations = xp.reshape(for_each_point(reference[:, :, :, :2]) + moves, (*xp.shape(weights), 2))
    return apply(framework, Options((), "bilinear", False), check.guard(value), shapes, locations, weights, backend)


def initial_offsets(heads: int, levels: int, points: int) -> list[float]:
    """The paper's bias for the offsets: the heads look in evenly spread directions, and point `p` is `p + 1` steps out.

    A step ends on the square of the 8 neighbouring pixels, so with 8 heads all offsets are whole.
    """
    offsets = []
    for head in range(heads):
        x, y = math.cos(math.tau * head / heads), math.sin(math.tau * head / heads)
        step = [round(part / max(abs(x), abs(y)), 12) for part in (x, y)]
        offsets += [(point + 1) * part for point in range(points) for part in step] * levels
    return offsets


def apply(
    framework: Framework,
    options: Options,
    value: Array,
    shapes: Array,
    locations: Array,
    weights: Array,
    backend: str | None,
) -> Array:
    """`attend`, with `shapes` from `as_spatial_shapes`."""
    dtype = framework.namespace.dtype(value)
    locations = arguments.array(NAME, "sampling_locations", locations, framework, "value")
    weights = arguments.array(NAME, "attention_weights", weights, framework, "value")
    inputs = Inputs(
        value,
        shapes,
        arguments.geometry(NAME, "sampling_locations", locations, framework, dtype),
        arguments.geometry(NAME, "attention_weights", weights, framework, dtype),
    )
    return framework.apply(MS_DEFORM_ATTN, options, resolve_backend(NAME, backend), inputs).output
