"""Rotated RoI align in stock tensor operations. Each step of the loop takes one sample of every bin."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.maps import map_sizes
from regionops.ops.common.pooling import FARTHEST
from regionops.ops.common.portable import pooling as common
from regionops.ops.common.portable.extended import cos_sin
from regionops.ops.common.portable.pooling import for_each_pixel, per_row, unfused
from regionops.ops.common.rotated import angle_unit
from regionops.ops.roi_align_rotated.shapes import REGION_MARGIN, BackwardInputs, Grads, Inputs, Options, Outputs


def forward(options: Options, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    dtype, grid = xp.dtype(x.boxes), _SampleGrid(options, xp, x.boxes, xp.shape(x.input))
    table = common.pixel_table(xp, [x.input], options.layout, dtype)
    shape = xp.shape(x.boxes)[0], options.pooled_height, options.pooled_width, grid.sizes[1]
    zeros = xp.full(shape, 0, dtype, x.boxes)

    def add_row(row_step: Any, output: tuple[Array]) -> tuple[Array]:
        def add_sample(column_step: Any, state: tuple[Array]) -> tuple[Array]:
            (total,) = state
            for indices, weight in grid.corners(row_step, column_step):
                indices = xp.where(weight > 0, indices, common.zero_pixel_index(xp, table, indices))
                total = total + weight[..., None] * xp.take(table, indices)
            return (total,)

        # Row by row, since one running sum of a million samples would lose two digits.
        return (output[0] + xp.repeat(grid.columns.steps, add_sample, (zeros,))[0],)

    output = xp.where(per_row(grid.broken), math.nan, xp.repeat(grid.rows.steps, add_row, (zeros,))[0])
    return Outputs(common.in_layout(xp, output, options.layout, xp.dtype(x.input)))


def backward(options: Options, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    dtype, grid = xp.dtype(x.boxes), _SampleGrid(options, xp, x.boxes, x.input.shape)
    grad_output = common.channels_last(xp, x.grad_output, options.layout, dtype)
    images, channels, height, width = grid.sizes

    def add_sample(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        (table,) = state
        for indices, weight in grid.corners(row_step, column_step):
            table = xp.scatter_add(table, indices, weight[..., None] * xp.where(weight[..., None] > 0, grad_output, 0))
        return (table,)

    zeros = xp.full((images * height * width + 1, channels), 0, dtype, x.boxes)
    (table,) = for_each_pixel(xp, (grid.rows.steps, grid.columns.steps), add_sample, (zeros,))
    maps = xp.reshape(table[:-1], (images, height, width, channels))
    return Grads(common.in_layout(xp, maps, options.layout, x.input.dtype))


class _BoxAxis(NamedTuple):
    """One of the boxes' own axes. The arrays broadcast to `(K, height, width)`."""

    bin_start: Array
    bin_size: Array
    samples: Array  # in a bin
    count: Array  # of those in a window
    reach: Array  # of the map, from the window's middle
    steps: Any  # the largest count


