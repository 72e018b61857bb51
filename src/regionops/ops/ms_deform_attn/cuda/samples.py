"""What all the kernels share: the levels, and where on them the samples lie."""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.maps import MAX_MAP_SIDE
from regionops.ops.ms_deform_attn.shapes import AnyOptions, BackwardInputs, Inputs, points_of
from regionops.runtime.cuda.copies import contiguous
from regionops.runtime.cuda.language import clip, jit
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe

_MAX_SIDE = tl.constexpr(MAX_MAP_SIDE)
_BLOCK_COORDINATES = tl.constexpr(32)


class Samples(NamedTuple):
    """A call's samples, as a kernel argument. A `batch_head` numbers the heads of all images."""

    shapes_ptr: Any  # (L, 2)
    locations_ptr: Any  # (N, Q, M, total_points, 2)
    weights_ptr: Any  # (N, Q, M, total_points)
    pixels: Any
    queries: Any
    # The rest are compiled in, since they belong to a model and not to an image.
    heads: Any
    channels: Any
    points: Any  # a tuple, with a count for each level
    total_points: Any
    is_discrete: Any
    like_grid_sample: Any
    is_float64: Any
    has_large_images: Any  # whether an offset within one image may pass int32


def as_samples(recipe: Recipe, options: AnyOptions, x: Inputs[Buffer] | BackwardInputs[Buffer]) -> Samples:
    _, pixels, heads, channels = x.value.shape
    queries, points = x.sampling_locations.shape[1], points_of(options, x.sampling_locations.shape)
    # A corner off the map is up to a row beyond it.
    image_size = max(max(2 * pixels + 1, queries) * heads * channels, math.prod(x.sampling_locations.shape[1:]))
    return Samples(
        contiguous(recipe, x.spatial_shapes),
        contiguous(recipe, x.sampling_locations),
        contiguous(recipe, x.attention_weights),
        pixels,
        queries,
        Constant(heads),
        Constant(channels),
        tuple(map(Constant, points)),
        Constant(sum(points)),
        Constant(options.mode == "discrete"),
        Constant(options.like_grid_sample),
        Constant(x.value.dtype == "float64"),
        Constant(image_size >= 2**31),
    )


@jit
def count_levels(samples: Samples) -> tl.tensor:
    """The number of levels, or 0 if their shapes do not add up to the value's pixels. No kernel then reads a level."""
    is_valid, total = tl.full((), True, tl.int1), tl.zeros((), tl.int64)
    for level in tl.static_range(len(samples.points)):
        height, width = tl.load(samples.shapes_ptr + 2 * level), tl.load(samples.shapes_ptr + 2 * level + 1)
        is_valid &= (height > 0) & (height <= _MAX_SIDE) & (width > 0) & (width <= _MAX_SIDE)
        total += height.to(tl.int32).to(tl.int64) * width.to(tl.int32).to(tl.int64)
    return tl.where(is_valid & (total == samples.pixels), len(samples.points), 0)


@jit
def level_sizes(samples: Samples, level: tl.tensor) -> tl.tuple:
    """A level's height, its width, and its number of points."""
    height, width = tl.load(samples.shapes_ptr + 2 * level), tl.load(samples.shapes_ptr + 2 * level + 1)
    points = tl.full((), samples.points[0], tl.int32)
    for other in tl.static_range(1, len(samples.points)):
        points = tl.where(level == other, samples.points[other], points)
    return height.to(tl.int32), width.to(tl.int32), points


