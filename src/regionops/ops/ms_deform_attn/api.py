"""`ms_deform_attn`."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from regionops.core.namespace import Array
from regionops.core.sizes import as_size, known
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments
from regionops.ops.common.maps import MAX_MAP_SIDE
from regionops.ops.ms_deform_attn.op import MS_DEFORM_ATTN
from regionops.ops.ms_deform_attn.shapes import NAME, Inputs, Options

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
    """Multi-scale deformable attention: for each query and head, a weighted sum of a few samples of a pyramid.

    From "Deformable DETR" (Zhu et al., 2020), with the numbers of its CUDA extension. Samples are bilinear, and pixels
    off a level hold zero. `value`, `sampling_locations` and `attention_weights` get gradients.

    Args:
        value: `(N, S, heads, channels)`: float32, float64, float16 or bfloat16, with any strides. Its `S` rows are the
            pixels of all levels, each level in row-major order.
        spatial_shapes: Each level's `(height, width)`, as a list or an `(L, 2)` array of integers. They must add up to
            `S`. Where looking at them would stall, as on a GPU, shapes that do not give a result of NaN.
        sampling_locations: `(N, Q, heads, L, P, 2)` points `(x, y)`, with 0 and 1 at a level's outer edges. They may
            have another type than `value`, and are never rounded to a half type. A NaN gives NaN in its query's head.
        attention_weights: `(N, Q, heads, L, P)`, used as given. They may have another type too.
        points_per_level: Each level's number of points, for locations and weights that have one axis for the points of
            all levels in place of `L` and `P`.
        mode: `"bilinear"`, or `"discrete"` for RT-DETRv2's sampling of one pixel, where locations get no gradient.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(N, Q, heads * channels)`, in the framework, type and device of `value`.

    Example:
        >>> import numpy as np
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
    backend = resolve_backend(NAME, backend)
    framework = framework_of(NAME, "value", value)
    dtype = framework.namespace.dtype(value)
    locations = arguments.array(NAME, "sampling_locations", locations, framework, "value")
    weights = arguments.array(NAME, "attention_weights", weights, framework, "value")
    inputs = Inputs(
        value,
        _as_shapes(framework, spatial_shapes, value),
        arguments.geometry(NAME, "sampling_locations", locations, framework, dtype),
        arguments.geometry(NAME, "attention_weights", weights, framework, dtype),
    )
    return framework.apply(MS_DEFORM_ATTN, options, backend, inputs).output


def _as_shapes(framework: Framework, given: Any, value: Array) -> Array:
    """An array of integers on the device of `value`, checked if that takes no wait."""
    if isinstance(given, (list, tuple)):
        return _from_pairs(framework, given, value)
    array = arguments.adopt(NAME, "spatial_shapes", given, framework)
    if array is None:
        return _from_pairs(framework, given.tolist() if hasattr(given, "tolist") else given, value)
    array = arguments.whole(NAME, "spatial_shapes", array, framework)
    seen = framework.peek(array)
    if seen is None or seen.ndim != 2 or seen.shape[1] != 2:
        return array
    if framework.device(array) != framework.device(value):
        return _from_pairs(framework, seen.tolist(), value)
    return _checked(framework, seen.tolist(), value, array)


def _from_pairs(framework: Framework, given: Any, value: Array) -> Array:
    xp = framework.namespace

    def is_pair(pair: Any) -> bool:
        return len(pair) == 2 if isinstance(pair, (list, tuple)) else tuple(getattr(pair, "shape", ())) == (2,)

    def as_side(side: Any) -> Any:
        """A size that is being traced, or an element of an array on a GPU, is left unread."""
        array = None if xp.is_size(side) else framework.adopt(side)
        is_scalar = array is not None and not len(array.shape) and arguments.is_integer(xp.dtype(array))
        if xp.is_size(side) or (is_scalar and framework.peek(array) is None):
            return side
        return arguments.integer(NAME, "each side in spatial_shapes", side)

    if not isinstance(given, (list, tuple)) or not given or not all(map(is_pair, given)):
        raise TypeError(
            f"{NAME}: spatial_shapes must be an integer array or a list of (height, width), one for each level, "
            f"got {given!r}"
        )
    pairs = [(as_side(pair[0]), as_side(pair[1])) for pair in given]
    return _checked(framework, pairs, value, None)


def _checked(framework: Framework, pairs: Sequence[Sequence[Any]], value: Array, array: Array | None) -> Array:
    """The array that holds these pairs, which is made if there is none yet."""
    check = framework.check(NAME)
    if known(*[side for pair in pairs for side in pair]) and len(value.shape) == 4:
        if not all(0 < side <= MAX_MAP_SIDE for pair in pairs for side in pair):
            check.fail(f"each side in spatial_shapes must be between 1 and {MAX_MAP_SIDE}", pairs)
        total, pixels = sum([height * width for height, width in pairs]), as_size(check.shape_of(value)[1])
        holds = pixels == total
        if holds is not True:
            check.require(holds, f"value must have the {total} rows that spatial_shapes {pairs} add up to", pixels)
    return check.guard(framework.namespace.constant(pairs, "int64", value) if array is None else array)
