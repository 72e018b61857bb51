"""Where a tile's samples lie: the pixel and the weight of each corner.

A *tile* is `TILE` queries of one head. Its tables have a column for each query, so the geometry vectorises over queries
whatever the number of points. A sample has four corners in row-major order, or one in the discrete mode.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.maps import MAX_MAP_SIDE
from regionops.ops.ms_deform_attn.shapes import AnyOptions, BackwardInputs, Inputs, points_of
from regionops.runtime.cpu import simd
from regionops.runtime.cpu.arithmetic import at_least, at_most, scalar_multiply_add
from regionops.runtime.cpu.jit import helper, inlined
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.simd import Pointer, address, advance, element_strides

TILE = 16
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


class Tile(NamedTuple):
    image: int
    head: int
    first_query: int
    queries: int


class Tables(NamedTuple):
    """One thread's scratch for one tile: arrays in Python, and pointers in the kernels. Rows are `TILE` long."""

    locations: Any  # two rows for each point. `_locate_bilinear` replaces them with the fractions of `x` and `y`
    weights: Any  # a row for each point. `_locate_bilinear` zeroes those of samples that are off the map
    nan_or_zero: Any  # one row: NaN for the queries that have a NaN location
    corner_pixels: Any  # a row for each corner
    corner_weights: Any  # a row for each corner: the bilinear weight times the attention weight, or 0 off the map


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
    return Samples(locations, weights, levels, corners, is_discrete, bool(options.like_grid_sample))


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
    floats = aligned_empty((3 * points + 1 + samples.corners, TILE), dtype)
    corner_pixels = aligned_empty((samples.corners, TILE), np.int32)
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
def first_row(array: HostArray, tile: Tile) -> Pointer:
    """Where the tile begins in an `(N, Q, M, ...)` array."""
    strides = element_strides(array)
    return advance(address(array), tile.image * strides[0] + tile.first_query * strides[1] + tile.head * strides[2])


@inlined
def prefetch_next(array: HostArray, tile: Tile, length: int) -> None:
    """Start loading the next tile's rows of an `(N, Q, M, ...)` array. The processor does not foresee such strides."""
    start, stride = first_row(array, tile), element_strides(array)[1]
    for query in range(TILE, 2 * TILE):
        for offset in range(0, length, simd.line_length(start)):
            simd.no_unroll()
            simd.prefetch(advance(start, query * stride + offset))


@inlined
def load_grad_output(grad_output: HostArray, tile: Tile, target: Pointer) -> None:
    """Copy a tile of `(N, Q, M, D)` to `(TILE, D)`, in the type of the sums."""
    channels, (_, query_stride, _, channel_stride) = grad_output.shape[3], element_strides(grad_output)
    source = first_row(grad_output, tile)
    copy_matrix(source, (channel_stride, query_stride), target, (1, channels), (channels, tile.queries))


@helper
def locate(samples: Samples, tile: Tile, tables: Tables) -> None:
    """Fill the tables. All the corners of a query that has a NaN location are off the map."""
    _load_rows(samples.locations, tile, tables.locations)
    _load_rows(samples.weights, tile, tables.weights)
    flags = simd.zeros(tables.locations, TILE)
    for row in range(2 * len(samples.levels)):
        locations = simd.load(tables.locations, row * TILE, flags)
        flags = simd.where_nan(locations, locations, flags)
    simd.store(tables.nan_or_zero, 0, flags)
    if samples.is_discrete:
        _locate_discrete(samples.levels, tables)
    else:
        _locate_bilinear(samples.levels, samples.like_grid_sample, tables)


@helper
def _load_rows(array: HostArray, tile: Tile, table: Pointer) -> None:
    """Transpose a tile of locations or weights into its table, in one piece if each query's numbers are adjacent."""
    levels, points, numbers = array.shape[3:]
    _, query_stride, _, level_stride, point_stride, number_stride = element_strides(array)
    number_stride = number_stride if numbers > 1 else 1
    if number_stride == 1 and point_stride == numbers and (levels == 1 or level_stride == points * numbers):
        levels, points, numbers = 1, 1, levels * points * numbers
        prefetch_next(array, tile, numbers)
    for level in range(levels):
        for point in range(points):
            source = advance(first_row(array, tile), level * level_stride + point * point_stride)
            target = advance(table, (level * points + point) * numbers * TILE)
            copy_matrix(source, (number_stride, query_stride), target, (TILE, 1), (numbers, tile.queries))


