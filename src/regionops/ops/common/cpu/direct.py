"""Average pooling and its `grad_input` directly on the maps, for calls that touch too little of them to repay packing.

Each function estimates both costs, and runs either its own kernel or the caller's `run_packed`. The sums run in the
same order in both, so the choice changes no bit.
"""

import functools
from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu import strategy
from regionops.ops.common.cpu.axis_weights import AxisWeights, Plan, indptr_of
from regionops.ops.common.cpu.jobs import run_in_parallel
from regionops.ops.common.cpu.strategy import Strategy
from regionops.ops.common.pooling import BROKEN
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.clearing import clear
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.moves import TRANSPOSE_SIDE
from regionops.runtime.cpu.simd import address, advance, gather, multiply_add, scatter
from regionops.runtime.spec import ceil_divide

_ONE_LANE, _FOUR_LANES = Constant(1), Constant(4)

# Costs, where packing one pixel of one channel costs 1. Of 252 cases with 1 to 1024 boxes and 3 to 256 channels, seven
# lost over a fifth by these estimates, and at most 1.9×.
_READ_COST, _ADD_COST, _BIN_COST = 2, 4, 8  # in the direct kernels: to read a pixel, to add to one, and for each bin
_PACKING_OVERHEAD = 100_000  # the Python around the packed kernels
_SCALAR_COPY_COST = 4  # to pack a pixel when there are too few channels to transpose


def forward(
    thread_count: int, input: HostArray, output: HostArray, plan: Plan, order: HostArray, run_packed: Strategy
) -> None:
    """Fill `output[order]`."""

    def run_direct(part: slice) -> None:
        boxes, planes = order[part], _planes(output.shape[2:], plan.grid)
        arguments = boxes, _lanes(output), input, output, plan.images, plan.weights, planes
        run_in_parallel(average_forward_direct, len(boxes), _threads_for(thread_count, plan, output), *arguments)

    _run_cheaper(run_direct, run_packed, _READ_COST * plan.reads, plan.copies, output)


def backward_input(
    thread_count: int, grad_input: HostArray, grad_output: HostArray, plan: Plan, order: HostArray, run_packed: Strategy
) -> None:
    """Fill `grad_input`. `order` must be the order in which `run_packed` takes the boxes."""

    def run_direct(part: slice) -> None:
        clear(grad_input, thread_count)
        lanes, planes = _lanes(grad_output), _planes(grad_output.shape[2:], plan.grid)
        arguments = order[part], lanes, grad_input, grad_output, plan.images, plan.weights, planes
        blocks = ceil_divide(grad_output.shape[1], lanes.value)
        run_in_parallel(average_grad_input_direct, blocks, _threads_for(thread_count, plan, grad_output), *arguments)

    if grad_input.itemsize == 2:  # half types are too coarse to accumulate in
        run_packed(strategy.ALL)
    else:
        copies = grad_input.size / grad_output.shape[1]
        _run_cheaper(run_direct, run_packed, _ADD_COST * plan.reads, copies, grad_output)


def _run_cheaper(run_direct: Strategy, run_packed: Strategy, cost: float, copies: float, pooled: HostArray) -> None:
    """The `cost` of the first and the `copies` of the second are for one channel."""
    if _lanes(pooled) is _ONE_LANE:  # packing would give no vectors to gain from
        run_direct(strategy.ALL)
        return
    channels = pooled.shape[1]
    packed_cost = copies * (_SCALAR_COPY_COST if channels < TRANSPOSE_SIDE else 1) + _PACKING_OVERHEAD / channels
    strategy.run_chosen(run_direct, run_packed, cost < packed_cost, pooled)


def _lanes(pooled: HostArray) -> Constant:
    return _FOUR_LANES if pooled.shape[1] >= 3 else _ONE_LANE


def _threads_for(thread_count: int, plan: Plan, pooled: HostArray) -> int:
    return threads.useful_count(thread_count, int(_READ_COST * plan.reads) * pooled.shape[1] + _BIN_COST * pooled.size)


