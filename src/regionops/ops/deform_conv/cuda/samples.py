"""Where each tap reads, and the bilinear interpolation there. A sample's *location* is its `(y, x, mask)`."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps
from regionops.ops.deform_conv.cuda.blocks import ConvBlocks, Grouping
from regionops.ops.deform_conv.cuda.chunks import chunk_as_maps, groups_as_maps
from regionops.ops.deform_conv.cuda.packed_input import SpanMaps, span_element
from regionops.ops.deform_conv.shapes import AnyOptions
from regionops.runtime.cuda.language import clip, jit
from regionops.runtime.cuda.recipe import Buffer, Constant


class ConvAxis(NamedTuple):
    length: Any  # of the input
    stride: Any
    padding: Any
    dilation: Any


class Sampling(NamedTuple):
    """All that decides the samples' locations in a chunk of images, for some or all of the offset groups."""

    offset: Maps  # (N, D * taps * 2, H', W'), with y before x
    mask: Maps  # (N, D * taps, H', W'); a placeholder unless `has_mask`
    has_mask: Any
    first_group: Any  # the offset group of their first channels
    y_axis: ConvAxis
    x_axis: ConvAxis
    in_float64: Any


def as_sampling(
    options: AnyOptions, input: Buffer, offset: Buffer, mask: Buffer | None, first_group: int | None = None
) -> Sampling:
    """Without `first_group`, the arrays hold all offset groups."""
    y_axis = ConvAxis(input.shape[2], options.stride_height, options.padding_height, options.dilation_height)
    x_axis = ConvAxis(input.shape[3], options.stride_width, options.padding_width, options.dilation_width)
    has_mask, in_float64 = Constant(mask is not None), Constant(input.dtype == "float64")
    convert, first = (chunk_as_maps, Constant(0)) if first_group is None else (groups_as_maps, first_group)
    return Sampling(convert(offset), convert(mask or offset), has_mask, first, y_axis, x_axis, in_float64)


