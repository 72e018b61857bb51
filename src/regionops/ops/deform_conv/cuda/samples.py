"""Where taps read, and what they find there."""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda.batches import run_as_maps
from regionops.ops.deform_conv.cuda.blocks import Blocks, Grouping
from regionops.ops.deform_conv.shapes import AnyOptions
from regionops.runtime.cuda.language import clip, jit
from regionops.runtime.cuda.recipe import Buffer, Constant


class Axis(NamedTuple):
    length: Any
    """Of the input."""
    stride: Any
    padding: Any
    dilation: Any


class Samples(NamedTuple):
    offset: Maps
    mask: Maps
    with_mask: Any
    down: Axis
    across: Axis
    in_float64: Any


def as_samples(options: AnyOptions, input: Buffer, offset: Buffer, mask: Buffer | None) -> Samples:
    down = Axis(input.shape[2], options.stride_height, options.padding_height, options.dilation_height)
    across = Axis(input.shape[3], options.stride_width, options.padding_width, options.dilation_width)
    arrays = run_as_maps(offset), run_as_maps(mask or offset), Constant(mask is not None)
    return Samples(*arrays, down, across, Constant(input.dtype == "float64"))


@jit
def sample_element(maps: Maps, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers into offsets or masks, in a tile of any shape."""
    plane = maps.data + image * maps.image_stride
    return plane + (channel * maps.channel_stride + row * maps.row_stride + column * maps.column_stride)


@jit
def undeformed(grouping: Grouping, samples: Samples, tap: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The cell that a tap would read with no offset."""
    down, across = samples.down, samples.across
    tap_row = tap // grouping.kernel_width
    y = row * down.stride + (tap_row * down.dilation - down.padding)
    return y, column * across.stride + ((tap - tap_row * grouping.kernel_width) * across.dilation - across.padding)


@jit
def locate(
    grouping: Grouping,
    samples: Samples,
    image: tl.tensor,
    offset_group: tl.tensor,
    tap: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    """A sample's `y`, `x` and factor. One that does not exist is off the map."""
    dtype: tl.constexpr = tl.float64 if samples.in_float64 else tl.float32
    number = offset_group * grouping.taps + tap
    place = sample_element(samples.offset, image, 2 * number, row, column)
    y, x = undeformed(grouping, samples, tap, row, column)
    y += tl.load(place, exists, float("-inf")).to(dtype)
    x += tl.load(place + samples.offset.channel_stride, exists, 0).to(dtype)
    if samples.with_mask:
        factor = tl.load(sample_element(samples.mask, image, number, row, column), exists, 0).to(dtype)
    else:
        factor = tl.full(y.shape, 1, dtype)
    return y, x, factor


@jit
def read_corners(
    maps: Maps, image: tl.tensor, channel: tl.tensor, has_channel: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """The four cells around each sample in row-major order, zero off the map, and how far down and across it lies."""
    top, down = _split(y, maps.height)
    left, across = _split(x, maps.width)
    has_top, has_bottom = _inside(top, maps.height), _inside(top + 1, maps.height)
    has_left, has_right = _inside(left, maps.width), _inside(left + 1, maps.width)
    upper = element(maps, image, channel, top, left)
    lower = upper + maps.row_stride
    corners = (
        tl.load(upper, has_top & has_left & has_channel, 0),
        tl.load(upper + maps.column_stride, has_top & has_right & has_channel, 0),
        tl.load(lower, has_bottom & has_left & has_channel, 0),
        tl.load(lower + maps.column_stride, has_bottom & has_right & has_channel, 0),
    )
    return corners, down, across


@jit
def fetch(maps: Maps, image: tl.tensor, channel: tl.tensor, has_channel: tl.tensor, sample: tl.tensor) -> tl.tuple:
    """Start loading located samples' cells. Nothing waits for them until `blend`."""
    y, x, factor = sample
    corners, down, across = read_corners(maps, image, channel, has_channel, y, x)
    return corners[0], corners[1], corners[2], corners[3], factor * (1 - down), factor * down, across


@jit
def blend(blocks: Blocks, fetched: tl.tuple) -> tl.tensor:
    """The samples' values, as a `(positions, taps * lanes)` operand of the maps' type."""
    top_left, top_right, bottom_left, bottom_right, upper, lower, across = fetched
    total = upper * (1 - across) * top_left + upper * across * top_right
    total = total + lower * (1 - across) * bottom_left + lower * across * bottom_right
    return tl.reshape(total.to(top_left.dtype), (blocks.positions, blocks.taps * blocks.lanes))


@jit
def gather(
    blocks: Blocks, maps: Maps, image: tl.tensor, channel: tl.tensor, has_channel: tl.tensor, sample: tl.tensor
) -> tl.tensor:
    """`fetch` and `blend` in one step of a loop."""
    values = tl.zeros((blocks.positions, blocks.taps * blocks.lanes), maps.data.dtype.element_ty)
    # Always true. A branch hides these loads from the pipeliner, whose copies would go round L1.
    if blocks.stages == 1 or image < maps.images:
        values = blend(blocks, fetch(maps, image, channel, has_channel, sample))
    return values


@jit
def _split(position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The cell at or before a position, and the rest. A NaN is off the map, and its rest is NaN."""
    near = clip(position, -2, length)
    cell = tl.floor(near)
    return cell.to(tl.int32), tl.where(position == position, near - cell, position)


@jit
def _inside(cell: tl.tensor, length: tl.tensor) -> tl.tensor:
    return cell.to(tl.uint32) < length.to(tl.uint32)
