"""The staging buffer: `output` or `grad_output` as `(classes, channel blocks, K, bin_rows, bin_columns, lanes)`.

A job may have only one bin of each box. In an NCHW array it would touch a cache line for each channel, and share that
line with the jobs of 15 other positions. It is cheaper to copy whole boxes to or from a layout where an item is one
vector. The copy also takes care of strides and half types.
"""

from regionops.ops.common.cpu.jobs import run_in_parallel
from regionops.ops.ps_roi_pool.cpu.axis_weights import Items
from regionops.runtime.cpu import memory, packing, threads
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.moves import TRANSPOSE_SIDE
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, address, advance
from regionops.runtime.spec import ceil_divide


def empty_staging(items: Items, pooled: HostArray, thread_count: int) -> HostArray:
    count, outputs, bin_rows, bin_columns = pooled.shape
    classes, dtype = items.offset.shape[1] // 2, items.spans.dtype
    channels = outputs // classes
    lanes = packing.lanes_for(channels, dtype.itemsize)
    if 3 <= channels <= 32:  # use one block, so that each item's weights are computed only once
        lanes = ceil_divide(channels, TRANSPOSE_SIDE) * TRANSPOSE_SIDE
    staging = memory.aligned_empty((classes, ceil_divide(channels, lanes), count, bin_rows, bin_columns, lanes), dtype)
    memory.fault_in(staging, thread_count)
    return staging


def to_staging(items: Items, grad_output: HostArray, thread_count: int) -> HostArray:
    staging = empty_staging(items, grad_output, thread_count)
    _copy(staging, grad_output, True, thread_count)
    return staging


def from_staging(staging: HostArray, output: HostArray, thread_count: int) -> None:
    _copy(staging, output, False, thread_count)


@inlined
def item_in(staging: HostArray, class_: int, block: int, box: int, bin_row: int, bin_column: int) -> Pointer:
    _, blocks, count, bin_rows, bin_columns, lanes = staging.shape
    tile = (class_ * blocks + block) * count + box
    return advance(address(staging), ((tile * bin_rows + bin_row) * bin_columns + bin_column) * lanes)


def _copy(staging: HostArray, pooled: HostArray, packs: bool, thread_count: int) -> None:
    run_in_parallel(
        _copy_boxes, len(pooled), threads.useful_count(thread_count, 2 * pooled.size), staging, pooled, packs
    )


@kernel
def _copy_boxes(first: int, last: int, staging: HostArray, pooled: HostArray, packs: bool) -> None:
    """A job copies one box of `pooled`, which is `(K, C, bin_rows, bin_columns)`: into `staging` if `packs`, or out."""
    classes, blocks, _, bin_rows, bin_columns, lanes = staging.shape
    channels, all_bins = pooled.shape[1] // classes, Window(0, 0, bin_rows, bin_columns)
    for box in range(first, last):
        for class_ in range(classes):
            own = pooled[:, class_ * channels : (class_ + 1) * channels]
            for block in range(blocks):
                tile = item_in(staging, class_, block, box, 0, 0)
                if packs:
                    packing.pack(own, box, block * lanes, all_bins, tile, lanes)
                else:
                    packing.unpack(tile, lanes, own, box, block * lanes, all_bins)
