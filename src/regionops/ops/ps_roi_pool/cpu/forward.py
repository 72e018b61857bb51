"""The forward pass: `wy · X · wx` for each item, one vector of output channels at a time.

A job packs the input planes of one position, and computes the items that read them into the staging buffer. Without
offsets, calls that would not repay packing go to the direct kernel instead.
"""

import numpy as np

from regionops.ops.common.cpu import direct, strategy
from regionops.ops.common.cpu.jobs import channels_first
from regionops.ops.common.pooling import BROKEN, PADDING
from regionops.ops.ps_roi_pool.cpu.axis_weights import Items, item_weights, items_of, load_boxes, support_of
from regionops.ops.ps_roi_pool.cpu.jobs import Jobs, Scratch, job_of, reads_little, room_in, row_in, run_jobs, split_of
from regionops.ops.ps_roi_pool.cpu.staging import empty_staging, from_staging, item_in
from regionops.ops.ps_roi_pool.shapes import AnyOptions, DeformInputs, Inputs, Outputs
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, load, multiply_add, store


def forward(
    options: AnyOptions, threads: int, x: Inputs[HostArray] | DeformInputs[HostArray], out: Outputs[HostArray]
) -> None:
    def run_packed(part: slice) -> None:
        items = items_of(options, plan.images[part], spans, plan.weights, x.offset)
        own = output[part]
        staging = empty_staging(items, own, threads)
        staging[:, :, items.images == PADDING] = 0
        staging[:, :, items.images == BROKEN] = np.nan
        run_jobs(ps_roi_pool_forward_packed, threads, items, input, staging)
        from_staging(staging, own, threads)

    input, output = channels_first(x.input, options.layout), channels_first(out.output, options.layout)
    plan, spans = load_boxes(options, x.boxes, input.shape)
    if x.offset is None:
        direct.forward(threads, input, output, plan, np.arange(len(spans)), run_packed)
    else:
        run_packed(strategy.ALL)


@kernel
def ps_roi_pool_forward_packed(
    first: int,
    last: int,
    jobs: Jobs,
    block_channels: Constant,
    scratch: Scratch,
    items: Items,
    input: HostArray,  # (positions, N, output channels, H, W)
    output: HostArray,  # staged: (classes, channel blocks, K, bin_rows, bin_columns, lanes)
) -> None:
    """A job computes the items of one image, class and position, for one block of channels and one split of boxes."""
    lanes, map_size = block_channels.value, input.shape[3:]
    packed, room = address(scratch.packed), room_in(scratch)
    zero = simd.zeros(packed, lanes)
    for index in range(first, last):
        job = job_of(index, jobs, items.rule, lanes)
        start, stop = split_of(jobs.indptr[job.image], jobs.indptr[job.image + 1], jobs, job)
        planes, window = input[job.position, :, job.channels], Window(0, 0, *map_size)
        packs_per_item = reads_little(items, job, jobs.order[start:stop], window)
        if not packs_per_item:
            packing.pack(planes, job.image, 0, window, packed, lanes)
        for box in jobs.order[start:stop]:
            poll_interrupt()
            for bin_row in range(*job.bin_rows):
                for bin_column in range(*job.bin_columns):
                    wy, rows, wx, columns = item_weights(items, box, job.class_, bin_row, bin_column, map_size, room)
                    if packs_per_item and min(rows, columns) > 0:
                        window = support_of(wy, rows, wx, columns)
                        packing.pack(planes, job.image, 0, window, packed, lanes)
                    total = simd.full(zero, np.nan) if rows == BROKEN else zero
                    for i in range(rows):
                        row = row_in(packed, window, wy.indices[i], lanes)
                        row_total = zero  # one running sum of a million pixels would lose two digits
                        for j in range(columns):
                            simd.no_unroll()
                            pixel = load(row, wx.indices[j] * lanes, zero)
                            row_total = multiply_add(wx.values[j], pixel, row_total)
                        total = multiply_add(wy.values[i], row_total, total)
                    store(item_in(output, job.class_, job.block, box, bin_row, bin_column), 0, total)
