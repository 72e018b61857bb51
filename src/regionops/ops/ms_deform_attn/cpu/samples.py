"""Where a block's samples lie: the pixel and the weight of each corner.

A *block* is `BLOCK` queries of one head. Its tables have a column for each query, so the geometry vectorises over
queries whatever the number of points. A sample has four corners in row-major order, or one in the discrete mode.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.jobs import accumulator_type
from regionops.ops.common.maps import MAX_MAP_SIDE
from regionops.ops.ms_deform_attn.shapes import AnyOptions, BackwardInputs, Inputs, points_of
from regionops.runtime.cpu import simd
from regionops.runtime.cpu.arithmetic import at_least, at_most, flat_index, floor, fused_multiply_add
from regionops.runtime.cpu.jit import helper, inlined
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.simd import (
    Pointer,
    Vector,
    address,
    advance,
    element_strides,
    full,
    load,
    store,
    where_greater,
)

BLOCK = 16
CORNERS = 4
OFF_MAP = -1  # in place of a corner's pixel


class Samples(NamedTuple):
    """All that decides which pixels a call reads, and with what weights."""

    locations: HostArray  # (N, Q, M, L, P, 2), where L is 1 if all points share an axis
    weights: HostArray  # (N, Q, M, L, P, 1)
    levels: HostArray  # (points, 3): the height, width and first pixel of each point's level
    corners: int  # of one head of one query, rounded up to a multiple of `CORNERS` with corners that are off the map
    is_discrete: bool
    like_grid_sample: bool
    border: Any  # the highest coordinate that is before the map, in the type of the arithmetic


class Block(NamedTuple):
    image: int
    head: int
    first_query: int
    queries: int


class Tables(NamedTuple):
    """One thread's scratch for one block: arrays in Python, and pointers in the kernels. Rows are `BLOCK` long."""

    locations: Any  # two rows for each point. `_locate_bilinear` replaces them with the fractions of `x` and `y`
    weights: Any  # a row for each point. `_locate_bilinear` zeroes those of samples that are off the map
    nan_or_zero: Any  # one row: NaN for the queries that have a NaN location
    corner_pixels: Any  # a row for each corner
    corner_weights: Any  # a row for each corner: the bilinear weight times the attention weight, or 0 off the map


class Corners(NamedTuple):
    """One query's column of the tables."""

    pixels: Pointer
    weights: Pointer
    length: int


def describe_samples(options: AnyOptions, x: Inputs[HostArray] | BackwardInputs[HostArray]) -> Samples | None:
    """`None` if `spatial_shapes` does not describe the pixels of `value`."""
    locations, weights = x.sampling_locations, x.attention_weights[..., None]
    shapes = tuple(map(tuple, x.spatial_shapes.tolist()))
    levels = _levels_of_points(shapes, points_of(options, locations.shape), x.value.shape[1])
    if levels is None:
        return None
    if options.points_per_level:
        locations, weights = locations[:, :, :, None], weights[:, :, :, None]
    is_discrete = options.mode == "discrete"
    corners = len(levels) + -len(levels) % CORNERS if is_discrete else CORNERS * len(levels)
    minus_one = accumulator_type(x.value).type(-1)
    border = np.nextafter(minus_one, minus_one + minus_one) if options.like_grid_sample else minus_one
    return Samples(locations, weights, levels, corners, is_discrete, bool(options.like_grid_sample), border)


@functools.lru_cache(maxsize=16)
def _levels_of_points(shapes: tuple[tuple[int, ...], ...], points: tuple[int, ...], pixels: int) -> HostArray | None:
    levels, first_pixel = [], 0
    for height, width in shapes:
        if not (0 < height <= MAX_MAP_SIDE and 0 < width <= MAX_MAP_SIDE):
            return None
        levels.append((height, width, first_pixel))
        first_pixel += height * width
    return np.array(levels, np.int32).repeat(points, 0) if first_pixel == pixels else None


