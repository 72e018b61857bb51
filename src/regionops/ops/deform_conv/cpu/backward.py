"""The backward pass. A job is one block of channels and one piece of a wave's positions, taken a tile at a time.

One matrix product gives the gradient of the tile's samples, which is pulled back to maps, offsets and masks. The
samples themselves then take its place, and a second product adds to the weights' gradient.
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
from regionops.ops.deform_conv.cpu.planes import pack, plane_cells
from regionops.ops.deform_conv.cpu.samples import Geometry, Pull, Strip
from regionops.ops.deform_conv.cpu.split_k import (
    Pieces,
    add_up_planes,
    count_pieces,
    cut_pieces,
    planes_of,
    reduce_partials,
)
from regionops.ops.deform_conv.cpu.tiles import Span, clear, load_tile, span_of, store_tile, tile_length
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.casts import dense_as
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH, add_dot_products, multiply
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide


class Results(NamedTuple):
    """The gradients. Unwanted ones are empty."""

    input: HostArray
    offset: HostArray
    weight: HostArray
    bias: HostArray
    mask: HostArray


class Wanted(NamedTuple):
    input: bool
    slopes: bool
    """The gradient of the offsets or of the masks."""
    weight: bool
    bias: bool


class Sources(NamedTuple):
    gradient: HostArray
    planes: HostArray
    offset: HostArray
    mask: HostArray
    filters: HostArray


class Sums(NamedTuple):
    """Terms of the results, one after the other along the first axis."""

    weight: HostArray
    """One for each piece, like `bias`."""
    bias: HostArray
    offset: HostArray
    """One for each block of an offset group, like `mask`. If that is a single one, it is the result itself."""
    mask: HostArray


class Block(NamedTuple):
    start: int
    """Its first channel."""
    stop: int
    upstream: Pointer
    """A tile of the result's gradient, for the weight groups that have some of these channels."""
    samples: Pointer
    filters: Pointer
    """For each row of `samples`, its weights for the outputs of its group."""


def differentiate(
    layer: Layer,
    shifts: HostArray,
    thread_count: int,
    gradient: HostArray,
    maps: HostArray,
    offset: HostArray,
    weight: HostArray,
    mask: HostArray,
    results: Results,
) -> None:
    dtype, channels, outputs = shifts.dtype, maps.shape[1], len(weight)
    cuts, parts = cut_channels(channels, layer.shared_channels), ceil_divide(layer.shared_channels, BLOCK_CHANNELS)
    sizes = results.input.size, results.offset.size + results.mask.size, results.weight.size, results.bias.size
    wanted = Wanted(*map(bool, sizes))
    image_elements = max(channels * plane_cells(layer, 1), parts * offset[0].size if parts > 1 else 0)
    waves = cut_batch(len(maps), image_elements * dtype.itemsize)
    piece_count = count_pieces(waves[0].stop * layer.rows * layer.columns, cuts)

    planes = aligned_empty(
        (channels if wanted.slopes or wanted.weight else 0, plane_cells(layer, waves[0].stop)), dtype
    )
    filters = dense_as(weight, dtype).reshape(outputs, -1)
    to_weight = np.zeros((piece_count * outputs if wanted.weight else 0, weight[0].size), dtype)
    to_bias = np.zeros(piece_count * outputs if wanted.bias else 0, dtype)

    for wave in waves:
        if len(planes):
            pack(maps[wave], planes, cuts, thread_count)
        pieces = cut_pieces(layer, shifts, offset[wave], piece_count, channels if wanted.input else 0, thread_count)
        slopes = [results.offset[wave], results.mask[wave]]
        terms = slopes if parts == 1 else [np.empty((parts * len(each), *each.shape[1:]), dtype) for each in slopes]
        sources = Sources(gradient[wave], planes, offset[wave], mask[wave], filters)
        busy_threads = threads_for(layer, maps[wave], thread_count)
        _run_jobs(layer, shifts, cuts, pieces, wanted, sources, Sums(to_weight, to_bias, *terms), busy_threads)
        if wanted.input:
            add_up_planes(pieces, cuts, results.input[wave], thread_count)
        if parts > 1:
            reduce_partials(terms[0], slopes[0], thread_count)
            reduce_partials(terms[1], slopes[1], thread_count)
        del pieces, terms  # before the next wave's are made
    reduce_partials(to_weight, results.weight, thread_count)
    reduce_partials(to_bias, results.bias, thread_count)


def _run_jobs(
    layer: Layer,
    shifts: HostArray,
    cuts: Cuts,
    pieces: Pieces,
    wanted: Wanted,
    sources: Sources,
    sums: Sums,
    thread_count: int,
) -> None:
    block_groups = ceil_divide(BLOCK_CHANNELS, layer.group_channels) + 1
    upstream_rows = min(block_groups * layer.group_outputs, sources.gradient.shape[1])
    sample_rows = min(BLOCK_CHANNELS, cuts.strips[-1]) * layer.taps
    shapes = (upstream_rows, PITCH), (sample_rows, PITCH), (sample_rows, layer.group_outputs)

    def worker(turns: threads.Turns) -> None:
        geometry = samples.empty_geometry(layer.taps, shifts.dtype)
        scratch = [aligned_empty(shape, shifts.dtype) for shape in shapes]
        for first, last in turns:
            _pull_back_pieces(first, last, layer, shifts, cuts, pieces, wanted, sources, sums, geometry, *scratch)

    threads.parallel_for(worker, len(pieces.rows) * (len(cuts.blocks) - 1), thread_count)


