"""RoI pool in stock tensor operations."""

import math
from typing import Any

from regionops.frameworks.base import Namespace
from regionops.frameworks.contract import Array
from regionops.ops.regions import portable as common
from regionops.ops.regions.portable import Regions, across, cell_numbers, down
from regionops.ops.roi_pool.api import PoolOptions
from regionops.runtime.spec import Spec


def forward(options: PoolOptions, xp: Namespace, input: Array, boxes: Array) -> tuple[Array]:
    return forward_with_winners(options, xp, input, boxes)[:1]


def forward_with_winners(options: PoolOptions, xp: Namespace, input: Array, boxes: Array) -> tuple[Array, Array]:
    dtype = xp.dtype(boxes)
    regions = common.read_boxes(xp, boxes, options.spatial_scale, xp.shape(input), options.layout)
    cells = common.as_cells(xp, regions, input, options.layout, dtype)
    top, heights = _bins(xp, regions, 0, options.pooled_height)
    left, widths = _bins(xp, regions, 1, options.pooled_width)

    def challenge(row_step: Any, column_step: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        best, winner = state
        row_step, column_step = xp.number(row_step, top), xp.number(column_step, top)
        in_rows, in_columns = row_step < heights, column_step < widths
        row, column = xp.where(in_rows, top + row_step, 0), xp.where(in_columns, left + column_step, 0)
        values = xp.take(cells, cell_numbers(xp, regions, row, column))
        beats = (winner < 0) | (values > best) | (xp.isnan(values) & ~xp.isnan(best))
        wins = down(in_rows) & across(in_columns) & beats
        cell = down(xp.astype(row, "int32")) * xp.number(regions.sizes[3], winner)
        return xp.where(wins, values, best), xp.where(wins, cell + across(xp.astype(column, "int32")), winner)

    shape = xp.shape(boxes)[0], options.pooled_height, options.pooled_width, regions.sizes[1]
    state = xp.full(shape, 0, dtype, boxes), xp.full(shape, -1, "int32", boxes)
    best, winners = common.for_each_cell(xp, (xp.largest(heights), xp.largest(widths)), challenge, state)
    best = xp.where(down(regions.broken), math.nan, best)
    return common.in_layout(xp, best, options.layout, xp.dtype(input)), winners


def map_gradient(
    options: PoolOptions, xp: Namespace, gradient: Array, boxes: Array, winners: Array, like: Spec
) -> tuple[Array]:
    dtype = xp.dtype(boxes)
    regions = common.read_boxes(xp, boxes, options.spatial_scale, like.shape, options.layout)
    images, channels, height, width = regions.sizes
    cell = xp.astype(winners, regions.index_type)
    won = (cell >= 0) & (cell < xp.number(height * width, cell))
    cell = down(regions.image) * xp.number(height * width, cell) + xp.where(won, cell, 0)
    element = cell * xp.number(channels, cell) + xp.arange(channels, cell)
    upstream = xp.where(won, common.channels_last(xp, gradient, options.layout, dtype), 0)
    zeros = xp.full(((images * height * width + 1) * channels,), 0, dtype, boxes)
    elements = xp.scatter_add(zeros, element, upstream)[: images * height * width * channels]
    maps = xp.reshape(elements, (images, height, width, channels))
    return (common.in_layout(xp, maps, options.layout, like.dtype),)


def _bins(xp: Namespace, regions: Regions, axis: int, bins: int) -> tuple[Array, Array]:
    """Each bin's first cell and its number of cells, as `(K, bins)`."""
    start, end = (common.round_half_away(xp, side) for side in regions.ends[axis])
    size = common.bin_size(xp, xp.clip(end - start + 1, 1), bins)
    numbers, length = xp.arange(bins, start), xp.number(regions.sizes[2 + axis], start)
    first = xp.clip(xp.floor(numbers * size) + start, 0, length)
    stop = xp.clip(xp.ceil((numbers + 1) * size) + start, 0, length)
    return first, xp.where(regions.live, stop - first, 0)
