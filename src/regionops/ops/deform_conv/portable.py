"""Deformable convolution in stock tensor operations.

It loops over the kernel's taps and takes all positions at once, so it never holds more than one tap's samples.
"""

from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.core.sizes import known
from regionops.ops.common.arguments import ABSENT, is_absent
from regionops.ops.common.maps import MAX_COUNT, map_sizes
from regionops.ops.common.portable.pooling import channels_last, in_layout
from regionops.ops.deform_conv.shapes import (
    AnyOptions,
    BackwardInputs,
    BackwardOptions,
    ConvOptions,
    Grads,
    Inputs,
    Outputs,
)
from regionops.runtime.spec import arithmetic_type


def forward(options: ConvOptions, xp: Namespace, x: Inputs[Array]) -> Outputs[Array]:
    sampler = Sampler(xp, options, x)
    weight = _weight_by_tap(sampler, x.weight)
    _, groups, out_per_group, _ = xp.shape(weight)

    def add_tap(tap: Any, state: tuple[Array]) -> tuple[Array]:
        samples = sampler.as_matrices(sampler.interpolate(sampler.corners(tap)), groups, sampler.channels)
        return (state[0] + xp.matmul(samples, xp.transpose(weight[tap], (0, 2, 1))),)

    zeros = xp.full((groups, sampler.positions, out_per_group), 0, sampler.dtype, x.input)
    (sums,) = xp.repeat(sampler.taps, add_tap, (zeros,))
    output = sampler.from_matrices(sums, groups * out_per_group)
    if not is_absent(x.bias.shape):
        output = output + xp.astype(x.bias, sampler.dtype)
    return Outputs(sampler.as_maps(output, groups * out_per_group, xp.dtype(x.input)))


def backward(options: BackwardOptions, xp: Namespace, x: BackwardInputs[Array]) -> Grads[Array]:
    sampler = Sampler(xp, options, x)
    weight = _weight_by_tap(sampler, x.weight)
    _, groups, out_per_group, _ = xp.shape(weight)
    grad_output = channels_last(xp, x.grad_output, options.layout, sampler.dtype)
    grad_output = sampler.as_matrices(grad_output, groups, groups * out_per_group)
    grad_pixels, grad_locations, grad_taps = _backward_by_tap(options, sampler, grad_output, weight)

    dtype = xp.dtype(x.input)
    grad_input, grad_offset, grad_weight, grad_bias, grad_mask = (
        xp.full(ABSENT, 0, xp.dtype(array), x.input) for array in (x.input, x.offset, x.weight, x.weight, x.mask)
    )
    if options.needs_grad_input:
        maps = xp.reshape(grad_pixels[:-1], (sampler.images, sampler.height, sampler.width, sampler.channels))
        grad_input = in_layout(xp, maps, options.layout, dtype)
    if options.needs_grad_offset:
        grad_offset = sampler.from_taps(grad_locations[:, :2], xp.dtype(x.offset))
    if options.needs_grad_weight:
        grad_weight = xp.astype(xp.reshape(xp.transpose(grad_taps, (1, 2, 3, 0)), xp.shape(x.weight)), dtype)
    if options.needs_grad_bias:
        grad_bias = xp.astype(xp.reshape(xp.sum(grad_output, 1), (groups * out_per_group,)), dtype)
    if options.needs_grad_mask and sampler.masks is not None:
        grad_mask = sampler.from_taps(grad_locations[:, 2:], xp.dtype(x.mask))
    return Grads(grad_input, grad_offset, grad_weight, grad_bias, grad_mask)


class Neighbour(NamedTuple):
    """On one axis, the pixel before each sample of a tap or the one after it. The arrays are `(positions, D)`."""

    on_map: Array
    pixel: Array  # this axis's term of an index into `Sampler.pixels`
    weight: Array
    dweight: int  # the weight's derivative by the coordinate


class Corner(NamedTuple):
    row: Neighbour
    column: Neighbour
    pixel: Array
    weight: Array  # (positions, D, 1): the bilinear weight times the mask


