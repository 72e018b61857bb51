"""The backward pass to the boxes.

A box's coordinate moves only the weights on its own axis. Its gradient is therefore the forward sum with those weights
replaced by their derivatives, times `grad_output`, over all bins and channels. Each block of channels writes a partial
sum, and those are added in a fixed order.
"""

import numpy as np

from regionops.ops.common.cpu.axis_weights import AxisWeights, indptr_of
from regionops.ops.common.cpu.jobs import Groups, channels_first, job_of, rows_of, run_jobs, tile_layout
from regionops.ops.roi_align.cpu.axis_weights import find_weights
from regionops.ops.roi_align.shapes import BoxBackwardInputs, GradBoxes, SingleMapOptions
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, advance, load, multiply_add
from regionops.runtime.spec import ceil_divide


def backward_boxes(
    options: SingleMapOptions, threads: int, x: BoxBackwardInputs[HostArray], out: GradBoxes[HostArray]
) -> None:
    input, grad_output = channels_first(x.input, options.layout), channels_first(x.grad_output, options.layout)
    rois, plan, derivatives = find_weights(options, options.spatial_scale, x.boxes, input.shape, with_derivatives=True)
    lanes, tile_size, dtype = tile_layout(grad_output)
    partials = np.zeros((ceil_divide(input.shape[1], lanes), *out.grad_boxes.shape), derivatives.dtype)
    # Fold the products into one register's worth of lanes, so that the seven running sums stay in registers.
    sum_lanes = Constant(min(lanes, 32 // derivatives.itemsize))
    arguments = threads, rois, rois.order(), input, grad_output, plan.weights, derivatives, Constant(lanes), sum_lanes
    run_jobs(roi_align_grad_boxes, *arguments, partials, reads=plan.reads, lanes=lanes, scratch=[(tile_size, dtype)])
    with np.errstate(all="ignore"):
        partials.sum(axis=0, out=out.grad_boxes)


@kernel
def roi_align_grad_boxes(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes)
    tile: HostArray,  # (bins * lanes,)
    input: HostArray,  # (N, C, H, W)
    grad_output: HostArray,  # (K, C, bin_rows, bin_columns)
    weights: AxisWeights,
    derivatives: HostArray,  # (entries, 2): of each weight by the box's start and end on its axis
    block_channels: Constant,
    sum_lanes: Constant,
    partials: HostArray,  # (channel blocks, K, 5), zeroed; column 0, the image index, stays so
) -> None:
    """A job computes the partial gradients of one group of boxes from one block of channels."""
    lanes = block_channels.value
    _, channels, bin_rows, bin_columns = grad_output.shape
    indices, values = address(weights.indices), address(weights.values)
    dweight_dstart, dweight_dend = address(derivatives), advance(address(derivatives), 1)
    wide, zero = simd.zeros(address(storage), lanes), simd.zeros(address(storage), sum_lanes.value)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        loaded = 0
        for rank in range(start, stop):
            poll_interrupt()
            box, next_box = groups.order[rank], groups.order[min(rank + 1, stop - 1)]
            loaded = packing.load_rows(input, packed, loaded, *rows_of(groups, box, packed))
            packing.pack(grad_output, box, packed.channel, Window(0, 0, bin_rows, bin_columns), address(tile), lanes)
            row_indptr, column_indptr = indptr_of(weights, box, bin_rows, bin_columns)
            grad_x1 = grad_y1 = grad_x2 = grad_y2 = zero
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    packing.prefetch_bin(grad_output, next_box, packed.channel, bin, lanes)
                    grad = load(address(tile), bin * lanes, wide)
                    for i in range(row_indptr[bin_row], row_indptr[bin_row + 1]):
                        row = packing.row_of(packed, indices[i])
                        row_sum = drow_dx1 = drow_dx2 = zero
                        for j in range(column_indptr[bin_column], column_indptr[bin_column + 1]):
                            simd.no_unroll()
                            product = simd.folded_product(grad, load(row, indices[j] * lanes, wide), zero)
                            row_sum = multiply_add(values[j], product, row_sum)
                            drow_dx1 = multiply_add(dweight_dstart[2 * j], product, drow_dx1)
                            drow_dx2 = multiply_add(dweight_dend[2 * j], product, drow_dx2)
                        grad_x1 = multiply_add(values[i], drow_dx1, grad_x1)
                        grad_x2 = multiply_add(values[i], drow_dx2, grad_x2)
                        grad_y1 = multiply_add(dweight_dstart[2 * i], row_sum, grad_y1)
                        grad_y2 = multiply_add(dweight_dend[2 * i], row_sum, grad_y2)
            partial = advance(address(partials), (packed.channel // lanes * partials.shape[1] + box) * 5)
            partial[1], partial[2] = simd.lane_sum(grad_x1), simd.lane_sum(grad_y1)
            partial[3], partial[4] = simd.lane_sum(grad_x2), simd.lane_sum(grad_y2)
