"""Copies between arrays of any strides and tiles, which have a row for each channel and a column for each position.

Positions are counted through all the images of a wave, so that small maps fill tiles too.
"""

from typing import NamedTuple

from regionops.runtime.cpu.jit import helper, inlined, unspecialised
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH
from regionops.runtime.cpu.simd import Pointer, address, advance


class Span(NamedTuple):
    """The positions of a tile."""

    first: int
    length: int
    columns: int
    """`length`, rounded up to whole panels."""


@inlined
def tile_length(positions: int) -> int:
    """The length that cuts so many positions into the fewest tiles, evenly."""
    tiles = max((positions + PITCH - 1) // PITCH, 1)
    return max((positions + tiles * PANEL - 1) // (tiles * PANEL), 1) * PANEL


@unspecialised
@inlined
def span_of(first: int, stop: int, most: int) -> Span:
    count = min(stop - first, most)
    return Span(first, count, (count + PANEL - 1) // PANEL * PANEL)


@unspecialised
@helper
def load_tile(maps: HostArray, channel: int, channels: int, span: Span, tile: Pointer) -> None:
    """The columns after the last position get zeros."""
    done = 0
    while done < span.length:
        source, steps, count = _run(maps, channel, span.first + done, span.length - done)
        copy_matrix(source, steps, advance(tile, done), (PITCH, 1), (channels, count))
        done += count
    if span.length < span.columns:
        for row in range(channels):
            clear(advance(tile, row * PITCH + span.length), span.columns - span.length)


@unspecialised
@helper
def store_tile(tile: Pointer, maps: HostArray, channel: int, channels: int, span: Span) -> None:
    done = 0
    while done < span.length:
        target, steps, count = _run(maps, channel, span.first + done, span.length - done)
        copy_matrix(advance(tile, done), (PITCH, 1), target, steps, (channels, count))
        done += count


@inlined
def clear(pointer: Pointer, count: int) -> None:
    for offset in range(count):
        pointer[offset] = 0


@unspecialised
@inlined
def place_in(maps: HostArray, image: int, channel: int, row: int, column: int) -> tuple[Pointer, tuple[int, int]]:
    """An element's address, and the steps to the next channel and the next column."""
    strides, size = maps.strides, maps.itemsize
    offset = image * strides[0] + channel * strides[1] + row * strides[2] + column * strides[3]
    return advance(address(maps), offset // size), (strides[1] // size, strides[3] // size)


@inlined
def _run(maps: HostArray, channel: int, position: int, most: int) -> tuple[Pointer, tuple[int, int], int]:
    """A position's place, and how many positions from there on are evenly spaced in memory."""
    _, _, rows, columns = maps.shape
    image, within = divmod(position, rows * columns)
    row, column = divmod(within, columns)
    pointer, steps = place_in(maps, image, channel, row, column)
    even = rows * columns - within if maps.strides[2] == columns * maps.strides[3] else columns - column
    return pointer, steps, min(even, most)
