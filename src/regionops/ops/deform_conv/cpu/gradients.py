"""The backward pass. A job is one block of channels and one *piece* of a wave's positions.

Each piece adds to sums of its own, which are added up in order afterwards. The shapes alone decide the pieces, so
no sum depends on the number of threads.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.deform_conv.cpu import samples
from regionops.ops.deform_conv.cpu.layer import (
    BLOCK_CHANNELS,
    Cuts,
    Layer,
    cut_batch,
    cut_channels,
    groups_of,
    overlap,
    threads_for,
)
from regionops.ops.deform_conv.cpu.planes import OFF_MAP, pack, plane_cells, unpack_sums
from regionops.ops.deform_conv.cpu.samples import CORNERS, Geometry, Strip, Targets
from regionops.ops.deform_conv.cpu.tiles import Span, clear, load_tile, span_of, store_tile, tile_length
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.casts import dense_as
from regionops.runtime.cpu.jit import helper, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.products import PANEL, PITCH, add_dot_products, multiply
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide

# Pieces are cut until there are this many jobs, or until one would have under this many positions.
_JOBS = 32
_SMALLEST_PIECE = 2 * PITCH


class Arrays(NamedTuple):
    """Those of a call, or their gradients. What is missing or unwanted is empty."""

    input: HostArray
    offset: HostArray
    weight: HostArray
    bias: HostArray
    mask: HostArray


class Sums(NamedTuple):
    """The pieces' own sums. Those of unwanted gradients have no pieces."""

    planes: HostArray
    reach: HostArray
    """`(pieces, blocks, 2)`: the first row of the planes that a job has cleared, and the one after the last."""
    weight: HostArray
    bias: HostArray


class Tiles(NamedTuple):
    upstream: HostArray
    block: HostArray
    dots: HostArray


