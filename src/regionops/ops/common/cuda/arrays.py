"""Feature maps and pooled arrays as kernel arguments: tuples that the host builds and a kernel receives whole."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.spec import ITEM_SIZES, ceil_divide

_MAX_VECTOR = 8  # elements in the widest load of the narrowest type
_COPY_BLOCK = 64
_THREADS = tl.constexpr(128)  # in most programs


class Maps(NamedTuple):
    """Any strided `(N, C, H, W)` array. In a pooled array, boxes take the place of images, and bins that of pixels."""

    data: Any
    images: Any
    channels: Any
    height: Any
    width: Any
    image_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any
    channels_last: Any


def channels_first(buffer: Buffer, layout: str) -> Buffer:
    """A view whose axes are `(N, C, H, W)`. Nothing moves in memory."""
    return buffer if layout == "NCHW" else buffer.permute(0, 3, 1, 2)


def is_channels_last(buffer: Buffer) -> bool:
    return buffer.strides[1] == 1 and buffer.strides[3] != 1


def as_maps(buffer: Buffer) -> Maps:
    """A kernel is compiled for which axis is contiguous and how many channels one load can take, but for no size."""
    images, channels, height, width = buffer.shape
    image_stride, channel_stride, row_stride, column_stride = buffer.strides
    image_span = sum(size * stride for size, stride in zip(buffer.shape[1:], buffer.strides[1:], strict=True))
    offset_type = "int32" if image_span < 2**31 else "int64"
    vector = math.gcd(_MAX_VECTOR, image_stride, row_stride, column_stride) if is_channels_last(buffer) else 1
    return Maps(
        buffer,
        images,
        Scalar(channels, "int32", math.gcd(_MAX_VECTOR, channels)),
        height,
        width,
        Scalar(image_stride, "int64", vector),
        Constant(1) if is_channels_last(buffer) else Scalar(channel_stride, offset_type),
        Scalar(row_stride, offset_type, vector),
        Constant(1) if column_stride == 1 else Scalar(column_stride, offset_type, vector),
        Constant(is_channels_last(buffer)),
    )


def as_pooled(buffer: Buffer) -> Maps:
    """`as_maps`, with a contiguous array's strides as constants. Kernels are compiled for an output size anyway."""
    maps = as_maps(buffer)
    _, channels, rows, columns = buffer.shape
    if buffer.strides[1:] != (rows * columns, columns, 1) or channels * rows * columns >= 2**31:
        return maps
    return maps._replace(channel_stride=Constant(rows * columns), row_stride=Constant(columns))


def maybe_channels_last(
    recipe: Recipe, levels: Sequence[Buffer], pooled: Buffer, launch_cost: int = 0, gain: int = 1
) -> list[Buffer]:
    """The feature maps to pool from: the given ones, or channels-last copies if faster loads pay for the copying.

    Copy when there are more bins than pixels: on an H100 a copy costs about as much per pixel as it saves per bin,
    and in a 16-bit type half as much. `launch_cost` comes on top, in elements that could be copied in that time.
    A kernel whose loads are less orderly than those of upright bins saves `gain` times as much.
    """
    num_boxes, channels, bin_rows, bin_columns = pooled.shape
    pixels = sum(maps.shape[0] * maps.shape[2] * maps.shape[3] for maps in levels if _gains_from_copy(maps))
    gain_per_bin = 2 * gain if ITEM_SIZES[pooled.dtype] == 2 else gain
    pays = channels * (num_boxes * bin_rows * bin_columns * gain_per_bin - pixels) > launch_cost
    if any(map(_gains_from_copy, levels)) and recipe.either("channels_last_copy", pays, channels):
        return [_channels_last_copy(recipe, maps) if _gains_from_copy(maps) else maps for maps in levels]
    return list(levels)


def _gains_from_copy(maps: Buffer) -> bool:
    return not is_channels_last(maps) and maps.shape[1] >= _MAX_VECTOR


def _channels_last_copy(recipe: Recipe, maps: Buffer) -> Buffer:
    copy = recipe.allocate(maps.shape, maps.dtype, channels_last=True)
    launch_copy(recipe, as_maps(maps), as_maps(copy))
    return copy


def launch_copy(recipe: Recipe, source: Maps, target: Maps) -> None:
    images, channels, height, width = source.data.shape
    programs = images * ceil_divide(height * width, _COPY_BLOCK) * ceil_divide(channels, _COPY_BLOCK)
    recipe.launch(copy_maps_kernel, programs)(source, target, BLOCK=_COPY_BLOCK)


@jit
def copy_maps_kernel(source: Maps, target: Maps, BLOCK: tl.constexpr) -> None:
    """Copy between two `(N, C, H, W)` arrays. One program copies `BLOCK` pixels by `BLOCK` channels of one image."""
    pdl_wait()
    channel_blocks = tl.cdiv(source.channels, BLOCK)
    pixel_blocks = (source.height * source.width - 1) // BLOCK + 1  # `tl.cdiv` could overflow int32
    program = tl.program_id(0)
    channel = program % channel_blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    pixel = program // channel_blocks % pixel_blocks * BLOCK + tl.arange(0, BLOCK)[:, None]
    image = program // channel_blocks // pixel_blocks
    row, column = pixel // source.width, pixel % source.width
    mask = (row < source.height) & (channel < source.channels)
    values = tl.load(element(source, image, channel, row, column), mask)
    tl.store(element(target, image, channel, row, column), values, mask)


@jit
def element(maps: Maps, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `maps[image, channel, row, column]`, with pixels on the first axis and channels on the last."""
    return element_in(maps, maps.channels_last, image, channel, row, column)


@jit
def element_in(
    maps: tl.tuple, CHANNELS_LAST: tl.constexpr, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """`element` for any strided tuple. `CHANNELS_LAST` is separate: Triton loses a returned tuple's constants."""
    pixel = row * maps.row_stride + column * maps.column_stride
    if CHANNELS_LAST or isinstance(maps.channel_stride, tl.tensor):
        ptrs = maps.data + image * maps.image_stride + channel * maps.channel_stride + pixel
    else:
        # The strides are constants, from `as_pooled`. Triton lays threads out over pixels and then channels, so the
        # high bits of a block's channels are known at compile time. Added last, they cost no register.
        # Any value of `high_bits` gives the same addresses.
        channel_threads: tl.constexpr = (_THREADS + pixel.numel - 1) // pixel.numel
        high_bits: tl.constexpr = (channel.numel - 1) & -channel_threads
        ptrs = maps.data + image * maps.image_stride + (pixel + (channel & ~high_bits) * maps.channel_stride)
        ptrs += (channel & high_bits) * maps.channel_stride
    # Triton lays threads out along the axis it believes most contiguous, then the next, and its versions break ties
    # differently. Claiming pairs along the first axis settles that. No load gets wider, for lack of alignment.
    contiguous: tl.constexpr = ptrs.shape[len(ptrs.shape) - 1] if CHANNELS_LAST else 1
    return tl.max_contiguous(ptrs, [2, contiguous] if len(ptrs.shape) == 2 else [2, 1, contiguous])
