"""Both passes of `roi_align_rotated`."""

import math
from typing import Any

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.portable import pooling as common
from regionops.ops.common.portable.pooling import for_each_pixel, per_row
from regionops.ops.roi_align_rotated.portable.samples import SampleGrid
from regionops.ops.roi_align_rotated.shapes import BackwardInputs, Grads, Inputs, Options, Outputs


def forward(options: Options, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    dtype, grid = xp.dtype(x.boxes), SampleGrid(options, xp, x.boxes, xp.shape(x.input))
    table = common.pixel_table(xp, [x.input], options.layout, dtype)
    shape = xp.shape(x.boxes)[0], options.pooled_height, options.pooled_width, grid.sizes[1]
    zeros = xp.full(shape, 0, dtype, x.boxes)

    def add_row(row_step: Any, output: tuple[Array]) -> tuple[Array]:
        def add_sample(column_step: Any, state: tuple[Array]) -> tuple[Array]:
            (total,) = state
            for indices, weight in grid.corners(*grid.sample(row_step, column_step), grid.inv_count):
                indices = xp.where(weight > 0, indices, common.zero_pixel_index(xp, table, indices))
                total = total + weight[..., None] * xp.take(table, indices)
            return (total,)

        # Row by row, since one running sum of a million samples would lose two digits.
        return (output[0] + xp.repeat(grid.columns.steps, add_sample, (zeros,))[0],)

    output = xp.where(per_row(grid.broken), math.nan, xp.repeat(grid.rows.steps, add_row, (zeros,))[0])
    return Outputs(common.in_layout(xp, output, options.layout, xp.dtype(x.input)))


def backward(options: Options, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    dtype, grid = xp.dtype(x.boxes), SampleGrid(options, xp, x.boxes, x.input.shape)
    grad_output = common.channels_last(xp, x.grad_output, options.layout, dtype)
    images, channels, height, width = grid.sizes

    def add_sample(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        (table,) = state
        for indices, weight in grid.corners(*grid.sample(row_step, column_step), grid.inv_count):
            table = xp.scatter_add(table, indices, weight[..., None] * xp.where(weight[..., None] > 0, grad_output, 0))
        return (table,)

    zeros = xp.full((images * height * width + 1, channels), 0, dtype, x.boxes)
    (table,) = for_each_pixel(xp, (grid.rows.steps, grid.columns.steps), add_sample, (zeros,))
    maps = xp.reshape(table[:-1], (images, height, width, channels))
    return Grads(common.in_layout(xp, maps, options.layout, x.input.dtype))
