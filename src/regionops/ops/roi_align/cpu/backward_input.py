"""The backward pass to the maps: `grad_input` is the sum of `Wyᵀ · grad_output · Wx` over the boxes.

Boxes overlap, so the work is divided by the pixels that it writes, and needs no atomics. The boxes come sorted by their
top row, so a job accumulates in a ring buffer, and writes out the rows that lie above all boxes still to come.
"""

from regionops.ops.common.cpu import direct
from regionops.ops.common.cpu.axis_weights import AxisWeights, Plan, indptr_of
from regionops.ops.common.cpu.boxes import Rois
from regionops.ops.common.cpu.jobs import Groups, channels_first, job_of, rows_of, run_jobs, tile_layout
from regionops.ops.roi_align.cpu.levels import each_level
from regionops.ops.roi_align.shapes import AnyOptions, BackwardInputs, GradInput, GradInputs, PyramidBackwardInputs
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, load, multiply_add, store


def backward_input(
    options: AnyOptions,
    threads: int,
    x: BackwardInputs[HostArray] | PyramidBackwardInputs[HostArray],
    out: GradInput[HostArray] | GradInputs[HostArray],
) -> None:
    for level in each_level(options, out.grad_inputs, x.boxes):
        _run_level(threads, channels_first(x.grad_output, options.layout), *level)


def _run_level(
    threads: int, grad_output: HostArray, grad_input: HostArray, rois: Rois, plan: Plan, order: HostArray
) -> None:
    def run_packed(part: slice) -> None:
        lanes, tile_size, dtype = tile_layout(grad_output)
        reads, scratch = plan.reads, [(tile_size, dtype)]
        arguments = threads, rois, order[part], grad_input, grad_output, plan.weights, Constant(lanes)
        run_jobs(roi_align_grad_input_packed, *arguments, reads=reads, lanes=lanes, scratch=scratch, writes_maps=True)

    direct.backward_input(threads, grad_input, grad_output, plan, order, run_packed)


@kernel
def roi_align_grad_input_packed(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes), zeroed
    tile: HostArray,  # (bins * lanes,)
    grad_input: HostArray,  # (N, C, H, W)
    grad_output: HostArray,  # (K, C, bin_rows, bin_columns)
    weights: AxisWeights,
    block_channels: Constant,
) -> None:
    """A job owns some rows of one image for one block of channels, and adds all of the image's boxes in order."""
    lanes = block_channels.value
    _, channels, bin_rows, bin_columns = grad_output.shape
    indices, values = address(weights.indices), address(weights.values)
    zero = simd.zeros(address(storage), lanes)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        flushed = packed.window.top
        for rank in range(start, stop):
            poll_interrupt()
            box, next_box = groups.order[rank], groups.order[min(rank + 1, stop - 1)]
            top, bottom = rows_of(groups, box, packed)
            if top == bottom:
                continue
            flushed = packing.make_room(packed, grad_input, flushed, top, bottom)
            packing.pack(grad_output, box, packed.channel, Window(0, 0, bin_rows, bin_columns), address(tile), lanes)
            row_indptr, column_indptr = indptr_of(weights, box, bin_rows, bin_columns)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    packing.prefetch_bin(grad_output, next_box, packed.channel, bin, lanes)
                    grad = load(address(tile), bin * lanes, zero)
                    for i in range(row_indptr[bin_row], row_indptr[bin_row + 1]):
                        if not top <= indices[i] < bottom:
                            continue
                        row = packing.row_of(packed, indices[i])
                        for j in range(column_indptr[bin_column], column_indptr[bin_column + 1]):
                            simd.no_unroll()
                            weight, offset = values[i] * values[j], indices[j] * lanes
                            store(row, offset, multiply_add(weight, grad, load(row, offset, zero)))
        packing.flush_rows(packed, grad_input, flushed, packed.window.top + packed.window.rows)
