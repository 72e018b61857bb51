"""Deformable attention in stock tensor operations.

It takes one corner of one level's samples at a time, so it holds a few arrays of `P` times the size of the output.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.core.sizes import known
from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.maps import MAX_COUNT, MAX_MAP_SIDE
from regionops.ops.common.portable.pooling import unfused
from regionops.ops.ms_deform_attn.shapes import (
    MAX_PIXELS,
    AnyOptions,
    BackwardInputs,
    BackwardOptions,
    Grads,
    Inputs,
    Options,
    Outputs,
    points_of,
)
from regionops.runtime.spec import arithmetic_type


def forward(options: Options, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    sampler = Sampler(xp, options, x)
    output = xp.full((sampler.rows, sampler.channels), 0, sampler.dtype, x.value)
    for weight, pixel in sampler.weighted_pixels():
        output = output + xp.sum(weight * xp.take(sampler.pixels, pixel), 1)
    output = xp.where(sampler.is_broken, math.nan, output)
    shape = sampler.images, sampler.queries, sampler.heads * sampler.channels
    return Outputs(xp.astype(xp.reshape(output, shape), xp.dtype(x.value)))


def backward(options: BackwardOptions, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    sampler = Sampler(xp, options, x)
    grad_output = xp.reshape(xp.astype(x.grad_output, sampler.dtype), (sampler.rows, sampler.channels))
    grad_output = xp.expand_dims(xp.where(sampler.is_broken, 0, grad_output), 1)
    grad_value, grad_locations, grad_weights = (
        xp.full(ABSENT, 0, xp.dtype(array), x.value) for array in (x.value, x.sampling_locations, x.attention_weights)
    )

    def like(array: Array, grad: Array) -> Array:
        return xp.astype(xp.reshape(grad, xp.shape(array)), xp.dtype(array))

    if options.needs_grad_value:
        grad_pixels = xp.full(xp.shape(sampler.pixels), 0, sampler.dtype, grad_output)
        if not known(sampler.channels) or sampler.channels:  # TensorFlow refuses to scatter into an empty array
            for weight, pixel in sampler.weighted_pixels():
                grad_pixels = xp.scatter_add(grad_pixels, pixel, weight * grad_output)
        grad_value = like(x.value, grad_pixels[:-1])
    if options.needs_grad_locations or options.needs_grad_weights:
        grad_x, grad_y, grad_weight = _grad_samples(sampler, grad_output)
        if options.needs_grad_locations:
            grad_locations = like(x.sampling_locations, xp.concatenate([grad_x[:, :, None], grad_y[:, :, None]], 2))
        if options.needs_grad_weights:
            grad_weights = like(x.attention_weights, grad_weight)
    return Grads(grad_value, grad_locations, grad_weights)


class Levels(NamedTuple):
    """The first three are `(L,)` int32. If the shapes do not add up, each level is the value's first pixel."""

    heights: Array
    widths: Array
    first_pixels: Array
    add_up: Array


def read_levels(xp: Namespace, shapes: Array, count: int, pixels: Any) -> Levels:
    """From `spatial_shapes`, which may hold anything, for a value with that many pixels."""
    sides = xp.astype(xp.clip(shapes, 0, MAX_MAP_SIDE + 1), "int32")
    heights, widths = sides[:, 0], sides[:, 1]
    # The first total is rounded, and shows that the exact one has not overflowed.
    rough_total = xp.sum(xp.astype(heights, "float32") * xp.astype(widths, "float32"), 0)
    are_in_range = ~xp.any(xp.any((sides < 1) | (sides > MAX_MAP_SIDE), 1), 0) & (rough_total < 1.5 * MAX_PIXELS)
    sizes = heights * widths
    total = xp.astype(xp.sum(sizes, 0), "int32")
    add_up = are_in_range & xp.equal(total, xp.number(pixels, total))
    numbers = xp.arange(count, sizes)
    first_pixels = xp.astype(xp.sum(xp.where(numbers < numbers[:, None], sizes, 0), 1), "int32")
    return Levels(xp.where(add_up, heights, 1), xp.where(add_up, widths, 1), xp.where(add_up, first_pixels, 0), add_up)


class Neighbour(NamedTuple):
    """On one axis, the pixel before each sample or the one after it. The arrays are `(rows, all points)`."""

    on_map: Array
    index: Array
    weight: Array
    dweight: int  # the weight's derivative by the coordinate


class Corner(NamedTuple):
    row: Neighbour
    column: Neighbour
    on_map: Array
    pixel: Array  # an index into `Sampler.pixels`


