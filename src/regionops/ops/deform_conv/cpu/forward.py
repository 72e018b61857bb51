"""The forward pass. A job is a tile of positions, for which it samples and multiplies one block at a time."""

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
from regionops.ops.deform_conv.cpu.samples import Geometry, Strip
from regionops.ops.deform_conv.cpu.tiles import span_of, store_tile, tile_length
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.casts import dense_as
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.products import PANEL, PITCH, multiply
from regionops.runtime.cpu.simd import address, advance
from regionops.runtime.spec import ceil_divide

# Shorter tiles would read all the weights too often.
_JOB_POSITIONS = 3 * PANEL


class Operands(NamedTuple):
    planes: HostArray
    offset: HostArray
    mask: HostArray
    filters: HostArray
    bias: HostArray
    result: HostArray


def convolve(
    layer: Layer,
    shifts: HostArray,
    thread_count: int,
    maps: HostArray,
    offset: HostArray,
    weight: HostArray,
    bias: HostArray,
    mask: HostArray,
    result: HostArray,
) -> None:
    dtype, channels, outputs = shifts.dtype, maps.shape[1], len(weight)
    cuts = cut_channels(channels, layer.shared_channels)
    filters = dense_as(weight, dtype).reshape(outputs, -1)
    bias = dense_as(bias, dtype) if len(bias) else np.zeros(outputs, dtype)
    waves = cut_batch(len(maps), channels * plane_cells(layer, 1) * dtype.itemsize)
    planes = aligned_empty((channels, plane_cells(layer, waves[0].stop)), dtype)
    for wave in waves:
        pack(maps[wave], planes, cuts, thread_count)
        operands = Operands(planes, offset[wave], mask[wave], filters, bias, result[wave])
        _run_jobs(layer, shifts, cuts, operands, threads_for(layer, maps[wave], thread_count))


def _run_jobs(layer: Layer, shifts: HostArray, cuts: Cuts, operands: Operands, thread_count: int) -> None:
    positions = len(operands.result) * layer.rows * layer.columns
    tile_rows = min(len(operands.planes), BLOCK_CHANNELS) * layer.taps, len(operands.filters)

    def worker(turns: threads.Turns) -> None:
        geometry = samples.empty_geometry(layer.taps, shifts.dtype)
        tiles = [aligned_empty((rows, PITCH), shifts.dtype) for rows in tile_rows]
        for first, last in turns:
            begin, end = first * _JOB_POSITIONS, min(last * _JOB_POSITIONS, positions)
            _convolve_tiles(begin, end, layer, shifts, cuts, operands, geometry, *tiles)

    threads.parallel_for(worker, ceil_divide(positions, _JOB_POSITIONS), thread_count)


@kernel
def _convolve_tiles(
    begin: int,
    end: int,
    layer: Layer,
    shifts: HostArray,
    cuts: Cuts,
    operands: Operands,
    space: Geometry,
    sample_tile: HostArray,
    result_tile: HostArray,
) -> None:
    planes, offset, mask, filters, bias, result = operands
    geometry, tile, sums = samples.addresses(space), address(sample_tile), address(result_tile)
    (outputs, depth), length = filters.shape, tile_length(end - begin)
    for position in range(begin, end, length):
        span = span_of(position, end, length)
        samples.enter_tile(layer, span, geometry)
        for output in range(outputs):
            initial = bias[output]
            for place in range(span.columns):
                sums[output * PITCH + place] = initial
        for block in range(len(cuts.blocks) - 1):
            poll_interrupt()
            start, stop = cuts.strips[cuts.blocks[block]], cuts.strips[cuts.blocks[block + 1]]
            for index in range(cuts.blocks[block], cuts.blocks[block + 1]):
                channel = cuts.strips[index]
                if channel % layer.shared_channels == 0:
                    samples.enter_group(layer, shifts, offset, mask, channel // layer.shared_channels, span, geometry)
                rows = advance(tile, (channel - start) * layer.taps * PITCH)
                strip = Strip(cuts.strips[index + 1] - channel, layer.width + 1, layer.taps, span.columns, rows)
                samples.gather(strip, geometry, advance(address(planes), channel * planes.shape[1]))
            for group in range(*groups_of(layer, start, stop)):
                row, entry, count = overlap(layer, group, start, stop)
                output, rows = group * layer.group_outputs, advance(tile, row * PITCH)
                weights, target = advance(address(filters), output * depth + entry), advance(sums, output * PITCH)
                multiply(weights, depth, rows, target, layer.group_outputs, count, span.columns, True)
        store_tile(sums, result, 0, outputs, span)
