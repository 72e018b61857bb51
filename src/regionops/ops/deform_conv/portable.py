"""Deformable convolution in stock tensor operations.

It loops over the kernel's taps and takes all positions at once, so it never holds more than one tap's samples.
"""

from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.arguments import ABSENT, is_absent
from regionops.ops.common.maps import MAX_COUNT, map_sizes
from regionops.ops.common.portable import channels_last, in_layout
from regionops.ops.deform_conv.shapes import AnyOptions, BackwardOptions, ConvOptions, output_sides
from regionops.runtime.spec import arithmetic_type


class Side(NamedTuple):
    """On one axis, the cell before each sample of a tap or the one after it. The arrays are `(positions, D)`."""

    on_map: Array
    cell: Array
    """This axis's part of the number of a row of `Sampler.cells`."""
    weight: Array
    slope: int


class Corner(NamedTuple):
    row: Side
    column: Side
    cell: Array
    factor: Array
    """Weight times mask, as `(positions, D, 1)`."""


class Sampler:
    """The maps, and the places where the taps read them. The positions of all images make one axis."""

    def __init__(self, xp: Namespace, options: AnyOptions, input: Array, offset: Array, weight: Array, mask: Array):
        self.xp, self.options, self.dtype = xp, options, arithmetic_type(xp.dtype(input))
        self.images, self.channels, self.height, self.width = map_sizes(xp.shape(input), options.layout)
        _, _, kernel_height, self.kernel_width = xp.shape(weight)
        self.taps = kernel_height * self.kernel_width
        self.groups = map_sizes(xp.shape(offset), options.layout)[1] // (2 * self.taps)
        self.rows, self.columns = output_sides(options, self.height, self.width, kernel_height, self.kernel_width)
        self.count = self.images * self.rows * self.columns
        self.offsets = self._by_tap(offset, 2)
        self.masks = None if is_absent(mask.shape) else self._by_tap(mask, 1)[:, 0]

        # A row for each cell and offset group, and a last one of zeros that stands for all that is off the map.
        off_map, depth = self.images * self.height * self.width * self.groups, self.channels // self.groups
        cells = xp.reshape(channels_last(xp, input, options.layout, self.dtype), (off_map, depth))
        self.cells = xp.concatenate([cells, xp.full((1, depth), 0, self.dtype, input)], 0)

        small = isinstance(off_map, int) and max(off_map * depth, self.count) <= MAX_COUNT
        one = xp.full((), 1, "int32" if small else "int64", input)
        positions, self.off_map = xp.arange(self.count, one)[:, None], xp.number(off_map, one)
        lines, rows = positions // xp.number(self.columns, one), xp.number(self.rows, one)
        image_size = xp.number(self.height * self.width * self.groups, one)
        self.origins = lines // rows * image_size + xp.arange(self.groups, one)
        # The limits on sizes keep these whole numbers exact in float32.
        self.tops = xp.astype(lines % rows * options.stride_height - options.padding_height, self.dtype)
        lefts = positions % xp.number(self.columns, one) * options.stride_width - options.padding_width
        self.lefts = xp.astype(lefts, self.dtype)

    def corners(self, tap: Any) -> list[Corner]:
        """The four cells around each sample. If an offset is NaN, they are off the map and weigh NaN."""
        xp, options, offsets = self.xp, self.options, self.offsets[tap]
        y = (self.tops + xp.number(tap // self.kernel_width * options.dilation_height, self.tops)) + offsets[0]
        x = (self.lefts + xp.number(tap % self.kernel_width * options.dilation_width, self.lefts)) + offsets[1]
        rows, columns = self._sides(y, self.height, self.width * self.groups), self._sides(x, self.width, self.groups)
        mask = 1 if self.masks is None else self.masks[tap]
        return [
            Corner(
                row,
                column,
                xp.where(row.on_map & column.on_map, self.origins + row.cell + column.cell, self.off_map),
                (row.weight * column.weight * mask)[:, :, None],
            )
            for row in rows
            for column in columns
        ]

    def read(self, corners: list[Corner]) -> Array:
        """The samples, as `(positions, D, C / D)`."""
        xp = self.xp
        samples = corners[0].factor * xp.take(self.cells, corners[0].cell)
        for corner in corners[1:]:
            samples = xp.add_product(samples, corner.factor, xp.take(self.cells, corner.cell))
        return samples

    def slopes(self, tap: Any, corners: list[Corner], shares: Array) -> Array:
        """From the gradient of the samples, those of their rows, columns and masks, as `(3, positions, D)`."""
        xp, mask = self.xp, 1 if self.masks is None else self.masks[tap]
        by_row = by_column = by_mask = 0
        for row, column, cell, _ in corners:
            product = xp.where(row.on_map & column.on_map, xp.sum(shares * xp.take(self.cells, cell), 2), 0)
            by_row = by_row + row.slope * column.weight * product
            by_column = by_column + row.weight * column.slope * product
            by_mask = by_mask + row.weight * column.weight * product
        stacked = xp.concatenate([by_row * mask, by_column * mask, by_mask], 0)
        return xp.reshape(stacked, (3, self.count, self.groups))

    def as_matrices(self, array: Array, groups: int, channels: int) -> Array:
        """From `(positions, channels)`, however those axes are split, to `(g, positions, channels / g)`."""
        return self.xp.transpose(self.xp.reshape(array, (self.count, groups, channels // groups)), (1, 0, 2))

    def from_matrices(self, matrices: Array, *channels: int) -> Array:
        return self.xp.reshape(self.xp.transpose(matrices, (1, 0, 2)), (self.count, *channels))

    def as_maps(self, array: Array, channels: int, dtype: str) -> Array:
        """From `(positions, channels)` to the layout of the call."""
        maps = self.xp.reshape(array, (self.images, self.rows, self.columns, channels))
        return in_layout(self.xp, maps, self.options.layout, dtype)

    def from_taps(self, array: Array, dtype: str) -> Array:
        """The reverse of `_by_tap`."""
        return self.as_maps(self.xp.transpose(array, (2, 3, 0, 1)), self.groups * self.taps * array.shape[1], dtype)

    def _by_tap(self, array: Array, each: int) -> Array:
        """Offsets or masks, of which a sample has `each`, as `(taps, each, positions, D)`."""
        xp, shape = self.xp, (self.count, self.groups, self.taps, each)
        return xp.transpose(xp.reshape(channels_last(xp, array, self.options.layout, self.dtype), shape), (2, 3, 0, 1))

    def _sides(self, position: Array, length: Any, step: Any) -> tuple[Side, Side]:
        xp, length = self.xp, self.xp.number(length, position)
        inside = (position >= -1 if self.options.slope_at_border else position > -1) & (position < length)
        before = xp.floor(xp.where(inside, position, -2))
        fraction = xp.where(inside | xp.isnan(position), position - before, 0)
        step = xp.number(step, self.origins)
        cell = xp.astype(before, xp.dtype(self.origins)) * step
        return Side(before >= 0, cell, 1 - fraction, -1), Side(inside & (before + 1 < length), cell + step, fraction, 1)


def forward(
    options: ConvOptions, xp: Namespace, input: Array, offset: Array, weight: Array, bias: Array, mask: Array
) -> tuple[Array]:
    sampler = Sampler(xp, options, input, offset, weight, mask)
    filters = _filters_by_tap(sampler, weight)
    _, groups, group_outputs, _ = xp.shape(filters)

    def add_tap(tap: Any, state: tuple[Array]) -> tuple[Array]:
        samples = sampler.as_matrices(sampler.read(sampler.corners(tap)), groups, sampler.channels)
        return (state[0] + xp.matmul(samples, xp.transpose(filters[tap], (0, 2, 1))),)

    zeros = xp.full((groups, sampler.count, group_outputs), 0, sampler.dtype, input)
    (sums,) = xp.repeat(sampler.taps, add_tap, (zeros,))
    result = sampler.from_matrices(sums, groups * group_outputs)
    if not is_absent(bias.shape):
        result = result + xp.astype(bias, sampler.dtype)
    return (sampler.as_maps(result, groups * group_outputs, xp.dtype(input)),)


def backward(
    options: BackwardOptions, xp: Namespace, gradient: Array, input: Array, offset: Array, weight: Array, mask: Array
) -> tuple[Array, ...]:
    sampler = Sampler(xp, options, input, offset, weight, mask)
    filters = _filters_by_tap(sampler, weight)
    _, groups, group_outputs, _ = xp.shape(filters)
    upstream = channels_last(xp, gradient, options.layout, sampler.dtype)
    upstream = sampler.as_matrices(upstream, groups, groups * group_outputs)
    to_cells, slopes, to_filters = _sum_over_taps(options, sampler, upstream, filters)

    dtype = xp.dtype(input)
    to_input, to_offset, to_weight, to_bias, to_mask = (
        xp.full(ABSENT, 0, xp.dtype(array), input) for array in (input, offset, weight, weight, mask)
    )
    if options.needs_grad_input:
        maps = xp.reshape(to_cells[:-1], (sampler.images, sampler.height, sampler.width, sampler.channels))
        to_input = in_layout(xp, maps, options.layout, dtype)
    if options.needs_grad_offset:
        to_offset = sampler.from_taps(slopes[:, :2], xp.dtype(offset))
    if options.needs_grad_weight:
        to_weight = xp.astype(xp.reshape(xp.transpose(to_filters, (1, 2, 3, 0)), xp.shape(weight)), dtype)
    if options.needs_grad_bias:
        to_bias = xp.astype(xp.reshape(xp.sum(upstream, 1), (groups * group_outputs,)), dtype)
    if options.needs_grad_mask and sampler.masks is not None:
        to_mask = sampler.from_taps(slopes[:, 2:], xp.dtype(mask))
    return to_input, to_offset, to_weight, to_bias, to_mask


def _filters_by_tap(sampler: Sampler, weight: Array) -> Array:
    """`(taps, g, O / g, C / g)`."""
    xp = sampler.xp
    outputs, group_channels, _, _ = xp.shape(weight)
    groups = sampler.channels // group_channels
    split = xp.reshape(xp.astype(weight, sampler.dtype), (groups, outputs // groups, group_channels, sampler.taps))
    return xp.transpose(split, (3, 0, 1, 2))


def _sum_over_taps(options: BackwardOptions, sampler: Sampler, upstream: Array, filters: Array) -> tuple[Array, ...]:
    """The gradients of the cells, of the samples' rows, columns and masks, and of the filters, where wanted."""
    xp, groups = sampler.xp, filters.shape[1]
    wants_slopes = options.needs_grad_offset or options.needs_grad_mask
    taps = xp.arange(sampler.taps, upstream)[:, None, None, None]

    def add_tap(tap: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        to_cells, slopes, to_filters = state
        corners, is_this_tap = sampler.corners(tap), xp.equal(taps, xp.number(tap, taps))
        if options.needs_grad_input or wants_slopes:
            shares = xp.matmul(upstream, filters[tap])
            shares = sampler.from_matrices(shares, sampler.groups, sampler.channels // sampler.groups)
        if options.needs_grad_input:
            for corner in corners:
                to_cells = xp.scatter_add(to_cells, corner.cell, corner.factor * shares)
        if wants_slopes:
            slopes = xp.where(is_this_tap, sampler.slopes(tap, corners, shares), slopes)
        if options.needs_grad_weight:
            samples = sampler.as_matrices(sampler.read(corners), groups, sampler.channels)
            products = xp.matmul(xp.transpose(upstream, (0, 2, 1)), samples)
            to_filters = xp.where(is_this_tap, products, to_filters)
        return to_cells, slopes, to_filters

    shapes = (
        xp.shape(sampler.cells) if options.needs_grad_input else ABSENT,
        (sampler.taps, 3, sampler.count, sampler.groups) if wants_slopes else ABSENT,
        xp.shape(filters) if options.needs_grad_weight else ABSENT,
    )
    return xp.repeat(sampler.taps, add_tap, tuple(xp.full(shape, 0, sampler.dtype, upstream) for shape in shapes))