class Sampler:
    """The value, and where the queries read it. A *row* is one head of one query of one image."""

    def __init__(self, xp: Namespace, options: AnyOptions, x: Inputs[Array] | BackwardInputs[Array]) -> None:
        value, points = x.value, points_of(options, x.sampling_locations.shape)
        self.xp, self._options, self.dtype = xp, options, arithmetic_type(xp.dtype(value))
        self.images, pixels, self.heads, self.channels = xp.shape(value)
        self.queries = xp.shape(x.sampling_locations)[1]
        self.rows = self.images * self.queries * self.heads
        self.levels = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(points, initial=0))]
        """Each one's points."""

        *by_level, add_up = read_levels(xp, x.spatial_shapes, len(points), pixels)
        level = xp.concatenate([xp.full((count,), number, "int32", value) for number, count in enumerate(points)], 0)
        heights, widths, first_pixels = (xp.take(each, level) for each in by_level)
        self.heights, self.widths = xp.astype(heights, self.dtype), xp.astype(widths, self.dtype)

        locations = xp.reshape(xp.astype(x.sampling_locations, self.dtype), (self.rows, sum(points), 2))
        xs, ys = locations[:, :, 0], locations[:, :, 1]
        self.is_broken = xp.any(xp.isnan(xs) | xp.isnan(ys), 1)[:, None] | ~add_up
        weights = xp.reshape(xp.astype(x.attention_weights, self.dtype), (self.rows, sum(points)))
        self.weights = xp.where(self.is_broken, 0, weights)

        # A row for each pixel and head, and a last one of zeros that stands for all that is off the map.
        off_map = self.images * pixels * self.heads
        table = xp.reshape(xp.astype(value, self.dtype), (off_map, self.channels))
        self.pixels = xp.concatenate([table, xp.full((1, self.channels), 0, self.dtype, value)], 0)
        self._index_type = "int32" if known(off_map) and off_map <= MAX_COUNT else "int64"
        zeros = xp.full((self.images, self.queries, self.heads), 0, self._index_type, value)
        image_starts = xp.arange(self.images, zeros)[:, None, None] * xp.number(pixels * self.heads, zeros)
        origins = xp.reshape(zeros + image_starts + xp.arange(self.heads, zeros), (self.rows, 1))
        widths, first_pixels = xp.astype(widths, self._index_type), xp.astype(first_pixels, self._index_type)

        self.corners = []
        for row, column in itertools.product(self._neighbours(ys, self.heights), self._neighbours(xs, self.widths)):
            pixel = origins + (first_pixels + row.index * widths + column.index) * xp.number(self.heads, zeros)
            on_map = row.on_map & column.on_map
            self.corners.append(Corner(row, column, on_map, xp.where(on_map, pixel, xp.number(off_map, zeros))))

    def weighted_pixels(self) -> Iterator[tuple[Array, Array]]:
        """For each corner and level, `(rows, P, 1)` weights in the output and `(rows, P)` indices into `pixels`."""
        for row, column, on_map, pixel in self.corners:
            weight = self.xp.where(on_map, row.weight * column.weight * self.weights, 0)[:, :, None]
            for points in self.levels:
                yield weight[:, points], pixel[:, points]

    def _neighbours(self, location: Array, length: Array) -> list[Neighbour]:
        xp, options = self.xp, self._options
        location = xp.clip(xp.where(self.is_broken, 0, location), -2, 3)  # which is off any map, and finite
        if options.mode == "discrete":
            index = xp.clip(xp.floor(unfused(xp, location * length) + 0.5), 0, length - 1)
            on_map = ~self.is_broken & (index >= 0)
            return [Neighbour(on_map, xp.astype(index, self._index_type), xp.astype(on_map, self.dtype), 0)]
        if options.like_grid_sample:
            coordinate = _rounded_once(xp, (unfused(xp, 2 * location - 1) + 1) / 2, length)
            is_past_start = coordinate >= -1
        else:
            coordinate = unfused(xp, location * length) - 0.5
            is_past_start = coordinate > -1
        inside = ~self.is_broken & is_past_start & (coordinate < length)
        before = xp.floor(xp.where(inside, coordinate, -2))
        fraction, index = xp.where(inside, coordinate - before, 0), xp.astype(before, self._index_type)
        first = Neighbour(before >= 0, index, 1 - fraction, -1)
        return [first, Neighbour(inside & (before + 1 < length), index + 1, fraction, 1)]


def _rounded_once(xp: Namespace, location: Array, length: Array) -> Array:
    """`fma(location, length, -0.5)`. Up to 1024 pixels, the products with both halves of the location are exact."""
    scale = 2.0**27 if xp.dtype(location) == "float64" else 2.0**12
    leading = xp.floor(location * scale) / scale
    return unfused(xp, leading * length - 0.5) + (location - leading) * length


def _grad_samples(sampler: Sampler, grad_output: Array) -> tuple[Array, Array, Array]:
    """The gradients of the `x` and `y` locations and of the weights, each as `(rows, all points)`."""
    xp = sampler.xp
    grad_x = grad_y = grad_weight = weights = 0
    for row, column, on_map, pixel in sampler.corners:
        dots = [xp.sum(grad_output * xp.take(sampler.pixels, pixel[:, points]), 2) for points in sampler.levels]
        dot = xp.where(on_map, xp.concatenate(dots, 1), 0)
        grad_x = grad_x + row.weight * column.dweight * dot
        grad_y = grad_y + row.dweight * column.weight * dot
        grad_weight = grad_weight + row.weight * column.weight * dot
        weights = xp.where(on_map, sampler.weights, weights)  # which leaves 0 for samples that miss the map
    return grad_x * weights * sampler.widths, grad_y * weights * sampler.heights, grad_weight
