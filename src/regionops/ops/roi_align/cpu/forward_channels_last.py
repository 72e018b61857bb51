"""The forward pass directly on channels-last maps, where a pixel already is a run of vectors.

Packing would take a sliver of each pixel, which memory delivers far more slowly than whole pixels. The sums run in the
same order as in the packed kernel, so the choice between the two changes no bit.
"""

import math

import numpy as np

from regionops.ops.common.cpu import strategy
from regionops.ops.common.cpu.axis_weights import AxisWeights, Plan, indptr_of
from regionops.ops.common.cpu.boxes import Rois
from regionops.ops.common.cpu.jobs import SCRATCH_BYTES
from regionops.ops.common.cpu.strategy import Strategy
from regionops.ops.common.pooling import BROKEN
from regionops.runtime.cpu import packing, simd, threads
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, load, multiply_add, no_unroll, store
from regionops.runtime.spec import ceil_divide

_VECTOR_BYTES = 256  # eight AVX2 registers
_VECTORS = 4  # of each pixel at a time, which is a long enough run for the processor's prefetching
# Take the boxes from left to right in strips of this many rows, so that they share cached pixels. It gains a tenth.
_STRIP_ROWS = 24
# Pack the maps after all if each packed pixel would be read this often. At 3.5 reads, packing took 22.6 ms against
# 13.8. From 31 to 103, neither strategy was ahead by over a third.
_READS_PER_COPY = 48


def supports(input: HostArray) -> bool:
    """A pixel must be at least one contiguous vector. Half types are packed, which converts each pixel only once."""
    size = input.itemsize
    return size > 2 and input.strides[1] == size != input.strides[3] and input.shape[1] * size >= _VECTOR_BYTES


def forward(
    thread_count: int,
    input: HostArray,
    output: HostArray,
    plan: Plan,
    rois: Rois,
    order: HostArray,
    run_packed: Strategy,
) -> None:
    """Fill `output[order]`."""

    def run_direct(part: slice) -> None:
        def worker(turns: threads.JobRanges) -> None:
            tiles = aligned_empty((vectors, *output.shape[2:], lanes), input.dtype)
            for first, last in turns:
                own = boxes[first:last]
                roi_align_forward_channels_last(own, Constant(lanes), tiles, input, output, rois.images, plan.weights)

        lanes, boxes = _VECTOR_BYTES // input.itemsize, order[part]
        lefts, strips = rois.support[boxes, 1, 0], rois.support[boxes, 0, 0] // _STRIP_ROWS
        boxes = boxes[np.lexsort((lefts, strips, rois.images[boxes]))]
        vectors = min(ceil_divide(input.shape[1], lanes), _VECTORS)
        affordable = max(input.nbytes, SCRATCH_BYTES) // (vectors * math.prod(output.shape[2:]) * _VECTOR_BYTES)
        elements = output.size + int(plan.reads) * input.shape[1] // _VECTORS
        threads.parallel_for(worker, len(boxes), threads.useful_count(max(min(thread_count, affordable), 1), elements))

    strategy.run_chosen(run_direct, run_packed, plan.reads < _READS_PER_COPY * plan.copies, output)


@kernel
def roi_align_forward_channels_last(
    order: HostArray,  # the indices of the boxes to run
    vector_lanes: Constant,
    tiles: HostArray,  # (vectors, bin_rows, bin_columns, lanes)
    input: HostArray,  # (N, C, H, W), with contiguous channels
    output: HostArray,  # (K, C, bin_rows, bin_columns)
    images: HostArray,  # (K,)
    weights: AxisWeights,
) -> None:
    """A job computes all outputs of one box. A last vector of channels that is not full overlaps the one before."""
    lanes, (_, channels, bin_rows, bin_columns) = vector_lanes.value, output.shape
    strides, tile_size = simd.element_strides(input), bin_rows * bin_columns * lanes
    zero = simd.zeros(address(tiles), lanes)
    for box in order:
        image = advance(address(input), images[box] * strides[0])
        initial = simd.full(zero, np.nan) if images[box] == BROKEN else zero
        row_indptr, column_indptr = indptr_of(weights, box, bin_rows, bin_columns)
        for first in range(0, channels, _VECTORS * lanes):
            poll_interrupt()
            vectors = min((channels - first + lanes - 1) // lanes, _VECTORS)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    i_range, j_range = advance(row_indptr, bin_row), advance(column_indptr, bin_column)
                    bin = advance(address(tiles), (bin_row * bin_columns + bin_column) * lanes)
                    for vector in range(vectors):
                        no_unroll()
                        corner = advance(image, min(first + vector * lanes, channels - lanes))
                        store(bin, vector * tile_size, _sum_bin(corner, strides, weights, i_range, j_range, initial))
            for vector in range(vectors):
                tile = advance(address(tiles), vector * tile_size)
                channel = min(first + vector * lanes, channels - lanes)
                packing.unpack(tile, lanes, output, box, channel, Window(0, 0, bin_rows, bin_columns))


@inlined
def _sum_bin(
    corner: Pointer, strides: tuple[int, ...], weights: AxisWeights, i_range: Pointer, j_range: Pointer, total: Vector
) -> Vector:
    """`i_range` and `j_range` point into `indptr`, at the start and stop of the bin's row and column entries."""
    indices, values = address(weights.indices), address(weights.values)
    for i in range(i_range[0], i_range[1]):
        row, row_total = advance(corner, indices[i] * strides[2]), simd.full(total, 0)
        for j in range(j_range[0], j_range[1]):
            no_unroll()
            row_total = multiply_add(values[j], load(row, indices[j] * strides[3], total), row_total)
        total = multiply_add(values[i], row_total, total)
    return total
