"""Position-sensitive pooling in stock tensor operations.

Each step of the loop gives every item one row and one column, with their weights. An array with an entry for each item
broadcasts to `(K, classes, height, width)`, and the items' values have a class's channels as a fifth axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.pooling import FARTHEST
from regionops.ops.common.portable import pooling as common
from regionops.ops.common.portable.pooling import ScaledBoxes, for_each_pixel, round_half_away, unfused
from regionops.ops.ps_roi_pool import shapes
from regionops.ops.ps_roi_pool.shapes import (
    AlignOptions,
    AnyOptions,
    DeformAlignOptions,
    DeformOptions,
    GradInput,
    GradOffset,
    OffsetOptions,
    Outputs,
)
from regionops.ops.roi_align import shapes as align_shapes
from regionops.ops.roi_align.portable import AxisInterpolator


def forward(options: AnyOptions, xp: Namespace, x: shapes.Inputs[Array] | shapes.DeformInputs[Array]) -> Outputs[Array]:
    items = _ItemGeometry(options, xp, x.boxes, x.offset, xp.shape(x.input))
    table = items.maps_to_table(x.input)

    def add_pixel(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column, indices, has_weight = items.at(row_step, column_step)
        values = xp.take(table, xp.where(has_weight[..., 0], indices, common.zero_pixel_index(xp, table, indices)))
        return (xp.add_product(state[0], (row.weight * column.weight)[..., None], values),)

    zeros = xp.full((*items.shape, items.channels), 0, items.dtype, x.boxes)
    (output,) = for_each_pixel(xp, items.steps, add_pixel, (zeros,))
    output = xp.where(items.broken[..., None], math.nan, output)
    return Outputs(items.items_to_output(output, xp.dtype(x.input)))


def backward_input(
    options: AnyOptions, xp: Namespace, x: shapes.BackwardInputs[Array] | shapes.DeformBackwardInputs[Array]
) -> GradInput[Array]:
    items = _ItemGeometry(options, xp, x.boxes, x.offset, x.input.shape)
    grad_output = items.output_to_items(x.grad_output)

    def add_pixel(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column, indices, has_weight = items.at(row_step, column_step)
        terms = (row.weight * column.weight)[..., None] * xp.where(has_weight, grad_output, 0)
        return (xp.scatter_add(state[0], indices, terms),)

    zeros = xp.full((items.pixel_count() + 1, items.channels), 0, items.dtype, x.boxes)
    (table,) = for_each_pixel(xp, items.steps, add_pixel, (zeros,))
    return GradInput(items.table_to_maps(table, x.input.dtype))


def backward_offset(options: OffsetOptions, xp: Namespace, x: shapes.OffsetBackwardInputs[Array]) -> GradOffset[Array]:
    """Find the gradient of each item's shift, and then add up the items of each part."""
    items = _ItemGeometry(options, xp, x.boxes, x.offset, xp.shape(x.input))
    table, grad_output = items.maps_to_table(x.input), items.output_to_items(x.grad_output)

    def add_pixel(row_step: Any, column_step: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        row, column, indices, has_weight = items.at(row_step, column_step, with_derivatives=True)
        dot = xp.sum(xp.where(has_weight, xp.take(table, indices), 0) * xp.where(has_weight, grad_output, 0), 4)
        return state[0] + dot * row.weight * column.dweight_dshift, state[1] + dot * row.dweight_dshift * column.weight

    zeros = xp.full(items.shape, 0, items.dtype, x.boxes)
    grad_x, grad_y = for_each_pixel(xp, items.steps, add_pixel, (zeros, zeros))
    part_rows, part_columns, count, shifts = items.offset_shape
    by_bin = xp.concatenate([grad_x[:, :, None], grad_y[:, :, None]], 2) * options.trans_std
    by_bin = xp.transpose(xp.reshape(by_bin, (count, shifts, *items.shape[2:])), (2, 3, 0, 1))
    zeros = xp.full((part_rows * part_columns, count, shifts), 0, items.dtype, x.boxes)
    by_part = xp.reshape(xp.scatter_add(zeros, items.parts, by_bin), items.offset_shape)
    return GradOffset(items.in_layout(xp.transpose(by_part, (2, 3, 0, 1)), items.dtype))


class _ItemPixel(NamedTuple):
    """One pixel for each item along one axis. The classes below give these: `at(step)` for `steps` steps."""

    pixel: Array
    weight: Array
    dweight_dshift: Array = None  # the shift is a fraction of the box


class _WholePixelAxis:
    """Bins of whole pixels, which all have the same weight."""

    def __init__(self, xp: Namespace, options: AnyOptions, rois: ScaledBoxes, axis: int) -> None:
        self.xp, self.axis = xp, axis
        bins = (options.pooled_height, options.pooled_width)[axis]
        low, high = rois.ends[axis]
        index, limit = xp.arange(bins, low), rois.lengths[axis]
        if options.rule().kind == shapes.WHOLE_PIXELS:
            start = round_half_away(xp, low)
            size = common.bin_size(xp, xp.clip(round_half_away(xp, high) - start, 1), bins)
            edges = xp.floor(xp.multiply(size, index)) + start, xp.ceil((index + 1) * size) + start
            limit = limit - 1  # torchvision never reads the last row or column
        else:
            start, extent = _mxnet_span(xp, low, high, options.spatial_scale, 0)
            size = common.bin_size(xp, extent, bins)
            before, after = (unfused(xp, xp.multiply(size, edge)) + start for edge in (index, index + 1))
            edges = xp.floor(before), xp.ceil(after)
        self.first, stop = (xp.clip(edge, 0, limit) for edge in edges)
        self.counts = xp.where(rois.valid, stop - self.first, 0)
        self.steps = xp.largest(self.counts)

    def at(self, step: Any) -> _ItemPixel:
        xp, step = self.xp, self.xp.number(step, self.first)
        inside = step < self.counts
        pixel = xp.where(inside, self.first + step, 0)
        weight = xp.where(inside, 1 / xp.clip(self.counts, 1), 0)
        return _ItemPixel(_per_item(pixel, self.axis), _per_item(weight, self.axis))


class _AlignedAxis:
    """The weights of an aligned `roi_align`."""

    def __init__(self, xp: Namespace, options: AlignOptions, rois: ScaledBoxes, axis: int) -> None:
        align_options = align_shapes.AlignOptions(*options, aligned=True, box_grad=False)
        self.interpolator = AxisInterpolator(xp, align_options, rois, axis)
        self.axis, self.steps = axis, self.interpolator.steps

    def at(self, step: Any) -> _ItemPixel:
        pixel, weight, _, _ = self.interpolator.at(step)
        return _ItemPixel(_per_item(pixel, self.axis), _per_item(weight, self.axis))


class _ShiftedAlignedAxis:
    """The weights of an aligned `roi_align` in which each bin has a shift of its own."""

    def __init__(
        self, xp: Namespace, options: DeformAlignOptions, rois: ScaledBoxes, axis: int, shift: Array, valid: Array
    ) -> None:
        self.xp, self.valid, self.shape = xp, valid, xp.shape(shift)
        flat = xp.arange(options.pooled_height * options.pooled_width, rois.image)
        bins = xp.astype(flat % options.pooled_width if axis else flat // options.pooled_width, xp.dtype(shift))
        shifts = xp.reshape(xp.where(valid, shift, 0), (self.shape[0], options.pooled_height * options.pooled_width))
        align_options = align_shapes.AlignOptions(*options[:5], aligned=True, box_grad=False)
        self.interpolator = AxisInterpolator(xp, align_options, rois, axis, (bins, shifts))
        self.steps = self.interpolator.steps

    def at(self, step: Any) -> _ItemPixel:
        pixel, weight, dweight_dstart, _ = self.interpolator.at(step)
        fields = pixel, weight, dweight_dstart * self.interpolator.extent
        return _ItemPixel(*(self.xp.where(self.valid, self.xp.reshape(each, self.shape), 0) for each in fields))


class _DeformedAxis:
    """The samples of shifted bins. Each takes two steps, and those off the map are left out of the mean."""

    def __init__(
        self, xp: Namespace, options: DeformOptions, rois: ScaledBoxes, axis: int, shift: Array, valid: Array
    ) -> None:
        self.xp, self.valid, self.steps = xp, valid, 2 * options.sample_per_part
        bins, self.length = (options.pooled_height, options.pooled_width)[axis], rois.lengths[axis]
        start, extent = _mxnet_span(xp, *rois.ends[axis], options.spatial_scale, 0.5)
        size = common.bin_size(xp, extent, bins)
        self.spacing = _per_item(common.bin_size(xp, size, options.sample_per_part), axis)
        self.extent = _per_item(extent, axis)
        unshifted = _per_item(unfused(xp, xp.multiply(size, xp.arange(bins, start))) + start, axis)
        self.start = unshifted + unfused(xp, shift * self.extent)

        def count_sample(sample: Any, state: tuple[Array]) -> tuple[Array]:
            return (state[0] + xp.astype(self._sample(sample)[1], xp.dtype(start)),)

        zeros = xp.full(xp.shape(self.start), 0, xp.dtype(start), self.start)
        (count,) = xp.repeat(options.sample_per_part, count_sample, (zeros,))
        self.inv_count = 1 / xp.clip(count, 1)

    def at(self, step: Any) -> _ItemPixel:
        xp, side = self.xp, self.xp.number(step % 2, self.start)
        position, on_map = self._sample(step // 2)
        position = xp.clip(xp.where(on_map, position, 0), 0, self.length - 1)
        low = xp.floor(position)
        # On a whole coordinate the derivative is zero, for automatic derivatives too.
        between = position > low
        fraction = xp.where(between, position - low, 0)
        inv_count = xp.where(on_map, self.inv_count, 0)
        weight = (side * fraction + (1 - side) * (1 - fraction)) * inv_count
        dweight_dshift = xp.where(between, (2 * side - 1) * inv_count * self.extent, 0)
        return _ItemPixel(xp.where(between, low + side, low), weight, dweight_dshift)

    def _sample(self, sample: Any) -> tuple[Array, Array]:
        position = self.start + unfused(self.xp, self.xp.number(sample, self.start) * self.spacing)
        return position, self.valid & (position >= -0.5) & (position <= self.length - 0.5)


class _ItemGeometry:
    """The items' pixels, in a table of the maps as `(N * classes * positions * H * W, channels of a class)`."""

    def __init__(
        self, options: AnyOptions, xp: Namespace, boxes: Array, offset: Array, map_shape: Sequence[Any]
    ) -> None:
        self.xp, self.layout, self.dtype, rule = xp, options.layout, xp.dtype(boxes), options.rule()
        # MXNet's rules round a box before they scale it.
        scale = options.spatial_scale if rule.kind in (shapes.WHOLE_PIXELS, shapes.ALIGNED) else 1.0
        rois = self.rois = common.read_boxes(xp, boxes, scale, map_shape, options.layout)
        valid, self.broken = rois.valid[:, :, None, None], rois.broken[:, :, None, None]
        self.classes: Any = 1
        self.axes: Sequence[_WholePixelAxis | _AlignedAxis | _ShiftedAlignedAxis | _DeformedAxis]
        if isinstance(options, OffsetOptions):
            shifts = self._read_offset(options, offset)
            is_nan = xp.isnan(shifts[0]) | xp.isnan(shifts[1])
            valid, self.broken = valid & ~is_nan, self.broken | (valid & is_nan)
            kind: Any = _DeformedAxis if isinstance(options, DeformOptions) else _ShiftedAlignedAxis
            self.axes = [kind(xp, options, rois, axis, shifts[axis], valid) for axis in (0, 1)]
        elif isinstance(options, AlignOptions):
            self.axes = [_AlignedAxis(xp, options, rois, axis) for axis in (0, 1)]
        else:
            self.axes = [_WholePixelAxis(xp, options, rois, axis) for axis in (0, 1)]
        self.steps = [axis.steps for axis in self.axes]

        self.positions = rule.group_rows * rule.group_columns
        self.channels = rois.sizes[1] // self.positions // self.classes
        self.shape = xp.shape(boxes)[0], self.classes, rule.bin_rows, rule.bin_columns
        image = rois.image[:, :, None, None]
        group_row = xp.arange(rule.bin_rows, image)[:, None] * rule.group_rows // rule.bin_rows
        group_column = xp.arange(rule.bin_columns, image) * rule.group_columns // rule.bin_columns
        image_and_class = image * xp.number(self.classes, image) + xp.arange(self.classes, image)[:, None, None]
        self.plane = image_and_class * self.positions + group_row * rule.group_columns + group_column

    def at(
        self, row_step: Any, column_step: Any, with_derivatives: bool = False
    ) -> tuple[_ItemPixel, _ItemPixel, Array, Array]:
        """Each item's row and column, that pixel's index in the table, and whether it has weight, or a derivative."""
        xp, (_, _, height, width) = self.xp, self.rois.sizes
        row, column = self.axes[0].at(row_step), self.axes[1].at(column_step)
        sizes = [
            each.weight + xp.abs(each.dweight_dshift) if with_derivatives else each.weight for each in (row, column)
        ]
        has_weight = ~xp.equal(sizes[0], 0) & ~xp.equal(sizes[1], 0)
        y, x = (xp.astype(each.pixel, self.rois.index_type) for each in (row, column))
        indices = (self.plane * xp.number(height, y) + y) * xp.number(width, y) + x
        return row, column, xp.where(has_weight, indices, 0), has_weight[..., None]

    def maps_to_table(self, input: Array) -> Array:
        """The table ends in a row of zeros, so that even an empty batch has a pixel."""
        xp, (images, _, height, width) = self.xp, self.rois.sizes
        maps = input if self.layout == "NCHW" else xp.transpose(input, (0, 3, 1, 2))
        maps = xp.reshape(maps, (images * self.classes, self.channels, self.positions * height * width))
        table = xp.reshape(xp.astype(xp.transpose(maps, (0, 2, 1)), self.dtype), (self.pixel_count(), self.channels))
        return xp.concatenate([table, xp.full((1, self.channels), 0, self.dtype, input)], 0)

    def table_to_maps(self, table: Array, dtype: str) -> Array:
        xp, (images, _, height, width) = self.xp, self.rois.sizes
        maps = xp.reshape(table[:-1], (images * self.classes, self.positions * height * width, self.channels))
        return self.in_layout(xp.reshape(xp.transpose(maps, (0, 2, 1)), self.rois.sizes), dtype)

    def pixel_count(self) -> Any:
        images, _, height, width = self.rois.sizes
        return images * self.classes * self.positions * height * width

    def output_to_items(self, output: Array) -> Array:
        xp, (count, classes, height, width) = self.xp, self.shape
        output = output if self.layout == "NCHW" else xp.transpose(output, (0, 3, 1, 2))
        output = xp.reshape(output, (count, classes, self.channels, height, width))
        return xp.astype(xp.transpose(output, (0, 1, 3, 4, 2)), self.dtype)

    def items_to_output(self, values: Array, dtype: str) -> Array:
        xp, (count, classes, height, width) = self.xp, self.shape
        output = xp.reshape(xp.transpose(values, (0, 1, 4, 2, 3)), (count, classes * self.channels, height, width))
        return self.in_layout(output, dtype)

    def in_layout(self, nchw: Array, dtype: str) -> Array:
        return self.xp.astype(nchw if self.layout == "NCHW" else self.xp.transpose(nchw, (0, 2, 3, 1)), dtype)

    def _read_offset(self, options: OffsetOptions, offset: Array) -> tuple[Array, Array]:
        """Each item's shift along y and along x, as a fraction of its box. Sets `classes`, and each bin's part."""
        xp = self.xp
        offset = xp.transpose(offset, (2, 3, 0, 1) if self.layout == "NCHW" else (1, 2, 0, 3))
        self.offset_shape = part_rows, part_columns, count, shifts = xp.shape(offset)
        self.classes = shifts // 2
        rows = _parts(xp, options, options.pooled_height, part_rows, offset)
        row_starts = rows[:, None] * xp.number(part_columns, rows)
        self.parts = row_starts + _parts(xp, options, options.pooled_width, part_columns, offset)
        by_bin = xp.take(xp.reshape(offset, (part_rows * part_columns, count, shifts)), self.parts)
        by_bin = xp.multiply(xp.transpose(by_bin, (2, 3, 0, 1)), options.trans_std)
        return by_bin[:, 1::2], by_bin[:, 0::2]


def _per_item(array: Array, axis: int) -> Array:
    """`(K, bins)` of one axis, to broadcast against `(K, classes, height, width)`."""
    return array[:, None, :, None] if axis == 0 else array[:, None, None, :]


def _mxnet_span(xp: Namespace, low: Array, high: Array, scale: float, margin: float) -> tuple[Array, Array]:
    """Where a box starts and its extent, in pixels, from ends that are not yet scaled."""
    ends = round_half_away(xp, low), round_half_away(xp, high) + 1
    start, end = (xp.clip(side * scale, -FARTHEST, FARTHEST) - margin for side in ends)
    return start, xp.clip(end - start, shapes.SMALLEST_MXNET_EXTENT)


def _parts(xp: Namespace, options: OffsetOptions, bins: int, parts: Any, like: Array) -> Array:
    """Each bin's part. NumPy does the division, since a floor follows and XLA's quotients may be one bit off."""
    if isinstance(options, DeformAlignOptions):
        return xp.astype(xp.arange(bins, like), "int32")
    dtype = xp.dtype(like)
    fractions = np.arange(bins, dtype=dtype) / np.array(bins, dtype)
    constant = xp.concatenate([xp.full((1,), fraction, dtype, like) for fraction in fractions.tolist()], 0)
    return xp.astype(constant * xp.number(parts, constant), "int32")
