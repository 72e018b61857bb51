"""Deformable convolution in stock tensor operations.

It loops over the kernel's taps and takes all positions at once, so it never holds more than one tap's samples.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from regionops.frameworks.base import Namespace
from regionops.frameworks.contract import Array
from regionops.ops.deform_conv.shapes import ABSENT, AnyOptions, ConvOptions, GradientOptions, is_absent, result_sides
from regionops.ops.regions.arguments import MAX_COUNT, map_sizes
from regionops.ops.regions.portable import channels_last, in_layout
from regionops.runtime.spec import arithmetic_type


class Corner(NamedTuple):
    """One of the four cells around each sample of a tap. All are `(N, H', W', D)`."""

    on_map: Array
    cell: Array
    """A row of `Sampler.cells`."""
    weight: Array
    by_row: Array
    """The weight's derivative by the sample's row."""
    by_column: Array


class Sampler:
    """The maps, and the places where the taps read them."""

    def __init__(self, xp: Namespace, options: AnyOptions, input: Array, offset: Array, weight: Array, mask: Array):
        self.xp, self.options, self.dtype = xp, options, arithmetic_type(xp.dtype(input))
        self.images, self.channels, self.height, self.width = map_sizes(xp.shape(input), options.layout)
        _, _, kernel_height, self.kernel_width = xp.shape(weight)
        self.taps = kernel_height * self.kernel_width
        self.groups = map_sizes(xp.shape(offset), options.layout)[1] // (2 * self.taps)
        self.positions = self.images, *result_sides(options, self.height, self.width, kernel_height, self.kernel_width)
        self.offsets = self._by_tap(offset, 2)
        self.masks = None if is_absent(mask.shape) else self._by_tap(mask, 1)

        # A row for each cell and offset group, and a last one of zeros that stands for all that is off the map.
        self.off_map = self.images * self.height * self.width * self.groups
        depth = self.channels // self.groups
        cells = xp.reshape(channels_last(xp, input, options.layout, self.dtype), (self.off_map, depth))
        self.cells = xp.concatenate([cells, xp.full((1, depth), 0, self.dtype, input)], 0)
        small = isinstance(self.off_map, int) and self.off_map * depth <= MAX_COUNT
        self.index_type = "int32" if small else "int64"

    def corners(self, tap: Any) -> list[Corner]:
        """If an offset is NaN, all four are off the map and have NaN for a weight."""
        xp = self.xp
        y = self._bases(0, tap // self.kernel_width)[:, None, None] + self.offsets[tap][0]
        x = self._bases(1, tap % self.kernel_width)[:, None] + self.offsets[tap][1]
        inside = (y >= -1) & (x >= -1) if self.options.slope_at_border else (y > -1) & (x > -1)
        inside = inside & (y < xp.number(self.height, y)) & (x < xp.number(self.width, x))
        broken = xp.isnan(y) | xp.isnan(x)
        y, x = xp.where(inside, y, -2), xp.where(inside, x, -2)
        down, across = xp.where(broken, math.nan, y - xp.floor(y)), x - xp.floor(x)
        top, left = xp.astype(xp.floor(y), self.index_type), xp.astype(xp.floor(x), self.index_type)
        image, group = xp.arange(self.images, top)[:, None, None, None], xp.arange(self.groups, top)
        height, width = xp.number(self.height, top), xp.number(self.width, top)

        corners = []
        for row, row_weight, row_slope in (top, 1 - down, -1), (top + 1, down, 1):
            for column, column_weight, column_slope in (left, 1 - across, -1), (left + 1, across, 1):
                on_map = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                cell = ((image * height + row) * width + column) * self.groups + group
                cell = xp.where(on_map, cell, xp.number(self.off_map, cell))
                slopes = row_slope * column_weight, column_slope * row_weight
                corners.append(Corner(on_map, cell, row_weight * column_weight, *slopes))
        return corners

    def modulated(self, tap: Any, factors: Array) -> Array:
        return factors if self.masks is None else factors * self.masks[tap][0]

    def read(self, tap: Any, corners: list[Corner]) -> Array:
        """The tap's samples, as `(N, H', W', D, C / D)`."""
        return sum(
            self.modulated(tap, each.weight)[..., None] * self.xp.take(self.cells, each.cell) for each in corners
        )

    def as_matrices(self, array: Array, groups: int, channels: int) -> Array:
        """From `(N, H', W', channels)`, however the channels are split, to `(g, positions, channels / g)`."""
        shape = math.prod(self.positions), groups, channels // groups
        return self.xp.transpose(self.xp.reshape(array, shape), (1, 0, 2))

    def from_matrices(self, matrices: Array, *channels: int) -> Array:
        return self.xp.reshape(self.xp.transpose(matrices, (1, 0, 2)), (*self.positions, *channels))

    def from_taps(self, array: Array, dtype: str) -> Array:
        """The reverse of `_by_tap`."""
        xp, channels = self.xp, self.groups * self.taps * array.shape[1]
        merged = xp.reshape(xp.transpose(array, (2, 3, 4, 5, 0, 1)), (*self.positions, channels))
        return in_layout(xp, merged, self.options.layout, dtype)

    def _by_tap(self, array: Array, count: int) -> Array:
        """Offsets or masks, of which a sample has `count`, as `(taps, count, N, H', W', D)`."""
        xp, shape = self.xp, (*self.positions, self.groups, self.taps, count)
        split = xp.reshape(channels_last(xp, array, self.options.layout, self.dtype), shape)
        return xp.transpose(split, (4, 5, 0, 1, 2, 3))

    def _bases(self, axis: int, step: Any) -> Array:
        """Where a tap reads without its offset. The limits on sizes keep these whole numbers exact in float32."""
        stride, padding, dilation = self.options[axis:6:2]
        numbers = self.xp.arange(self.positions[1 + axis], self.offsets)
        return numbers * stride + self.xp.number(step * dilation - padding, numbers)


