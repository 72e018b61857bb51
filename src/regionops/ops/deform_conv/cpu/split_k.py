"""Sharing out the backward pass so that no sum depends on the number of threads.

The arrays alone cut a wave's positions into *pieces*. Each adds to sums of its own, which are added up in order
afterwards. For the maps' gradient, a piece has only those rows of the planes that its offsets can reach.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.deform_conv.cpu.layer import BLOCK_CHANNELS, Cuts, Layer
from regionops.ops.deform_conv.cpu.planes import BAND_ROWS, TOP_ROWS, first_row
from regionops.ops.deform_conv.cpu.tiles import clear, load_tile, place_in, span_of
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.casts import dense_as
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide

# Pieces are cut until there are this many jobs, or until they would be shorter than this many positions.
_JOBS = 32
_SHORTEST_PIECE = 2 * PITCH
# Their planes together may take this much, or this many times what a single piece's would.
_PLANE_BYTES = 64 << 20
_MOST_COPIES = 4


class Pieces(NamedTuple):
    edges: HostArray
    """Each piece's first position, and lastly the number of positions."""
    rows: HostArray
    """`(pieces, 2)`: the first row of a piece's planes, and the one after the last. It drops the first two."""
    starts: HostArray
    """The cells of one plane of each earlier piece, added up."""
    planes: HostArray


def count_pieces(positions: int, cuts: Cuts) -> int:
    return max(min(ceil_divide(_JOBS, len(cuts.blocks) - 1), positions // _SHORTEST_PIECE), 1)


def cut_pieces(
    layer: Layer, shifts: HostArray, offset: HostArray, count: int, channels: int, thread_count: int
) -> Pieces:
    """Up to `count` of them, with planes for so many channels, which are not yet cleared."""
    edges = np.arange(count + 1) * (len(offset) * layer.rows * layer.columns) // count
    rows, vertical = np.zeros((count, 2), np.int64), offset[:, ::2]

    def worker(turns: threads.Turns) -> None:
        tile = aligned_empty((PITCH,), shifts.dtype)
        for first, last in turns:
            _find_rows(first, last, layer, shifts, vertical, edges, tile, rows)

    if channels:
        threads.parallel_for(worker, count, threads.worth_using(thread_count, vertical.size))
    # Offsets that reach far would give every piece a copy of the whole wave. Fewer pieces bound that, and the choice
    # depends on the arrays alone.
    row_bytes = channels * (layer.width + 1) * shifts.itemsize
    while np.diff(rows).sum() * row_bytes > max(_PLANE_BYTES, _MOST_COPIES * np.ptp(rows) * row_bytes):
        pairs = np.arange(0, len(rows), 2)
        edges = np.append(edges[pairs], edges[-1])
        rows = np.stack([np.minimum.reduceat(rows[:, 0], pairs), np.maximum.reduceat(rows[:, 1], pairs)], 1)
    cells = ((rows[:, 1] - rows[:, 0]) * (layer.width + 1) + PANEL - 1) // PANEL * PANEL
    starts = np.concatenate([[0], cells.cumsum()])
    return Pieces(edges, rows, starts, aligned_empty((channels * int(starts[-1]),), shifts.dtype))


def reduce_partials(terms: HostArray, result: HostArray, thread_count: int) -> None:
    """Write the sum of arrays of the result's size, which lie one after the other in `terms` and are overwritten."""
    if not result.size:
        return
    axis = int(np.argmax(result.shape[:2]))

    def worker(turns: threads.Turns) -> None:
        for first, last in turns:
            part = (slice(None),) * axis + (slice(first, last),)
            total, *others = (term[part] for term in terms.reshape(-1, *result.shape))
            with np.errstate(all="ignore"):
                for term in others:
                    total += term
            result[part] = dense_as(total, result.dtype)

    # NumPy's calls are short and each takes the GIL, so a thread needs more work than usual to pay.
    threads.parallel_for(worker, result.shape[axis], threads.worth_using(thread_count, terms.size // 8))


def add_up_planes(pieces: Pieces, cuts: Cuts, maps: HostArray, thread_count: int) -> None:
    def worker(turns: threads.Turns) -> None:
        line = aligned_empty((maps.shape[3] * BLOCK_CHANNELS,), pieces.planes.dtype)
        for first, last in turns:
            _add_up_rows(first, last, pieces, cuts.strips, line, maps)

    bands = ceil_divide(len(maps) * maps.shape[2], BAND_ROWS)
    threads.parallel_for(worker, bands * (len(cuts.strips) - 1), threads.worth_using(thread_count, 2 * maps.size))


@inlined
def planes_of(pieces: Pieces, piece: int, channels: int) -> tuple[Pointer, int]:
    """Where a piece's planes start, and the cells in each."""
    start, stop = pieces.starts[piece], pieces.starts[piece + 1]
    return advance(address(pieces.planes), channels * start), stop - start


@kernel
def _find_rows(
    first: int,
    last: int,
    layer: Layer,
    shifts: HostArray,
    vertical: HostArray,
    edges: HostArray,
    tile: HostArray,
    rows: HostArray,
) -> None:
    values = address(tile)
    for piece in range(first, last):
        begin, end = edges[piece], edges[piece + 1]
        lowest = highest = simd.zeros(values, PANEL)
        for position in range(begin, end, PITCH):
            span = span_of(position, end, PITCH)
            for channel in range(vertical.shape[1]):
                load_tile(vertical, channel, 1, span, values)
                for column in range(0, span.columns, PANEL):
                    vector = simd.load(values, column, lowest)
                    lowest = simd.where_greater(lowest, vector, vector, lowest)
                    highest = simd.where_greater(vector, highest, vector, highest)
        simd.store(values, 0, lowest)
        simd.store(values, PANEL, highest)
        up = down = 0.0
        for lane in range(PANEL):
            up, down = min(up, values[lane]), max(down, values[PANEL + lane])
        rows[piece, 0] = max(_row_read(layer, begin, shifts[0, 0] + np.floor(up)) - TOP_ROWS, 0)
        # A sample has a second row, and in the last column its last cell begins a third.
        rows[piece, 1] = _row_read(layer, max(end - 1, begin), shifts[-1, 0] + np.ceil(down)) + 3


@helper
def _row_read(layer: Layer, position: int, shift: float) -> int:
    """The row of the planes that is `shift` below a position's own, or the nearest one where a sample can start."""
    image, row = divmod(position // layer.columns, layer.rows)
    return first_row(image, layer.height) + int(min(max(row * layer.stride_height + shift, -1), layer.height - 1))


@kernel
def _add_up_rows(first: int, last: int, pieces: Pieces, strips: HostArray, line: HostArray, maps: HostArray) -> None:
    images, channels, height, width = maps.shape
    total = address(line)
    for job in range(first, last):
        band, strip = divmod(job, len(strips) - 1)
        channel, lanes = strips[strip], strips[strip + 1] - strips[strip]
        for number in range(band * BAND_ROWS, min((band + 1) * BAND_ROWS, images * height)):
            image, y = divmod(number, height)
            row = first_row(image, height) + y
            clear(total, width * lanes)
            for piece in range(len(pieces.rows)):
                top = pieces.rows[piece, 0]
                if top + TOP_ROWS <= row < pieces.rows[piece, 1]:
                    planes, cells = planes_of(pieces, piece, channels)
                    part = advance(planes, channel * cells + ((row - top) * (width + 1) + 1) * lanes)
                    for offset in range(width * lanes):
                        total[offset] += part[offset]
            target, steps = place_in(maps, image, channel, y, 0)
            copy_matrix(total, (1, lanes), target, steps, (lanes, width))
