"""RoI align and precise RoI pooling in stock tensor operations."""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.common import portable as common
from regionops.ops.common.maps import map_sizes
from regionops.ops.common.portable import Regions, across, as_cells, cell_numbers, down, for_each_cell
from regionops.ops.roi_align.shapes import NEARBY_SAMPLES, AlignOptions, AnyOptions
from regionops.runtime.spec import Spec


class Tap(NamedTuple):
    """One cell for each bin of an axis. All are `(K, bins)`."""

    cell: Array
    weight: Array
    by_shift: Array
    """The weight's derivative by the bin's position."""
    by_size: Array
    """The weight's derivative by the bin's size."""

    def matters(self, xp: Namespace) -> Array:
        return ~(xp.equal(self.weight, 0) & xp.equal(self.by_shift, 0) & xp.equal(self.by_size, 0))


class Axis:
    """The taps of all boxes along the rows (axis 0) or the columns (axis 1)."""

    def __init__(self, xp: Namespace, options: AnyOptions, regions: Regions, axis: int) -> None:
        self.xp, self.rule, self.scale = xp, options.rule(), options.levels()[0].scale
        self._taps: dict[int, Tap] = {}
        self.bins = (options.pooled_height, options.pooled_width)[axis]
        start, end = (side - self.rule.offset for side in regions.ends[axis])
        self.length = regions.lengths[axis]
        self.stretches = end - start >= self.rule.smallest_extent
        size = common.bin_size(xp, xp.clip(end - start, self.rule.smallest_extent), self.bins)
        self.numbers = xp.arange(self.bins, start)
        self.starts = start + common.rounded(xp, self.numbers * size)
        if self.rule.samples:
            self.live, self.size, self.samples = regions.live, size, self.rule.samples
            self.count: Any = 2 * self.samples
            return

        self.live = regions.live & (size > 0)
        self.size = xp.where(self.live, size, 1)
        self.samples = xp.ceil(self.size)
        if self.rule.precise:
            low, high = self.starts, self.starts + self.size
        else:
            low, high = self._sample(0), self._sample(self.samples - 1)
        self.live = self.live & (high >= -1) & (low <= self.length)
        self.first = xp.floor(self._onto_map(low))
        self.last = self._onto_map(xp.floor(self._onto_map(high)) + 1)
        self.count = xp.largest(xp.where(self.live, self.last - self.first + 1, 0))

    def tap(self, step: Any) -> Tap:
        """An eager loop asks for the same tap once for each of the other axis's, and making it takes longest."""
        if not isinstance(step, int):
            return self._tap(step)
        if step not in self._taps:
            self._taps[step] = self._tap(step)
        return self._taps[step]

    def _tap(self, step: Any) -> Tap:
        """With a fixed number of samples, each gives two taps. Otherwise taps run through the bin's band."""
        xp = self.xp
        if self.rule.samples:
            number = xp.number(step // 2, self.starts)
            cell = xp.floor(self._onto_map(self._sample(number))) + xp.number(step % 2, self.starts)
            live, terms = self.live, self._one_sample(number, cell)
        else:
            cell = self.first + xp.number(step, self.starts)
            live = self.live & (cell <= self.last)
            terms = self._integrated(cell) if self.rule.precise else self._nearby_samples(cell)
        return Tap(self._onto_map(cell), *(xp.where(live, term, 0) for term in terms))

    def slopes(self, tap: Tap) -> tuple[Array, Array]:
        """The weight's derivatives by the box's two coordinates on this axis."""
        by_end = self.xp.where(self.stretches, (self.numbers * tap.by_shift + tap.by_size) / self.bins, 0)
        return (tap.by_shift - by_end) * self.scale, by_end * self.scale

    def _onto_map(self, position: Array) -> Array:
        last = self.length - 1
        return self.xp.clip(self.xp.where(position >= last, last, position), 0)

    def _sample(self, number: Array) -> Array:
        return self.starts + common.rounded(self.xp, (number + 0.5) * self.size / self.samples)

    def _one_sample(self, number: Array, cell: Array) -> list[Array]:
        xp = self.xp
        position = self._sample(number)
        inside = self._onto_map(position)
        below = xp.floor(inside)
        fraction, side = inside - below, cell - below
        counts = (position >= -1) & (position <= self.length) & (side >= 0) & (side <= 1)
        weight = xp.where(counts, xp.where(xp.equal(side, 0), 1 - fraction, fraction), 0) / self.samples
        slope = xp.where(counts & (position >= 0) & (position < self.length - 1), 2 * side - 1, 0) / self.samples
        return [weight, slope, slope * ((number + 0.5) / self.samples)]

    def _nearby_samples(self, cell: Array) -> list[Array]:
        xp = self.xp
        before = (cell - 1 - self.starts) * (self.samples / self.size) - 0.5
        first = xp.where(before > 0, xp.clip(xp.floor(before), None, self.samples - 1), 0)
        totals: list[Array] = [0, 0, 0]
        for step in range(NEARBY_SAMPLES):
            terms = self._one_sample(first + step, cell)
            exists = first + step < self.samples
            totals = [total + xp.where(exists, term, 0) for total, term in zip(totals, terms, strict=True)]
        return totals

    def _integrated(self, cell: Array) -> list[Array]:
        """The mean of the cell's tent, from the bin's overlaps with the tent's rising and falling sides."""
        xp, size, start = self.xp, self.size, self.starts - cell
        terms: list[Array] = [0, 0, 0]
        for side_start, slope in (-1, 1), (0, -1):
            # The cases are told apart so that automatic derivatives are right where an end is a whole number.
            begins_before, ends_after = start < side_start, start + size >= side_start + 1
            overlap = xp.where(
                begins_before,
                xp.where(ends_after, 1, start - side_start + size),
                xp.where(ends_after, side_start + 1 - start, size),
            )
            meets = (start < side_start + 1) & (start + size >= side_start)
            share = xp.where(meets, overlap, 0) / size
            overlap_start = xp.where(begins_before, side_start, start)
            terms[0] = terms[0] + share * (1 + slope * (overlap_start + overlap / 2))
            terms[1] = terms[1] + share * slope
            terms[2] = terms[2] + share * slope * (overlap_start - start + overlap / 2) / size
        return terms


def forward(options: AnyOptions, xp: Namespace, *arrays: Array) -> tuple[Array]:
    *inputs, boxes = arrays
    dtype = xp.dtype(boxes)
    regions, rows, columns = _geometry(options, xp, boxes, *map(xp.shape, inputs))
    cells = table = as_cells(xp, inputs, options.layout, dtype)
    # Automatic derivatives by the boxes need the cells that have a slope but no weight. Those are read from a copy
    # that has no NaN to spread.
    has_slopes = options.box_grad if isinstance(options, AlignOptions) else options.rule().precise
    if has_slopes:
        table = xp.concatenate([cells, xp.where(xp.isfinite(cells), cells, 0)], 0)

    def add_cell(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column = rows.tap(row_step), columns.tap(column_step)
        numbers = cell_numbers(xp, regions, row.cell, column.cell)
        weight, unweighted = row.weight[:, :, None] * column.weight[:, None], common.zero_row(xp, cells, numbers)
        if has_slopes:
            matters = row.matters(xp)[:, :, None] & column.matters(xp)[:, None]
            unweighted = xp.where(matters, numbers + unweighted + 1, unweighted)
        values = xp.take(table, xp.where(xp.equal(weight, 0), unweighted, numbers))
        return (xp.add_product(state[0], weight[..., None], values),)

    shape = xp.shape(boxes)[0], options.pooled_height, options.pooled_width, regions.sizes[1]
    (pooled,) = for_each_cell(xp, (rows.count, columns.count), add_cell, (xp.full(shape, 0, dtype, boxes),))
    pooled = xp.where(down(regions.broken), math.nan, pooled)
    return (common.in_layout(xp, pooled, options.layout, xp.dtype(inputs[0])),)


def map_gradient(options: AnyOptions, xp: Namespace, gradient: Array, boxes: Array, *like: Spec) -> tuple[Array, ...]:
    dtype = xp.dtype(boxes)
    regions, rows, columns = _geometry(options, xp, boxes, *(spec.shape for spec in like))
    pyramid = [map_sizes(spec.shape, options.layout) for spec in like]
    starts = [0, *accumulate(images * height * width for images, _, height, width in pyramid)]
    upstream = common.channels_last(xp, gradient, options.layout, dtype)

    def add_cell(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column = rows.tap(row_step), columns.tap(column_step)
        shares = xp.where(down(row.matters(xp)) & across(column.matters(xp)), upstream, 0)
        shares = shares * (down(row.weight) * across(column.weight))
        return (xp.scatter_add(state[0], cell_numbers(xp, regions, row.cell, column.cell), shares),)

    zeros = xp.full((starts[-1] + 1, regions.sizes[1]), 0, dtype, boxes)
    (cells,) = for_each_cell(xp, (rows.count, columns.count), add_cell, (zeros,))
    results = []
    for (start, stop), (images, channels, height, width) in zip(pairwise(starts), pyramid, strict=True):
        maps = xp.reshape(cells[start:stop], (images, height, width, channels))
        results.append(common.in_layout(xp, maps, options.layout, like[0].dtype))
    return tuple(results)


def box_gradient(options: AnyOptions, xp: Namespace, gradient: Array, input: Array, boxes: Array) -> tuple[Array]:
    dtype = xp.dtype(boxes)
    regions, rows, columns = _geometry(options, xp, boxes, xp.shape(input))
    cells = as_cells(xp, [input], options.layout, dtype)
    upstream = common.channels_last(xp, gradient, options.layout, dtype)

    def add_cell(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column = rows.tap(row_step), columns.tap(column_step)
        values = xp.take(cells, cell_numbers(xp, regions, row.cell, column.cell))
        matters = down(row.matters(xp)) & across(column.matters(xp))
        products = xp.sum(xp.where(matters, values, 0) * xp.where(matters, upstream, 0), 3)
        by_row = xp.sum(products * column.weight[:, None, :], 2)
        by_column = xp.sum(products * row.weight[:, :, None], 1)
        (top, bottom), (left, right) = rows.slopes(row), columns.slopes(column)
        terms = by_column * left, by_row * top, by_column * right, by_row * bottom
        return (state[0] + xp.concatenate([xp.sum(term, 1)[:, None] for term in terms], 1),)

    count = xp.shape(boxes)[0]
    (corners,) = for_each_cell(xp, (rows.count, columns.count), add_cell, (xp.full((count, 4), 0, dtype, boxes),))
    return (xp.concatenate([xp.full((count, 1), 0, dtype, boxes), corners], 1),)


def _geometry(options: AnyOptions, xp: Namespace, boxes: Array, *shapes: Any) -> tuple[Regions, Axis, Axis]:
    regions = common.read_pyramid_boxes(xp, boxes, options.levels(), shapes, options.layout)
    return regions, Axis(xp, options, regions, 0), Axis(xp, options, regions, 1)
