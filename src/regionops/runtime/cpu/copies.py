"""Copies between matrices of channels and cells, with any steps and float types."""

from regionops.runtime.cpu import simd
from regionops.runtime.cpu.jit import helper, inlined, unspecialised
from regionops.runtime.cpu.moves import (
    TRANSPOSE_SIDE,
    WIDE_SIDE,
    move,
    move_transposed,
    move_wide_transposed,
    stream_line,
)
from regionops.runtime.cpu.simd import Pointer, advance, keep_rolled

STREAMED_BYTES = 16 << 20
"""Results this large are written past the caches. Two cores fill 240 MB that way in 5.5 ms, and otherwise in 12.5."""

# Cells copied for some channels before turning to the next. Runs of 64 were a fifth slower.
_RUN = 512
# In cells. The processor does not foresee a walk through channels-last maps that takes a part of each cell.
_AHEAD = 16
# A streamed run waits on the stack, in the first-level cache: 16 KB in float32.
_STREAMED_RUN = 256
_STAGE = WIDE_SIDE * _STREAMED_RUN

Pair = tuple[int, int]
"""For channels and for cells."""


@unspecialised
@helper
def copy(source: Pointer, source_steps: Pair, target: Pointer, target_steps: Pair, shape: Pair) -> None:
    (source_channel, source_cell), (target_channel, target_cell), (channels, cells) = source_steps, target_steps, shape
    inwards, outwards = source_cell == 1 and target_channel == 1, source_channel == 1 and target_cell == 1
    done = 0
    if source_channel == 1 and target_channel == 1:
        done = channels - channels % TRANSPOSE_SIDE
        for cell in range(cells if done else 0):
            origin, place = advance(source, cell * source_cell), advance(target, cell * target_cell)
            for channel in range(0, done, TRANSPOSE_SIDE):
                keep_rolled()
                simd.prefetch(advance(origin, _AHEAD * source_cell + channel))
                move(advance(origin, channel), advance(place, channel), TRANSPOSE_SIDE)
    elif min(channels, cells) >= TRANSPOSE_SIDE and (inwards or outwards):
        done, side = channels, WIDE_SIDE if min(channels, cells) >= WIDE_SIDE else TRANSPOSE_SIDE
        for run in range(0, cells, _RUN):
            cell = min(run, cells - side)
            for first in range(0, channels, side):
                channel = min(first, channels - side)
                origin = advance(source, channel * source_channel + cell * source_cell)
                place = advance(target, channel * target_channel + cell * target_cell)
                _transpose_strip(origin, source_steps, place, target_steps, (side, min(cells - cell, _RUN)))
    for channel in range(done, channels):
        origin, place = advance(source, channel * source_channel), advance(target, channel * target_channel)
        for cell in range(cells):
            keep_rolled()
            move(advance(origin, cell * source_cell), advance(place, cell * target_cell), 1)


@helper
def stream(source: Pointer, lanes: int, target: Pointer, target_steps: Pair, shape: Pair) -> bool:
    """Copy cells that are `lanes` apart past the caches, if the target has long runs. Returns whether it has."""
    (channel_step, cell_step), (channels, cells) = target_steps, shape
    if channel_step == 1:
        line = simd.line_length(target)
        if simd.rest_of_line(target) or channels % line or cell_step % line:
            return False
        for cell in range(cells):
            for channel in range(0, channels, line):
                keep_rolled()
                stream_line(advance(source, cell * lanes + channel), advance(target, cell * cell_step + channel))
        return True
    if cell_step != 1 or min(channels, cells) < WIDE_SIDE:
        return False
    stage = simd.on_stack(source, _STAGE)
    for run in range(0, cells, _STREAMED_RUN):
        cell = min(run, cells - WIDE_SIDE)
        length = min(cells - cell, _STREAMED_RUN)
        # If the channels follow each other without a gap, they are one piece.
        pieces, size = (1, WIDE_SIDE * length) if length == channel_step else (WIDE_SIDE, length)
        for first in range(0, channels, WIDE_SIDE):
            channel = min(first, channels - WIDE_SIDE)
            origin = advance(source, cell * lanes + channel)
            _transpose_strip(origin, (1, lanes), stage, (length, 1), (WIDE_SIDE, length))
            for piece in range(pieces):
                place = advance(target, (channel + piece) * channel_step + cell)
                _stream_run(advance(stage, piece * size), place, size)
    return True


@unspecialised
@helper
def _transpose_strip(source: Pointer, source_steps: Pair, target: Pointer, target_steps: Pair, shape: Pair) -> None:
    """Copy one row of squares, of which the last overlaps the one before. One step of each pair is 1."""
    side, cells = shape
    source_step, target_step = source_steps[0] * source_steps[1], target_steps[0] * target_steps[1]
    for first in range(0, cells, side):
        keep_rolled()
        cell = min(first, cells - side)
        origin, place = advance(source, cell * source_steps[1]), advance(target, cell * target_steps[1])
        if side == WIDE_SIDE:
            move_wide_transposed(origin, source_step, place, target_step)
        else:
            move_transposed(origin, source_step, place, target_step)


@inlined
def _stream_run(source: Pointer, target: Pointer, count: int) -> None:
    line = simd.line_length(target)
    head = min(simd.rest_of_line(target), count)
    tail = count - (count - head) % line
    for offset in range(head, tail, line):
        keep_rolled()
        stream_line(advance(source, offset), advance(target, offset))
    for start, stop in (0, head), (tail, count):
        for offset in range(start, stop):
            keep_rolled()
            move(advance(source, offset), advance(target, offset), 1)
