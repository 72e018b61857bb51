"""Pooled results and their gradients as `(classes, blocks, K, height, width, lanes)`, where an item is one vector.

A job may have only one bin of each box. In an NCHW array it would touch a cache line for each channel, and share that
line with the jobs of 15 other positions. Copying a whole box at a time is cheaper, and ends strides and half types.
"""

from regionops.ops.common.cpu.jobs import run_in_parallel
from regionops.ops.ps_roi_pool.cpu.taps import Items
from regionops.runtime.cpu import memory, packing, threads
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.moves import TRANSPOSE_SIDE
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide


def empty_stage(items: Items, pooled: HostArray, thread_count: int) -> HostArray:
    count, outputs, height, width = pooled.shape
    classes, dtype = items.offset.shape[1] // 2, items.spans.dtype
    channels = outputs // classes
    lanes = packing.lanes_for(channels, dtype.itemsize)
    if 3 <= channels <= 32:
        lanes = ceil_divide(channels, TRANSPOSE_SIDE) * TRANSPOSE_SIDE  # one block, so that items are placed once
    stage = memory.aligned_empty((classes, ceil_divide(channels, lanes), count, height, width, lanes), dtype)
    memory.fault_in(stage, thread_count)
    return stage


def to_stage(items: Items, gradient: HostArray, thread_count: int) -> HostArray:
    stage = empty_stage(items, gradient, thread_count)
    _copy(stage, gradient, True, thread_count)
    return stage


def from_stage(stage: HostArray, pooled: HostArray, thread_count: int) -> None:
    _copy(stage, pooled, False, thread_count)


@inlined
def item_in(stage: HostArray, class_: int, block: int, box: int, row: int, column: int) -> Pointer:
    _, blocks, count, height, width, lanes = stage.shape
    return advance(
        address(stage), ((((class_ * blocks + block) * count + box) * height + row) * width + column) * lanes
    )


def _copy(stage: HostArray, pooled: HostArray, inwards: bool, thread_count: int) -> None:
    run_in_parallel(copy_boxes, len(pooled), threads.worth_using(thread_count, 2 * pooled.size), stage, pooled, inwards)


@kernel
def copy_boxes(first: int, last: int, stage: HostArray, pooled: HostArray, inwards: bool) -> None:
    classes, blocks, _, height, width, lanes = stage.shape
    channels, window = pooled.shape[1] // classes, Window(0, 0, height, width)
    for box in range(first, last):
        for class_ in range(classes):
            own = pooled[:, class_ * channels : (class_ + 1) * channels]
            for block in range(blocks):
                if inwards:
                    packing.pack(own, box, block * lanes, window, item_in(stage, class_, block, box, 0, 0), lanes)
                else:
                    packing.unpack(item_in(stage, class_, block, box, 0, 0), lanes, own, box, block * lanes, window)