@jit
def sample_element(maps: Maps, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers into offsets or masks. Unlike `element`, it takes a block of any shape."""
    image_ptr = maps.data + image * maps.image_stride
    return image_ptr + (channel * maps.channel_stride + row * maps.row_stride + column * maps.column_stride)


@jit
def undeformed(grouping: Grouping, sampling: Sampling, tap: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """The pixel that a tap would read with no offset."""
    y_axis, x_axis = sampling.y_axis, sampling.x_axis
    tap_row = tap // grouping.kernel_width
    y = row * y_axis.stride + (tap_row * y_axis.dilation - y_axis.padding)
    x = column * x_axis.stride + ((tap - tap_row * grouping.kernel_width) * x_axis.dilation - x_axis.padding)
    return y, x


@jit
def locate(
    grouping: Grouping,
    sampling: Sampling,
    image: tl.tensor,
    offset_group: tl.tensor,
    tap: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
) -> tl.tuple:
    """The samples' `(y, x, mask)`. One that does not exist is off the map."""
    dtype: tl.constexpr = tl.float64 if sampling.in_float64 else tl.float32
    mask_channel = (offset_group - sampling.first_group) * grouping.taps + tap
    offset_ptr = sample_element(sampling.offset, image, 2 * mask_channel, row, column)
    y, x = undeformed(grouping, sampling, tap, row, column)
    y += tl.load(offset_ptr, exists, float("-inf")).to(dtype)
    x += tl.load(offset_ptr + sampling.offset.channel_stride, exists, 0).to(dtype)
    return y, x, _load_mask(sampling, image, mask_channel, row, column, exists, y)


@jit
def locate_adjacent(
    grouping: Grouping, sampling: Sampling, positions: tl.tuple, first_channel: tl.tensor, TAPS: tl.constexpr
) -> tl.tuple:
    """`locate` for the `(positions, TAPS, 1)` samples of adjacent mask channels, whichever their offset groups.

    In channels-last arrays, a thread loads all of a position's offsets at once.
    """
    image, row, column, exists = positions
    dtype: tl.constexpr = tl.float64 if sampling.in_float64 else tl.float32
    mask_channel = first_channel + tl.arange(0, TAPS)[None, :, None]
    offset_channel = 2 * first_channel + tl.arange(0, 2 * TAPS)[None, :, None]
    offsets = tl.load(sample_element(sampling.offset, image, offset_channel, row, column), exists, float("-inf"))
    offset_y, offset_x = tl.split(tl.reshape(offsets.to(dtype), (row.shape[0], TAPS, 1, 2)))
    y, x = undeformed(grouping, sampling, mask_channel % grouping.taps, row, column)
    return y + offset_y, x + offset_x, _load_mask(sampling, image, mask_channel, row, column, exists, offset_y)


@jit
def _load_mask(
    sampling: Sampling,
    image: tl.tensor,
    channel: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
    like: tl.tensor,
) -> tl.tensor:
    if sampling.has_mask:
        mask = tl.load(sample_element(sampling.mask, image, channel, row, column), exists, 0).to(like.dtype)
    else:
        mask = tl.full(like.shape, 1, like.dtype)
    return mask


@jit
def load_corners(input: SpanMaps, image: tl.tensor, lanes: tl.tuple, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """The four pixels around each sample in row-major order, zero off the map, and the fractions of `y` and `x`."""
    span, channel, has_channel = lanes
    top, frac_y = _floor_and_fraction(y, input.height)
    left, frac_x = _floor_and_fraction(x, input.width)
    has_top, has_bottom = _inside(top, input.height), _inside(top + 1, input.height)
    has_left, has_right = _inside(left, input.width), _inside(left + 1, input.width)
    top_ptr = span_element(input, image, span, channel, top, left)
    bottom_ptr = top_ptr + input.row_stride
    corners = (
        tl.load(top_ptr, has_top & has_left & has_channel, 0),
        tl.load(top_ptr + input.column_stride, has_top & has_right & has_channel, 0),
        tl.load(bottom_ptr, has_bottom & has_left & has_channel, 0),
        tl.load(bottom_ptr + input.column_stride, has_bottom & has_right & has_channel, 0),
    )
    return corners, frac_y, frac_x


@jit
def fetch(input: SpanMaps, image: tl.tensor, lanes: tl.tuple, location: tl.tuple) -> tl.tuple:
    """Start loading the samples' corners. Nothing waits for them until `interpolate`."""
    y, x, mask = location
    corners, frac_y, frac_x = load_corners(input, image, lanes, y, x)
    return corners[0], corners[1], corners[2], corners[3], mask * (1 - frac_y), mask * frac_y, frac_x


@jit
def interpolate(blocks: ConvBlocks, fetched: tl.tuple) -> tl.tensor:
    """The samples, mask included, as a `(positions, taps * lanes)` operand of the input's type."""
    top_left, top_right, bottom_left, bottom_right, top_weight, bottom_weight, frac_x = fetched
    total = top_weight * (1 - frac_x) * top_left + top_weight * frac_x * top_right
    total = total + bottom_weight * (1 - frac_x) * bottom_left + bottom_weight * frac_x * bottom_right
    if blocks.lanes < 8:  # for Blackwell, Triton cannot compile a product of so narrow a block just after a reshape
        samples = tl.reshape(total, (blocks.positions, blocks.taps * blocks.lanes)).to(top_left.dtype)
    else:
        samples = tl.reshape(total.to(top_left.dtype), (blocks.positions, blocks.taps * blocks.lanes))
    return samples


@jit
def gather(blocks: ConvBlocks, input: SpanMaps, image: tl.tensor, lanes: tl.tuple, location: tl.tuple) -> tl.tensor:
    """`fetch` and `interpolate` in one step of a loop."""
    samples = tl.zeros((blocks.positions, blocks.taps * blocks.lanes), input.data.dtype.element_ty)
    # Always true. A branch hides these loads from Triton's pipeliner, whose asynchronous copies would bypass L1.
    if blocks.num_stages == 1 or image < input.images:
        samples = interpolate(blocks, fetch(input, image, lanes, location))
    return samples


@jit
def linear_weight(distance: tl.tensor) -> tl.tensor:
    """The weight of a pixel at this distance from a sample, along one axis."""
    return clip(1 - tl.abs(distance), 0.0, 1.0)


@jit
def _floor_and_fraction(coordinate: tl.tensor, length: tl.tensor) -> tl.tuple:
    """A NaN is off the map, and its fraction is NaN."""
    clipped = clip(coordinate, -2, length)
    pixel = tl.floor(clipped)
    return pixel.to(tl.int32), tl.where(coordinate == coordinate, clipped - pixel, coordinate)


@jit
def _inside(pixel: tl.tensor, length: tl.tensor) -> tl.tensor:
    return pixel.to(tl.uint32) < length.to(tl.uint32)