@kernel
def _pull_back_pieces(
    first: int,
    last: int,
    layer: Layer,
    shifts: HostArray,
    cuts: Cuts,
    pieces: Pieces,
    wanted: Wanted,
    sources: Sources,
    sums: Sums,
    space: Geometry,
    upstream_tile: HostArray,
    sample_tile: HostArray,
    block_filters: HostArray,
) -> None:
    geometry, strips, taps = samples.addresses(space), cuts.strips, layer.taps
    outputs, positions = sources.gradient.shape[1], pieces.edges[-1]
    for job in range(first, last):
        piece, number = divmod(job, len(cuts.blocks) - 1)
        first_strip, stop_strip = cuts.blocks[number], cuts.blocks[number + 1]
        scratch = address(upstream_tile), address(sample_tile), address(block_filters)
        block = Block(strips[first_strip], strips[stop_strip], *scratch)
        _transpose_filters(layer, block, address(sources.filters))
        first_group, stop_group = groups_of(layer, block.start, block.stop)
        output, output_count = first_group * layer.group_outputs, (stop_group - first_group) * layer.group_outputs
        to_planes, cells = planes_of(pieces, piece, strips[-1])
        clear(advance(to_planes, block.start * cells), (block.stop - block.start) * cells)
        first_cell = pieces.rows[piece, 0] * (layer.width + 1)

        begin, end = pieces.edges[piece], pieces.edges[piece + 1]
        length = tile_length(end - begin)
        for position in range(begin, end, length):
            poll_interrupt()
            span = span_of(position, end, length)
            load_tile(sources.gradient, output, output_count, span, block.upstream)
            if wanted.bias:
                _add_to_bias(layer, block, span.columns, advance(address(sums.bias), piece * outputs))
            if wanted.input or wanted.slopes:
                _find_sample_gradients(layer, block, span.columns)
            elif not wanted.weight:
                continue

            samples.enter_tile(layer, span, geometry)
            for index in range(first_strip, stop_strip):
                channel, following = strips[index], strips[index + 1]
                group, within = divmod(channel, layer.shared_channels)
                if channel == block.start or within == 0:
                    samples.enter_group(layer, shifts, sources.offset, sources.mask, group, span, geometry)
                rows = advance(block.samples, (channel - block.start) * taps * PITCH)
                plane = advance(address(sources.planes), channel * sources.planes.shape[1])
                strip = Strip(following - channel, layer.width + 1, taps, span.columns, rows)
                if wanted.input or wanted.slopes:
                    to_plane = advance(to_planes, channel * cells)
                    samples.pull_back(strip, geometry, Pull(wanted.input, wanted.slopes, plane, to_plane, first_cell))
                if wanted.weight:
                    samples.gather(strip, geometry, plane)
                if wanted.slopes and (following == block.stop or following % layer.shared_channels == 0):
                    samples.find_slopes(taps, span.columns, geometry)
                    term = Span(within // BLOCK_CHANNELS * positions + span.first, span.length, span.columns)
                    if len(sums.offset):
                        store_tile(geometry.offsets, sums.offset, group * 2 * taps, 2 * taps, term)
                    if len(sums.mask):
                        store_tile(geometry.to_masks, sums.mask, group * taps, taps, term)
            if wanted.weight:
                to_weight = advance(address(sums.weight), piece * outputs * sums.weight.shape[1])
                _add_to_weight(layer, block, span.columns, to_weight)


@helper
def _transpose_filters(layer: Layer, block: Block, filters: Pointer) -> None:
    outputs, depth = layer.group_outputs, layer.group_channels * layer.taps
    for group in range(*groups_of(layer, block.start, block.stop)):
        row, entry, count = overlap(layer, group, block.start, block.stop)
        source, target = advance(filters, group * outputs * depth + entry), advance(block.filters, row * outputs)
        copy_matrix(source, (depth, 1), target, (1, outputs), (outputs, count))


@helper
def _find_sample_gradients(layer: Layer, block: Block, columns: int) -> None:
    (first, stop), outputs = groups_of(layer, block.start, block.stop), layer.group_outputs
    for group in range(first, stop):
        row, _, count = overlap(layer, group, block.start, block.stop)
        upstream, rows = advance(block.upstream, (group - first) * outputs * PITCH), advance(block.samples, row * PITCH)
        multiply(advance(block.filters, row * outputs), outputs, upstream, rows, count, outputs, columns, False)


@helper
def _add_to_weight(layer: Layer, block: Block, columns: int, sums: Pointer) -> None:
    first, stop = groups_of(layer, block.start, block.stop)
    outputs, depth = layer.group_outputs, layer.group_channels * layer.taps
    for group in range(first, stop):
        row, entry, count = overlap(layer, group, block.start, block.stop)
        upstream, rows = advance(block.upstream, (group - first) * outputs * PITCH), advance(block.samples, row * PITCH)
        add_dot_products(upstream, rows, advance(sums, group * outputs * depth + entry), depth, outputs, count, columns)


@helper
def _add_to_bias(layer: Layer, block: Block, columns: int, sums: Pointer) -> None:
    """A weight group's outputs fall to the block that has its first channel."""
    first, stop = groups_of(layer, block.start, block.stop)
    skipped = layer.group_outputs if block.start % layer.group_channels else 0
    zero = simd.zeros(sums, PANEL)
    for row in range(skipped, (stop - first) * layer.group_outputs):
        total = zero
        for column in range(0, columns, PANEL):
            total = simd.multiply_add(1, simd.load(block.upstream, row * PITCH + column, zero), total)
        sums[first * layer.group_outputs + row] += simd.lane_sum(total)
