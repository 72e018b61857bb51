"""Greedy NMS: each box in turn is tested against those kept so far, a vector of them at a time.

Kept boxes fill *blocks*, and the blocks of a bucket form a chain. With many boxes, `grid` gives the buckets. Boxes
that the grid cannot place, and all boxes if they are few, go into the *loose* bucket.
"""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.nms.cpu.grid import (
    MOST_SLOTS,
    NO_GRID,
    Grid,
    Span,
    bucket_of,
    fits,
    level_of,
    list_slots,
    make_grid,
    own_slot,
    span_of,
)
from regionops.ops.nms.cpu.overlap import Box, iou, read_box
from regionops.ops.nms.kernels import NmsOptions, most_kept
from regionops.runtime.cpu.arithmetic import lanes_above, lanes_equal
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, full, load, prefetch, store, zeros

_LANES = 16
_BLOCK = _LANES * len(Box._fields)
_LOOK_AHEAD = 16
_FEWEST_FOR_GRID = 1500
_LOOSE = -1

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
    slots: Pointer
    """Room for those of both axes."""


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
    grid = make_grid(float(threshold), options.pixel_offset, limit // BITS) if limit >= _FEWEST_FOR_GRID else NO_GRID
    # Each bucket may leave a block nearly empty.
    capacity = limit // _LANES + 2**grid.bucket_bits + 2
    blocks = np.empty(capacity * _BLOCK + CACHE_LINE, boxes.dtype)
    integers = np.empty(capacity * (_LANES + 2) + 2 * MOST_SLOTS, np.int64)
    classes = _NO_CLASSES if classes is None else classes.astype(np.int64, copy=False)
    offset = boxes.dtype.type(options.pixel_offset)
    _suppress(boxes, classes, order, threshold, offset, limit, grid, capacity, blocks, integers, indices, counts)


BITS = 32


@kernel
def _suppress(
    boxes: HostArray,
    classes: HostArray,
    order: HostArray,
    threshold: Any,
    offset: Any,
    limit: int,
    grid: Grid,
    capacity: int,
    blocks: HostArray,
    integers: HostArray,
    indices: HostArray,
    counts: HostArray,
) -> None:
    shelves = _lay_out(capacity, blocks, integers)
    for image in range(len(order)):
        for bucket in range(_LOOSE, 1 << grid.bucket_bits):
            shelves.newest[bucket] = -1
        image_boxes, length = boxes[image], order.shape[1]
        kept = used = levels_across = levels_down = 0
        for place in range(length):
            if kept == limit:
                break
            ahead = order[image, np.uint64(min(place + _LOOK_AHEAD, length - 1))]
            prefetch(advance(address(image_boxes), ahead * (image_boxes.strides[0] // boxes.itemsize)))
            index = order[image, place]
            if index < 0:
                continue
            box = read_box(image_boxes, index, offset)
            across, down = span_of(box.x1, box.x2, offset), span_of(box.y1, box.y2, offset)
            # A box without extent has an IoU of 0 or NaN with every other.
            if threshold < 0 or min(across.extent, down.extent) > 0:
                test = _Test(box, classes[image, np.uint64(index)] if len(classes) else 0, threshold, offset)
                bucket = _LOOSE
                if fits(grid, across) & fits(grid, down):
                    bucket = bucket_of(grid, test.label, own_slot(grid, across), own_slot(grid, down))
                if _is_suppressed(shelves, used, grid, bucket, across, down, levels_across, levels_down, test):
                    continue
                used = _shelve(shelves, used, bucket, test)
                if bucket != _LOOSE:
                    levels_across |= 1 << level_of(across.extent)
                    levels_down |= 1 << level_of(down.extent)
            indices[image, kept] = index
            kept += 1
        counts[image] = kept
        for slot in range(kept, indices.shape[1]):
            indices[image, slot] = -1


@inlined
def _lay_out(capacity: int, blocks: HostArray, integers: HostArray) -> _Shelves:
    """Blocks start on a cache line. There are fewer buckets than blocks, the loose one before the first included."""
    aligned = advance(address(blocks), -np.int64(blocks.ctypes.data) % CACHE_LINE // blocks.itemsize)
    links = advance(address(integers), capacity * _LANES)
    return _Shelves(aligned, address(integers), links, advance(links, capacity - _LOOSE), advance(links, 2 * capacity))


@inlined
def _is_suppressed(
    shelves: _Shelves,
    used: int,
    grid: Grid,
    own: int,
    across: Span,
    down: Span,
    levels_across: int,
    levels_down: int,
    test: _Test,
) -> bool:
    if own != _LOOSE:
        # The likeliest place comes first, before the others are even worked out.
        if _bucket_suppresses(shelves, own, test) or _bucket_suppresses(shelves, _LOOSE, test):
            return True
        columns, rows = shelves.slots, advance(shelves.slots, MOST_SLOTS)
        width, height = list_slots(grid, across, levels_across, columns), list_slots(grid, down, levels_down, rows)
        if min(width, height) >= 0 and width * height <= used:
            for row in range(height):
                for column in range(width):
                    bucket = bucket_of(grid, test.label, columns[column], rows[row])
                    if bucket != own and _bucket_suppresses(shelves, bucket, test):
                        return True
            return False
    block = used - 1
    while block >= 0 and not _block_suppresses(shelves, block, test):
        block -= 1
    return block >= 0


@inlined
def _bucket_suppresses(shelves: _Shelves, bucket: int, test: _Test) -> bool:
    block = shelves.newest[bucket] // _LANES
    while block >= 0 and not _block_suppresses(shelves, block, test):
        block = shelves.links[block]
    return bool(block >= 0)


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
