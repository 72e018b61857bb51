"""The backward pass: each sample adds its bin's gradient to four pixels of a packed buffer.

As in `roi_align`, the work is divided by the pixels that it writes, and the boxes come sorted by their top row.
"""

import numpy as np

from regionops.ops.common.cpu.jobs import Groups, channels_first, job_of, rows_of, run_jobs, tile_layout
from regionops.ops.roi_align_rotated.cpu import samples
from regionops.ops.roi_align_rotated.cpu.samples import Roi, RoiTable, place_boxes
from regionops.ops.roi_align_rotated.shapes import BackwardInputs, Grads, Options
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Vector, address, load, multiply_add, no_unroll, store


def backward(options: Options, threads: int, x: BackwardInputs[HostArray], out: Grads[HostArray]) -> None:
    grad_input, grad_output = (
        channels_first(out.grad_input, options.layout),
        channels_first(x.grad_output, options.layout),
    )
    rois, table, reads = place_boxes(options, x.boxes, grad_input.shape)
    lanes, tile_size, dtype = tile_layout(grad_output)
    arguments, scratch = (rois, rois.order(), grad_input, grad_output, table, Constant(lanes)), [(tile_size, dtype)]
    run_jobs(
        roi_align_rotated_backward, threads, *arguments, reads=reads, lanes=lanes, scratch=scratch, writes_maps=True
    )


@kernel
def roi_align_rotated_backward(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes), zeroed
    tile: HostArray,  # (bins * lanes,)
    grad_input: HostArray,  # (N, C, H, W)
    grad_output: HostArray,  # (K, C, bin_rows, bin_columns)
    table: RoiTable,
    block_channels: Constant,
) -> None:
    """A job owns some rows of one image for one block of channels, and adds all of the image's boxes in order."""
    lanes = block_channels.value
    _, channels, bin_rows, bin_columns = grad_output.shape
    zero = simd.zeros(address(storage), lanes)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        flushed = packed.window.top
        for rank in range(start, stop):
            box, next_box = groups.order[rank], groups.order[min(rank + 1, stop - 1)]
            top, bottom = rows_of(groups, box, packed)
            if top == bottom:
                continue
            flushed = packing.make_room(packed, grad_input, flushed, top, bottom)
            packing.pack(grad_output, box, packed.channel, Window(0, 0, bin_rows, bin_columns), address(tile), lanes)
            roi = samples.roi_at(table, box)
            for bin in range(bin_rows * bin_columns):
                poll_interrupt()
                packing.prefetch_bin(grad_output, next_box, packed.channel, bin, lanes)
                grad = load(address(tile), bin * lanes, zero) * samples.inv_count(roi)
                for row in range(*samples.window_rows(roi, bin // bin_columns)):
                    v = samples.position(roi.rows, bin // bin_columns, row)
                    _add_row(packed, (top, bottom), roi, bin % bin_columns, v, grad)
        packing.flush_rows(packed, grad_input, flushed, packed.window.top + packed.window.rows)


@inlined
def _add_row(
    packed: PackedBuffer, own_rows: tuple[int, int], roi: Roi, bin_column: int, v: float, grad: Vector
) -> None:
    one = np.float32(1)
    for column in range(*samples.window_columns(roi, bin_column, v)):
        no_unroll()
        at = samples.locate(roi, samples.position(roi.columns, bin_column, column), v)
        left, right = at.left * packed.lanes, at.right * packed.lanes
        for y in range(max(at.top, own_rows[0]), min(at.bottom + 1, own_rows[1]) if at.is_inside else 0):
            no_unroll()
            row, weight = packing.row_of(packed, y), one - at.down if y == at.top else at.down
            store(row, left, multiply_add(weight * (one - at.across), grad, load(row, left, grad)))
            store(row, right, multiply_add(weight * at.across, grad, load(row, right, grad)))
