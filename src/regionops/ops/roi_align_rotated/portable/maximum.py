"""Both passes of max RoI align."""

import math
from typing import Any

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.portable import pooling as common
from regionops.ops.common.portable.pooling import for_each_pixel, per_row
from regionops.ops.roi_align_rotated.portable.samples import SampleGrid
from regionops.ops.roi_align_rotated.shapes import Grads, Inputs, MaxBackwardInputs, MaxOutputs, Options


def forward(options: Options, xp: Namespace, x: Inputs[Array]) -> MaxOutputs[Array]:
    dtype, grid = xp.dtype(x.boxes), SampleGrid(options, xp, x.boxes, xp.shape(x.input))
    table = common.pixel_table(xp, [x.input], options.layout, dtype)

    def read(row_step: Any, column_step: Any) -> tuple[Array, Array, Array]:
        sample_y, sample_x = grid.sample(row_step, column_step, repeats=True)
        value: Array = 0
        for indices, weight in grid.corners(sample_y, sample_x):
            indices = xp.where(weight > 0, indices, common.zero_pixel_index(xp, table, indices))
            value = value + weight[..., None] * xp.take(table, indices)
        zeros = xp.full((grid.sizes[1],), 0, dtype, x.boxes)
        return value, sample_y[..., None] + zeros, sample_x[..., None] + zeros

    def update(row_step: Any, column_step: Any, best: tuple[Array, ...]) -> tuple[Array, ...]:
        sample = read(row_step, column_step)
        stays = (sample[0] <= best[0]) | xp.isnan(best[0])
        return tuple(xp.where(stays, old, new) for old, new in zip(best, sample, strict=True))

    best, *argmax = for_each_pixel(xp, (grid.rows.steps, grid.columns.steps), update, read(0, 0))
    output = common.in_layout(xp, xp.where(per_row(grid.broken), math.nan, best), options.layout, xp.dtype(x.input))
    return MaxOutputs(output, *(common.in_layout(xp, each, options.layout, dtype) for each in argmax))


def backward(options: Options, xp: Namespace, x: MaxBackwardInputs[Array]) -> Grads[Array]:
    """Four scatters into the flattened NHWC maps, which have a spare pixel so that an empty batch has an index too."""
    dtype, grid = xp.dtype(x.boxes), SampleGrid(options, xp, x.boxes, x.input.shape)
    arrays = x.grad_output, x.argmax_y, x.argmax_x
    grad_output, argmax_y, argmax_x = (common.channels_last(xp, each, options.layout, dtype) for each in arrays)
    images, channels, height, width = grid.sizes
    flat = xp.full(((images * height * width + 1) * channels,), 0, dtype, x.boxes)
    for pixel, weight in grid.corners(argmax_y, argmax_x):
        indices = pixel * xp.number(channels, pixel) + xp.arange(channels, pixel)
        flat = xp.scatter_add(flat, indices, weight * xp.where(weight > 0, grad_output, 0))
    maps = xp.reshape(flat[: images * height * width * channels], (images, height, width, channels))
    return Grads(common.in_layout(xp, maps, options.layout, x.input.dtype))