@functools.lru_cache(maxsize=64)
def _planes(bins: tuple[int, int], grid: tuple[int, int]) -> HostArray:
    """What each row of bins, and then each column of bins, adds to the index of the input channel that a bin reads."""
    rows, columns = (np.arange(count) * positions // count for count, positions in zip(bins, grid, strict=True))
    return np.concatenate([rows * grid[1], columns])


@kernel
def average_forward_direct(
    first: int,
    last: int,
    order: HostArray,  # the indices of the boxes to run
    block_channels: Constant,
    input: HostArray,  # (N, C * positions, H, W)
    output: HostArray,  # (K, C, bin_rows, bin_columns)
    images: HostArray,  # (K,)
    weights: AxisWeights,
    planes: HostArray,  # (bin_rows + bin_columns,)
) -> None:
    """A job computes all outputs of one box, gathering a block of channels at a time."""
    lanes, (_, channels, bin_rows, bin_columns) = block_channels.value, output.shape
    source, target = _strides(input, input.shape[1] // channels), _strides(output, 1)
    indices, values = address(weights.indices), address(weights.values)
    row_planes, column_planes = address(planes), advance(address(planes), bin_rows)
    zero = simd.zeros(values, lanes)
    for box in order[first:last]:
        initial = simd.full(zero, np.nan) if images[box] == BROKEN else zero
        row_indptr, column_indptr = indptr_of(weights, box, bin_rows, bin_columns)
        for channel in range(0, channels, lanes):
            poll_interrupt()
            remaining = channels - channel
            image = advance(address(input), images[box] * source.image + channel * source.channel)
            bins = advance(address(output), box * target.image + channel * target.channel)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    plane = advance(image, (row_planes[bin_row] + column_planes[bin_column]) * source.plane)
                    j_start, j_stop = column_indptr[bin_column], column_indptr[bin_column + 1]
                    total = initial
                    for i in range(row_indptr[bin_row], row_indptr[bin_row + 1]):
                        row = advance(plane, indices[i] * source.row)
                        row_total = zero
                        for j in range(j_start, j_stop):
                            simd.no_unroll()
                            pixel = gather(row, indices[j] * source.column, source.channel, remaining, zero)
                            row_total = multiply_add(values[j], pixel, row_total)
                        total = multiply_add(values[i], row_total, total)
                    scatter(bins, bin_row * target.row + bin_column * target.column, target.channel, remaining, total)


@kernel
def average_grad_input_direct(
    first: int,
    last: int,
    order: HostArray,  # the indices of the boxes to run
    block_channels: Constant,
    grad_input: HostArray,  # (N, C * positions, H, W), zeroed
    grad_output: HostArray,  # (K, C, bin_rows, bin_columns)
    images: HostArray,  # (K,)
    weights: AxisWeights,
    planes: HostArray,  # (bin_rows + bin_columns,)
) -> None:
    """A job owns one block of channels of `grad_input`, and adds all boxes to it in order."""
    lanes, (_, channels, bin_rows, bin_columns) = block_channels.value, grad_output.shape
    source, target = _strides(grad_output, 1), _strides(grad_input, grad_input.shape[1] // channels)
    indices, values = address(weights.indices), address(weights.values)
    row_planes, column_planes = address(planes), advance(address(planes), bin_rows)
    zero = simd.zeros(values, lanes)
    for box in order:
        row_indptr, column_indptr = indptr_of(weights, box, bin_rows, bin_columns)
        for channel in range(first * lanes, last * lanes, lanes):
            poll_interrupt()
            remaining = channels - channel
            image = advance(address(grad_input), images[box] * target.image + channel * target.channel)
            bins = advance(address(grad_output), box * source.image + channel * source.channel)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    plane = advance(image, (row_planes[bin_row] + column_planes[bin_column]) * target.plane)
                    bin_offset = bin_row * source.row + bin_column * source.column
                    grad = gather(bins, bin_offset, source.channel, remaining, zero)
                    for i in range(row_indptr[bin_row], row_indptr[bin_row + 1]):
                        for j in range(column_indptr[bin_column], column_indptr[bin_column + 1]):
                            simd.no_unroll()
                            offset = indices[i] * target.row + indices[j] * target.column
                            total = gather(plane, offset, target.channel, remaining, zero)
                            total = multiply_add(values[i] * values[j], grad, total)
                            scatter(plane, offset, target.channel, remaining, total)


class _PlaneStrides(NamedTuple):
    """In elements. From one output channel to the next, the maps have a plane for each position."""

    image: int
    channel: int
    plane: int
    row: int
    column: int


@inlined
def _strides(array: HostArray, positions: int) -> _PlaneStrides:
    image, plane, row, column = simd.element_strides(array)
    return _PlaneStrides(image, positions * plane, plane, row, column)