def forward(
    options: ConvOptions, xp: Namespace, input: Array, offset: Array, weight: Array, bias: Array, mask: Array
) -> tuple[Array]:
    sampler = Sampler(xp, options, input, offset, weight, mask)
    filters = _filters_by_tap(sampler, weight)
    _, groups, group_outputs, _ = xp.shape(filters)

    def add_tap(tap: Any, state: tuple[Array]) -> tuple[Array]:
        samples = sampler.as_matrices(sampler.read(tap, sampler.corners(tap)), groups, sampler.channels)
        return (state[0] + xp.matmul(samples, xp.transpose(filters[tap], (0, 2, 1))),)

    zeros = xp.full((groups, math.prod(sampler.positions), group_outputs), 0, sampler.dtype, input)
    (sums,) = xp.repeat(sampler.taps, add_tap, (zeros,))
    result = sampler.from_matrices(sums, groups * group_outputs)
    if not is_absent(bias.shape):
        result = result + xp.astype(bias, sampler.dtype)
    return (in_layout(xp, result, options.layout, xp.dtype(input)),)


def backward(
    options: GradientOptions, xp: Namespace, gradient: Array, input: Array, offset: Array, weight: Array, mask: Array
) -> tuple[Array, ...]:
    sampler = Sampler(xp, options, input, offset, weight, mask)
    filters = _filters_by_tap(sampler, weight)
    _, groups, group_outputs, _ = xp.shape(filters)
    upstream = channels_last(xp, gradient, options.layout, sampler.dtype)
    upstream = sampler.as_matrices(upstream, groups, groups * group_outputs)
    dtype = xp.dtype(input)
    to_input, to_offset, to_weight, to_bias, to_mask = (
        xp.full(ABSENT, 0, xp.dtype(array), input) for array in (input, offset, weight, weight, mask)
    )

    if options.to_input:
        maps = xp.reshape(
            _cell_gradient(sampler, upstream, filters)[:-1],
            (sampler.images, sampler.height, sampler.width, sampler.channels),
        )
        to_input = in_layout(xp, maps, options.layout, dtype)
    if options.to_offset or options.to_mask:
        slopes = _sample_slopes(sampler, upstream, filters)
        if options.to_offset:
            to_offset = sampler.from_taps(slopes[:, :2], xp.dtype(offset))
        if options.to_mask and sampler.masks is not None:
            to_mask = sampler.from_taps(slopes[:, 2:], xp.dtype(mask))
    if options.to_weight:
        by_output = xp.transpose(_filter_gradient(sampler, upstream, filters), (1, 2, 3, 0))
        to_weight = xp.astype(xp.reshape(by_output, xp.shape(weight)), dtype)
    if options.to_bias:
        to_bias = xp.astype(xp.reshape(xp.sum(upstream, 1), (groups * group_outputs,)), dtype)
    return to_input, to_offset, to_weight, to_bias, to_mask