@helper
def _locate_bilinear(levels: HostArray, like_grid_sample: bool, tables: Tables) -> None:
    """LLVM vectorises the inner loop."""
    real = type(tables.weights[0])
    zero, one = real(0), real(1)
    for point in range(len(levels)):
        height, width, first_pixel = levels[point, 0], levels[point, 1], levels[point, 2]
        locations, weights = advance(tables.locations, 2 * point * TILE), advance(tables.weights, point * TILE)
        pixels = advance(tables.corner_pixels, CORNERS * point * TILE)
        corner_weights = advance(tables.corner_weights, CORNERS * point * TILE)
        for query in range(TILE):
            x = _coordinate(locations[query], real(width), like_grid_sample) + tables.nan_or_zero[query]
            y = _coordinate(locations[TILE + query], real(height), like_grid_sample)
            inside = _is_inside(x, real(width), like_grid_sample) & _is_inside(y, real(height), like_grid_sample)
            x, y = (x, y) if inside else (zero, zero)
            left, top = np.floor(x), np.floor(y)
            has_left, has_right = inside & (left >= zero), inside & (left + one < real(width))
            has_top, has_bottom = top >= zero, top + one < real(height)
            frac_x, frac_y, weight = x - left, y - top, weights[query] if inside else zero
            upper, lower = (one - frac_y) * weight, frac_y * weight
            pixel = first_pixel + np.int32(top) * width + np.int32(left)
            locations[query], locations[TILE + query], weights[query] = frac_x, frac_y, weight
            corner = advance(pixels, query), advance(corner_weights, query)
            _set_corner(corner, 0, has_top & has_left, pixel, upper * (one - frac_x))
            _set_corner(corner, 1, has_top & has_right, pixel + 1, upper * frac_x)
            _set_corner(corner, 2, has_bottom & has_left, pixel + width, lower * (one - frac_x))
            _set_corner(corner, 3, has_bottom & has_right, pixel + width + 1, lower * frac_x)


@helper
def _locate_discrete(levels: HostArray, tables: Tables) -> None:
    real = type(tables.weights[0])
    for point in range(len(levels)):
        height, width, first_pixel = levels[point, 0], levels[point, 1], levels[point, 2]
        locations, weights = advance(tables.locations, 2 * point * TILE), advance(tables.weights, point * TILE)
        for query in range(TILE):
            is_number = tables.nan_or_zero[query] == 0
            x, y = (locations[query], locations[TILE + query]) if is_number else (real(0), real(0))
            pixel = first_pixel + _discrete_index(y, real(height)) * width + _discrete_index(x, real(width))
            corner = advance(tables.corner_pixels, query), advance(tables.corner_weights, query)
            _set_corner(corner, point, is_number, pixel, weights[query])


@inlined
def _coordinate(location: Any, length: Any, like_grid_sample: bool) -> Any:
    """PyTorch's `grid_sample` rounds the last step once where the processor has fused multiply-adds, and so do we."""
    half, one = type(length)(0.5), type(length)(1)
    through_grid = ((location + location - one) + one) * half
    return scalar_multiply_add(through_grid, length, -half) if like_grid_sample else location * length - half


@inlined
def _is_inside(coordinate: Any, length: Any, like_grid_sample: bool) -> Any:
    border = type(length)(-1)
    return ((coordinate > border) | (like_grid_sample & (coordinate == border))) & (coordinate < length)


@inlined
def _discrete_index(location: Any, length: Any) -> Any:
    half, one = type(length)(0.5), type(length)(1)
    return np.int32(at_most(at_least(location * length + half, 0), length - one))


@inlined
def _set_corner(column: tuple[Pointer, Pointer], corner: int, on_map: bool, pixel: int, weight: Any) -> None:
    """Write to one query's column of `corner_pixels` and of `corner_weights`."""
    pixels, weights = column
    pixels[corner * TILE] = np.int32(pixel) if on_map else np.int32(OFF_MAP)
    weights[corner * TILE] = weight if on_map else type(weight)(0)
