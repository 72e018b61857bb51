"""Position-sensitive pooling in stock tensor operations.

Arrays about items broadcast to `(K, classes, height, width)`, and their values have a class's channels as a fifth axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regionops.core.namespace import Array, Namespace
from regionops.ops.common import portable as common
from regionops.ops.common.pooling import FARTHEST
from regionops.ops.common.portable import Regions, for_each_cell, round_half_away, rounded, zero_row
from regionops.ops.ps_roi_pool.shapes import CELLS, SMALLEST_MXNET_EXTENT, AlignOptions, AnyOptions, DeformOptions
from regionops.ops.roi_align import shapes as averaging
from regionops.ops.roi_align.portable import Axis
from regionops.runtime.spec import Spec


class Tap(NamedTuple):
    """One cell for each item, along one axis."""

    cell: Array
    weight: Array
    slope: Array = None
    """The weight's derivative by the item's shift, as a fraction of its box."""


class Cells:
    """The taps of bins of whole cells, along the rows (axis 0) or the columns (axis 1)."""

    def __init__(self, xp: Namespace, options: AnyOptions, regions: Regions, axis: int) -> None:
        self.xp, self.axis = xp, axis
        bins = (options.pooled_height, options.pooled_width)[axis]
        low, high = regions.ends[axis]
        numbers, length = xp.arange(bins, low), xp.number(regions.sizes[2 + axis], low)
        if options.rule().kind == CELLS:
            start = round_half_away(xp, low)
            size = common.bin_size(xp, xp.clip(round_half_away(xp, high) - start, 1), bins)
            edges = xp.floor(numbers * size) + start, xp.ceil((numbers + 1) * size) + start
            length = length - 1
        else:
            start, extent = _mxnet_span(xp, low, high, options.spatial_scale, 0)
            size = common.bin_size(xp, extent, bins)
            edges = xp.floor(rounded(xp, numbers * size) + start), xp.ceil(rounded(xp, (numbers + 1) * size) + start)
        self.first, stop = (xp.clip(edge, 0, length) for edge in edges)
        self.cells = xp.where(regions.live, stop - self.first, 0)
        self.count = xp.largest(self.cells)

    def tap(self, step: Any) -> Tap:
        xp, step = self.xp, self.xp.number(step, self.first)
        inside = step < self.cells
        cell, weight = xp.where(inside, self.first + step, 0), xp.where(inside, 1 / xp.clip(self.cells, 1), 0)
        return Tap(_along(cell, self.axis), _along(weight, self.axis))


class Aligned:
    """The taps of `roi_align`."""

    def __init__(self, xp: Namespace, options: AlignOptions, regions: Regions, axis: int) -> None:
        self.taps = Axis(xp, averaging.AlignOptions(*options, aligned=True, box_grad=False), regions, axis)
        self.axis, self.count = axis, self.taps.count

    def tap(self, step: Any) -> Tap:
        tap = self.taps.tap(step)
        return Tap(_along(tap.cell, self.axis), _along(tap.weight, self.axis))


class Deformed:
    """Two taps for each sample of a shifted bin."""

    def __init__(
        self, xp: Namespace, options: DeformOptions, regions: Regions, axis: int, shift: Array, live: Array
    ) -> None:
        self.xp, self.live, self.count = xp, live, 2 * options.sample_per_part
        bins = (options.pooled_height, options.pooled_width)[axis]
        start, extent = _mxnet_span(xp, *regions.ends[axis], options.spatial_scale, 0.5)
        size = common.bin_size(xp, extent, bins)
        self.length = xp.number(regions.sizes[2 + axis], start)
        self.step = _along(common.bin_size(xp, size, options.sample_per_part), axis)
        self.extent = _along(extent, axis)
        self.start = _along(rounded(xp, xp.arange(bins, start) * size) + start, axis) + rounded(xp, shift * self.extent)

        def count_sample(number: Any, state: tuple[Array]) -> tuple[Array]:
            return (state[0] + xp.astype(self._sample(number)[1], xp.dtype(start)),)

        zeros = xp.full(xp.shape(self.start), 0, xp.dtype(start), self.start)
        self.share = 1 / xp.clip(xp.repeat(options.sample_per_part, count_sample, (zeros,))[0], 1)

    def tap(self, step: Any) -> Tap:
        xp, side = self.xp, self.xp.number(step % 2, self.start)
        position, counts = self._sample(step // 2)
        position = xp.clip(xp.where(counts, position, 0), 0, self.length - 1)
        below = xp.floor(position)
        # On a whole coordinate the slope is zero, for automatic derivatives too.
        between = position > below
        fraction, share = xp.where(between, position - below, 0), xp.where(counts, self.share, 0)
        weight = (side * fraction + (1 - side) * (1 - fraction)) * share
        slope = xp.where(between, (2 * side - 1) * share * self.extent, 0)
        return Tap(xp.where(between, below + side, below), weight, slope)

    def _sample(self, number: Any) -> tuple[Array, Array]:
        position = self.start + rounded(self.xp, self.xp.number(number, self.start) * self.step)
        return position, self.live & (position >= -0.5) & (position <= self.length - 0.5)


class Items:
    """Where the items' cells are, in maps that are arranged as `(N, classes, positions, H, W, class's channels)`."""

    def __init__(
        self, options: AnyOptions, xp: Namespace, boxes: Array, offset: Array, map_shape: Sequence[Any]
    ) -> None:
        self.xp, self.layout, self.dtype, rule = xp, options.layout, xp.dtype(boxes), options.rule()
        scale = options.spatial_scale if rule.kind == CELLS or isinstance(options, AlignOptions) else 1.0
        regions = self.regions = common.read_boxes(xp, boxes, scale, map_shape, options.layout)
        self.live, self.broken = regions.live[:, :, None, None], regions.broken[:, :, None, None]
        self.classes: Any = 1
        self.axes: Sequence[Cells | Aligned | Deformed]
        if isinstance(options, DeformOptions):
            shifts = self._read_offset(options, offset)
            is_nan = xp.isnan(shifts[0]) | xp.isnan(shifts[1])
            self.live, self.broken = self.live & ~is_nan, self.broken | (self.live & is_nan)
            self.axes = [Deformed(xp, options, regions, axis, shifts[axis], self.live) for axis in (0, 1)]
        elif isinstance(options, AlignOptions):
            self.axes = [Aligned(xp, options, regions, axis) for axis in (0, 1)]
        else:
            self.axes = [Cells(xp, options, regions, axis) for axis in (0, 1)]
        self.counts = [axis.count for axis in self.axes]

        self.positions = rule.group_rows * rule.group_columns
        self.channels = regions.sizes[1] // self.positions // self.classes
        self.shape = xp.shape(boxes)[0], self.classes, rule.bin_rows, rule.bin_columns
        image = regions.image[:, :, None, None]
        group_row = xp.arange(rule.bin_rows, image)[:, None] * rule.group_rows // rule.bin_rows
        group_column = xp.arange(rule.bin_columns, image) * rule.group_columns // rule.bin_columns
        owner = image * xp.number(self.classes, image) + xp.arange(self.classes, image)[:, None, None]
        self.plane = owner * self.positions + group_row * rule.group_columns + group_column

    def taps(self, row_step: Any, column_step: Any) -> tuple[Tap, Tap, Array, Array]:
        """The two taps, where their cell is in `arrange`'s result, and whether that cell has weight."""
        xp, (_, _, height, width) = self.xp, self.regions.sizes
        row, column = self.axes[0].tap(row_step), self.axes[1].tap(column_step)
        matters = ~xp.equal(row.weight, 0) & ~xp.equal(column.weight, 0)
        y, x = (xp.astype(tap.cell, self.regions.index_type) for tap in (row, column))
        cell = (self.plane * xp.number(height, y) + y) * xp.number(width, y) + x
        return row, column, xp.where(matters, cell, 0), matters[..., None]

    def arrange(self, input: Array) -> Array:
        """The maps with a row for each cell. The last is zeros, and gives the boxes of an empty batch a cell."""
        xp, (images, _, height, width) = self.xp, self.regions.sizes
        maps = input if self.layout == "NCHW" else xp.transpose(input, (0, 3, 1, 2))
        maps = xp.reshape(maps, (images * self.classes, self.channels, self.positions * height * width))
        cells = xp.reshape(xp.astype(xp.transpose(maps, (0, 2, 1)), self.dtype), (self.cell_count(), self.channels))
        return xp.concatenate([cells, xp.full((1, self.channels), 0, self.dtype, input)], 0)

    def as_maps(self, cells: Array, dtype: str) -> Array:
        """The reverse of `arrange`."""
        xp, (images, _, height, width) = self.xp, self.regions.sizes
        maps = xp.reshape(cells[:-1], (images * self.classes, self.positions * height * width, self.channels))
        return self.in_layout(xp.reshape(xp.transpose(maps, (0, 2, 1)), self.regions.sizes), dtype)

    def cell_count(self) -> Any:
        images, _, height, width = self.regions.sizes
        return images * self.classes * self.positions * height * width

    def by_item(self, pooled: Array) -> Array:
        xp, (count, classes, height, width) = self.xp, self.shape
        pooled = pooled if self.layout == "NCHW" else xp.transpose(pooled, (0, 3, 1, 2))
        pooled = xp.reshape(pooled, (count, classes, self.channels, height, width))
        return xp.astype(xp.transpose(pooled, (0, 1, 3, 4, 2)), self.dtype)

    def as_pooled(self, values: Array, dtype: str) -> Array:
        """The reverse of `by_item`."""
        xp, (count, classes, height, width) = self.xp, self.shape
        pooled = xp.reshape(xp.transpose(values, (0, 1, 4, 2, 3)), (count, classes * self.channels, height, width))
        return self.in_layout(pooled, dtype)

    def in_layout(self, array: Array, dtype: str) -> Array:
        return self.xp.astype(array if self.layout == "NCHW" else self.xp.transpose(array, (0, 2, 3, 1)), dtype)

    def _read_offset(self, options: DeformOptions, offset: Array) -> tuple[Array, Array]:
        """Each item's shift along y and along x, as a fraction of its box."""
        xp = self.xp
        offset = xp.transpose(offset, (2, 3, 0, 1) if self.layout == "NCHW" else (1, 2, 0, 3))
        self.offset_shape = part_rows, part_columns, count, shifts = xp.shape(offset)
        self.classes = shifts // 2
        rows = _parts(xp, options.pooled_height, part_rows, offset)
        self.parts = rows[:, None] * xp.number(part_columns, rows) + _parts(
            xp, options.pooled_width, part_columns, offset
        )
        by_bin = xp.take(xp.reshape(offset, (part_rows * part_columns, count, shifts)), self.parts)
        by_bin = xp.transpose(by_bin, (2, 3, 0, 1)) * options.trans_std
        return by_bin[:, 1::2], by_bin[:, 0::2]


def forward(options: AnyOptions, xp: Namespace, input: Array, boxes: Array) -> tuple[Array]:
    return deformed_forward(options, xp, input, boxes, None)


def deformed_forward(options: AnyOptions, xp: Namespace, input: Array, boxes: Array, offset: Array) -> tuple[Array]:
    items = Items(options, xp, boxes, offset, xp.shape(input))
    cells = items.arrange(input)

    def add_cell(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column, cell, matters = items.taps(row_step, column_step)
        values = xp.take(cells, xp.where(matters[..., 0], cell, zero_row(xp, cells, cell)))
        return (xp.add_product(state[0], (row.weight * column.weight)[..., None], values),)

    (values,) = for_each_cell(
        xp, items.counts, add_cell, (xp.full((*items.shape, items.channels), 0, items.dtype, boxes),)
    )
    return (items.as_pooled(xp.where(items.broken[..., None], math.nan, values), xp.dtype(input)),)


def map_gradient(options: AnyOptions, xp: Namespace, gradient: Array, boxes: Array, like: Spec) -> tuple[Array]:
    return deformed_map_gradient(options, xp, gradient, boxes, None, like)


def deformed_map_gradient(
    options: AnyOptions, xp: Namespace, gradient: Array, boxes: Array, offset: Array, like: Spec
) -> tuple[Array]:
    items = Items(options, xp, boxes, offset, like.shape)
    upstream = items.by_item(gradient)

    def add_cell(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column, cell, matters = items.taps(row_step, column_step)
        shares = (row.weight * column.weight)[..., None] * xp.where(matters, upstream, 0)
        return (xp.scatter_add(state[0], cell, shares),)

    zeros = xp.full((items.cell_count() + 1, items.channels), 0, items.dtype, boxes)
    (cells,) = for_each_cell(xp, items.counts, add_cell, (zeros,))
    return (items.as_maps(cells, like.dtype),)


def offset_gradient(
    options: DeformOptions, xp: Namespace, gradient: Array, input: Array, boxes: Array, offset: Array
) -> tuple[Array]:
    items = Items(options, xp, boxes, offset, xp.shape(input))
    cells, upstream = items.arrange(input), items.by_item(gradient)

    def add_cell(row_step: Any, column_step: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        row, column, cell, matters = items.taps(row_step, column_step)
        product = xp.sum(xp.where(matters, xp.take(cells, cell), 0) * xp.where(matters, upstream, 0), 4)
        return state[0] + product * row.weight * column.slope, state[1] + product * row.slope * column.weight

    zeros = xp.full(items.shape, 0, items.dtype, boxes)
    by_x, by_y = for_each_cell(xp, items.counts, add_cell, (zeros, zeros))
    part_rows, part_columns, count, shifts = items.offset_shape
    by_bin = xp.concatenate([by_x[:, :, None], by_y[:, :, None]], 2) * options.trans_std
    by_bin = xp.transpose(xp.reshape(by_bin, (count, shifts, *items.shape[2:])), (2, 3, 0, 1))
    zeros = xp.full((part_rows * part_columns, count, shifts), 0, items.dtype, boxes)
    by_part = xp.reshape(xp.scatter_add(zeros, items.parts, by_bin), items.offset_shape)
    return (items.in_layout(xp.transpose(by_part, (2, 3, 0, 1)), items.dtype),)


def _along(array: Array, axis: int) -> Array:
    """`(K, bins)`, ready to meet the items."""
    return array[:, None, :, None] if axis == 0 else array[:, None, None, :]


def _mxnet_span(xp: Namespace, low: Array, high: Array, scale: float, margin: float) -> tuple[Array, Array]:
    """Where a box starts and its extent, in cells, from ends that are not yet scaled."""
    ends = round_half_away(xp, low), round_half_away(xp, high) + 1
    start, end = (xp.clip(side * scale, -FARTHEST, FARTHEST) - margin for side in ends)
    return start, xp.clip(end - start, SMALLEST_MXNET_EXTENT)


def _parts(xp: Namespace, bins: int, parts: Any, like: Array) -> Array:
    """Each bin's part. NumPy does the division, since a floor follows and XLA's quotients may be a bit off."""
    dtype = xp.dtype(like)
    fractions = np.arange(bins, dtype=dtype) / np.array(bins, dtype)
    constant = xp.concatenate([xp.full((1,), fraction, dtype, like) for fraction in fractions.tolist()], 0)
    return xp.astype(constant * xp.number(parts, constant), "int32")
