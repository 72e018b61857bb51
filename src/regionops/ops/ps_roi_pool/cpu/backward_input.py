"""The backward pass to the maps: each item adds its `grad_output`, times `wy[i] * wx[j]`, to the pixels that it read.

Items overlap, so the work is divided by the pixels that it writes, and needs no atomics. Without offsets, calls that
would not repay packing go to the direct kernel instead.
"""

import numpy as np

from regionops.ops.common.cpu import direct, strategy
from regionops.ops.common.cpu.jobs import channels_first
from regionops.ops.ps_roi_pool.cpu.axis_weights import Items, item_weights, items_of, load_boxes
from regionops.ops.ps_roi_pool.cpu.jobs import Jobs, Scratch, job_of, room_in, row_in, run_jobs, split_of
from regionops.ops.ps_roi_pool.cpu.staging import item_in, to_staging
from regionops.ops.ps_roi_pool.shapes import AnyOptions, BackwardInputs, DeformBackwardInputs, GradInput
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, load, multiply_add, store


def backward_input(
    options: AnyOptions,
    threads: int,
    x: BackwardInputs[HostArray] | DeformBackwardInputs[HostArray],
    out: GradInput[HostArray],
) -> None:
    def run_packed(part: slice) -> None:
        items = items_of(options, plan.images[part], spans, plan.weights, x.offset)
        staging = to_staging(items, grad_output[part], threads)
        run_jobs(ps_roi_pool_grad_input_packed, threads, items, grad_input, staging, writes_maps=True)

    grad_input = channels_first(out.grad_input, options.layout)
    grad_output = channels_first(x.grad_output, options.layout)
    plan, spans = load_boxes(options, x.boxes, grad_input.shape)
    if x.offset is None:
        direct.backward_input(threads, grad_input, grad_output, plan, np.arange(len(spans)), run_packed)
    else:
        run_packed(strategy.ALL)


@kernel
def ps_roi_pool_grad_input_packed(
    first: int,
    last: int,
    jobs: Jobs,
    block_channels: Constant,
    scratch: Scratch,
    items: Items,
    grad_input: HostArray,  # (positions, N, output channels, H, W)
    grad_output: HostArray,  # staged: (classes, channel blocks, K, bin_rows, bin_columns, lanes)
) -> None:
    """A job owns one split of the rows of one image, class, position and block of channels. It adds boxes in order."""
    lanes, map_size = block_channels.value, grad_input.shape[3:]
    packed, room = address(scratch.packed), room_in(scratch)
    zero = simd.zeros(packed, lanes)
    for index in range(first, last):
        job = job_of(index, jobs, items.rule, lanes)
        top, bottom = split_of(0, map_size[0], jobs, job)
        window = Window(top, 0, bottom - top, map_size[1])
        packing.clear(packed, window, lanes)
        for box in jobs.order[jobs.indptr[job.image] : jobs.indptr[job.image + 1]]:
            poll_interrupt()
            for bin_row in range(*job.bin_rows):
                for bin_column in range(*job.bin_columns):
                    grad = load(item_in(grad_output, job.class_, job.block, box, bin_row, bin_column), 0, zero)
                    wy, rows, wx, columns = item_weights(items, box, job.class_, bin_row, bin_column, map_size, room)
                    for i in range(rows):
                        if not top <= wy.indices[i] < bottom:
                            continue
                        row = row_in(packed, window, wy.indices[i], lanes)
                        for j in range(columns):
                            simd.no_unroll()
                            weight, offset = wy.values[i] * wx.values[j], wx.indices[j] * lanes
                            store(row, offset, multiply_add(weight, grad, load(row, offset, zero)))
        packing.unpack(packed, lanes, grad_input[job.position, :, job.channels], job.image, 0, window)