@jit
def offset_of(samples: Samples, index: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """`index * STRIDE`, in the narrowest type that holds any offset within an image."""
    return (tl.cast(index, tl.int64) if samples.has_large_images else index) * STRIDE


@jit
def head_start(samples: Samples, batch_head: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where a head starts in a contiguous `(N, rows, M, SIZE)` array."""
    image, head = batch_head // samples.heads, batch_head % samples.heads
    return (image.to(tl.int64) * rows * samples.heads + head) * SIZE


@jit
def sample_ptrs(
    samples: Samples,
    array_ptr: tl.tensor,
    batch_head: tl.tensor,
    query: tl.tensor,
    point: tl.tensor,
    EACH: tl.constexpr,
) -> tl.tensor:
    """Pointers into an array that has `EACH` numbers for every sample: 2 as the locations, or 1 as the weights."""
    row_size: tl.constexpr = samples.total_points * EACH
    head_ptr = array_ptr + head_start(samples, batch_head, samples.queries, row_size)
    return head_ptr + (offset_of(samples, query, samples.heads * row_size) + point * EACH)


@jit
def channel_ptrs(
    samples: Samples, array_ptr: tl.tensor, batch_head: tl.tensor, rows: tl.tensor, row: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    """Pointers into an `(N, rows, M, D)` array: the value, whose rows are pixels, or the output, whose are queries."""
    head_ptr = array_ptr + head_start(samples, batch_head, rows, samples.channels)
    return head_ptr + (offset_of(samples, row, samples.heads * samples.channels) + channel)


@jit
def in_arithmetic_type(samples: Samples, values: tl.tensor) -> tl.tensor:
    return values.to(tl.float64 if samples.is_float64 else tl.float32)


@jit
def has_nan_location(samples: Samples, batch_head: tl.tensor, query: tl.tensor) -> tl.tensor:
    """For each of a vector of queries, whether any of its locations in this head is NaN."""
    first_ptrs = sample_ptrs(samples, samples.locations_ptr, batch_head, query[:, None], 0, 2)
    found = tl.zeros((query.shape[0], _BLOCK_COORDINATES), tl.int32)
    for first in range(0, 2 * samples.total_points, _BLOCK_COORDINATES):
        index = first + tl.arange(0, _BLOCK_COORDINATES)[None, :]
        exists = (query[:, None] < samples.queries) & (index < 2 * samples.total_points)
        coordinate = in_arithmetic_type(samples, tl.load(first_ptrs + index, exists, 0))
        found |= (coordinate != coordinate).to(tl.int32)
    return tl.max(found, 1) > 0


@jit
def load_weights(
    samples: Samples, batch_head: tl.tensor, query: tl.tensor, point: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    weight_ptrs = sample_ptrs(samples, samples.weights_ptr, batch_head, query, point, 1)
    return in_arithmetic_type(samples, tl.load(weight_ptrs, exists, 0))


@jit
def locate(
    samples: Samples,
    batch_head: tl.tensor,
    query: tl.tensor,
    point: tl.tensor,
    exists: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """The samples' `y` and `x` in pixels, and whether they exist and reach the map. The others are put at (0, 0)."""
    location_ptrs = sample_ptrs(samples, samples.locations_ptr, batch_head, query, point, 2)
    pair = tl.load(tl.expand_dims(location_ptrs, -1) + tl.arange(0, 2), tl.expand_dims(exists, -1), 0)
    x, y = tl.split(in_arithmetic_type(samples, pair))
    y, is_y_inside = _coordinate(samples, y, height)
    x, is_x_inside = _coordinate(samples, x, width)
    is_inside = exists & is_y_inside & is_x_inside
    return tl.where(is_inside, y, 0), tl.where(is_inside, x, 0), is_inside


@jit
def _coordinate(samples: Samples, location: tl.tensor, length: tl.tensor) -> tl.tuple:
    length = length.to(location.dtype)
    if samples.is_discrete:
        coordinate = clip(tl.floor(_unfused(location * length) + 0.5), 0, length - 1)
        is_inside = location == location
    elif samples.like_grid_sample:
        coordinate = tl.fma(((2 * location - 1) + 1) * 0.5, length, tl.full((), -0.5, location.dtype))
        is_inside = (coordinate >= -1) & (coordinate < length)
    else:
        coordinate = _unfused(location * length) - 0.5
        is_inside = (coordinate > -1) & (coordinate < length)
    return coordinate, is_inside


@jit
def _unfused(product: tl.tensor) -> tl.tensor:
    """Keep a product from being fused with the sum that follows, so that coordinates round as on the CPU.

    Any operation between the two does that. This one changes only products that are off every map.
    """
    return tl.minimum(product, 2.0 * _MAX_SIDE)


@jit
def corner_weights(y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor, CORNER: tl.constexpr) -> tl.tuple:
    """Whether a corner of located samples is on the map, and the weights of its row and of its column.

    The four corners are numbered in row-major order.
    """
    top, left = tl.floor(y), tl.floor(x)
    if CORNER // 2:
        has_row, row_weight = top.to(tl.int32) + 1 < height, y - top
    else:
        has_row, row_weight = top >= 0, 1 - (y - top)
    if CORNER % 2:
        has_column, column_weight = left.to(tl.int32) + 1 < width, x - left
    else:
        has_column, column_weight = left >= 0, 1 - (x - left)
    return has_row & has_column, row_weight, column_weight


@jit
def corner_ptrs(
    samples: Samples, level_ptrs: tl.tensor, y: tl.tensor, x: tl.tensor, width: tl.tensor, CORNER: tl.constexpr
) -> tl.tensor:
    """`(queries, points, channels)` pointers to a corner, from those to the channels of the level's first pixel."""
    pixel_stride: tl.constexpr = samples.heads * samples.channels
    top_left = tl.floor(y).to(tl.int32) * width + tl.floor(x).to(tl.int32)
    top_left_ptrs = level_ptrs + offset_of(samples, top_left[:, :, None], pixel_stride)
    return top_left_ptrs + offset_of(samples, CORNER // 2 * width + CORNER % 2, pixel_stride)
