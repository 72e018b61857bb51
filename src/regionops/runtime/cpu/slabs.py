"""Copies between arrays of any strides and *slabs*, the only layout that the CPU kernels compute on.

A slab holds a window of one image for one block of channels, as `(rows, columns, lanes)` in the type of the
arithmetic. One cell is then one vector, and the window is small enough to stay in cache while it is used.
"""

from typing import NamedTuple

from regionops.runtime.cpu.jit import helper, inlined
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import TRANSPOSE_SIDE, Pointer, address, advance, move, move_transposed

# Cells copied for eight channels before turning to the next eight: their part of the slab stays in L1.
_RUN = 64


class Window(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


def lanes_for(channels: int, item_size: int) -> int:
    """How many channels a slab holds. Wide vectors share out the cost of the geometry, if there are channels."""
    if channels >= 24:
        return 128 // item_size
    return 8 if channels >= 3 else 1


@inlined
def row_offset(window: Window, row: int, lanes: int) -> int:
    """Where in a slab the map's cell `(row, 0)` would be."""
    return ((row - window.top) * window.columns - window.left) * lanes


@helper
def clear(slab: Pointer, window: Window, lanes: int) -> None:
    for offset in range(window.rows * window.columns * lanes):
        slab[offset] = 0


@helper
def pack(maps: HostArray, image: int, channel: int, window: Window, slab: Pointer, lanes: int) -> None:
    """Fill a slab from `(N, C, H, W)` maps. Lanes beyond the last channel get zeros."""
    channels = min(lanes, maps.shape[1] - channel)
    if channels < lanes:
        clear(slab, window, lanes)
    corner, channel_step, row_step, column_step, rows, columns = _locate(maps, image, channel, window)
    for row in range(rows):
        source, target = advance(corner, row * row_step), advance(slab, row * columns * lanes)
        _copy(source, channel_step, column_step, target, 1, lanes, channels, columns)


@helper
def unpack(slab: Pointer, lanes: int, maps: HostArray, image: int, channel: int, window: Window) -> None:
    """Write a slab to `(N, C, H, W)` maps."""
    channels = min(lanes, maps.shape[1] - channel)
    corner, channel_step, row_step, column_step, rows, columns = _locate(maps, image, channel, window)
    for row in range(rows):
        source, target = advance(slab, row * columns * lanes), advance(corner, row * row_step)
        _copy(source, 1, lanes, target, channel_step, column_step, channels, columns)


@inlined
def _locate(
    maps: HostArray, image: int, channel: int, window: Window
) -> tuple[Pointer, int, int, int, int, int]:
    """The window's first element, its steps and its size. Rows that follow on without a gap count as one."""
    size = maps.itemsize
    channel_step, row_step, column_step = (
        maps.strides[1] // size,
        maps.strides[2] // size,
        maps.strides[3] // size,
    )
    offset = image * (maps.strides[0] // size) + channel * channel_step
    corner = advance(address(maps), offset + window.top * row_step + window.left * column_step)
    if row_step == window.columns * column_step:
        return corner, channel_step, row_step, column_step, 1, window.rows * window.columns
    return corner, channel_step, row_step, column_step, window.rows, window.columns


@inlined
def _copy(
    source: Pointer,
    source_channel_step: int,
    source_cell_step: int,
    target: Pointer,
    target_channel_step: int,
    target_cell_step: int,
    channels: int,
    cells: int,
) -> None:
    vectorised = channels - channels % TRANSPOSE_SIDE
    if source_channel_step == 1 and target_channel_step == 1:
        for cell in range(cells):
            for channel in range(0, vectorised, TRANSPOSE_SIDE):
                origin = advance(source, cell * source_cell_step + channel)
                move(origin, advance(target, cell * target_cell_step + channel), TRANSPOSE_SIDE)
    elif cells >= TRANSPOSE_SIDE and (
        (source_cell_step == 1 and target_channel_step == 1)
        or (source_channel_step == 1 and target_cell_step == 1)
    ):
        source_step = source_channel_step * source_cell_step  # one of the two is 1
        target_step = target_channel_step * target_cell_step
        for run in range(0, cells, _RUN):
            for channel in range(0, vectorised, TRANSPOSE_SIDE):
                for start in range(run, min(run + _RUN, cells), TRANSPOSE_SIDE):
                    cell = min(start, cells - TRANSPOSE_SIDE)  # the last square overlaps the one before
                    origin = advance(source, channel * source_channel_step + cell * source_cell_step)
                    place = advance(target, channel * target_channel_step + cell * target_cell_step)
                    move_transposed(origin, source_step, place, target_step)
    else:
        vectorised = 0
    for channel in range(vectorised, channels):
        for cell in range(cells):
            origin = advance(source, channel * source_channel_step + cell * source_cell_step)
            move(origin, advance(target, channel * target_channel_step + cell * target_cell_step), 1)
