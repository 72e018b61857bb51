"""The forward pass of `box_iou_rotated`. Only the pairs whose upright bounds meet are clipped."""

import numpy as np

from regionops.ops.box_iou.cpu.pairs import as_matrices, run_rows
from regionops.ops.box_iou.shapes import Inputs, Outputs, RotatedOptions
from regionops.ops.common.cpu.rotated_pairs import LANES, QUEUE_LENGTH, BoxTable, lanes_near, queued_overlaps, tabulate
from regionops.ops.common.rotated import angle_unit
from regionops.runtime.cpu.arithmetic import lowest_bit
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, on_stack

_INDICES = np.empty(0, np.int64)  # for its type
_QUEUE_SIZE = 3 * QUEUE_LENGTH


def forward(options: RotatedOptions, threads: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    unit, output = angle_unit(options.degrees, options.clockwise), as_matrices(out.output, options.aligned)
    arguments = (tabulate(x.boxes1, unit), tabulate(x.boxes2, unit)), options.mode == "iof", _INDICES
    run_rows(box_iou_rotated_forward, threads, 32 if options.aligned else 4, output, *arguments)


@kernel
def box_iou_rotated_forward(
    first: int, last: int, output: HostArray, tables: tuple[BoxTable, BoxTable], is_iof: bool, indices: HostArray
) -> None:
    """A job is one row of the contiguous `(B, N, M)` output. It is zeroed, and its near pairs join a queue."""
    _, rows, columns = output.shape
    queue, count = on_stack(address(indices), _QUEUE_SIZE), 0
    for row in range(first, last):
        first_other, results = row // rows * columns, advance(address(output), row * columns)
        for column in range(columns):
            results[column] = 0
        for start in range(0, columns, LANES):
            near = lanes_near(tables[0], row, tables[1], first_other + start, columns - start)
            while near:
                column, entry = start + lowest_bit(near), advance(queue, count)
                entry[0], entry[QUEUE_LENGTH], entry[2 * QUEUE_LENGTH] = (
                    row,
                    first_other + column,
                    row * columns + column,
                )
                near, count = near & (near - 1), count + 1
            if count > QUEUE_LENGTH - LANES:
                poll_interrupt()
                _flush_queue(tables, queue, count, is_iof, address(output))
                count = 0
    _flush_queue(tables, queue, count, is_iof, address(output))


@helper
def _flush_queue(tables: tuple[BoxTable, BoxTable], queue: Pointer, count: int, is_iof: bool, output: Pointer) -> None:
    """The queue is `(3, QUEUE_LENGTH)`: each pair's two boxes, and its place in the output."""
    results = on_stack(output, QUEUE_LENGTH)
    queued_overlaps(tables, (queue, advance(queue, QUEUE_LENGTH)), count, is_iof, results)
    for pair in range(count):
        output[queue[2 * QUEUE_LENGTH + pair]] = results[pair]
