"""The forward pass: four pixels of a packed buffer for each sample, one vector of channels at a time."""

import numpy as np

from regionops.ops.common.cpu.jobs import Groups, channels_first, job_of, rows_of, run_jobs, tile_layout
from regionops.ops.common.pooling import BROKEN
from regionops.ops.roi_align_rotated.cpu import samples
from regionops.ops.roi_align_rotated.cpu.samples import Roi, RoiTable, place_boxes
from regionops.ops.roi_align_rotated.shapes import Inputs, Options, Outputs
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Vector, address, load, multiply_add, no_unroll, store


def forward(options: Options, threads: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    input, output = channels_first(x.input, options.layout), channels_first(out.output, options.layout)
    rois, table, reads = place_boxes(options, x.boxes, input.shape)
    lanes, tile_size, dtype = tile_layout(output)
    arguments = threads, rois, rois.order(), input, output, table, Constant(lanes)
    run_jobs(roi_align_rotated_forward, *arguments, reads=reads, lanes=lanes, scratch=[(tile_size, dtype)])


@kernel
def roi_align_rotated_forward(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes)
    tile: HostArray,  # (bins * lanes,)
    input: HostArray,  # (N, C, H, W)
    output: HostArray,  # (K, C, bin_rows, bin_columns)
    table: RoiTable,
    block_channels: Constant,
) -> None:
    """A job computes the outputs of one group of boxes for one block of channels."""
    lanes = block_channels.value
    _, channels, bin_rows, bin_columns = output.shape
    zero = simd.zeros(address(storage), lanes)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        loaded, initial = 0, simd.full(zero, np.nan) if packed.image == BROKEN else zero
        for rank in range(start, stop):
            box = groups.order[rank]
            top, bottom = rows_of(groups, box, packed)
            loaded = packing.load_rows(input, packed, loaded, top, bottom)
            roi = samples.roi_at(table, box)
            for bin_row in range(bin_rows):
                first_row, stop_row = samples.window_rows(roi, bin_row)
                for bin_column in range(bin_columns):
                    poll_interrupt()
                    total = initial
                    for row in range(first_row, stop_row):  # one running sum of a million samples would lose two digits
                        v = samples.position(roi.rows, bin_row, row)
                        total = multiply_add(samples.inv_count(roi), _sum_row(packed, roi, bin_column, v, zero), total)
                    store(address(tile), (bin_row * bin_columns + bin_column) * lanes, total)
            packing.unpack(address(tile), lanes, output, box, packed.channel, Window(0, 0, bin_rows, bin_columns))


@inlined
def _sum_row(packed: PackedBuffer, roi: Roi, bin_column: int, v: float, total: Vector) -> Vector:
    one = np.float32(1)
    for column in range(*samples.window_columns(roi, bin_column, v)):
        no_unroll()
        at = samples.locate(roi, samples.position(roi.columns, bin_column, column), v)
        if at.is_inside:
            upper, lower = packing.row_of(packed, at.top), packing.row_of(packed, at.bottom)
            left, right = at.left * packed.lanes, at.right * packed.lanes
            total = multiply_add((one - at.down) * (one - at.across), load(upper, left, total), total)
            total = multiply_add((one - at.down) * at.across, load(upper, right, total), total)
            total = multiply_add(at.down * (one - at.across), load(lower, left, total), total)
            total = multiply_add(at.down * at.across, load(lower, right, total), total)
    return total
