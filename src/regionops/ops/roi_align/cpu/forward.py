"""The forward pass: `output = Wy · X · Wxᵀ` for each box and channel, one axis at a time.

A first pass computes `X · Wxᵀ`: it sums each row that a box reads across each column of bins. A second adds those row
sums down each row of bins. Either pass keeps four sums going at once, so a pixel of the packed buffer need only be one
cache line, and the buffer stays in cache. Calls that would not repay packing go to the direct kernels instead.
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu import direct
from regionops.ops.common.cpu.axis_weights import AxisWeights, Plan, indptr_of
from regionops.ops.common.cpu.boxes import Rois
from regionops.ops.common.cpu.jobs import Groups, accumulator_type, channels_first, job_of, rows_of, run_jobs
from regionops.ops.common.pooling import BROKEN
from regionops.ops.roi_align.cpu import forward_channels_last
from regionops.ops.roi_align.cpu.levels import each_level
from regionops.ops.roi_align.shapes import AnyOptions, Inputs, Outputs, PyramidInputs
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, load, multiply_add, no_unroll, store

# Fill eight AVX2 registers with four sums of 16 float32 lanes, rather than one of 64. A packed buffer of 64 lanes
# outgrows the second-level cache on a map 304 pixels wide, and then takes 9.8 ms instead of 6.5 to fill with 124 MB.
_UNROLL = 4
_MIN_LANES = 8


def forward(
    options: AnyOptions, threads: int, x: Inputs[HostArray] | PyramidInputs[HostArray], out: Outputs[HostArray]
) -> None:
    for level in each_level(options, x.inputs, x.boxes):
        _run_level(threads, channels_first(out.output, options.layout), *level)


def _run_level(threads: int, output: HostArray, input: HostArray, rois: Rois, plan: Plan, order: HostArray) -> None:
    def run_packed(part: slice) -> None:
        dtype, (_, channels, bin_rows, bin_columns) = accumulator_type(input), output.shape
        lanes = _MIN_LANES if channels <= _MIN_LANES else CACHE_LINE // dtype.itemsize
        # Memory delivers cache lines in pairs, and in channels-last maps both belong to one pixel.
        packed_lanes = 2 * lanes if channels > lanes and input.strides[1] == input.itemsize else lanes
        rows = _max_rows(rois.support, plan.weights, bin_rows, bin_columns) + _UNROLL
        tile_size = (bin_rows * bin_columns + _UNROLL) * lanes
        scratch = (tile_size, dtype.type), (rows * _UNROLL * lanes, dtype.type), (rows, np.int64)
        arguments = rois, order[part], input, output, plan.weights, Constant(lanes), Constant(_UNROLL * lanes)
        run_jobs(roi_align_forward_packed, threads, *arguments, reads=plan.reads, lanes=packed_lanes, scratch=scratch)

    if forward_channels_last.supports(input):
        forward_channels_last.forward(threads, input, output, plan, rois, order, run_packed)
    else:
        direct.forward(threads, input, output, plan, order, run_packed)


class _BoxWeights(NamedTuple):
    """One box's part of the axis weights, and the rows of the map that the first pass sums."""

    row_indptr: Pointer
    column_indptr: Pointer
    indices: Pointer
    values: Pointer
    top: int
    rows: int
    is_dense: bool  # whether those are all rows from `top` on. If samples lie far apart, there is one for each entry


@kernel
def _max_rows(support: HostArray, weights: AxisWeights, bin_rows: int, bin_columns: int) -> int:
    """The most rows that the first pass sums for any box. `support` is `(K, 2, 2)`."""
    most = 0
    for box in range(len(support)):
        most = max(most, _weights_of(weights, box, bin_rows, bin_columns, support[box, 0, 0], support[box, 0, 1]).rows)
    return most


