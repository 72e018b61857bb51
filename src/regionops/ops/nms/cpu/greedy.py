"""Greedy NMS: each box in turn is tested against those kept so far, a vector of them at a time.

Kept boxes fill *blocks*, and the blocks of a bucket form a chain. With many boxes, `grid` gives the buckets. Boxes
that the grid cannot place, and all boxes if they are few, go into one further, *loose* bucket.
"""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.grid import MOST_SLOTS, Grid, bucket_of, fits, level_of, list_slots, own_slot, span_of
from regionops.ops.nms.cpu.overlap import Box, iou, read_box
from regionops.ops.nms.kernels import NmsOptions, most_kept
from regionops.runtime.cpu import memory
from regionops.runtime.cpu.arithmetic import lanes_above, lanes_equal
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, full, load, prefetch, store, zeros

_LANES = 16
_BLOCK = _LANES * len(Box._fields)
_LOOK_AHEAD = 16
_FEWEST_FOR_GRID = 1500

_NO_CLASSES = np.empty((0, 0), np.int64)


class _Shelves(NamedTuple):
    """The kept boxes, as pointers."""

    blocks: Pointer
    labels: Pointer
    """The class of each lane of each block."""
    links: Pointer
    """For each block the next older one of its bucket, or -1."""
    newest: Pointer
    """For each bucket the lane, counted over all blocks, that was filled last, or -1."""


class _Test(NamedTuple):
    box: Box
    label: Any
    threshold: Any
    offset: Any


