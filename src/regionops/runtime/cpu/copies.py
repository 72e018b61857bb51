"""Copies between `(channels, pixels)` matrices of any strides and float types.

A copy between channels-first and channels-last memory is a transposition, which is done in registers, a square at a
time. To *stream* is to write with non-temporal stores, which bypass the caches.
"""

from regionops.runtime.cpu import simd
from regionops.runtime.cpu.jit import helper, inlined
from regionops.runtime.cpu.moves import (
    TRANSPOSE_SIDE,
    WIDE_SIDE,
    move,
    move_transposed,
    move_wide_transposed,
    stream_line,
)
from regionops.runtime.cpu.simd import Pointer, advance, no_unroll

STREAMED_BYTES = 16 << 20
"""Outputs this large are streamed. Two cores fill 240 MB that way in 5.5 ms, and otherwise in 12.5 ms."""

# Transpose this many pixels of some channels before turning to the next channels. Chunks of 64 were a fifth slower.
_CHUNK_PIXELS = 512
# In pixels. The hardware prefetcher does not follow a walk through channels-last maps that reads part of each pixel.
_PREFETCH_DISTANCE = 16
# A chunk to be streamed is first transposed on the stack, within the L1 cache: 16 KB in float32.
_STREAMED_CHUNK_PIXELS = 256
_STAGING_SIZE = WIDE_SIDE * _STREAMED_CHUNK_PIXELS

Pair = tuple[int, int]
"""Strides in elements, or sizes: for the channels and for the pixels."""


@helper
def copy(source: Pointer, source_strides: Pair, target: Pointer, target_strides: Pair, shape: Pair) -> None:
    source_channel, source_pixel = source_strides
    target_channel, target_pixel = target_strides
    channels, pixels = shape
    to_channels_last = source_pixel == 1 and target_channel == 1
    to_channels_first = source_channel == 1 and target_pixel == 1
    done = 0
    if source_channel == 1 and target_channel == 1:
        done = channels - channels % TRANSPOSE_SIDE
        for pixel in range(pixels if done else 0):
            src, dst = advance(source, pixel * source_pixel), advance(target, pixel * target_pixel)
            for channel in range(0, done, TRANSPOSE_SIDE):
                no_unroll()
                simd.prefetch(advance(src, _PREFETCH_DISTANCE * source_pixel + channel))
                move(advance(src, channel), advance(dst, channel), TRANSPOSE_SIDE)
    elif min(channels, pixels) >= TRANSPOSE_SIDE and (to_channels_last or to_channels_first):
        done, side = channels, WIDE_SIDE if min(channels, pixels) >= WIDE_SIDE else TRANSPOSE_SIDE
        for chunk in range(0, pixels, _CHUNK_PIXELS):
            pixel = min(chunk, pixels - side)
            for first in range(0, channels, side):
                channel = min(first, channels - side)
                src = advance(source, channel * source_channel + pixel * source_pixel)
                dst = advance(target, channel * target_channel + pixel * target_pixel)
                _transpose_strip(src, source_strides, dst, target_strides, (side, min(pixels - pixel, _CHUNK_PIXELS)))
    for channel in range(done, channels):
        src, dst = advance(source, channel * source_channel), advance(target, channel * target_channel)
        for pixel in range(pixels):
            no_unroll()
            move(advance(src, pixel * source_pixel), advance(dst, pixel * target_pixel), 1)


@helper
def stream(source: Pointer, lanes: int, target: Pointer, target_strides: Pair, shape: Pair) -> bool:
    """Stream a channels-last source of `lanes` elements a pixel. If the target does not suit that, return False."""
    (channel_stride, pixel_stride), (channels, pixels) = target_strides, shape
    if channel_stride == 1:
        line = simd.line_length(target)
        if simd.rest_of_line(target) or channels % line or pixel_stride % line:
            return False
        for pixel in range(pixels):
            for channel in range(0, channels, line):
                no_unroll()
                stream_line(advance(source, pixel * lanes + channel), advance(target, pixel * pixel_stride + channel))
        return True
    if pixel_stride != 1 or min(channels, pixels) < WIDE_SIDE:
        return False
    staging = simd.on_stack(source, _STAGING_SIZE)
    for chunk in range(0, pixels, _STREAMED_CHUNK_PIXELS):
        pixel = min(chunk, pixels - WIDE_SIDE)
        length = min(pixels - pixel, _STREAMED_CHUNK_PIXELS)
        # If the channels follow each other without a gap, they are one run.
        runs, size = (1, WIDE_SIDE * length) if length == channel_stride else (WIDE_SIDE, length)
        for first in range(0, channels, WIDE_SIDE):
            channel = min(first, channels - WIDE_SIDE)
            src = advance(source, pixel * lanes + channel)
            _transpose_strip(src, (1, lanes), staging, (length, 1), (WIDE_SIDE, length))
            for run in range(runs):
                dst = advance(target, (channel + run) * channel_stride + pixel)
                _stream_run(advance(staging, run * size), dst, size)
    return True


@helper
def _transpose_strip(source: Pointer, source_strides: Pair, target: Pointer, target_strides: Pair, shape: Pair) -> None:
    """Copy one row of squares, of which the last overlaps the one before. One stride of each pair is 1."""
    side, pixels = shape
    source_stride, target_stride = source_strides[0] * source_strides[1], target_strides[0] * target_strides[1]
    for first in range(0, pixels, side):
        no_unroll()
        pixel = min(first, pixels - side)
        src, dst = advance(source, pixel * source_strides[1]), advance(target, pixel * target_strides[1])
        if side == WIDE_SIDE:
            move_wide_transposed(src, source_stride, dst, target_stride)
        else:
            move_transposed(src, source_stride, dst, target_stride)


@inlined
def _stream_run(source: Pointer, target: Pointer, count: int) -> None:
    line = simd.line_length(target)
    head = min(simd.rest_of_line(target), count)
    tail = count - (count - head) % line
    for offset in range(head, tail, line):
        no_unroll()
        stream_line(advance(source, offset), advance(target, offset))
    for start, stop in (0, head), (tail, count):
        for offset in range(start, stop):
            no_unroll()
            move(advance(source, offset), advance(target, offset), 1)