def differentiate(
    layer: Layer, shifts: HostArray, thread_count: int, gradient: HostArray, given: Arrays, results: Arrays
) -> None:
    dtype, (images, channels, _, _), outputs = shifts.dtype, given.input.shape, len(given.weight)
    cuts = cut_channels(channels, layer.shared_channels)
    blocks, parts = len(cuts.blocks) - 1, ceil_divide(layer.shared_channels, BLOCK_CHANNELS)
    wants_slopes = bool(results.offset.size or results.mask.size)
    reads_maps = wants_slopes or bool(results.weight.size)

    image_elements = max(channels * plane_cells(layer, 1), parts * given.offset[0].size if parts > 1 else 0)
    waves = cut_batch(images, image_elements * dtype.itemsize)
    wave_images, depth = waves[0].stop, layer.group_channels * layer.taps
    pieces = max(min(ceil_divide(_JOBS, blocks), wave_images * layer.rows * layer.columns // _SMALLEST_PIECE), 1)
    planes = aligned_empty((channels if reads_maps else 0, plane_cells(layer, wave_images)), dtype)
    sums = Sums(
        aligned_empty((pieces if results.input.size else 0, channels, planes.shape[1]), dtype),
        np.empty((pieces, blocks, 2), np.int64),
        np.zeros((pieces if results.weight.size else 0, outputs, depth), dtype),
        np.zeros((pieces if results.bias.size else 0, outputs), dtype),
    )
    filters = given.weight.reshape(-1, layer.group_outputs, depth).transpose(0, 2, 1)
    filters = dense_as(filters if results.input.size or wants_slopes else filters[:0], dtype)
    block_outputs = min(outputs, (ceil_divide(BLOCK_CHANNELS, layer.group_channels) + 1) * layer.group_outputs)

    def work_on(wave: slice) -> None:
        def worker(turns: threads.Turns) -> None:
            geometry = samples.empty_geometry(layer.taps, dtype)
            tiles = Tiles(
                aligned_empty((block_outputs, PITCH), dtype),
                aligned_empty((min(channels, BLOCK_CHANNELS) * layer.taps, PITCH), dtype),
                np.zeros((layer.taps, PITCH * CORNERS), dtype),
            )
            arrays = gradient[wave], planes, given.offset[wave], filters, given.mask[wave]
            for first, last in turns:
                _pull_back_pieces(first, last, layer, shifts, cuts, geometry, tiles, *arrays, sums, *shares)

        slopes = results.offset[wave], results.mask[wave]
        shares = slopes if parts == 1 else [np.empty((parts * len(each), *each.shape[1:]), dtype) for each in slopes]
        if reads_maps:
            pack(given.input[wave], planes, cuts, thread_count)
        threads.share(worker, pieces * blocks, threads_for(layer, given.input[wave], thread_count))
        if results.input.size:
            unpack_sums(sums.planes, sums.reach, results.input[wave], cuts, thread_count)
        if parts > 1:
            for each, result in zip(shares, slopes, strict=True):
                _add_up(each, result)

    for wave in waves:
        work_on(wave)
    _add_up(sums.weight, results.weight)
    _add_up(sums.bias, results.bias)


def _add_up(terms: HostArray, result: HostArray) -> None:
    if result.size:
        with np.errstate(all="ignore"):
            result[...] = dense_as(terms.reshape(-1, *result.shape).sum(axis=0), result.dtype)


@kernel
def _pull_back_pieces(
    first: int,
    last: int,
    layer: Layer,
    shifts: HostArray,
    cuts: Cuts,
    space: Geometry,
    tiles: Tiles,
    gradient: HostArray,
    planes: HostArray,
    offset: HostArray,
    filters: HostArray,
    mask: HostArray,
    sums: Sums,
    to_offset: HostArray,
    to_mask: HostArray,
) -> None:
    geometry, upstream, tile, dots = (
        samples.addresses(space),
        address(tiles.upstream),
        address(tiles.block),
        address(tiles.dots),
    )
    pieces, blocks, _ = sums.reach.shape
    _, outputs, depth = sums.weight.shape
    _, channels, plane_size = sums.planes.shape
    taps, group_outputs = layer.taps, layer.group_outputs
    positions = len(gradient) * layer.rows * layer.columns
    wants_input, wants_weight, wants_slopes = (
        len(sums.planes) > 0,
        len(sums.weight) > 0,
        len(to_offset) + len(to_mask) > 0,
    )
    for job in range(first, last):
        piece, block = divmod(job, blocks)
        begin, end = positions * piece // pieces, positions * (piece + 1) // pieces
        strips = cuts.strips[cuts.blocks[block] : cuts.blocks[block + 1] + 1]
        start, stop = strips[0], strips[-1]
        first_group, stop_group = groups_of(layer, start, stop)
        to_planes, reach = (
            advance(address(sums.planes), piece * channels * plane_size),
            advance(address(sums.reach), 2 * job),
        )
        reach[0] = reach[1] = 0
        length = tile_length(end - begin, PITCH)
        for position in range(begin, end, length):
            span = span_of(position, end, length)
            load_tile(gradient, first_group * group_outputs, (stop_group - first_group) * group_outputs, span, upstream)
            for group in range(first_group, stop_group):
                row, entry, count = overlap(layer, group, start, stop)
                own = advance(upstream, (group - first_group) * group_outputs * PITCH)
                if len(sums.bias) and entry == 0:
                    _add_row_sums(
                        own,
                        group_outputs,
                        span.columns,
                        advance(address(sums.bias), piece * outputs + group * group_outputs),
                    )
                if wants_input or wants_slopes:
                    weights = advance(address(filters), (group * depth + entry) * group_outputs)
                    multiply(
                        weights,
                        group_outputs,
                        own,
                        advance(tile, row * PITCH),
                        count,
                        group_outputs,
                        span.columns,
                        False,
                    )
            if not (wants_input or wants_slopes or wants_weight):
                continue
            samples.enter_tile(layer, span, geometry)
            for number in range(len(strips) - 1):
                channel, following = strips[number], strips[number + 1]
                offset_group, within = divmod(channel, layer.shared_channels)
                if channel == start or within == 0:
                    samples.enter_group(layer, shifts, offset, mask, offset_group, span, geometry)
                    if wants_input:
                        _extend_reach(layer, geometry.cells, span.columns, strips, to_planes, plane_size, reach)
                rows = advance(tile, (channel - start) * taps * PITCH)
                strip = Strip(following - channel, layer.width + 1, taps, span.columns, rows)
                plane, to_plane = (
                    advance(address(planes), channel * plane_size),
                    advance(to_planes, channel * plane_size),
                )
                if wants_input or wants_slopes:
                    samples.pull_back(strip, geometry, Targets(plane, to_plane, dots, wants_input, wants_slopes))
                if wants_weight:
                    samples.gather(strip, geometry, plane)
                if wants_slopes and (following == stop or following % layer.shared_channels == 0):
                    samples.find_slopes(taps, span.columns, geometry, dots)
                    part = Span(within // BLOCK_CHANNELS * positions + span.first, span.count, span.columns)
                    if len(to_offset):
                        store_tile(geometry.offsets, to_offset, offset_group * 2 * taps, 2 * taps, part)
                    if len(to_mask):
                        store_tile(geometry.factors, to_mask, offset_group * taps, taps, part)
            for group in range(first_group, stop_group if wants_weight else 0):
                row, entry, count = overlap(layer, group, start, stop)
                own = advance(upstream, (group - first_group) * group_outputs * PITCH)
                target = advance(address(sums.weight), (piece * outputs + group * group_outputs) * depth + entry)
                add_dot_products(own, advance(tile, row * PITCH), target, depth, group_outputs, count, span.columns)


@helper
def _add_row_sums(tile: Pointer, rows: int, columns: int, sums: Pointer) -> None:
    zero = simd.zeros(tile, PANEL)
    for row in range(rows):
        total = zero
        for column in range(0, columns, PANEL):
            total = simd.multiply_add(1, simd.load(tile, row * PITCH + column, zero), total)
        sums[row] += simd.lane_sum(total)


@helper
def _extend_reach(
    layer: Layer, cells: Pointer, columns: int, strips: HostArray, planes: Pointer, plane_size: int, reach: Pointer
) -> None:
    """Clear the rows of a block's planes that these samples are the first to reach. Most rows are never touched."""
    lowest, highest = np.uint32(2**32 - 1), np.uint32(OFF_MAP)
    for tap in range(layer.taps):
        for place in range(columns):
            cell = cells[tap * PITCH + place]
            lowest, highest = min(lowest, np.uint32(cell - 1)), max(highest, cell)  # cell 0 wraps around
    if highest == OFF_MAP:
        return
    row_cells = layer.width + 1
    top, bottom = (np.intp(lowest) + 1) // row_cells, (np.intp(highest) + 1) // row_cells + 2
    if reach[0] == reach[1]:
        reach[0] = reach[1] = top
    for number in range(len(strips) - 1):
        plane, row_size = (
            advance(planes, strips[number] * plane_size),
            (strips[number + 1] - strips[number]) * row_cells,
        )
        clear(advance(plane, top * row_size), (reach[0] - top) * row_size)
        clear(advance(plane, reach[1] * row_size), (bottom - reach[1]) * row_size)
    reach[0], reach[1] = min(reach[0], top), max(reach[1], bottom)