def allocate_tables(samples: Samples, dtype: Any) -> Tables:
    points = len(samples.levels)
    floats = aligned_empty((3 * points + 1 + samples.corners, BLOCK), dtype)
    corner_pixels = aligned_empty((samples.corners, BLOCK), np.int32)
    floats.fill(0)
    corner_pixels.fill(OFF_MAP)
    locations, weights = floats[: 2 * points], floats[2 * points : 3 * points]
    return Tables(locations, weights, floats[3 * points], corner_pixels, floats[3 * points + 1 :])


@inlined
def as_pointers(arrays: Tables) -> Tables:
    return Tables(
        address(arrays.locations),
        address(arrays.weights),
        address(arrays.nan_or_zero),
        address(arrays.corner_pixels),
        address(arrays.corner_weights),
    )


@inlined
def corners_of(samples: Samples, tables: Tables, query: int) -> Corners:
    return Corners(advance(tables.corner_pixels, query), advance(tables.corner_weights, query), samples.corners)


@inlined
def first_row(array: HostArray, block: Block) -> Pointer:
    """Where the block begins in an `(N, Q, M, ...)` array."""
    strides = element_strides(array)
    return advance(address(array), block.image * strides[0] + block.first_query * strides[1] + block.head * strides[2])


@inlined
def prefetch_row(array: HostArray, block: Block, query: int, length: int) -> None:
    """Start loading one query's row of an `(N, Q, M, ...)` array, for the block after this one.

    The processor does not foresee such strides. One call for each query hides the wait behind the arithmetic.
    """
    row = advance(first_row(array, block), (BLOCK + query) * element_strides(array)[1])
    for offset in range(0, length, simd.line_length(row)):
        simd.no_unroll()
        simd.prefetch(advance(row, offset))


@inlined
def prefetch_samples(samples: Samples, block: Block, query: int) -> None:
    prefetch_row(samples.locations, block, query, 2 * len(samples.levels))
    prefetch_row(samples.weights, block, query, len(samples.levels))


@inlined
def load_grad_output(grad_output: HostArray, block: Block, target: Pointer) -> None:
    """Copy a block of `(N, Q, M, D)` to `(BLOCK, D)`, in the type of the sums."""
    channels, (_, query_stride, _, channel_stride) = grad_output.shape[3], element_strides(grad_output)
    source = first_row(grad_output, block)
    copy_matrix(source, (channel_stride, query_stride), target, (1, channels), (channels, block.queries))


@helper
def locate(samples: Samples, block: Block, tables: Tables) -> None:
    """Fill the tables. All the corners of a query that has a NaN location are off the map."""
    _load_rows(samples.locations, block, tables.locations)
    _load_rows(samples.weights, block, tables.weights)
    flags = simd.zeros(tables.locations, BLOCK)
    for row in range(2 * len(samples.levels)):
        locations = load(tables.locations, row * BLOCK, flags)
        flags = simd.where_nan(locations, locations, flags)
    store(tables.nan_or_zero, 0, flags)
    if samples.is_discrete:
        _locate_discrete(samples.levels, tables)
    else:
        _locate_bilinear(samples, tables)


@helper
def _load_rows(array: HostArray, block: Block, table: Pointer) -> None:
    """Transpose a block of locations or weights into its table, in one piece if each query's numbers are adjacent."""
    levels, points, numbers = array.shape[3:]
    _, query_stride, _, level_stride, point_stride, number_stride = element_strides(array)
    number_stride = number_stride if numbers > 1 else 1
    if number_stride == 1 and point_stride == numbers and (levels == 1 or level_stride == points * numbers):
        levels, points, numbers = 1, 1, levels * points * numbers
    for level in range(levels):
        for point in range(points):
            source = advance(first_row(array, block), level * level_stride + point * point_stride)
            target = advance(table, (level * points + point) * numbers * BLOCK)
            copy_matrix(source, (number_stride, query_stride), target, (BLOCK, 1), (numbers, block.queries))