def suppress(
    options: NmsOptions,
    boxes: HostArray,
    classes: HostArray | None,
    order: HostArray,
    indices: HostArray,
    counts: HostArray,
) -> None:
    """NMS of the boxes that each row of `order` lists, in which -1 stands for none. `indices` is padded with -1."""
    limit = most_kept(options, order.shape[1])
    threshold = rounded(options.iou_threshold, boxes.dtype)
    grid = grids.make_grid(float(threshold), options.pixel_offset) if limit >= _FEWEST_FOR_GRID else grids.NO_GRID
    bucket_bits = 0 if grid is grids.NO_GRID else (limit // BITS).bit_length()
    capacity = limit // _LANES + 2**bucket_bits + 2
    scratch = (
        memory.aligned_empty((capacity * _BLOCK,), boxes.dtype),
        np.empty(capacity * _LANES, np.int64),
        np.empty(capacity, np.int32),
        np.empty(2**bucket_bits + 1, np.int32),
        np.empty(2 * MOST_SLOTS, np.int64),
    )
    classes = _NO_CLASSES if classes is None else classes.astype(np.int64, copy=False)
    rule = threshold, boxes.dtype.type(options.pixel_offset), limit, bucket_bits
    _suppress(boxes, classes, order, *rule, grid, *scratch, indices, counts)


BITS = 16


@kernel
def _suppress(
    boxes: HostArray,
    classes: HostArray,
    order: HostArray,
    threshold: Any,
    offset: Any,
    limit: int,
    bucket_bits: int,
    grid: Grid,
    blocks: HostArray,
    labels: HostArray,
    links: HostArray,
    newest: HostArray,
    slots: HostArray,
    indices: HostArray,
    counts: HostArray,
) -> None:
    shelves = _Shelves(address(blocks), address(labels), address(links), address(newest))
    loose = len(newest) - 1
    for image in range(len(order)):
        for bucket in range(len(newest)):
            shelves.newest[bucket] = -1
        kept = used = levels_across = levels_down = 0
        image_boxes = boxes[image]
        for place in range(order.shape[1]):
            if kept == limit:
                break
            ahead = order[image, np.uint64(min(place + _LOOK_AHEAD, order.shape[1] - 1))]
            prefetch(advance(address(image_boxes), ahead * image_boxes.strides[0] // boxes.itemsize))
            index = order[image, place]
            if index < 0:
                continue
            box = read_box(image_boxes, index, offset)
            test = _Test(box, classes[image, np.uint64(index)] if len(classes) else 0, threshold, offset)
            across, down = span_of(box.x1, box.x2, offset), span_of(box.y1, box.y2, offset)
            # A box without extent has an IoU of 0 or NaN with every other.
            if threshold < 0 or min(across.extent, down.extent) > 0:
                bucket, searched = loose, False
                if fits(grid, across) & fits(grid, down):
                    bucket = bucket_of(test.label, own_slot(grid, across), own_slot(grid, down), bucket_bits)
                    if _bucket_suppresses(shelves, bucket, test) or _bucket_suppresses(shelves, loose, test):
                        continue
                    columns, rows = address(slots), advance(address(slots), MOST_SLOTS)
                    column_count = list_slots(grid, across, levels_across, columns)
                    row_count = list_slots(grid, down, levels_down, rows)
                    searched = min(column_count, row_count) >= 0 and column_count * row_count <= used
                    if searched and _neighbours_suppress(
                        shelves, columns, column_count, rows, row_count, bucket, bucket_bits, test
                    ):
                        continue
                if not searched and _any_suppresses(shelves, used, test):
                    continue
                used = _shelve(shelves, used, bucket, test)
                if bucket != loose:
                    levels_across |= 1 << level_of(across.extent)
                    levels_down |= 1 << level_of(down.extent)
            indices[image, kept] = index
            kept += 1
        counts[image] = kept
        for slot in range(kept, indices.shape[1]):
            indices[image, slot] = -1


@inlined
def _neighbours_suppress(shelves, columns, column_count, rows, row_count, own, bucket_bits, test):
    for row in range(row_count):
        for column in range(column_count):
            bucket = bucket_of(test.label, columns[column], rows[row], bucket_bits)
            if bucket != own and _bucket_suppresses(shelves, bucket, test):
                return True
    return False


@inlined
def _bucket_suppresses(shelves: _Shelves, bucket: int, test: _Test) -> bool:
    block = shelves.newest[bucket] // _LANES
    while block >= 0:
        if _block_suppresses(shelves, block, test):
            return True
        block = shelves.links[block]
    return False


@inlined
def _any_suppresses(shelves: _Shelves, used: int, test: _Test) -> bool:
    block = used - 1
    while block >= 0 and not _block_suppresses(shelves, block, test):
        block -= 1
    return block >= 0


@inlined
def _block_suppresses(shelves: _Shelves, block: int, test: _Test) -> bool:
    start, like = advance(shelves.blocks, block * _BLOCK), zeros(shelves.blocks, _LANES)
    x1, y1 = load(start, 0, like), load(start, _LANES, like)
    x2, y2 = load(start, 2 * _LANES, like), load(start, 3 * _LANES, like)
    close = lanes_above(iou(test.box, Box(x1, y1, x2, y2, load(start, 4 * _LANES, like)), test.offset), test.threshold)
    if close == 0:
        return False
    labels = load(shelves.labels, block * _LANES, zeros(shelves.labels, _LANES))
    return bool(close & lanes_equal(labels, test.label))


@inlined
def _shelve(shelves: _Shelves, used: int, bucket: int, test: _Test) -> int:
    """Add a box to a bucket, and return how many blocks are then in use."""
    lane = shelves.newest[bucket] + 1
    if lane % _LANES == 0:
        shelves.links[used] = lane // _LANES - 1
        for start in range(0, _BLOCK, _LANES):
            store(shelves.blocks, used * _BLOCK + start, full(zeros(shelves.blocks, _LANES), np.nan))
        lane = used * _LANES
        used += 1
    shelves.newest[bucket] = lane
    shelves.labels[lane] = test.label
    for field in range(len(test.box)):
        shelves.blocks[lane // _LANES * _BLOCK + field * _LANES + lane % _LANES] = test.box[field]
    return used
