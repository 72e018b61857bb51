"""A convolution's sizes, and how its channels and images are cut up."""

import functools
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.arguments import is_absent
from regionops.ops.common.cpu.jobs import accumulator_type, channels_first
from regionops.ops.deform_conv.shapes import AnyOptions, output_sides
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import ceil_divide

BLOCK_CHANNELS = 32
_VECTOR_WIDTHS = (BLOCK_CHANNELS, 8, 4, 1)
_CHUNK_BYTES = 8 << 20  # for the copies of one chunk of images, unless it is a single image


class ConvLayer(NamedTuple):
    height: int
    width: int
    rows: int  # of the output, like `columns`
    columns: int
    stride_height: int
    stride_width: int
    taps: int
    in_per_group: int  # the channels of one weight group
    out_per_group: int
    offset_channels: int  # the input channels of one offset group
    min_coordinate: Any  # the lowest that counts as on the map


class ChannelPartition(NamedTuple):
    """A *vector* is channels that share their offsets and are loaded together. A *block* is one product's vectors.

    A block holds either whole offset groups or a part of one. Weight groups have no bearing on either.
    """

    vectors: HostArray  # each vector's first channel, and lastly the number of channels
    blocks: HostArray  # each block's first vector, and lastly the number of vectors


def as_nchw(layout: str, absent_type: Any, *arrays: HostArray) -> list[HostArray]:
    """An absent array gets no images, and the type that it would most likely have had. That spares a compilation."""
    absent = np.empty((0, 0, 0, 0), absent_type)
    return [absent if is_absent(array.shape) else channels_first(array, layout) for array in arrays]


def describe_layer(options: AnyOptions, input: HostArray, offset: HostArray, weight: HostArray) -> ConvLayer:
    _, channels, height, width = input.shape
    out_channels, in_per_group, kernel_height, kernel_width = weight.shape
    taps, border = kernel_height * kernel_width, accumulator_type(input).type(-1)
    return ConvLayer(
        height,
        width,
        *output_sides(options, height, width, kernel_height, kernel_width),
        options.stride_height,
        options.stride_width,
        taps,
        in_per_group,
        out_channels * in_per_group // channels,
        channels * 2 * taps // offset.shape[1],
        border if options.slope_at_border else np.nextafter(border, -border),
    )


def tap_shifts(options: AnyOptions, weight: HostArray) -> HostArray:
    """`(taps, 2)`: where each tap of the first position reads, if its offset is zero. Its type is that of all sums."""
    taps = np.indices(weight.shape[2:]).reshape(2, -1).T
    dilation, padding = options[4:6], options[2:4]
    return np.ascontiguousarray(taps * dilation - padding, accumulator_type(weight))


@functools.lru_cache(maxsize=256)
def partition_channels(channels: int, offset_channels: int) -> ChannelPartition:
    vectors, blocks = [0], [0]
    for group_stop in range(offset_channels, channels + 1, offset_channels):
        while (channel := vectors[-1]) < group_stop:
            may_start_block = (channel % offset_channels) % BLOCK_CHANNELS == 0
            extended_size = min(channel + BLOCK_CHANNELS, group_stop) - vectors[blocks[-1]]
            if may_start_block and extended_size > BLOCK_CHANNELS:
                blocks.append(len(vectors) - 1)
            vectors.append(channel + next(width for width in _VECTOR_WIDTHS if channel + width <= group_stop))
    return ChannelPartition(np.array(vectors), np.array([*blocks, len(vectors) - 1]))


def batch_chunks(images: int, image_bytes: int) -> list[slice]:
    """The ranges of images that are worked on together. The first is the largest."""
    size = ceil_divide(images, ceil_divide(images, max(_CHUNK_BYTES // image_bytes, 1)))
    return [slice(first, min(first + size, images)) for first in range(0, images, size)]


def threads_for(layer: ConvLayer, input: HostArray, thread_count: int) -> int:
    """Reading a sample counts as moving one element, and so do 16 multiply-adds."""
    samples = len(input) * input.shape[1] * layer.taps * layer.rows * layer.columns
    return threads.useful_count(thread_count, samples * (16 + layer.out_per_group) // 16)


@inlined
def weight_groups(layer: ConvLayer, start: int, stop: int) -> tuple[int, int]:
    """The first weight group that has some of these channels, and the one after the last."""
    return start // layer.in_per_group, (stop - 1) // layer.in_per_group + 1


@inlined
def group_overlap(layer: ConvLayer, group: int, start: int, stop: int) -> tuple[int, int, int]:
    """A weight group's samples among these channels': the first row in their tile and in its filters, and the count."""
    group_start = group * layer.in_per_group
    low, high = max(start, group_start), min(stop, group_start + layer.in_per_group)
    return (low - start) * layer.taps, (low - group_start) * layer.taps, (high - low) * layer.taps
