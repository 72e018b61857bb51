"""Copies between arrays of any strides and *slabs*, the only layout that the CPU kernels compute on.

A slab holds a window of one image for one block of channels, as `(rows, columns, lanes)` in the type of the
arithmetic. One cell is then one vector, and the window is small enough to stay in cache while it is used.
"""

from typing import NamedTuple

from regionops.runtime.cpu.jit import helper, inlined, unspecialised
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.simd import TRANSPOSE_SIDE, Pointer, address, advance, move, move_transposed, prefetch

# Cells copied for eight channels before turning to the next eight. Runs of 64 were a fifth slower.
_RUN = 512

Pair = tuple[int, int]


class Window(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


class Slab(NamedTuple):
    """A window of one image and one block of channels, or as many of its rows as fit."""

    data: Pointer
    lanes: int
    image: int
    channel: int
    window: Window
    capacity: int
    """Rows held at a time, a power of two. A later row takes the place of the one that many before it."""


def lanes_for(channels: int, item_size: int) -> int:
    """How many channels a slab holds. Wide vectors share out the cost of the geometry, if there are channels.

    On an AVX2 core, eight registers' worth make the forward pass a third faster than four do.
    """
    if channels >= 32:
        return 256 // item_size
    return 8 if channels >= 3 else 1


@inlined
def row_of(slab: Slab, row: int) -> Pointer:
    """Where the map's cell `(row, 0)` would be."""
    line = (row - slab.window.top) & (slab.capacity - 1)
    return advance(slab.data, (line * slab.window.columns - slab.window.left) * slab.lanes)


@unspecialised
@helper
def load_rows(maps: HostArray, slab: Slab, loaded: int, top: int, bottom: int) -> int:
    """Make a slab hold rows `top` to `bottom`. `top` may never fall. Returns the new `loaded`, which starts at 0."""
    if bottom <= loaded:
        return loaded
    row, stop = max(loaded, top), min(top + slab.capacity, slab.window.top + slab.window.rows)
    while row < stop:
        place, window = _run_of_rows(slab, row, stop)
        pack(maps, slab.image, slab.channel, window, place, slab.lanes)
        row += window.rows
    return stop


@helper
def flush_rows(slab: Slab, maps: HostArray, row: int, stop: int) -> None:
    """Write finished rows to the maps, and zero their places for the rows that take them next."""
    while row < stop:
        place, window = _run_of_rows(slab, row, stop)
        unpack(place, slab.lanes, maps, slab.image, slab.channel, window)
        clear(place, window, slab.lanes)
        row += window.rows


@inlined
def _run_of_rows(slab: Slab, row: int, stop: int) -> tuple[Pointer, Window]:
    """The rows from `row` on that follow each other in the slab."""
    top, left, _, columns = slab.window
    rows = min(stop - row, slab.capacity - ((row - top) & (slab.capacity - 1)))
    return advance(row_of(slab, row), left * slab.lanes), Window(row, left, rows, columns)


@inlined
def prefetch_part(tiles: HostArray, box: int, channel: int, part: int, lanes: int) -> None:
    """Start loading one bin's worth of a box's block of channels.

    The processor does not foresee the jump from box to box. One call a bin hides that wait behind the arithmetic.
    """
    size = tiles.itemsize
    step = tiles.strides[3] if tiles.strides[1] == size else lanes * size
    start = advance(address(tiles), (box * tiles.strides[0] + channel * tiles.strides[1] + part * step) // size)
    for offset in range(0, lanes, CACHE_LINE // size):
        prefetch(advance(start, offset))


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


@unspecialised
@helper
def copy_matrix(source: Pointer, source_steps: Pair, target: Pointer, target_steps: Pair, shape: Pair) -> None:
    """Copy between two matrices of any steps and float types."""
    first, second = (1, 0) if source_steps[1] == 1 and target_steps[1] == 1 else (0, 1)
    _copy(
        source,
        source_steps[first],
        source_steps[second],
        target,
        target_steps[first],
        target_steps[second],
        shape[first],
        shape[second],
    )


@inlined
def _locate(maps: HostArray, image: int, channel: int, window: Window) -> tuple[Pointer, int, int, int, int, int]:
    """The window's first element, its steps and its size. Rows that follow on without a gap count as one."""
    size = maps.itemsize
    channel_step, row_step, column_step = (maps.strides[1] // size, maps.strides[2] // size, maps.strides[3] // size)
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
        (source_cell_step == 1 and target_channel_step == 1) or (source_channel_step == 1 and target_cell_step == 1)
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