class Sampler:
    """The input, and where the taps read it. The positions of all images make one axis."""

    def __init__(self, xp: Namespace, options: AnyOptions, x: Inputs[Array] | BackwardInputs[Array]) -> None:
        input, offset, weight, mask = x.input, x.offset, x.weight, x.mask
        self.xp, self.options, self.dtype = xp, options, arithmetic_type(xp.dtype(input))
        self.images, self.channels, self.height, self.width = map_sizes(xp.shape(input), options.layout)
        _, _, kernel_height, self.kernel_width = xp.shape(weight)
        self.taps = kernel_height * self.kernel_width
        _, offset_channels, self.rows, self.columns = map_sizes(xp.shape(offset), options.layout)
        self.offset_groups = offset_channels // (2 * self.taps)
        self.positions = self.images * self.rows * self.columns
        self.offsets = self._by_tap(offset, 2)
        self.masks = None if is_absent(mask.shape) else self._by_tap(mask, 1)[:, 0]

        # A row for each pixel and offset group, and a last one of zeros that stands for all that is off the map.
        off_map = self.images * self.height * self.width * self.offset_groups
        depth = self.channels // self.offset_groups
        pixels = xp.reshape(channels_last(xp, input, options.layout, self.dtype), (off_map, depth))
        self.pixels = xp.concatenate([pixels, xp.full((1, depth), 0, self.dtype, input)], 0)

        fits_int32 = known(off_map, self.positions) and max(off_map * depth, self.positions) <= MAX_COUNT
        one = xp.full((), 1, "int32" if fits_int32 else "int64", input)
        self.off_map = xp.number(off_map, one)
        image, row, column = self._coordinates(one)
        image_size = xp.number(self.height * self.width * self.offset_groups, one)
        self.origins = image * image_size + xp.arange(self.offset_groups, one)
        # The limits on sizes keep these whole numbers exact in float32.
        self.tops = xp.astype(row * options.stride_height - options.padding_height, self.dtype)
        self.lefts = xp.astype(column * options.stride_width - options.padding_width, self.dtype)

    def corners(self, tap: Any) -> list[Corner]:
        """The four pixels around each sample. If an offset is NaN, they are off the map and weigh NaN."""
        xp, options, offsets = self.xp, self.options, self.offsets[tap]
        y = (self.tops + xp.number(tap // self.kernel_width * options.dilation_height, self.tops)) + offsets[0]
        x = (self.lefts + xp.number(tap % self.kernel_width * options.dilation_width, self.lefts)) + offsets[1]
        rows = self._neighbours(y, self.height, self.width * self.offset_groups)
        columns = self._neighbours(x, self.width, self.offset_groups)
        mask = 1 if self.masks is None else self.masks[tap]
        return [
            Corner(
                row,
                column,
                xp.where(row.on_map & column.on_map, self.origins + row.pixel + column.pixel, self.off_map),
                (row.weight * column.weight * mask)[:, :, None],
            )
            for row in rows
            for column in columns
        ]

    def interpolate(self, corners: list[Corner]) -> Array:
        """The samples, as `(positions, D, C / D)`."""
        xp = self.xp
        samples = corners[0].weight * xp.take(self.pixels, corners[0].pixel)
        for corner in corners[1:]:
            samples = xp.add_product(samples, corner.weight, xp.take(self.pixels, corner.pixel))
        return samples

    def grad_location(self, tap: Any, corners: list[Corner], grad_samples: Array) -> Array:
        """The gradients of the samples' `y`, `x` and mask, as `(3, positions, D)`."""
        xp, mask = self.xp, 1 if self.masks is None else self.masks[tap]
        grad_y = grad_x = grad_mask = 0
        for row, column, pixel, _ in corners:
            dot = xp.where(row.on_map & column.on_map, xp.sum(grad_samples * xp.take(self.pixels, pixel), 2), 0)
            grad_y = grad_y + row.dweight * column.weight * dot
            grad_x = grad_x + row.weight * column.dweight * dot
            grad_mask = grad_mask + row.weight * column.weight * dot
        stacked = xp.concatenate([grad_y * mask, grad_x * mask, grad_mask], 0)
        return xp.reshape(stacked, (3, self.positions, self.offset_groups))

    def as_matrices(self, array: Array, groups: int, channels: int) -> Array:
        """From `(positions, channels)`, however those axes are split, to `(g, positions, channels / g)`."""
        xp, depth = self.xp, channels // groups
        # The spare axis keeps the reshape from being dropped. TFLite's converter fails on a loop that transposes a sum.
        by_group = xp.transpose(xp.reshape(array, (1, self.positions, groups, depth)), (0, 2, 1, 3))
        return xp.reshape(by_group, (groups, self.positions, depth))

    def from_matrices(self, matrices: Array, *channels: int) -> Array:
        return self.xp.reshape(self.xp.transpose(matrices, (1, 0, 2)), (self.positions, *channels))

    def as_maps(self, array: Array, channels: int, dtype: str) -> Array:
        """From `(positions, channels)` to the layout of the call."""
        maps = self.xp.reshape(array, (self.images, self.rows, self.columns, channels))
        return in_layout(self.xp, maps, self.options.layout, dtype)

    def from_taps(self, array: Array, dtype: str) -> Array:
        """The reverse of `_by_tap`."""
        channels = self.offset_groups * self.taps * array.shape[1]
        return self.as_maps(self.xp.transpose(array, (2, 3, 0, 1)), channels, dtype)

    def _coordinates(self, like: Array) -> list[Array]:
        """Each position's image, row and column, as `(positions, 1)`, with no division: TFLite has none for int64."""
        xp, shape = self.xp, (self.images, self.rows, self.columns)
        zeros = xp.full(shape, 0, xp.dtype(like), like)
        images, rows, columns = (xp.arange(size, like) for size in shape)
        axes = images[:, None, None], rows[:, None], columns
        return [xp.reshape(zeros + axis, (self.positions, 1)) for axis in axes]

    def _by_tap(self, array: Array, each: int) -> Array:
        """Offsets or masks, of which a sample has `each`, as `(taps, each, positions, D)`."""
        xp, shape = self.xp, (self.positions, self.offset_groups, self.taps, each)
        return xp.transpose(xp.reshape(channels_last(xp, array, self.options.layout, self.dtype), shape), (2, 3, 0, 1))

    def _neighbours(self, coordinate: Array, length: Any, step: Any) -> tuple[Neighbour, Neighbour]:
        xp, length = self.xp, self.xp.number(length, coordinate)
        inside = (coordinate >= -1 if self.options.slope_at_border else coordinate > -1) & (coordinate < length)
        before = xp.floor(xp.where(inside, coordinate, -2))
        fraction = xp.where(inside | xp.isnan(coordinate), coordinate - before, 0)
        step = xp.number(step, self.origins)
        pixel = xp.astype(before, xp.dtype(self.origins)) * step
        first = Neighbour(before >= 0, pixel, 1 - fraction, -1)
        return first, Neighbour(inside & (before + 1 < length), pixel + step, fraction, 1)


def _weight_by_tap(sampler: Sampler, weight: Array) -> Array:
    """`(taps, g, O / g, C / g)`."""
    xp = sampler.xp
    out_channels, in_per_group, _, _ = xp.shape(weight)
    groups = sampler.channels // in_per_group
    shape = groups, out_channels // groups, in_per_group, sampler.taps
    return xp.transpose(xp.reshape(xp.astype(weight, sampler.dtype), shape), (3, 0, 1, 2))


def _backward_by_tap(
    options: BackwardOptions, sampler: Sampler, grad_output: Array, weight: Array
) -> tuple[Array, ...]:
    """Where needed, the gradients of `Sampler.pixels`, of each tap's `y`, `x` and mask, and of each tap's weight."""
    xp, groups = sampler.xp, weight.shape[1]
    needs_locations = options.needs_grad_offset or options.needs_grad_mask
    taps = xp.arange(sampler.taps, grad_output)[:, None, None, None]
    depth = sampler.channels // sampler.offset_groups

    def add_tap(tap: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        grad_pixels, grad_locations, grad_taps = state
        corners, is_this_tap = sampler.corners(tap), xp.equal(taps, xp.number(tap, taps))
        if options.needs_grad_input or needs_locations:
            grad_samples = xp.matmul(grad_output, weight[tap])
            grad_samples = sampler.from_matrices(grad_samples, sampler.offset_groups, depth)
        if options.needs_grad_input:
            for corner in corners:
                grad_pixels = xp.scatter_add(grad_pixels, corner.pixel, corner.weight * grad_samples)
        if needs_locations:
            grad_locations = xp.where(is_this_tap, sampler.grad_location(tap, corners, grad_samples), grad_locations)
        if options.needs_grad_weight:
            samples = sampler.as_matrices(sampler.interpolate(corners), groups, sampler.channels)
            products = xp.matmul(xp.transpose(grad_output, (0, 2, 1)), samples)
            grad_taps = xp.where(is_this_tap, products, grad_taps)
        return grad_pixels, grad_locations, grad_taps

    shapes = (
        xp.shape(sampler.pixels) if options.needs_grad_input else ABSENT,
        (sampler.taps, 3, sampler.positions, sampler.offset_groups) if needs_locations else ABSENT,
        xp.shape(weight) if options.needs_grad_weight else ABSENT,
    )
    return xp.repeat(sampler.taps, add_tap, tuple(xp.full(shape, 0, sampler.dtype, grad_output) for shape in shapes))
