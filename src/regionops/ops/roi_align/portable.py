"""RoI align and precise RoI pooling in stock tensor operations.

The weight matrices are never formed. Each step of the loop gives every bin one row and one column, with their weights.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.maps import map_sizes
from regionops.ops.common.portable import pooling as common
from regionops.ops.common.portable.pooling import (
    ScaledBoxes,
    for_each_pixel,
    per_column,
    per_row,
    pixel_indices,
    unfused,
)
from regionops.ops.roi_align import shapes
from regionops.ops.roi_align.shapes import NEARBY_SAMPLES, AnyOptions, GradBoxes, GradInput, GradInputs, Outputs


def forward(
    options: AnyOptions, xp: Namespace, x: shapes.Inputs[Array] | shapes.PyramidInputs[Array]
) -> Outputs[Array]:
    dtype = xp.dtype(x.boxes)
    rois, rows, columns = _geometry(options, xp, x.boxes, *map(xp.shape, x.inputs))
    pixels = table = common.pixel_table(xp, x.inputs, options.layout, dtype)
    # A pixel of zero weight must not put its NaN into the output, but a framework that differentiates this function by
    # the boxes needs it if the weight has a derivative. Such pixels are read from a second copy, which is finite.
    box_grad = options.box_grad if isinstance(options, shapes.AlignOptions) else options.rule().precise
    if box_grad:
        table = xp.concatenate([pixels, xp.where(xp.isfinite(pixels), pixels, 0)], 0)

    def add_pixel(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column = rows.at(row_step), columns.at(column_step)
        indices = pixel_indices(xp, rois, row.pixel, column.pixel)
        weight = row.weight[:, :, None] * column.weight[:, None]
        if_unweighted = common.zero_pixel_index(xp, pixels, indices)
        if box_grad:
            contributes = row.contributes(xp)[:, :, None] & column.contributes(xp)[:, None]
            if_unweighted = xp.where(contributes, indices + if_unweighted + 1, if_unweighted)
        values = xp.take(table, xp.where(xp.equal(weight, 0), if_unweighted, indices))
        return (xp.add_product(state[0], weight[..., None], values),)

    shape = xp.shape(x.boxes)[0], options.pooled_height, options.pooled_width, rois.sizes[1]
    (output,) = for_each_pixel(xp, (rows.steps, columns.steps), add_pixel, (xp.full(shape, 0, dtype, x.boxes),))
    output = xp.where(per_row(rois.broken), math.nan, output)
    return Outputs(common.in_layout(xp, output, options.layout, xp.dtype(x.inputs[0])))


def backward_input(options: AnyOptions, xp: Namespace, x: shapes.BackwardInputs[Array]) -> GradInput[Array]:
    grads = pyramid_backward(options, xp, shapes.PyramidBackwardInputs(x.grad_output, x.boxes, x.inputs))
    return GradInput(grads.grad_inputs[0])


def pyramid_backward(options: AnyOptions, xp: Namespace, x: shapes.PyramidBackwardInputs[Array]) -> GradInputs[Array]:
    """Scatter into one table of all levels' pixels, and then cut it into the levels."""
    dtype = xp.dtype(x.boxes)
    rois, rows, columns = _geometry(options, xp, x.boxes, *(spec.shape for spec in x.inputs))
    pyramid = [map_sizes(spec.shape, options.layout) for spec in x.inputs]
    starts = [0, *accumulate(images * height * width for images, _, height, width in pyramid)]
    grad_output = common.channels_last(xp, x.grad_output, options.layout, dtype)

    def add_pixel(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column = rows.at(row_step), columns.at(column_step)
        terms = xp.where(per_row(row.contributes(xp)) & per_column(column.contributes(xp)), grad_output, 0)
        terms = terms * (per_row(row.weight) * per_column(column.weight))
        return (xp.scatter_add(state[0], pixel_indices(xp, rois, row.pixel, column.pixel), terms),)

    zeros = xp.full((starts[-1] + 1, rois.sizes[1]), 0, dtype, x.boxes)
    (table,) = for_each_pixel(xp, (rows.steps, columns.steps), add_pixel, (zeros,))
    grad_inputs = []
    for (start, stop), (images, channels, height, width) in zip(pairwise(starts), pyramid, strict=True):
        maps = xp.reshape(table[start:stop], (images, height, width, channels))
        grad_inputs.append(common.in_layout(xp, maps, options.layout, x.inputs[0].dtype))
    return GradInputs(tuple(grad_inputs))


def backward_boxes(options: AnyOptions, xp: Namespace, x: shapes.BoxBackwardInputs[Array]) -> GradBoxes[Array]:
    dtype = xp.dtype(x.boxes)
    rois, rows, columns = _geometry(options, xp, x.boxes, xp.shape(x.input))
    table = common.pixel_table(xp, [x.input], options.layout, dtype)
    grad_output = common.channels_last(xp, x.grad_output, options.layout, dtype)

    def add_pixel(row_step: Any, column_step: Any, state: tuple[Array]) -> tuple[Array]:
        row, column = rows.at(row_step), columns.at(column_step)
        values = xp.take(table, pixel_indices(xp, rois, row.pixel, column.pixel))
        contributes = per_row(row.contributes(xp)) & per_column(column.contributes(xp))
        dots = xp.sum(xp.where(contributes, values, 0) * xp.where(contributes, grad_output, 0), 3)
        grad_wy = xp.sum(dots * column.weight[:, None, :], 2)
        grad_wx = xp.sum(dots * row.weight[:, :, None], 1)
        dwy_dy1, dwy_dy2 = rows.box_derivatives(row)
        dwx_dx1, dwx_dx2 = columns.box_derivatives(column)
        terms = grad_wx * dwx_dx1, grad_wy * dwy_dy1, grad_wx * dwx_dx2, grad_wy * dwy_dy2
        return (state[0] + xp.concatenate([xp.sum(term, 1)[:, None] for term in terms], 1),)

    count = xp.shape(x.boxes)[0]
    zeros = xp.full((count, 4), 0, dtype, x.boxes)
    (grad_corners,) = for_each_pixel(xp, (rows.steps, columns.steps), add_pixel, (zeros,))
    return GradBoxes(xp.concatenate([xp.full((count, 1), 0, dtype, x.boxes), grad_corners], 1))


class WeightedPixel(NamedTuple):
    """One pixel for each bin along one axis. All are `(K, bins)`. Derivatives are by the bin's start and size."""

    pixel: Array
    weight: Array
    dweight_dstart: Array
    dweight_dsize: Array

    def contributes(self, xp: Namespace) -> Array:
        return ~(xp.equal(self.weight, 0) & xp.equal(self.dweight_dstart, 0) & xp.equal(self.dweight_dsize, 0))


class AxisInterpolator:
    """The weights of all bins along one axis, one pixel for each bin at a time: `at(step)` for `steps` steps.

    With a fixed number of samples, each sample takes two steps, for the pixels before and after it. Otherwise the steps
    run through the bin's support, from pixel `first` to pixel `last`.

    `shifted` lists bins one by one instead: their `(n,)` indices, and their `(K, n)` shifts as fractions of the box.
    """

    def __init__(
        self,
        xp: Namespace,
        options: AnyOptions,
        rois: ScaledBoxes,
        axis: int,
        shifted: tuple[Array, Array] | None = None,
    ) -> None:
        self.xp, self.rule, self.scale = xp, options.rule(), options.levels()[0].scale
        self._cache: dict[int, WeightedPixel] = {}
        self.bins, self.length = (options.pooled_height, options.pooled_width)[axis], rois.lengths[axis]
        start, end = (side - self.rule.offset for side in rois.ends[axis])
        self.is_unclamped = end - start >= self.rule.smallest_extent
        size = common.bin_size(xp, xp.clip(end - start, self.rule.smallest_extent), self.bins)
        size = xp.with_length_of(size, rois.valid)
        self.bin_index = xp.arange(self.bins, start) if shifted is None else shifted[0]
        self.starts = xp.with_length_of(start + unfused(xp, xp.multiply(size, self.bin_index)), rois.valid)
        self.extent = end - start
        if shifted is not None:
            self.starts = self.starts + unfused(xp, shifted[1] * self.extent)
        if self.rule.samples:
            self.valid, self.size, self.samples = rois.valid, size, self.rule.samples
            self.steps: Any = 2 * self.samples
            return

        self.valid = rois.valid & (size > 0)
        self.size = xp.where(self.valid, size, 1)
        self.samples = xp.ceil(self.size)
        if self.rule.precise:
            low, high = self.starts, self.starts + self.size
        else:
            low, high = self._position(0), self._position(self.samples - 1)
        low, high = xp.with_length_of(low, rois.valid), xp.with_length_of(high, rois.valid)
        self.valid = self.valid & (high >= -1) & (low <= self.length)
        self.first = xp.floor(self._clamp(low))
        self.last = self._clamp(xp.floor(self._clamp(high)) + 1)
        self.steps = xp.largest(xp.where(self.valid, self.last - self.first + 1, 0))

    def at(self, step: Any) -> WeightedPixel:
        """An eager loop asks for each step again at every step of the other axis, so its results are cached."""
        if not isinstance(step, int):
            return self._compute(step)
        if step not in self._cache:
            self._cache[step] = self._compute(step)
        return self._cache[step]

    def box_derivatives(self, at: WeightedPixel) -> tuple[Array, Array]:
        """The weight's derivatives by the box's two unscaled coordinates on this axis."""
        by_end = (self.bin_index * at.dweight_dstart + at.dweight_dsize) / self.bins
        by_end = self.xp.where(self.is_unclamped, by_end, 0)
        return (at.dweight_dstart - by_end) * self.scale, by_end * self.scale

    def _compute(self, step: Any) -> WeightedPixel:
        xp = self.xp
        if self.rule.samples:
            sample = xp.number(step // 2, self.starts)
            pixel = xp.floor(self._clamp(self._position(sample))) + xp.number(step % 2, self.starts)
            valid, terms = self.valid, self._one_sample(sample, pixel)
        else:
            pixel = self.first + xp.number(step, self.starts)
            valid = self.valid & (pixel <= self.last)
            terms = tent_mean(xp, self.starts - pixel, self.size) if self.rule.precise else self._nearby_samples(pixel)
        return WeightedPixel(self._clamp(pixel), *(xp.where(valid, term, 0) for term in terms))

    def _clamp(self, position: Array) -> Array:
        last = self.length - 1
        return self.xp.clip(self.xp.where(position >= last, last, position), 0)

    def _position(self, sample: Array) -> Array:
        return self.starts + unfused(self.xp, (sample + 0.5) * self.size / self.samples)

    def _one_sample(self, sample: Array, pixel: Array) -> list[Array]:
        """What one sample adds to the pixel's weight and to that weight's two derivatives."""
        xp = self.xp
        position = self._position(sample)
        clamped = self._clamp(position)
        low = xp.floor(clamped)
        fraction, side = clamped - low, pixel - low
        reads = (position >= -1) & (position <= self.length) & (side >= 0) & (side <= 1)
        weight = xp.where(reads, xp.where(xp.equal(side, 0), 1 - fraction, fraction), 0) / self.samples
        dweight = xp.where(reads & (position >= 0) & (position < self.length - 1), 2 * side - 1, 0) / self.samples
        return [weight, dweight, dweight * ((sample + 0.5) / self.samples)]

    def _nearby_samples(self, pixel: Array) -> list[Array]:
        """The sum of `_one_sample` over the few samples that can lie within one pixel of this one."""
        xp = self.xp
        before = (pixel - 1 - self.starts) * (self.samples / self.size) - 0.5
        first = xp.where(before > 0, xp.clip(xp.floor(before), None, self.samples - 1), 0)
        totals: list[Array] = [0, 0, 0]
        for step in range(NEARBY_SAMPLES):
            terms = self._one_sample(first + step, pixel)
            exists = first + step < self.samples
            totals = [total + xp.where(exists, term, 0) for total, term in zip(totals, terms, strict=True)]
        return totals


def tent_mean(xp: Namespace, start: Array, size: Array) -> list[Array]:
    """A pixel's weight in precise pooling, and its two derivatives, for a bin whose start is measured from the pixel.

    The weight is the mean over the bin of a tent that rises on `[-1, 0]` and falls on `[0, 1]`.
    """
    weight = dweight_dstart = dweight_dsize = 0
    for side_start, slope in (-1, 1), (0, -1):
        # The cases are told apart so that automatic derivatives are right where an end is a whole number.
        begins_before, ends_after = start < side_start, start + size >= side_start + 1
        overlap = xp.where(
            begins_before,
            xp.where(ends_after, 1, start - side_start + size),
            xp.where(ends_after, side_start + 1 - start, size),
        )
        overlaps = (start < side_start + 1) & (start + size >= side_start)
        fraction = xp.where(overlaps, overlap, 0) / size
        overlap_start = xp.where(begins_before, side_start, start)
        weight = weight + fraction * (1 + slope * (overlap_start + overlap / 2))
        dweight_dstart = dweight_dstart + fraction * slope
        dweight_dsize = dweight_dsize + fraction * slope * (overlap_start - start + overlap / 2) / size
    return [weight, dweight_dstart, dweight_dsize]


def _geometry(
    options: AnyOptions, xp: Namespace, boxes: Array, *map_shapes: Any
) -> tuple[ScaledBoxes, AxisInterpolator, AxisInterpolator]:
    rois = common.read_pyramid_boxes(xp, boxes, options.levels(), map_shapes, options.layout)
    return rois, AxisInterpolator(xp, options, rois, 0), AxisInterpolator(xp, options, rois, 1)
