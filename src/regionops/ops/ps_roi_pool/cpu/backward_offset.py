"""The backward pass to the offsets of deformable PS-RoI pooling.

An offset shifts an item's weights along one axis. Its gradient is therefore the forward sum with those weights replaced
by their derivatives, times `grad_output`. Each item and block of channels writes a partial sum, and those that belong
to one part are added in a fixed order.
"""

import numpy as np

from regionops.ops.common.cpu.jobs import channels_first
from regionops.ops.ps_roi_pool.cpu.axis_weights import EXTENT, Items, item_weights, items_of, load_boxes, support_of
from regionops.ops.ps_roi_pool.cpu.jobs import Jobs, Scratch, job_of, reads_little, room_in, row_in, run_jobs, split_of
from regionops.ops.ps_roi_pool.cpu.staging import item_in, to_staging
from regionops.ops.ps_roi_pool.shapes import GradOffset, OffsetBackwardInputs, OffsetOptions
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, load, multiply_add


def backward_offset(
    options: OffsetOptions, threads: int, x: OffsetBackwardInputs[HostArray], out: GradOffset[HostArray]
) -> None:
    input, grad_output = channels_first(x.input, options.layout), channels_first(x.grad_output, options.layout)
    plan, spans = load_boxes(options, x.boxes, input.shape)
    items = items_of(options, plan.images, spans, plan.weights, x.offset)
    staging = to_staging(items, grad_output, threads)
    classes, blocks, count, bin_rows, bin_columns, lanes = staging.shape
    partials = np.zeros((classes, blocks, bin_rows, bin_columns, count, 2), staging.dtype)
    # Fold the products into one register's worth of lanes, so that the running sums stay in registers.
    sum_lanes = Constant(min(lanes, 32 // staging.itemsize))
    run_jobs(ps_roi_pool_grad_offset, threads, items, input, staging, sum_lanes, partials)
    out.grad_offset.fill(0)
    ps_roi_pool_reduce_grad_offset(items, partials, channels_first(out.grad_offset, options.layout))


@kernel
def ps_roi_pool_grad_offset(
    first: int,
    last: int,
    jobs: Jobs,
    block_channels: Constant,
    scratch: Scratch,
    items: Items,
    input: HostArray,  # (positions, N, output channels, H, W)
    grad_output: HostArray,  # staged: (classes, channel blocks, K, bin_rows, bin_columns, lanes)
    sum_lanes: Constant,
    partials: HostArray,  # (classes, channel blocks, bin_rows, bin_columns, K, 2), zeroed; x comes first
) -> None:
    """A job computes the partials of one image, class and position, for one block of channels and split of boxes."""
    lanes, map_size = block_channels.value, input.shape[3:]
    packed, room = address(scratch.packed), room_in(scratch)
    wide, zero = simd.zeros(packed, lanes), simd.zeros(packed, sum_lanes.value)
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
                    grad = load(item_in(grad_output, job.class_, job.block, box, bin_row, bin_column), 0, wide)
                    wy, rows, wx, columns = item_weights(items, box, job.class_, bin_row, bin_column, map_size, room)
                    if packs_per_item and min(rows, columns) > 0:
                        window = support_of(wy, rows, wx, columns)
                        packing.pack(planes, job.image, 0, window, packed, lanes)
                    grad_x = grad_y = zero
                    for i in range(rows):
                        row = row_in(packed, window, wy.indices[i], lanes)
                        for j in range(columns):
                            simd.no_unroll()
                            product = simd.folded_product(grad, load(row, wx.indices[j] * lanes, wide), zero)
                            grad_x = multiply_add(wy.values[i] * wx.derivatives[j], product, grad_x)
                            grad_y = multiply_add(wy.derivatives[i] * wx.values[j], product, grad_y)
                    # The shift in pixels is `offset * trans_std * extent`.
                    partial = partials[job.class_, job.block, bin_row, bin_column, box]
                    partial[0] = simd.lane_sum(grad_x) * items.spans[box, 1, EXTENT] * items.trans_std
                    partial[1] = simd.lane_sum(grad_y) * items.spans[box, 0, EXTENT] * items.trans_std


@kernel
def ps_roi_pool_reduce_grad_offset(items: Items, partials: HostArray, grad_offset: HostArray) -> None:
    """One call adds all partials to the zeroed `grad_offset`, which is `(K, 2 * classes, part rows, part columns)`."""
    classes, blocks, bin_rows, bin_columns, count, _ = partials.shape
    for class_, block, bin_row, bin_column in np.ndindex(classes, blocks, bin_rows, bin_columns):
        part = grad_offset[:, 2 * class_ :, items.parts[bin_row], items.parts[bin_rows + bin_column]]
        for box in range(count):
            part[box, 0] += partials[class_, block, bin_row, bin_column, box, 0]
            part[box, 1] += partials[class_, block, bin_row, bin_column, box, 1]
