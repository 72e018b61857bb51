"""RoI pooling in stock tensor operations."""

import math
from typing import Any

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.portable import pooling as common
from regionops.ops.common.portable.pooling import ScaledBoxes, per_row
from regionops.ops.roi_pool.shapes import BackwardInputs, Grads, Inputs, Outputs, OutputsWithArgmax, PoolOptions


def forward(options: PoolOptions, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    return Outputs(forward_with_argmax(options, xp, x).output)


def forward_with_argmax(options: PoolOptions, xp: Namespace, x: Inputs[Array]) -> OutputsWithArgmax[Array]:
    """Keep a running maximum for all bins at once, for as many steps as the tallest and the widest bins need."""
    rois = common.read_boxes(xp, x.boxes, options.spatial_scale, xp.shape(x.input), options.layout)
    _, channels, _, width = rois.sizes
    table = common.pixel_table(xp, [x.input], options.layout, xp.dtype(x.boxes))
    top, heights = _bins(xp, rois, 0, options.pooled_height)
    left, widths = _bins(xp, rois, 1, options.pooled_width)
    is_empty = (heights[:, :, None] <= 0) | (widths[:, None] <= 0)

    def read(row_step: Any, column_step: Any) -> tuple[Array, Array]:
        """Each bin's pixel and its `y * W + x`. A bin that has run out repeats a pixel, which changes no maximum."""
        row = xp.clip(top + xp.clip(heights - 1, None, xp.number(row_step, top)), 0)
        column = xp.clip(left + xp.clip(widths - 1, None, xp.number(column_step, left)), 0)
        indices = common.pixel_indices(xp, rois, row, column)
        row, column = xp.astype(row, "int32"), xp.astype(column, "int32")
        pixel = xp.where(is_empty, -1, row[:, :, None] * xp.number(width, row) + column[:, None])
        indices = xp.where(is_empty, common.zero_pixel_index(xp, table, indices), indices)
        return xp.take(table, indices), pixel[..., None]

    def update(row_step: Any, column_step: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        maximum, argmax = state
        values, pixel = read(row_step, column_step)
        stays = (values <= maximum) | xp.isnan(maximum)
        return xp.where(stays, maximum, values), xp.where(stays, argmax, pixel)

    values, pixel = read(0, 0)
    state = values, pixel + xp.full((channels,), 0, "int32", x.boxes)
    maximum, argmax = common.for_each_pixel(xp, (xp.largest(heights), xp.largest(widths)), update, state)
    output = xp.where(per_row(rois.broken), math.nan, maximum)
    return OutputsWithArgmax(common.in_layout(xp, output, options.layout, xp.dtype(x.input)), argmax)


def backward(options: PoolOptions, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    """One scatter into the flattened NHWC maps. They have a spare pixel, so that an empty batch has an index too."""
    dtype = xp.dtype(x.boxes)
    rois = common.read_boxes(xp, x.boxes, options.spatial_scale, x.input.shape, options.layout)
    images, channels, height, width = rois.sizes
    argmax = xp.astype(x.argmax, rois.index_type)
    has_argmax = (argmax >= 0) & (argmax < xp.number(height * width, argmax))
    pixel = per_row(rois.image) * xp.number(height * width, argmax) + xp.where(has_argmax, argmax, 0)
    indices = pixel * xp.number(channels, pixel) + xp.arange(channels, pixel)
    grad_output = xp.where(has_argmax, common.channels_last(xp, x.grad_output, options.layout, dtype), 0)
    zeros = xp.full(((images * height * width + 1) * channels,), 0, dtype, x.boxes)
    flat = xp.scatter_add(zeros, indices, grad_output)[: images * height * width * channels]
    grad_input = xp.reshape(flat, (images, height, width, channels))
    return Grads(common.in_layout(xp, grad_input, options.layout, x.input.dtype))


def _bins(xp: Namespace, rois: ScaledBoxes, axis: int, bins: int) -> tuple[Array, Array]:
    """Each bin's first pixel and its number of pixels along one axis, as `(K, bins)`."""
    start, end = (common.round_half_away(xp, side) for side in rois.ends[axis])
    size = common.bin_size(xp, xp.clip(end - start + 1, 1), bins)
    bin_index, length = xp.arange(bins, start), rois.lengths[axis]
    first = xp.clip(xp.floor(xp.multiply(size, bin_index)) + start, 0, length)
    stop = xp.clip(xp.ceil((bin_index + 1) * size) + start, 0, length)
    return first, xp.where(rois.valid, stop - first, 0)
