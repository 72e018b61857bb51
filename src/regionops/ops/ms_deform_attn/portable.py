"""Deformable attention in stock tensor operations.

It takes one corner of one level's samples at a time, so it holds a few arrays of `P` times the size of the output.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.core.sizes import known
from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.maps import MAX_COUNT, MAX_MAP_SIDE
from regionops.ops.common.portable import unfused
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
    for level in sampler.levels:
        for corner in sampler.corners(level):
            weight = corner.row.weight * corner.column.weight * sampler.weights[:, level.points]
            output = output + xp.sum(weight[:, :, None] * xp.take(sampler.pixels, corner.pixel), 1)
    output = xp.where(sampler.is_broken, math.nan, output)
    shape = sampler.images, sampler.queries, sampler.heads * sampler.channels
    return Outputs(xp.astype(xp.reshape(output, shape), xp.dtype(x.value)))


def backward(options: BackwardOptions, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    sampler = Sampler(xp, options, x)
    grad_output = xp.reshape(xp.astype(x.grad_output, sampler.dtype), (sampler.rows, sampler.channels))
    grad_output = xp.where(sampler.is_broken, 0, grad_output)[:, None]
    grad_value, grad_locations, grad_weights = (
        xp.full(ABSENT, 0, xp.dtype(array), x.value) for array in (x.value, x.sampling_locations, x.attention_weights)
    )

    def like(array: Array, grad: Array) -> Array:
        return xp.astype(xp.reshape(grad, xp.shape(array)), xp.dtype(array))

    if options.needs_grad_value:
        grad_value = like(x.value, _grad_pixels(sampler, grad_output)[:-1])
    if options.needs_grad_locations or options.needs_grad_weights:
        by_level = [_grad_samples(sampler, level, grad_output) for level in sampler.levels]
        grad_x, grad_y, grad_weight = (xp.concatenate(grads, 1) for grads in zip(*by_level, strict=True))
        if options.needs_grad_locations:
            grad_locations = like(x.sampling_locations, xp.concatenate([grad_x[:, :, None], grad_y[:, :, None]], 2))
        if options.needs_grad_weights:
            grad_weights = like(x.attention_weights, grad_weight)
    return Grads(grad_value, grad_locations, grad_weights)


class Level(NamedTuple):
    """The arrays are int32 scalars."""

    height: Array
    width: Array
    first_pixel: Array
    points: slice


class Neighbour(NamedTuple):
    """On one axis, the pixel before each sample of a level or the one after it. The arrays are `(rows, P)`."""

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
        self.xp, self.options, self.dtype = xp, options, arithmetic_type(xp.dtype(value))
        self.images, pixels, self.heads, self.channels = xp.shape(value)
        self.queries = xp.shape(x.sampling_locations)[1]
        self.rows = self.images * self.queries * self.heads
        self.levels, add_up = read_levels(xp, x.spatial_shapes, pixels, points)

        locations = xp.reshape(xp.astype(x.sampling_locations, self.dtype), (self.rows, sum(points), 2))
        self.xs, self.ys = locations[:, :, 0], locations[:, :, 1]
        self.is_broken = xp.any(xp.isnan(self.xs) | xp.isnan(self.ys), 1)[:, None] | ~add_up
        weights = xp.reshape(xp.astype(x.attention_weights, self.dtype), (self.rows, sum(points)))
        self.weights = xp.where(self.is_broken, 0, weights)

        # A row for each pixel and head, and a last one of zeros that stands for all that is off the map.
        off_map = self.images * pixels * self.heads
        table = xp.reshape(xp.astype(value, self.dtype), (off_map, self.channels))
        self.pixels = xp.concatenate([table, xp.full((1, self.channels), 0, self.dtype, value)], 0)
        self._index_type = "int32" if known(off_map) and off_map <= MAX_COUNT else "int64"
        zeros = xp.full((self.images, self.queries, self.heads), 0, self._index_type, value)
        self._off_map, self._pixel_step = xp.number(off_map, zeros), xp.number(self.heads, zeros)
        image_starts = xp.arange(self.images, zeros)[:, None, None] * xp.number(pixels * self.heads, zeros)
        self._origins = xp.reshape(zeros + image_starts + xp.arange(self.heads, zeros), (self.rows, 1))

    def corners(self, level: Level) -> Iterator[Corner]:
        xp = self.xp
        width, first_pixel = xp.astype(level.width, self._index_type), xp.astype(level.first_pixel, self._index_type)
        columns = self._neighbours(self.xs[:, level.points], level.width)
        for row in self._neighbours(self.ys[:, level.points], level.height):
            for column in columns:
                pixel = self._origins + (first_pixel + row.index * width + column.index) * self._pixel_step
                on_map = row.on_map & column.on_map
                yield Corner(row, column, on_map, xp.where(on_map, pixel, self._off_map))

    def _neighbours(self, location: Array, side: Array) -> list[Neighbour]:
        xp, options = self.xp, self.options
        length = xp.astype(side, self.dtype)
        location = xp.clip(xp.where(self.is_broken, 0, location), -2, 3)  # which is off any map, and finite
        is_whole = ~self.is_broken | (location > length)  # with the shape of `location`
        if options.mode == "discrete":
            index = xp.clip(xp.floor(unfused(xp, location * length) + 0.5), 0, length - 1)
            return [Neighbour(is_whole, xp.astype(index, self._index_type), xp.astype(is_whole, self.dtype), 0)]
        if options.like_grid_sample:
            location = (unfused(xp, 2 * location - 1) + 1) / 2
        coordinate = unfused(xp, location * length) - 0.5
        inside = is_whole & (coordinate >= -1 if options.like_grid_sample else coordinate > -1) & (coordinate < length)
        before = xp.floor(xp.where(inside, coordinate, -2))
        fraction, index = xp.where(inside, coordinate - before, 0), xp.astype(before, self._index_type)
        first = Neighbour(before >= 0, index, 1 - fraction, -1)
        return [first, Neighbour(inside & (before + 1 < length), index + 1, fraction, 1)]


def read_levels(xp: Namespace, shapes: Array, pixels: Any, points: tuple[int, ...]) -> tuple[list[Level], Array]:
    """The levels, and whether they add up to that many pixels. If not, their sizes are not to be used."""
    sides = xp.astype(xp.clip(shapes, 0, MAX_MAP_SIDE + 1), "int32")
    lengths = xp.astype(sides, "float32")
    fits = ~xp.any((sides < 1) | (sides > MAX_MAP_SIDE), 1) & (lengths[:, 0] * lengths[:, 1] <= MAX_PIXELS)
    sides = xp.where(fits[:, None], sides, 1)
    add_up, first_pixel, first_point, levels = ~xp.any(~fits, 0), xp.full((), 0, "int32", sides), 0, []
    for number, count in enumerate(points):
        height, width = sides[number, 0], sides[number, 1]
        levels.append(Level(height, width, first_pixel, slice(first_point, first_point + count)))
        add_up = add_up & (height * width <= xp.number(pixels, sides) - first_pixel)
        first_pixel, first_point = xp.where(add_up, first_pixel + height * width, 0), first_point + count
    return levels, add_up & xp.equal(first_pixel, xp.number(pixels, sides))


def _grad_pixels(sampler: Sampler, grad_output: Array) -> Array:
    xp = sampler.xp
    grad = xp.full(xp.shape(sampler.pixels), 0, sampler.dtype, grad_output)
    for level in sampler.levels:
        for corner in sampler.corners(level):
            weight = corner.row.weight * corner.column.weight * sampler.weights[:, level.points]
            grad = xp.scatter_add(grad, corner.pixel, weight[:, :, None] * grad_output)
    return grad


def _grad_samples(sampler: Sampler, level: Level, grad_output: Array) -> tuple[Array, Array, Array]:
    """The gradients of one level's `x` and `y` locations and of its weights, each as `(rows, P)`."""
    xp, weights = sampler.xp, sampler.weights[:, level.points]
    grad_x = grad_y = grad_weight = 0
    for row, column, on_map, pixel in sampler.corners(level):
        dot = xp.where(on_map, xp.sum(grad_output * xp.take(sampler.pixels, pixel), 2), 0)
        grad_x = grad_x + row.weight * column.dweight * dot
        grad_y = grad_y + row.dweight * column.weight * dot
        grad_weight = grad_weight + row.weight * column.weight * dot
    width, height = xp.astype(level.width, sampler.dtype), xp.astype(level.height, sampler.dtype)
    return grad_x * weights * width, grad_y * weights * height, grad_weight
