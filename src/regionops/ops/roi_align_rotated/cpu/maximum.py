"""Both passes of max RoI align. Each channel has a winner of its own, so the backward pass goes channel by channel."""

import numpy as np

from regionops.ops.common.cpu.jobs import Groups, channels_first, job_of, rows_of, run_jobs, tile_layout
from regionops.ops.common.pooling import BROKEN
from regionops.ops.roi_align_rotated.cpu import samples
from regionops.ops.roi_align_rotated.cpu.samples import Roi, RoiTable, Sample, place_boxes
from regionops.ops.roi_align_rotated.shapes import Grads, Inputs, MaxBackwardInputs, MaxOutputs, Options
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Vector, address, advance, full, load, store, where_greater, where_nan


def forward(options: Options, threads: int, x: Inputs[HostArray], out: MaxOutputs[HostArray]) -> None:
    input, output, argmax_y, argmax_x = (channels_first(array, options.layout) for array in (x.input, *out))
    rois, table, reads = place_boxes(options, x.boxes, input.shape)
    lanes, tile_size, dtype = tile_layout(output)
    arguments = threads, rois, rois.order(), input, output, argmax_y, argmax_x, table, Constant(lanes)
    run_jobs(max_roi_align_forward, *arguments, reads=reads, lanes=lanes, scratch=[(3 * tile_size, dtype)])


def backward(options: Options, threads: int, x: MaxBackwardInputs[HostArray], out: Grads[HostArray]) -> None:
    arrays = [channels_first(array, options.layout) for array in (*out, x.grad_output, x.argmax_y, x.argmax_x)]
    rois, table, reads = place_boxes(options, x.boxes, arrays[0].shape)
    lanes, tile_size, dtype = tile_layout(arrays[1])
    arguments = threads, rois, rois.order(), arrays[0], arrays[1], arrays[2], arrays[3], table
    run_jobs(
        max_roi_align_backward, *arguments, reads=reads, lanes=lanes, scratch=[(3 * tile_size, dtype)], writes_maps=True
    )


@kernel
def max_roi_align_forward(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes)
    tiles: HostArray,  # (3 * bins * lanes,): for the three results
    input: HostArray,  # (N, C, H, W)
    output: HostArray,  # (K, C, bin_rows, bin_columns)
    argmax_y: HostArray,
    argmax_x: HostArray,
    table: RoiTable,
    block_channels: Constant,
) -> None:
    """A job computes the results of one group of boxes for one block of channels."""
    lanes, size, tile = block_channels.value, len(tiles) // 3, address(tiles)
    _, channels, bin_rows, bin_columns = output.shape
    zero, all_bins = simd.zeros(tile, lanes), Window(0, 0, bin_rows, bin_columns)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        loaded, empty = 0, full(zero, np.nan) if packed.image == BROKEN else zero
        for rank in range(start, stop):
            box = groups.order[rank]
            loaded = packing.load_rows(input, packed, loaded, *rows_of(groups, box, packed))
            roi = samples.roi_at(table, box)
            for bin in range(bin_rows * bin_columns):
                poll_interrupt()
                best, y, x = _largest_sample(packed, roi, bin // bin_columns, bin % bin_columns, empty)
                store(tile, bin * lanes, best)
                store(tile, size + bin * lanes, y)
                store(tile, 2 * size + bin * lanes, x)
            packing.unpack(tile, lanes, output, box, packed.channel, all_bins)
            packing.unpack(advance(tile, size), lanes, argmax_y, box, packed.channel, all_bins)
            packing.unpack(advance(tile, 2 * size), lanes, argmax_x, box, packed.channel, all_bins)


@inlined
def _largest_sample(packed: PackedBuffer, roi: Roi, bin_row: int, bin_column: int, empty: Vector) -> tuple[Vector, ...]:
    """Its value, its y and its x. A NaN beats every number."""
    best, y, x, is_first = empty, full(empty, -1), full(empty, -1), True
    for row in range(*samples.window_rows(roi, bin_row)):
        v = samples.position(roi.rows, bin_row, row)
        for column in range(*samples.window_columns(roi, bin_column, v)):
            at = samples.locate(roi, samples.position(roi.columns, bin_column, column), v)
            value = _interpolate(packed, at, empty) if at.is_inside else full(empty, 0)
            own_y = full(empty, at.top + at.down if at.is_inside else -1)
            own_x = full(empty, at.left + at.across if at.is_inside else -1)
            if is_first:
                best, y, x, is_first = value, own_y, own_x, False
            y, x = _if_it_wins(value, best, own_y, y), _if_it_wins(value, best, own_x, x)
            best = _if_it_wins(value, best, value, best)
    return best, y, x


@inlined
def _if_it_wins(value: Vector, best: Vector, chosen: Vector, otherwise: Vector) -> Vector:
    return where_nan(best, otherwise, where_nan(value, chosen, where_greater(value, best, chosen, otherwise)))


@inlined
def _interpolate(packed: PackedBuffer, at: Sample, like: Vector) -> Vector:
    """Rounded step by step as on the GPU, so that the same sample wins there."""
    upper, lower, one = packing.row_of(packed, at.top), packing.row_of(packed, at.bottom), np.float32(1)
    left, right = at.left * packed.lanes, at.right * packed.lanes
    total = (one - at.down) * (one - at.across) * load(upper, left, like)
    total = total + (one - at.down) * at.across * load(upper, right, like)
    total = total + at.down * (one - at.across) * load(lower, left, like)
    return total + at.down * at.across * load(lower, right, like)


@kernel
def max_roi_align_backward(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes), zeroed
    tiles: HostArray,  # (3 * bins * lanes,)
    grad_input: HostArray,  # (N, C, H, W)
    grad_output: HostArray,  # (K, C, bin_rows, bin_columns)
    argmax_y: HostArray,
    argmax_x: HostArray,
    table: RoiTable,
) -> None:
    """A job owns some rows of one image for one block of channels. An argmax outside its box's support is left out."""
    lanes, size, tile = storage.shape[1], len(tiles) // 3, address(tiles)
    _, channels, bin_rows, bin_columns = grad_output.shape
    all_bins, one = Window(0, 0, bin_rows, bin_columns), np.float32(1)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        flushed = packed.window.top
        for box in groups.order[start:stop]:
            poll_interrupt()
            (top, bottom), (_, left, _, right) = rows_of(groups, box, packed), samples.roi_at(table, box).support
            if top == bottom:
                continue
            flushed = packing.make_room(packed, grad_input, flushed, top, bottom)
            packing.pack(grad_output, box, packed.channel, all_bins, tile, lanes)
            packing.pack(argmax_y, box, packed.channel, all_bins, advance(tile, size), lanes)
            packing.pack(argmax_x, box, packed.channel, all_bins, advance(tile, 2 * size), lanes)
            for entry in range(size):
                grad, y, x = tile[entry], tile[size + entry], tile[2 * size + entry]
                if top - 1 < y < bottom and left <= x <= right - 1 and y >= 0:
                    across, lane = x - np.floor(x), entry % lanes
                    for row in range(max(int(y), top), min(int(np.ceil(y)) + 1, bottom)):
                        pixels, term = packing.row_of(packed, row), grad * (one - abs(y - np.float32(row)))
                        pixels[int(x) * lanes + lane] += term * (one - across)
                        pixels[int(np.ceil(x)) * lanes + lane] += term * across
        packing.flush_rows(packed, grad_input, flushed, packed.window.top + packed.window.rows)
