"""Copies between arrays of any strides and tiles, which have a row for each channel and a column for each position.

A tile's rows are `PITCH` elements apart, and are used in *panels* of `PANEL` columns. Positions are counted through all
the images of a chunk, so that small maps fill tiles too.
"""

from typing import NamedTuple

from regionops.runtime.cpu.jit import helper, inlined
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH
from regionops.runtime.cpu.simd import Pointer, address, advance


class TileExtent(NamedTuple):
    first: int  # position
    length: int
    columns: int  # `length`, rounded up to whole panels


@inlined
def tile_length(positions: int) -> int:
    """The length that cuts so many positions into the fewest tiles, evenly."""
    tiles = max((positions + PITCH - 1) // PITCH, 1)
    return max((positions + tiles * PANEL - 1) // (tiles * PANEL), 1) * PANEL


@inlined
def tile_extent(first: int, stop: int, max_length: int) -> TileExtent:
    length = min(stop - first, max_length)
    return TileExtent(first, length, (length + PANEL - 1) // PANEL * PANEL)


@helper
def load_tile(maps: HostArray, channel: int, channels: int, extent: TileExtent, tile: Pointer) -> None:
    """The columns after the last position get zeros."""
    done = 0
    while done < extent.length:
        source, steps, count = _evenly_spaced(maps, channel, extent.first + done, extent.length - done)
        copy_matrix(source, steps, advance(tile, done), (PITCH, 1), (channels, count))
        done += count
    if extent.length < extent.columns:
        for row in range(channels):
            clear(advance(tile, row * PITCH + extent.length), extent.columns - extent.length)


@helper
def store_tile(tile: Pointer, maps: HostArray, channel: int, channels: int, extent: TileExtent) -> None:
    done = 0
    while done < extent.length:
        target, steps, count = _evenly_spaced(maps, channel, extent.first + done, extent.length - done)
        copy_matrix(advance(tile, done), (PITCH, 1), target, steps, (channels, count))
        done += count


@inlined
def clear(pointer: Pointer, count: int) -> None:
    for index in range(count):
        pointer[index] = 0


@inlined
def pointer_to(maps: HostArray, image: int, channel: int, row: int, column: int) -> tuple[Pointer, tuple[int, int]]:
    """An element's address, and the steps to the next channel and the next column."""
    strides, size = maps.strides, maps.itemsize
    byte = image * strides[0] + channel * strides[1] + row * strides[2] + column * strides[3]
    return advance(address(maps), byte // size), (strides[1] // size, strides[3] // size)


@inlined
def _evenly_spaced(maps: HostArray, channel: int, position: int, limit: int) -> tuple[Pointer, tuple[int, int], int]:
    """`pointer_to` a position, and how many positions from there on are evenly spaced in memory."""
    _, _, rows, columns = maps.shape
    image, within = divmod(position, rows * columns)
    row, column = divmod(within, columns)
    pointer, steps = pointer_to(maps, image, channel, row, column)
    count = rows * columns - within if maps.strides[2] == columns * maps.strides[3] else columns - column
    return pointer, steps, min(count, limit)
