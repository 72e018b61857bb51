"""A convolution's sizes, and how its channels and images are cut up."""

import functools
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.deform_conv.shapes import AnyOptions, output_sides
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import ceil_divide

BLOCK_CHANNELS = 32
STRIP_WIDTHS = (BLOCK_CHANNELS, 8, 4, 1)

# What the copies of a wave of images may take, unless it is a single image.
_WAVE_BYTES = 8 << 20


class Layer(NamedTuple):
    height: int
    width: int
    rows: int
    """Of the result, like `columns`."""
    columns: int
    stride_height: int
    stride_width: int
    taps: int
    group_channels: int
    group_outputs: int
    shared_channels: int
    """The channels of an offset group."""
    lowest: Any
    """The lowest position that counts as on the map."""


class Cuts(NamedTuple):
    """A *strip* is one vector of channels that share their offsets. A *block* is the strips of one matrix product.

    A block holds either whole offset groups or a part of one. Weight groups have no bearing on either.
    """

    strips: HostArray
    """Each strip's first channel, and lastly the number of channels."""
    blocks: HostArray
    """Each block's first strip, and lastly the number of strips."""


def arithmetic_of(maps: HostArray) -> Any:
    return np.float64 if maps.dtype == np.float64 else np.float32


def describe(options: AnyOptions, maps: HostArray, offset: HostArray, weight: HostArray) -> Layer:
    _, channels, height, width = maps.shape
    outputs, group_channels, kernel_height, kernel_width = weight.shape
    taps, border = kernel_height * kernel_width, arithmetic_of(maps)(-1)
    return Layer(
        height,
        width,
        *output_sides(options, height, width, kernel_height, kernel_width),
        options.stride_height,
        options.stride_width,
        taps,
        group_channels,
        outputs * group_channels // channels,
        channels * 2 * taps // offset.shape[1],
        border if options.slope_at_border else np.nextafter(border, -border),
    )


def tap_shifts(options: AnyOptions, weight: HostArray) -> HostArray:
    """`(taps, 2)`: where each tap of the first position reads, if its offset is zero."""
    steps = np.indices(weight.shape[2:]).reshape(2, -1).T
    return np.ascontiguousarray(steps * options[4:6] - options[2:4], arithmetic_of(weight))


@functools.lru_cache(maxsize=256)
def cut_channels(channels: int, shared_channels: int) -> Cuts:
    strips, blocks = [0], [0]
    for group_stop in range(shared_channels, channels + 1, shared_channels):
        while (channel := strips[-1]) < group_stop:
            may_start_block = (channel % shared_channels) % BLOCK_CHANNELS == 0
            reach = min(channel + BLOCK_CHANNELS, group_stop) - strips[blocks[-1]]
            if may_start_block and reach > BLOCK_CHANNELS:
                blocks.append(len(strips) - 1)
            strips.append(channel + next(width for width in STRIP_WIDTHS if channel + width <= group_stop))
    return Cuts(np.array(strips), np.array([*blocks, len(strips) - 1]))


def cut_batch(images: int, image_bytes: int) -> list[slice]:
    """The *waves*: runs of images that are worked on together. The first is the largest."""
    size = ceil_divide(images, ceil_divide(images, max(_WAVE_BYTES // image_bytes, 1)))
    return [slice(first, min(first + size, images)) for first in range(0, images, size)]


def threads_for(layer: Layer, maps: HostArray, thread_count: int) -> int:
    """Reading a sample counts as moving one element, and so do 16 multiply-adds."""
    samples = len(maps) * maps.shape[1] * layer.taps * layer.rows * layer.columns
    return threads.worth_using(thread_count, samples * (16 + layer.group_outputs) // 16)


@inlined
def groups_of(layer: Layer, start: int, stop: int) -> tuple[int, int]:
    """The first weight group that has some of these channels, and the one after the last."""
    return start // layer.group_channels, (stop - 1) // layer.group_channels + 1


@inlined
def overlap(layer: Layer, group: int, start: int, stop: int) -> tuple[int, int, int]:
    """What a weight group has of these channels' samples: its first among theirs and among its own, and how many."""
    own = group * layer.group_channels
    low, high = max(start, own), min(stop, own + layer.group_channels)
    return (low - start) * layer.taps, (low - own) * layer.taps, (high - low) * layer.taps
