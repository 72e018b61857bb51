"""The forward pass of `roi_pool`: each bin's maximum and its argmax, one vector of channels at a time.

The argmax is `y * W + x` of the first pixel in row-major order that holds the maximum, or -1 for an empty bin. NaN
counts as the largest value. Bins are searched as if there were none, and again if the job has packed any.
"""

import numpy as np

from regionops.ops.common.cpu.jobs import Groups, channels_first, job_of, rows_of, run_jobs, tile_layout
from regionops.ops.common.pooling import BROKEN
from regionops.ops.roi_pool.cpu.edges import bin_window, edges_of, find_edges
from regionops.ops.roi_pool.shapes import Inputs, Outputs, OutputsWithArgmax, PoolOptions
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Vector, address, advance, load, store, where_greater, where_nan

# Up to this many lanes, find the maximum and the argmax in one pass. That is a third faster, but with more lanes it
# would run out of AVX2's registers.
_MAX_LANES_IN_ONE_PASS = 8
_NO_ARGMAX = np.empty((0, 0, 0, 0), np.int32)


def forward(options: PoolOptions, threads: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    forward_with_argmax(options, threads, x, OutputsWithArgmax(out.output, _NO_ARGMAX))


def forward_with_argmax(
    options: PoolOptions, threads: int, x: Inputs[HostArray], out: OutputsWithArgmax[HostArray]
) -> None:
    input, output = channels_first(x.input, options.layout), channels_first(out.output, options.layout)
    rois, edges, reads = find_edges(options, x.boxes, input.shape)
    lanes, tile_size, dtype = tile_layout(output)
    tiles = (tile_size, dtype), (tile_size, np.int32)
    arguments = input, output, edges, channels_first(out.argmax, "NHWC"), Constant(lanes)
    run_jobs(roi_pool_forward_packed, threads, rois, rois.order(), *arguments, reads=reads, lanes=lanes, scratch=tiles)


@kernel
def roi_pool_forward_packed(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes)
    tile: HostArray,  # (bins * lanes,)
    argmax_tile: HostArray,  # (bins * lanes,)
    input: HostArray,  # (N, C, H, W)
    output: HostArray,  # (K, C, bin_rows, bin_columns)
    edges: HostArray,  # (K, bin_rows + bin_columns, 2)
    argmax: HostArray,  # like output, or empty if it is not needed
    block_channels: Constant,
) -> None:
    """A job computes the outputs of one group of boxes for one block of channels."""
    lanes = block_channels.value
    _, channels, bin_rows, bin_columns = output.shape
    all_bins, width = Window(0, 0, bin_rows, bin_columns), input.shape[3]
    zero, no_index = simd.zeros(address(storage), lanes), simd.full(simd.zeros(address(argmax_tile), lanes), -1)
    prefetches = lanes > 1 and not packing.is_streamed(output)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        loaded, has_nan = 0, False
        empty = simd.full(zero, np.nan) if packed.image == BROKEN else zero
        for rank in range(start, stop):
            poll_interrupt()
            box = groups.order[rank]
            top, bottom = rows_of(groups, box, packed)
            first_new_row = max(loaded, top)
            loaded = packing.load_rows(input, packed, loaded, top, bottom)
            has_nan |= _has_nan(packed, first_new_row, loaded)
            row_edges, column_edges = edges_of(edges, box, bin_rows)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    if prefetches:
                        packing.prefetch_bin(output, box, packed.channel, bin, lanes)
                    window = bin_window(row_edges, column_edges, bin_row, bin_column)
                    best, index = empty, no_index
                    if window.rows > 0 and window.columns > 0:
                        if not len(argmax):
                            best = _maximum(packed, window, width, zero, no_index)[0]
                        elif lanes <= _MAX_LANES_IN_ONE_PASS:
                            best, index = _maximum(packed, window, width, zero, no_index)
                        else:
                            best = _maximum(packed, window, width, zero, no_index)[0]
                            index = _first_index_of(packed, window, width, best, no_index)
                        if has_nan:
                            best, index = _first_nan(packed, window, width, best, index)
                    store(address(tile), bin * lanes, best)
                    if len(argmax):
                        if prefetches:
                            packing.prefetch_bin(argmax, box, packed.channel, bin, lanes)
                        store(address(argmax_tile), bin * lanes, index)
            packing.unpack(address(tile), lanes, output, box, packed.channel, all_bins)
            if len(argmax):
                packing.unpack(address(argmax_tile), lanes, argmax, box, packed.channel, all_bins)


@helper
def _has_nan(packed: PackedBuffer, top: int, bottom: int) -> bool:
    """One look at each packed row spares every bin the test for NaN."""
    found = False
    for y in range(top, bottom):
        values = advance(packing.row_of(packed, y), packed.window.left * packed.lanes)
        for offset in range(packed.window.columns * packed.lanes):
            found |= values[offset] != values[offset]
    return found


@inlined
def _maximum(packed: PackedBuffer, bin: Window, width: int, like: Vector, like_index: Vector) -> tuple[Vector, Vector]:
    """The largest value other than NaN, and its first index. The compiler drops the index if it goes unused."""
    best, index = simd.full(like, -np.inf), simd.full(like_index, bin.top * width + bin.left)
    for y in range(bin.top, bin.top + bin.rows):
        row = packing.row_of(packed, y)
        for x in range(bin.left, bin.left + bin.columns):
            simd.no_unroll()
            pixel = load(row, x * packed.lanes, like)
            index = where_greater(pixel, best, simd.full(index, y * width + x), index)
            best = where_greater(pixel, best, pixel, best)
    return best, index


@inlined
def _first_index_of(packed: PackedBuffer, bin: Window, width: int, best: Vector, index: Vector) -> Vector:
    """The first pixel that holds the maximum `best`. The search runs backwards, so that the first match is kept."""
    for y in range(bin.top + bin.rows - 1, bin.top - 1, -1):
        row = packing.row_of(packed, y)
        for x in range(bin.left + bin.columns - 1, bin.left - 1, -1):
            simd.no_unroll()
            pixel = load(row, x * packed.lanes, best)
            index = where_greater(best, pixel, index, simd.full(index, y * width + x))
    return index


@inlined
def _first_nan(packed: PackedBuffer, bin: Window, width: int, best: Vector, index: Vector) -> tuple[Vector, Vector]:
    """In the lanes where the bin has a NaN, replace `best` and `index` with the first one."""
    for y in range(bin.top + bin.rows - 1, bin.top - 1, -1):
        row = packing.row_of(packed, y)
        for x in range(bin.left + bin.columns - 1, bin.left - 1, -1):
            simd.no_unroll()
            pixel = load(row, x * packed.lanes, best)
            index = where_nan(pixel, simd.full(index, y * width + x), index)
            best = where_nan(pixel, pixel, best)
    return best, index
