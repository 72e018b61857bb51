"""The forward pass. A whole im2col matrix would not fit in cache, so it is made and multiplied a tile at a time."""

from typing import NamedTuple

import numpy as np

from regionops.ops.deform_conv.cpu import samples
from regionops.ops.deform_conv.cpu.layer import (
    BLOCK_CHANNELS,
    ChannelPartition,
    ConvLayer,
    as_nchw,
    batch_chunks,
    describe_layer,
    group_overlap,
    partition_channels,
    tap_shifts,
    threads_for,
    weight_groups,
)
from regionops.ops.deform_conv.cpu.packed_input import pack_input, plane_pixels
from regionops.ops.deform_conv.cpu.samples import ChannelVector, SampleTables
from regionops.ops.deform_conv.cpu.tiles import store_tile, tile_extent, tile_length
from regionops.ops.deform_conv.shapes import ConvOptions, Inputs, Outputs
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.casts import contiguous_as
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.products import PANEL, PITCH, multiply
from regionops.runtime.cpu.simd import address, advance
from regionops.runtime.spec import ceil_divide

_POSITIONS_PER_JOB = 3 * PANEL  # shorter tiles would read all the weights too often


def forward(options: ConvOptions, thread_count: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    input, offset, mask, output = as_nchw(options.layout, x.offset.dtype, x.input, x.offset, x.mask, out.output)
    layer, shifts = describe_layer(options, input, offset, x.weight), tap_shifts(options, x.weight)
    dtype, channels, out_channels = shifts.dtype, input.shape[1], len(x.weight)
    partition = partition_channels(channels, layer.offset_channels)
    weight = contiguous_as(x.weight, dtype).reshape(out_channels, -1)
    bias = contiguous_as(x.bias, dtype) if len(x.bias) else np.zeros(out_channels, dtype)
    chunks = batch_chunks(len(input), channels * plane_pixels(layer, 1) * dtype.itemsize)
    planes = aligned_empty((channels, plane_pixels(layer, chunks[0].stop)), dtype)
    for chunk in chunks:
        pack_input(input[chunk], planes, partition, thread_count)
        arrays = _ForwardArrays(shifts, planes, offset[chunk], mask[chunk], weight, bias, output[chunk])
        _run_jobs(layer, partition, arrays, threads_for(layer, input[chunk], thread_count))


class _ForwardArrays(NamedTuple):
    shifts: HostArray  # (taps, 2)
    planes: HostArray  # (C, plane_pixels)
    offset: HostArray  # (N, D * taps * 2, H', W')
    mask: HostArray  # (N, D * taps, H', W'), or empty
    weight: HostArray  # (O, C / g * taps)
    bias: HostArray  # (O,)
    output: HostArray  # (N, O, H', W')


def _run_jobs(layer: ConvLayer, partition: ChannelPartition, arrays: _ForwardArrays, thread_count: int) -> None:
    positions, dtype = len(arrays.output) * layer.rows * layer.columns, arrays.shifts.dtype

    def worker(turns: threads.JobRanges) -> None:
        tables = samples.allocate_tables(layer.taps, dtype)
        sample_tile = aligned_empty((min(len(arrays.planes), BLOCK_CHANNELS) * layer.taps, PITCH), dtype)
        output_tile = aligned_empty((len(arrays.weight), PITCH), dtype)
        for first, last in turns:
            begin, end = first * _POSITIONS_PER_JOB, min(last * _POSITIONS_PER_JOB, positions)
            _forward_tiles(begin, end, layer, partition, arrays, tables, sample_tile, output_tile)

    threads.parallel_for(worker, ceil_divide(positions, _POSITIONS_PER_JOB), thread_count)


@kernel
def _forward_tiles(
    begin: int,
    end: int,
    layer: ConvLayer,
    partition: ChannelPartition,
    arrays: _ForwardArrays,
    table_arrays: SampleTables,
    sample_tile: HostArray,  # (a block's channels * taps, PITCH)
    output_tile: HostArray,  # (O, PITCH)
) -> None:
    """One job computes all output channels for a range of positions, adding one block of input channels at a time."""
    shifts, planes, offset, mask, weight, bias, output = arrays
    vectors, blocks = partition
    tables, tile, sums = samples.as_pointers(table_arrays), address(sample_tile), address(output_tile)
    out_channels, depth = weight.shape
    length = tile_length(end - begin)
    for position in range(begin, end, length):
        extent = tile_extent(position, end, length)
        samples.prepare_tile(layer, extent, tables)
        for out_channel in range(out_channels):
            initial = bias[out_channel]
            for column in range(extent.columns):
                sums[out_channel * PITCH + column] = initial
        for block in range(len(blocks) - 1):
            poll_interrupt()
            start, stop = vectors[blocks[block]], vectors[blocks[block + 1]]
            for index in range(blocks[block], blocks[block + 1]):
                channel = vectors[index]
                if channel % layer.offset_channels == 0:
                    samples.prepare_group(layer, shifts, offset, mask, channel // layer.offset_channels, extent, tables)
                rows = advance(tile, (channel - start) * layer.taps * PITCH)
                vector = ChannelVector(vectors[index + 1] - channel, layer.width + 1, layer.taps, extent.columns, rows)
                samples.gather(vector, tables, advance(address(planes), channel * planes.shape[1]))
            for group in range(*weight_groups(layer, start, stop)):
                row, entry, count = group_overlap(layer, group, start, stop)
                first_out, rows = group * layer.out_per_group, advance(tile, row * PITCH)
                weights, target = advance(address(weight), first_out * depth + entry), advance(sums, first_out * PITCH)
                multiply(weights, depth, rows, target, layer.out_per_group, count, extent.columns, True)
        store_tile(sums, output, 0, out_channels, extent)
