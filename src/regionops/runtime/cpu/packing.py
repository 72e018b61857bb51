"""Copies between arrays of any strides and *slabs*, the layout that most CPU kernels compute on.

A slab holds a window of one image for one block of channels, as `(rows, columns, lanes)` in the type of the
arithmetic. One cell is then one vector, and the window is small enough to stay in cache while it is used.
"""

from typing import NamedTuple

from regionops.runtime.cpu import copies, simd
from regionops.runtime.cpu.copies import Pair
from regionops.runtime.cpu.jit import helper, inlined, unspecialised
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, steps_of


class Window(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


class PackedBuffer(NamedTuple):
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

    On an AVX2 core, eight registers' worth make a pass over single bins a third faster than four do.
    """
    if channels >= 32:
        return 256 // item_size
    return 8 if channels >= 3 else 1


@inlined
def row_of(slab: PackedBuffer, row: int) -> Pointer:
    """Where the map's cell `(row, 0)` would be."""
    return advance(slab.data, row_offset(slab, row))


@inlined
def row_offset(slab: PackedBuffer, row: int) -> int:
    line = (row - slab.window.top) & (slab.capacity - 1)
    return (line * slab.window.columns - slab.window.left) * slab.lanes


@unspecialised
@helper
def load_rows(maps: HostArray, slab: PackedBuffer, loaded: int, top: int, bottom: int) -> int:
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
def flush_rows(slab: PackedBuffer, maps: HostArray, row: int, stop: int) -> None:
    """Write finished rows to the maps, and zero their places for the rows that take them next."""
    while row < stop:
        place, window = _run_of_rows(slab, row, stop)
        unpack(place, slab.lanes, maps, slab.image, slab.channel, window)
        clear(place, window, slab.lanes)
        row += window.rows


@inlined
def _run_of_rows(slab: PackedBuffer, row: int, stop: int) -> tuple[Pointer, Window]:
    """The rows from `row` on that follow each other in the slab."""
    top, left, _, columns = slab.window
    rows = min(stop - row, slab.capacity - ((row - top) & (slab.capacity - 1)))
    return advance(row_of(slab, row), left * slab.lanes), Window(row, left, rows, columns)


@inlined
def prefetch_part(tiles: HostArray, box: int, channel: int, part: int, lanes: int) -> None:
    """Start loading one bin's worth of a box's block of channels.

    The processor does not foresee the jump from box to box. One call a bin hides that wait behind the arithmetic.
    """
    box_step, channel_step, _, bin_step = steps_of(tiles)
    step = bin_step if channel_step == 1 else lanes
    start = advance(address(tiles), box * box_step + channel * channel_step + part * step)
    for offset in range(0, lanes, simd.line_length(start)):
        simd.prefetch(advance(start, offset))


@unspecialised
@helper
def clear(slab: Pointer, window: Window, lanes: int) -> None:
    for offset in range(window.rows * window.columns * lanes):
        slab[offset] = 0


@unspecialised
@helper
def pack(maps: HostArray, image: int, channel: int, window: Window, slab: Pointer, lanes: int) -> None:
    """Fill a slab from `(N, C, H, W)` maps. Lanes beyond the last channel get zeros."""
    channels = min(lanes, maps.shape[1] - channel)
    if channels < lanes:
        clear(slab, window, lanes)
    corner, channel_step, row_step, column_step, rows, columns = _locate(maps, image, channel, window)
    for row in range(rows):
        source, target = advance(corner, row * row_step), advance(slab, row * columns * lanes)
        copies.copy(source, (channel_step, column_step), target, (1, lanes), (channels, columns))


@unspecialised
@helper
def unpack(slab: Pointer, lanes: int, maps: HostArray, image: int, channel: int, window: Window) -> None:
    """Write a slab to `(N, C, H, W)` maps."""
    channels = min(lanes, maps.shape[1] - channel)
    corner, channel_step, row_step, column_step, rows, columns = _locate(maps, image, channel, window)
    steps, shape = (channel_step, column_step), (channels, columns)
    for row in range(rows):
        source, target = advance(slab, row * columns * lanes), advance(corner, row * row_step)
        if not (is_streamed(maps) and copies.stream(source, lanes, target, steps, shape)):
            copies.copy(source, (1, lanes), target, steps, shape)


@inlined
def is_streamed(result: HostArray) -> bool:
    return result.size * result.itemsize >= copies.STREAMED_BYTES


@unspecialised
@helper
def copy_matrix(source: Pointer, source_steps: Pair, target: Pointer, target_steps: Pair, shape: Pair) -> None:
    """Copy between two matrices of any steps and float types."""
    if source_steps[1] == 1 and target_steps[1] == 1:
        source_steps, target_steps, shape = source_steps[::-1], target_steps[::-1], shape[::-1]
    copies.copy(source, source_steps, target, target_steps, shape)


@inlined
def _locate(maps: HostArray, image: int, channel: int, window: Window) -> tuple[Pointer, int, int, int, int, int]:
    """The window's first element, its steps and its size. Rows that follow on without a gap count as one."""
    image_step, channel_step, row_step, column_step = steps_of(maps)
    offset = image * image_step + channel * channel_step
    corner = advance(address(maps), offset + window.top * row_step + window.left * column_step)
    if row_step == window.columns * column_step:
        return corner, channel_step, row_step, column_step, 1, window.rows * window.columns
    return corner, channel_step, row_step, column_step, window.rows, window.columns