@kernel
def roi_align_forward_packed(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes or 2 * lanes)
    tile: HostArray,  # ((bins + _UNROLL) * lanes,)
    row_sums: HostArray,  # (rows * _UNROLL * lanes,): the first pass's result for _UNROLL columns of bins
    row_offsets: HostArray,  # (rows,): where each of those rows is in the packed buffer
    input: HostArray,  # (N, C, H, W)
    output: HostArray,  # (K, C, bin_rows, bin_columns)
    weights: AxisWeights,
    vector_lanes: Constant,
    unrolled_lanes: Constant,  # _UNROLL * lanes
) -> None:
    """A job computes the outputs of one group of boxes for one block of channels."""
    lanes = vector_lanes.value
    _, channels, bin_rows, bin_columns = output.shape
    all_bins = Window(0, 0, bin_rows, bin_columns)
    zero, wide_zero = simd.zeros(address(storage), lanes), simd.zeros(address(storage), unrolled_lanes.value)
    # The second pass also sums the columns beyond the last bin. That would be slow if they held subnormals.
    for offset in range(len(row_sums)):
        address(row_sums)[offset] = 0
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, storage.shape[1])
        loaded = 0
        initial = simd.full(wide_zero, np.nan) if packed.image == BROKEN else wide_zero
        for rank in range(start, stop):
            poll_interrupt()
            box = groups.order[rank]
            top, bottom = rows_of(groups, box, packed)
            loaded = packing.load_rows(input, packed, loaded, top, bottom)
            own = _weights_of(weights, box, bin_rows, bin_columns, top, bottom)
            _locate_rows(own, packed, address(row_offsets))
            for lane in range(0, min(packed.lanes, channels - packed.channel), lanes):
                # Go from right to left, since the last columns may be too few and spill into the tile's next row.
                for left in range((bin_columns - 1) // _UNROLL * _UNROLL, -1, -_UNROLL):
                    columns = left, min(left + _UNROLL, bin_columns)
                    _sum_across(own, columns, packed, lane, address(row_offsets), address(row_sums), lanes, zero)
                    for bin_row in range(bin_rows):
                        total = _sum_down(own, bin_row, address(row_sums), lanes, initial)
                        store(address(tile), (bin_row * bin_columns + left) * lanes, total)
                packing.unpack(address(tile), lanes, output, box, packed.channel + lane, all_bins)


@inlined
def _weights_of(weights: AxisWeights, box: int, bin_rows: int, bin_columns: int, top: int, bottom: int) -> _BoxWeights:
    row_indptr, column_indptr = indptr_of(weights, box, bin_rows, bin_columns)
    height, entries = bottom - top, row_indptr[bin_rows] - row_indptr[0]
    indices, values = address(weights.indices), address(weights.values)
    return _BoxWeights(row_indptr, column_indptr, indices, values, top, min(height, entries), height <= entries)


@inlined
def _locate_rows(box: _BoxWeights, packed: PackedBuffer, row_offsets: Pointer) -> None:
    """The last row is repeated, so that the first pass can always take `_UNROLL` rows."""
    for slot in range(box.rows + _UNROLL - 1 if box.rows else 0):
        no_unroll()
        row = min(slot, box.rows - 1)
        y = box.top + row if box.is_dense else box.indices[box.row_indptr[0] + row]
        row_offsets[slot] = packing.row_offset(packed, y)


@inlined
def _sum_across(
    box: _BoxWeights,
    bin_columns: tuple[int, int],
    packed: PackedBuffer,
    lane: int,
    row_offsets: Pointer,
    row_sums: Pointer,
    lanes: int,
    zero: Vector,
) -> None:
    """The first pass, for a range of up to four columns of bins, and four rows of the map at a time."""
    data, row_stride = advance(packed.data, lane), _UNROLL * lanes
    for row in range(0, box.rows, _UNROLL):
        starts, sums = advance(row_offsets, row), advance(row_sums, row * row_stride)
        rows = advance(data, starts[0]), advance(data, starts[1]), advance(data, starts[2]), advance(data, starts[3])
        for bin_column in range(*bin_columns):
            first = second = third = fourth = zero
            for j in range(box.column_indptr[bin_column], box.column_indptr[bin_column + 1]):
                no_unroll()
                weight, offset = box.values[j], box.indices[j] * packed.lanes
                first = multiply_add(weight, load(rows[0], offset, zero), first)
                second = multiply_add(weight, load(rows[1], offset, zero), second)
                third = multiply_add(weight, load(rows[2], offset, zero), third)
                fourth = multiply_add(weight, load(rows[3], offset, zero), fourth)
            store(sums, 0, first)
            store(sums, row_stride, second)
            store(sums, 2 * row_stride, third)
            store(sums, 3 * row_stride, fourth)
            sums = advance(sums, lanes)


@inlined
def _sum_down(box: _BoxWeights, bin_row: int, row_sums: Pointer, lanes: int, total: Vector) -> Vector:
    """The second pass, for one row of bins. `total` holds four neighbouring bins."""
    for i in range(box.row_indptr[bin_row], box.row_indptr[bin_row + 1]):
        no_unroll()
        row = box.indices[i] - box.top if box.is_dense else i - box.row_indptr[0]
        total = multiply_add(box.values[i], load(row_sums, row * _UNROLL * lanes, total), total)
    return total
