"""The backward pass. The formulas are in `deform_conv/__init__.py`, and `split_k.py` keeps the jobs' sums apart.

For each tile, one matrix product gives `grad_samples`, which is passed back to the input, offsets and masks. The
samples themselves then take its place, and a second product adds to `grad_weight`.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.deform_conv.cpu import samples, split_k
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
from regionops.ops.deform_conv.cpu.samples import ChannelVector, GatherGradient, SampleTables
from regionops.ops.deform_conv.cpu.split_k import PositionSplits, reduce_partials
from regionops.ops.deform_conv.cpu.tiles import TileExtent, clear, load_tile, store_tile, tile_extent, tile_length
from regionops.ops.deform_conv.shapes import BackwardInputs, BackwardOptions, Grads
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.casts import contiguous_as
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH, add_dot_products, multiply
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide


def backward(options: BackwardOptions, thread_count: int, x: BackwardInputs[HostArray], out: Grads[HostArray]) -> None:
    if not len(x.input):
        out.grad_weight.fill(0)
        out.grad_bias.fill(0)
        return
    layout, absent_type = options.layout, x.offset.dtype
    grad_output, input, offset, mask = as_nchw(layout, absent_type, x.grad_output, x.input, x.offset, x.mask)
    grad_input, grad_offset, grad_mask = as_nchw(layout, absent_type, out.grad_input, out.grad_offset, out.grad_mask)
    sizes = grad_input.size, grad_offset.size + grad_mask.size, out.grad_weight.size, out.grad_bias.size
    needs = _NeedsGrad(*map(bool, sizes))

    layer, shifts = describe_layer(options, input, offset, x.weight), tap_shifts(options, x.weight)
    dtype, channels, out_channels = shifts.dtype, input.shape[1], len(x.weight)
    partition = partition_channels(channels, layer.offset_channels)
    group_blocks = ceil_divide(layer.offset_channels, BLOCK_CHANNELS)
    image_elements = max(channels * plane_pixels(layer, 1), group_blocks * offset[0].size if group_blocks > 1 else 0)
    chunks = batch_chunks(len(input), image_elements * dtype.itemsize)
    num_splits = split_k.count_splits(chunks[0].stop * layer.rows * layer.columns, partition)

    reads_input = needs.offset_or_mask or needs.weight
    planes = aligned_empty((channels if reads_input else 0, plane_pixels(layer, chunks[0].stop)), dtype)
    weight = contiguous_as(x.weight, dtype).reshape(out_channels, -1)
    weight_partials = np.zeros((num_splits * out_channels if needs.weight else 0, weight.shape[1]), dtype)
    bias_partials = np.zeros(num_splits * out_channels if needs.bias else 0, dtype)

    for chunk in chunks:
        if reads_input:
            pack_input(input[chunk], planes, partition, thread_count)
        grad_channels = channels if needs.input else 0
        splits = split_k.split_positions(layer, shifts, offset[chunk], num_splits, grad_channels, thread_count)
        grads = targets = [grad_offset[chunk], grad_mask[chunk]]
        if group_blocks > 1:
            targets = [np.empty((group_blocks * len(grad), *grad.shape[1:]), dtype) for grad in grads]
        arrays = _BackwardArrays(shifts, grad_output[chunk], planes, offset[chunk], mask[chunk], weight)
        partials = _GradPartials(weight_partials, bias_partials, *targets)
        _run_jobs(layer, partition, splits, needs, arrays, partials, threads_for(layer, input[chunk], thread_count))
        if needs.input:
            split_k.reduce_grad_input(splits, partition, grad_input[chunk], thread_count)
        if group_blocks > 1:
            reduce_partials(partials.offset, grad_offset[chunk], thread_count)
            reduce_partials(partials.mask, grad_mask[chunk], thread_count)
        del splits, targets, partials  # before the next chunk's are allocated
    reduce_partials(weight_partials, out.grad_weight, thread_count)
    reduce_partials(bias_partials, out.grad_bias, thread_count)


class _NeedsGrad(NamedTuple):
    input: bool
    offset_or_mask: bool
    weight: bool
    bias: bool


class _BackwardArrays(NamedTuple):
    shifts: HostArray  # (taps, 2)
    grad_output: HostArray  # (N, O, H', W')
    planes: HostArray  # (C, plane_pixels)
    offset: HostArray  # (N, D * taps * 2, H', W')
    mask: HostArray  # (N, D * taps, H', W'), or empty
    weight: HostArray  # (O, C / g * taps)


class _GradPartials(NamedTuple):
    """Those that are not needed are empty. If an offset group is one block, the last two are the results themselves."""

    weight: HostArray  # (splits * O, C / g * taps)
    bias: HostArray  # (splits * O,)
    offset: HostArray  # (blocks in an offset group * N, D * taps * 2, H', W')
    mask: HostArray  # likewise


class _ChannelBlock(NamedTuple):
    start: int  # its first channel
    stop: int
    grad_output: Pointer  # a tile, for the weight groups that have some of these channels
    samples: Pointer  # a tile of samples, or of their gradients
    weight: Pointer  # for each row of `samples`, its weights for the output channels of its group


def _run_jobs(
    layer: ConvLayer,
    partition: ChannelPartition,
    splits: PositionSplits,
    needs: _NeedsGrad,
    arrays: _BackwardArrays,
    partials: _GradPartials,
    thread_count: int,
) -> None:
    block_groups = ceil_divide(BLOCK_CHANNELS, layer.in_per_group) + 1
    grad_rows = min(block_groups * layer.out_per_group, arrays.grad_output.shape[1])
    sample_rows = min(BLOCK_CHANNELS, partition.vectors[-1]) * layer.taps
    shapes = (grad_rows, PITCH), (sample_rows, PITCH), (sample_rows, layer.out_per_group)

    def worker(turns: threads.JobRanges) -> None:
        tables = samples.allocate_tables(layer.taps, arrays.shifts.dtype)
        scratch = [aligned_empty(shape, arrays.shifts.dtype) for shape in shapes]
        for first, last in turns:
            _backward_tiles(first, last, layer, partition, splits, needs, arrays, partials, tables, *scratch)

    threads.parallel_for(worker, len(splits.rows) * (len(partition.blocks) - 1), thread_count)


@kernel
def _backward_tiles(
    first: int,
    last: int,
    layer: ConvLayer,
    partition: ChannelPartition,
    splits: PositionSplits,
    needs: _NeedsGrad,
    arrays: _BackwardArrays,
    partials: _GradPartials,
    table_arrays: SampleTables,
    grad_output_tile: HostArray,  # (the output channels of a block's weight groups, PITCH)
    sample_tile: HostArray,  # (a block's channels * taps, PITCH)
    block_weight: HostArray,  # (a block's channels * taps, O / g)
) -> None:
    """One job owns one block of input channels and one split of the positions, which it takes a tile at a time."""
    tables, vectors, taps = samples.as_pointers(table_arrays), partition.vectors, layer.taps
    out_channels, positions = arrays.grad_output.shape[1], splits.edges[-1]
    needs_grad_samples = needs.input or needs.offset_or_mask
    for job in range(first, last):
        split, block_index = divmod(job, len(partition.blocks) - 1)
        first_vector, stop_vector = partition.blocks[block_index], partition.blocks[block_index + 1]
        scratch = address(grad_output_tile), address(sample_tile), address(block_weight)
        block = _ChannelBlock(vectors[first_vector], vectors[stop_vector], *scratch)
        _transpose_weight(layer, block, address(arrays.weight))
        first_group, stop_group = weight_groups(layer, block.start, block.stop)
        first_out, out_count = first_group * layer.out_per_group, (stop_group - first_group) * layer.out_per_group
        grad_planes, pixels = split_k.grad_planes_of(splits, split, vectors[-1])
        clear(advance(grad_planes, block.start * pixels), (block.stop - block.start) * pixels)
        first_pixel = splits.rows[split, 0] * (layer.width + 1)

        begin, end = splits.edges[split], splits.edges[split + 1]
        length = tile_length(end - begin)
        for position in range(begin, end, length):
            poll_interrupt()
            extent = tile_extent(position, end, length)
            load_tile(arrays.grad_output, first_out, out_count, extent, block.grad_output)
            if needs.bias:
                _add_grad_bias(layer, block, extent.columns, advance(address(partials.bias), split * out_channels))
            if needs_grad_samples:
                _grad_samples(layer, block, extent.columns)
            elif not needs.weight:
                continue

            samples.prepare_tile(layer, extent, tables)
            for index in range(first_vector, stop_vector):
                channel, next_channel = vectors[index], vectors[index + 1]
                group, within = divmod(channel, layer.offset_channels)
                if channel == block.start or within == 0:
                    samples.prepare_group(layer, arrays.shifts, arrays.offset, arrays.mask, group, extent, tables)
                rows = advance(block.samples, (channel - block.start) * taps * PITCH)
                plane = advance(address(arrays.planes), channel * arrays.planes.shape[1])
                vector = ChannelVector(next_channel - channel, layer.width + 1, taps, extent.columns, rows)
                if needs_grad_samples:
                    grad_plane = advance(grad_planes, channel * pixels)
                    gradient = GatherGradient(needs.input, needs.offset_or_mask, plane, grad_plane, first_pixel)
                    samples.gather_backward(vector, tables, gradient)
                if needs.weight:
                    samples.gather(vector, tables, plane)
                if needs.offset_or_mask and (next_channel == block.stop or next_channel % layer.offset_channels == 0):
                    samples.grad_offset_and_mask(taps, extent.columns, tables)
                    part = TileExtent(within // BLOCK_CHANNELS * positions + position, extent.length, extent.columns)
                    if len(partials.offset):
                        store_tile(tables.offsets, partials.offset, group * 2 * taps, 2 * taps, part)
                    if len(partials.mask):
                        store_tile(tables.grad_masks, partials.mask, group * taps, taps, part)
            if needs.weight:
                grad_weight = advance(address(partials.weight), split * out_channels * partials.weight.shape[1])
                _add_grad_weight(layer, block, extent.columns, grad_weight)


@helper
def _transpose_weight(layer: ConvLayer, block: _ChannelBlock, weight: Pointer) -> None:
    outs, depth = layer.out_per_group, layer.in_per_group * layer.taps
    for group in range(*weight_groups(layer, block.start, block.stop)):
        row, entry, count = group_overlap(layer, group, block.start, block.stop)
        source, target = advance(weight, group * outs * depth + entry), advance(block.weight, row * outs)
        copy_matrix(source, (depth, 1), target, (1, outs), (outs, count))


@helper
def _grad_samples(layer: ConvLayer, block: _ChannelBlock, columns: int) -> None:
    first, stop = weight_groups(layer, block.start, block.stop)
    outs = layer.out_per_group
    for group in range(first, stop):
        row, _, count = group_overlap(layer, group, block.start, block.stop)
        grad, rows = advance(block.grad_output, (group - first) * outs * PITCH), advance(block.samples, row * PITCH)
        multiply(advance(block.weight, row * outs), outs, grad, rows, count, outs, columns, False)


@helper
def _add_grad_weight(layer: ConvLayer, block: _ChannelBlock, columns: int, sums: Pointer) -> None:
    first, stop = weight_groups(layer, block.start, block.stop)
    outs, depth = layer.out_per_group, layer.in_per_group * layer.taps
    for group in range(first, stop):
        row, entry, count = group_overlap(layer, group, block.start, block.stop)
        grad, rows = advance(block.grad_output, (group - first) * outs * PITCH), advance(block.samples, row * PITCH)
        add_dot_products(grad, rows, advance(sums, group * outs * depth + entry), depth, outs, count, columns)


@helper
def _add_grad_bias(layer: ConvLayer, block: _ChannelBlock, columns: int, sums: Pointer) -> None:
    """A weight group's output channels belong to the block that has its first input channel."""
    first, stop = weight_groups(layer, block.start, block.stop)
    skipped = layer.out_per_group if block.start % layer.in_per_group else 0
    zero = simd.zeros(sums, PANEL)
    for row in range(skipped, (stop - first) * layer.out_per_group):
        total = zero
        for column in range(0, columns, PANEL):
            total = simd.multiply_add(1, simd.load(block.grad_output, row * PITCH + column, zero), total)
        sums[first * layer.out_per_group + row] += simd.lane_sum(total)
