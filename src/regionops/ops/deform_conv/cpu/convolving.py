"""The forward pass. A job is a tile of positions, for which it samples and multiplies one block at a time."""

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
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.products import PANEL, PITCH, multiply
from regionops.runtime.cpu.simd import address, advance
from regionops.runtime.spec import ceil_divide

_MOST_COLUMNS = PITCH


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

    def work_on(wave: slice) -> None:
        def worker(turns: threads.Turns) -> None:
            geometry = samples.empty_geometry(layer.taps, dtype)
            tiles = [
                aligned_empty((rows, PITCH), dtype) for rows in (min(channels, BLOCK_CHANNELS) * layer.taps, outputs)
            ]
            arrays = planes, offset[wave], filters, bias, mask[wave], result[wave]
            for first, last in turns:
                _convolve_tiles(
                    first * PANEL,
                    min(last * PANEL, positions),
                    _MOST_COLUMNS,
                    layer,
                    shifts,
                    cuts,
                    geometry,
                    *tiles,
                    *arrays,
                )

        positions = len(maps[wave]) * layer.rows * layer.columns
        pack(maps[wave], planes, cuts, thread_count)
        threads.share(worker, ceil_divide(positions, PANEL), threads_for(layer, maps[wave], thread_count))

    for wave in waves:
        work_on(wave)


@kernel
def _convolve_tiles(
    first: int,
    last: int,
    most: int,
    layer: Layer,
    shifts: HostArray,
    cuts: Cuts,
    space: Geometry,
    block_tile: HostArray,
    result_tile: HostArray,
    planes: HostArray,
    offset: HostArray,
    filters: HostArray,
    bias: HostArray,
    mask: HostArray,
    result: HostArray,
) -> None:
    geometry, tile, sums = samples.addresses(space), address(block_tile), address(result_tile)
    outputs, depth = filters.shape
    length = tile_length(last - first, most)
    for position in range(first, last, length):
        span = span_of(position, last, length)
        samples.enter_tile(layer, span, geometry)
        for output in range(outputs):
            initial = bias[output]
            for place in range(span.columns):
                sums[output * PITCH + place] = initial
        for block in range(len(cuts.blocks) - 1):
            start, stop = cuts.strips[cuts.blocks[block]], cuts.strips[cuts.blocks[block + 1]]
            for number in range(cuts.blocks[block], cuts.blocks[block + 1]):
                channel = cuts.strips[number]
                if channel % layer.shared_channels == 0:
                    samples.enter_group(layer, shifts, offset, mask, channel // layer.shared_channels, span, geometry)
                rows = advance(tile, (channel - start) * layer.taps * PITCH)
                strip = Strip(cuts.strips[number + 1] - channel, layer.width + 1, layer.taps, span.columns, rows)
                samples.gather(strip, geometry, advance(address(planes), channel * planes.shape[1]))
            for group in range(*groups_of(layer, start, stop)):
                row, entry, count = overlap(layer, group, start, stop)
                output = group * layer.group_outputs
                weights, rows = advance(address(filters), output * depth + entry), advance(tile, row * PITCH)
                multiply(
                    weights, depth, rows, advance(sums, output * PITCH), layer.group_outputs, count, span.columns, True
                )
        store_tile(sums, result, 0, outputs, span)