@helper
def _locate_bilinear(samples: Samples, tables: Tables) -> None:
    """Conditions are vectors of ones and zeros, so that a product is their "and"."""
    levels, zero = samples.levels, simd.zeros(tables.weights, BLOCK)
    one, nan_or_zero = zero + 1, load(tables.nan_or_zero, 0, zero)
    for point in range(len(levels)):
        height, width, first_pixel = levels[point, 0], levels[point, 1], levels[point, 2]
        locations, weights = advance(tables.locations, 2 * point * BLOCK), advance(tables.weights, point * BLOCK)
        x, x_inside = _coordinate(samples, load(locations, 0, zero) + nan_or_zero, full(zero, width))
        y, y_inside = _coordinate(samples, load(locations, BLOCK, zero), full(zero, height))
        inside, left, top = x_inside * y_inside, floor(x), floor(y)
        frac_x, frac_y, weight = x - left, y - top, where_greater(inside, zero, load(weights, 0, zero), zero)
        store(locations, 0, frac_x)
        store(locations, BLOCK, frac_y)
        store(weights, 0, weight)

        has_left = where_greater(zero, left, zero, inside)
        has_right = where_greater(full(zero, width - 1), left, inside, zero)
        has_top = where_greater(zero, top, zero, one)
        has_bottom = where_greater(full(zero, height - 1), top, one, zero)
        upper, lower, rest_x, corner = (one - frac_y) * weight, frac_y * weight, one - frac_x, CORNERS * point
        above, below = first_pixel, first_pixel + width
        _set_corner(tables, corner, has_top * has_left, flat_index(top, left, width, above), upper * rest_x)
        _set_corner(tables, corner + 1, has_top * has_right, flat_index(top, left, width, above + 1), upper * frac_x)
        _set_corner(tables, corner + 2, has_bottom * has_left, flat_index(top, left, width, below), lower * rest_x)
        _set_corner(tables, corner + 3, has_bottom * has_right, flat_index(top, left, width, below + 1), lower * frac_x)


@inlined
def _coordinate(samples: Samples, location: Vector, length: Vector) -> tuple[Vector, Vector]:
    """The coordinate on one axis, or 0 if it is off the map or NaN, and whether it is on the map."""
    zero = full(length, 0)
    if samples.like_grid_sample:
        # Like PyTorch's own kernel, this rounds twice on a processor that has no fused multiply-add.
        coordinate = fused_multiply_add(((2 * location - 1) + 1) * 0.5, length, full(zero, -0.5))
    else:
        coordinate = location * length - 0.5
    is_past_border = where_greater(coordinate, full(zero, samples.border), full(zero, 1), zero)
    inside = where_greater(length, coordinate, is_past_border, zero)
    return where_greater(inside, zero, coordinate, zero), inside


@helper
def _locate_discrete(levels: HostArray, tables: Tables) -> None:
    zero = simd.zeros(tables.weights, BLOCK)
    is_number = simd.where_nan(load(tables.nan_or_zero, 0, zero), zero, zero + 1)
    for point in range(len(levels)):
        height, width, first_pixel = levels[point, 0], levels[point, 1], levels[point, 2]
        column = _discrete_index(load(tables.locations, 2 * point * BLOCK, zero), width)
        row = _discrete_index(load(tables.locations, (2 * point + 1) * BLOCK, zero), height)
        weight = load(tables.weights, point * BLOCK, zero)
        _set_corner(tables, point, is_number, flat_index(row, column, width, first_pixel), weight)


@inlined
def _discrete_index(location: Vector, length: int) -> Vector:
    """Still to be rounded down. A NaN gives 0."""
    return at_most(at_least(full(location, 0), location * length + 0.5), length - 1)


@inlined
def _set_corner(tables: Tables, corner: int, on_map: Vector, pixel: Vector, weight: Vector) -> None:
    zero = full(weight, 0)
    store(tables.corner_pixels, corner * BLOCK, where_greater(on_map, zero, pixel, full(pixel, OFF_MAP)))
    store(tables.corner_weights, corner * BLOCK, where_greater(on_map, zero, weight, zero))