def _filters_by_tap(sampler: Sampler, weight: Array) -> Array:
    """`(taps, g, O / g, C / g)`."""
    xp = sampler.xp
    outputs, group_channels, _, _ = xp.shape(weight)
    groups = sampler.channels // group_channels
    split = xp.reshape(xp.astype(weight, sampler.dtype), (groups, outputs // groups, group_channels, sampler.taps))
    return xp.transpose(split, (3, 0, 1, 2))


def _sample_gradient(sampler: Sampler, upstream: Array, filters: Array) -> Array:
    """The gradient of `Sampler.read`'s result, given one tap's filters."""
    matrices = sampler.xp.matmul(upstream, filters)
    return sampler.from_matrices(matrices, sampler.groups, sampler.channels // sampler.groups)


def _cell_gradient(sampler: Sampler, upstream: Array, filters: Array) -> Array:
    xp = sampler.xp

    def add_tap(tap: Any, state: tuple[Array]) -> tuple[Array]:
        (cells,), shares = state, _sample_gradient(sampler, upstream, filters[tap])
        for corner in sampler.corners(tap):
            cells = xp.scatter_add(cells, corner.cell, sampler.modulated(tap, corner.weight)[..., None] * shares)
        return (cells,)

    return xp.repeat(sampler.taps, add_tap, (xp.full(xp.shape(sampler.cells), 0, sampler.dtype, upstream),))[0]


def _sample_slopes(sampler: Sampler, upstream: Array, filters: Array) -> Array:
    """The gradients of each sample's row, column and mask, as `(taps, 3, N, H', W', D)`."""
    xp = sampler.xp

    def slopes_of(tap: Any) -> Array:
        shares = _sample_gradient(sampler, upstream, filters[tap])
        by_row = by_column = by_mask = 0
        for corner in sampler.corners(tap):
            product = xp.where(corner.on_map, xp.sum(shares * xp.take(sampler.cells, corner.cell), 4), 0)
            by_row, by_column = by_row + corner.by_row * product, by_column + corner.by_column * product
            by_mask = by_mask + corner.weight * product
        slopes = sampler.modulated(tap, by_row), sampler.modulated(tap, by_column), by_mask
        return xp.concatenate([slope[None] for slope in slopes], 0)

    return _stack_taps(sampler, slopes_of, (3, *sampler.positions, sampler.groups))


def _filter_gradient(sampler: Sampler, upstream: Array, filters: Array) -> Array:
    xp = sampler.xp

    def gradient_of(tap: Any) -> Array:
        samples = sampler.as_matrices(sampler.read(tap, sampler.corners(tap)), filters.shape[1], sampler.channels)
        return xp.matmul(xp.transpose(upstream, (0, 2, 1)), samples)

    return _stack_taps(sampler, gradient_of, xp.shape(filters)[1:])


def _stack_taps(sampler: Sampler, function: Callable[[Any], Array], shape: Sequence[Any]) -> Array:
    """`function(tap)` for each tap, in a loop that compilers keep as a loop."""
    xp = sampler.xp
    zeros = xp.full((sampler.taps, *shape), 0, sampler.dtype, sampler.cells)
    places = xp.astype(xp.arange(sampler.taps, zeros), "int32")[:, None]
    return xp.repeat(
        sampler.taps, lambda tap, state: (xp.scatter_add(state[0], places[tap], function(tap)[None]),), (zeros,)
    )[0]
