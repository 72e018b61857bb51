"""RoI pool in stock tensor operations."""

import math
from typing import Any

from regionops.core.namespace import Array, Namespace
from regionops.ops.common import portable as common
from regionops.ops.common.portable import Regions, cell_numbers, down
from regionops.ops.roi_pool.shapes import BackwardInputs, Grads, Inputs, Outputs, OutputsWithArgmax, PoolOptions


def forward(options: PoolOptions, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    return Outputs(forward_with_argmax(options, xp, x).output)


def forward_with_argmax(options: PoolOptions, xp: Namespace, x: Inputs[Array]) -> OutputsWithArgmax[Array]:
    input, boxes = x
    dtype = xp.dtype(boxes)
    regions = common.read_boxes(xp, boxes, options.spatial_scale, xp.shape(input), options.layout)
    cells = common.as_cells(xp, [input], options.layout, dtype)
    top, heights = _bins(xp, regions, 0, options.pooled_height)
    left, widths = _bins(xp, regions, 1, options.pooled_width)

    is_empty = (heights[:, :, None] <= 0) | (widths[:, None] <= 0)

    def read(row_step: Any, column_step: Any) -> tuple[Array, Array]:
        """Values and indices. A bin that has run out of cells repeats its last, which cannot win twice."""
        row = xp.clip(top + xp.clip(heights - 1, None, xp.number(row_step, top)), 0)
        column = xp.clip(left + xp.clip(widths - 1, None, xp.number(column_step, left)), 0)
        numbers = cell_numbers(xp, regions, row, column)
        row, column = xp.astype(row, "int32"), xp.astype(column, "int32")
        index = xp.where(is_empty, -1, row[:, :, None] * xp.number(regions.sizes[3], row) + column[:, None])
        return xp.take(cells, xp.where(is_empty, common.zero_row(xp, cells, numbers), numbers)), index[..., None]

    def challenge(row_step: Any, column_step: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (best, winner), (values, index) = state, read(row_step, column_step)
        stays = (values <= best) | xp.isnan(best)
        return xp.where(stays, best, values), xp.where(stays, winner, index)

    first, index = read(0, 0)
    state = first, index + xp.full((regions.sizes[1],), 0, "int32", boxes)
    best, winners = common.for_each_cell(xp, (xp.largest(heights), xp.largest(widths)), challenge, state)
    best = xp.where(down(regions.broken), math.nan, best)
    return OutputsWithArgmax(common.in_layout(xp, best, options.layout, xp.dtype(input)), winners)


def backward(options: PoolOptions, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    gradient, boxes, winners, like = x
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
    return Grads(common.in_layout(xp, maps, options.layout, like.dtype))


def _bins(xp: Namespace, regions: Regions, axis: int, bins: int) -> tuple[Array, Array]:
    """Each bin's first cell and its number of cells, as `(K, bins)`."""
    start, end = (common.round_half_away(xp, side) for side in regions.ends[axis])
    size = common.bin_size(xp, xp.clip(end - start + 1, 1), bins)
    numbers, length = xp.arange(bins, start), xp.number(regions.sizes[2 + axis], start)
    first = xp.clip(xp.floor(numbers * size) + start, 0, length)
    stop = xp.clip(xp.ceil((numbers + 1) * size) + start, 0, length)
    return first, xp.where(regions.live, stop - first, 0)