class _SampleGrid:
    def __init__(self, options: Options, xp: Namespace, boxes: Array, map_shape: Sequence[Any]) -> None:
        self.options, self.xp, self.sizes = options, xp, map_sizes(map_shape, options.layout)
        self.index_type = common.index_type_for([map_shape])
        valid, self.broken, image = common.read_images(xp, boxes, 6, self.sizes[0], self.index_type)
        self.valid, self.first_pixel = (
            valid[:, :, None],
            (image * xp.number(self.sizes[2] * self.sizes[3], image))[:, :, None],
        )
        *lengths, angle = (xp.where(valid, boxes[:, column : column + 1], 0)[:, :, None] for column in range(1, 6))
        x, y, width, height = (xp.clip(each * options.spatial_scale, -FARTHEST, FARTHEST) for each in lengths)
        self.x, self.y = x - options.offset, y - options.offset
        unit = angle_unit(options.degrees, options.clockwise)
        self.cos, self.sin = (xp.with_length_of(each.rounded(), valid) for each in cos_sin(xp, angle, unit))

        # The map as a region, and in its frame the middle of a row's window: `u_middle + u_slope * v`.
        self.lengths = [xp.number(size, boxes) for size in self.sizes[2:]]
        reach_y, reach_x = ((length - 1) / 2 + REGION_MARGIN for length in self.lengths)
        dy, dx = (self.lengths[0] - 1) / 2 - self.y, (self.lengths[1] - 1) / 2 - self.x
        cos, sin = self.cos, self.sin
        by_x = reach_x * xp.abs(sin) < reach_y * xp.abs(cos)
        divisor = xp.where(by_x, cos, sin)
        self.v_middle = dy * cos - dx * sin
        self.u_middle, self.u_slope = xp.where(by_x, dx, dy) / divisor, xp.where(by_x, sin, -cos) / divisor
        row_bins, column_bins = xp.arange(options.pooled_height, boxes), xp.arange(options.pooled_width, boxes)
        self.rows = self._axis(height, row_bins[:, None], reach_x * xp.abs(sin) + reach_y * xp.abs(cos))
        self.columns = self._axis(
            width, column_bins[None], xp.where(by_x, reach_x / xp.abs(divisor), reach_y / xp.abs(divisor))
        )

    def _axis(self, extent: Array, bins: Array, reach: Array) -> _BoxAxis:
        xp, fixed = self.xp, self.options.samples
        extent = extent if self.options.aligned else xp.clip(extent, self.options.smallest_extent)
        size = xp.with_length_of(common.bin_size(xp, extent, max(bins.shape)), self.valid)
        start = xp.with_length_of(unfused(xp, xp.multiply(size, bins)) - extent / 2, self.valid)
        if fixed:
            return _BoxAxis(start, size, fixed, fixed, reach, fixed)
        is_sampled = self.valid & (size > 0)
        size = xp.where(is_sampled, size, 1)
        samples = xp.ceil(size)
        count = xp.where(is_sampled, xp.minimum(samples, xp.floor(2 * reach * (samples / size)) + 2), 0)
        return _BoxAxis(start, size, samples, count, reach, xp.largest(count))

    def _position(self, axis: _BoxAxis, middle: Array, step: Any) -> tuple[Array, Array]:
        """One sample of each bin's window, and whether there is such a one."""
        xp = self.xp
        sample, exists = xp.number(step, self.x), self.valid
        if not self.options.samples:
            first = xp.floor((middle - axis.reach - axis.bin_start) * (axis.samples / axis.bin_size) - 0.5)
            exists = sample < axis.count
            sample = sample + xp.minimum(xp.where(first > 0, first, 0), axis.samples - axis.count)
        return axis.bin_start + unfused(xp, (sample + 0.5) * axis.bin_size / axis.samples), exists

    def corners(self, row_step: Any, column_step: Any) -> Iterator[tuple[Array, Array]]:
        """The four pixels of one sample of each bin, as indices into the table of pixels, with their weights."""
        xp = self.xp
        v, has_row = self._position(self.rows, self.v_middle, row_step)
        u, has_column = self._position(self.columns, self.u_middle + self.u_slope * v, column_step)
        y = (unfused(xp, u * self.sin) + unfused(xp, v * self.cos)) + self.y
        x = (unfused(xp, u * self.cos) - unfused(xp, v * self.sin)) + self.x
        counts = has_row & has_column & (y >= -1) & (y <= self.lengths[0]) & (x >= -1) & (x <= self.lengths[1])

        def pixels(position: Array, length: Array, samples: Array) -> list[tuple[Array, Array]]:
            position = xp.with_length_of(xp.where(counts, xp.clip(position, 0, length - 1), 0), self.valid)
            fraction = position - xp.floor(position)
            before, after = (xp.astype(each, self.index_type) for each in (xp.floor(position), xp.ceil(position)))
            return [(before, xp.where(counts, (1 - fraction) / samples, 0)), (after, fraction / samples)]

        columns = pixels(x, self.lengths[1], self.columns.samples)
        for row, row_weight in pixels(y, self.lengths[0], self.rows.samples):
            for column, column_weight in columns:
                yield self.first_pixel + row * xp.number(self.sizes[3], row) + column, row_weight * column_weight
