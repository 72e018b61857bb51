"""Greedy NMS: each box that is kept strikes all that it suppresses, a vector of them at a time.

Most boxes are struck before their turn, and then cost a single test of a bit. For the rest there is no early exit to
mispredict. The boxes lie in *blocks* of one vector each, sorted by the buckets of `grid`. Those that the grid cannot
place, and all boxes if they are few, are in the *loose* bucket. After it come the *idle* boxes, which can neither
strike nor be struck, and which no one reads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.grid import Grid, Span
from regionops.ops.nms.cpu.overlap import Box, iou, read_box
from regionops.ops.nms.kernels import NmsOptions, most_kept
from regionops.runtime.cpu.arithmetic import lanes_above, lanes_equal
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, load, prefetch, store, zeros

_LANES = 16
_FIELDS = len(Box._fields)
_LOOK_AHEAD = 16
_FEWEST_FOR_GRID = 1000  # clustered boxes take as long either way

_NO_CLASSES = np.empty((0, 0), np.int64)


class _Shelves(NamedTuple):
    """Pointers into the scratch. A *spot* is a lane, counted over all blocks."""

    blocks: Pointer
    labels: Pointer
    """The class in each spot."""
    spots: Pointer
    """For each place in the order."""
    struck: Pointer
    """For each block, a bit for each lane."""
    starts: Pointer
    """The first spot of each bucket, of the loose one, and of the idle boxes."""


class _Striker(NamedTuple):
    box: Box
    label: Any
    has_label: bool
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
    total = order.shape[1]
    limit = most_kept(options, total)
    threshold, offset = rounded(options.iou_threshold, boxes.dtype), boxes.dtype.type(options.pixel_offset)
    classes = _NO_CLASSES if classes is None else classes.astype(np.int64, copy=False)
    # Boxes beyond the last one kept would be filed and struck in vain, so a start is made without them.
    length = 3 * limit
    while True:
        length = total if 3 * length > 2 * total else length
        is_large = length >= _FEWEST_FOR_GRID
        grid = grids.make_grid(float(threshold), options.pixel_offset, length) if is_large else grids.NO_GRID
        room = length + _LANES
        floats = np.empty(_FIELDS * room + CACHE_LINE, boxes.dtype)
        scratch = floats, np.empty(room, np.int64), np.empty(room + room // _LANES + 2**grid.bucket_bits + 4, np.int32)
        fewest = _suppress(boxes, classes, order, length, limit, threshold, offset, grid, *scratch, indices, counts)
        if length == total or fewest == limit:
            return
        # Later boxes are kept at a falling rate.
        length = int(1.5 * length * (limit / fewest) ** 2) if fewest else total


@kernel
def _suppress(
    boxes: HostArray,
    classes: HostArray,
    order: HostArray,
    length: int,
    limit: int,
    threshold: Any,
    offset: Any,
    grid: Grid,
    floats: HostArray,
    labels: HostArray,
    integers: HostArray,
    indices: HostArray,
    counts: HostArray,
) -> int:
    """Visit the first `length` of each order, and return the least count."""
    blocks = advance(address(floats), -np.int64(floats.ctypes.data) % CACHE_LINE // floats.itemsize)
    struck = advance(address(integers), length)
    shelves = _Shelves(blocks, address(labels), address(integers), struck, advance(struck, length // _LANES + 1))
    loose, has_labels, fewest = 1 << grid.bucket_bits, len(classes) > 0, limit
    for image in range(len(order)):
        levels = _shelve(shelves, grid, boxes[image], classes, image, order[image, :length], threshold, offset)
        kept = 0
        for place in range(length):
            spot = shelves.spots[place]
            if spot < 0 or shelves.struck[spot // _LANES] >> spot % _LANES & 1:
                continue
            if kept == limit:
                break
            indices[image, kept] = order[image, place]
            kept += 1
            if spot >= shelves.starts[loose + 1]:
                continue
            at = advance(shelves.blocks, _offset_of(spot))
            box = Box(at[0], at[_LANES], at[2 * _LANES], at[3 * _LANES], at[4 * _LANES])
            across, down = grids.span_of(box.x1, box.x2, offset), grids.span_of(box.y1, box.y2, offset)
            striker = _Striker(box, shelves.labels[spot] if has_labels else 0, has_labels, threshold, offset)
            # With no box in the grid, those before this one have had their turn.
            first = spot + 1 if shelves.starts[loose] == 0 else 0
            if spot < shelves.starts[loose] and _strike_nearby(shelves, grid, levels, across, down, striker):
                first = shelves.starts[loose]
            _strike(shelves, first, shelves.starts[loose + 1], striker)
        counts[image], fewest = kept, min(fewest, kept)
        for slot in range(kept, indices.shape[1]):
            indices[image, slot] = -1
    return fewest


@inlined
def _offset_of(spot: int) -> int:
    return spot // _LANES * _LANES * _FIELDS + spot % _LANES


@inlined
def _shelve(
    shelves: _Shelves,
    grid: Grid,
    boxes: HostArray,
    classes: HostArray,
    image: int,
    order: HostArray,
    threshold: Any,
    offset: Any,
) -> tuple[int, int]:
    """A counting sort by bucket. Returns a bit for each level in use, across and down.

    The best box is sure to be kept, and strikes at once. A crowd of its copies is then not filed at all.
    """
    loose, levels_across, levels_down = 1 << grid.bucket_bits, 0, 0
    for bucket in range(loose + 4):
        shelves.starts[bucket] = 0
    nothing = boxes.dtype.type(np.nan)
    best, best_label, has_best = Box(nothing, nothing, nothing, nothing, nothing), 0, False
    for place in range(len(order)):
        _look_ahead(boxes, order, place)
        index, shelves.spots[place] = order[place], -1
        if index < 0:
            continue
        box, label = read_box(boxes, index, offset), classes[image, np.uint64(index)] if len(classes) else 0
        if (iou(best, box, offset) > threshold) & (label == best_label):
            continue
        if not has_best:
            best, best_label, has_best = box, label, True
        bucket = loose
        across, down = grids.span_of(box.x1, box.x2, offset), grids.span_of(box.y1, box.y2, offset)
        # No IoU is above 1, and that of a box without extent is 0 or NaN.
        if box.area != box.area or threshold >= 1 or (threshold >= 0 and min(across.extent, down.extent) <= 0):
            bucket = loose + 1
        elif grids.fits(grid, across) & grids.fits(grid, down):
            bucket = grids.own_bucket(grid, label, across, down)
            levels_across |= 1 << grids.level_of(across.extent)
            levels_down |= 1 << grids.level_of(down.extent)
        shelves.starts[bucket + 2] += 1
        shelves.spots[place] = bucket
    filled = 0
    for bucket in range(loose + 4):
        filled = shelves.starts[bucket] = filled + shelves.starts[bucket]

    for block in range(filled // _LANES + 1):
        shelves.struck[block] = 0
    # What the last block's spare lanes hold does not matter, unless it is subnormal and therefore slow.
    for field in range(_FIELDS):
        store(shelves.blocks, (filled // _LANES * _FIELDS + field) * _LANES, zeros(shelves.blocks, _LANES))
    for place in range(len(order)):
        _look_ahead(boxes, order, place)
        index, bucket = order[place], shelves.spots[place]
        if bucket >= 0:
            spot = shelves.spots[place] = shelves.starts[bucket + 1]
            shelves.starts[bucket + 1] = spot + 1
            box, at = read_box(boxes, index, offset), advance(shelves.blocks, _offset_of(spot))
            at[0], at[_LANES], at[2 * _LANES], at[3 * _LANES], at[4 * _LANES] = box
            if len(classes):
                shelves.labels[spot] = classes[image, np.uint64(index)]
    return levels_across, levels_down


@inlined
def _look_ahead(boxes: HostArray, order: HostArray, place: int) -> None:
    index = order[np.uint64(min(place + _LOOK_AHEAD, len(order) - 1))]
    prefetch(advance(address(boxes), index * (boxes.strides[0] // boxes.itemsize)))


@inlined
def _strike_nearby(
    shelves: _Shelves, grid: Grid, levels: tuple[int, int], across: Span, down: Span, striker: _Striker
) -> bool:
    """Strike in the grid's buckets. It gives up, and returns False, once reading them all would be quicker."""
    allowance = buckets = 1 << grid.bucket_bits
    levels_across = levels[0] & grids.levels_near(grid, across)
    while levels_across:
        level_across, levels_across = trailing_zeros(levels_across), levels_across & levels_across - 1
        column, columns = grids.cells_near(grid, across, level_across, False)
        levels_down = levels[1] & grids.levels_near(grid, down)
        while levels_down:
            level_down, levels_down = trailing_zeros(levels_down), levels_down & levels_down - 1
            top, rows = grids.cells_near(grid, down, level_down, True)
            allowance -= rows * (columns + _LANES)
            if allowance < 0:
                return False
            for row in range(top, top + rows):
                first = (grids.row_start(grid, striker.label, level_across, level_down, row) + column) & (buckets - 1)
                _strike(shelves, shelves.starts[first], shelves.starts[min(first + columns, buckets)], striker)
                if first + columns > buckets:
                    _strike(shelves, 0, shelves.starts[first + columns - buckets], striker)
    return True


@inlined
def _strike(shelves: _Shelves, first: int, stop: int, striker: _Striker) -> None:
    """The spots from `first` to `stop`, and the rest of their blocks."""
    like = zeros(shelves.blocks, _LANES)
    for block in range(first // _LANES, (stop + _LANES - 1) // _LANES):
        at = advance(shelves.blocks, block * _LANES * _FIELDS)
        x1, y1, x2 = load(at, 0, like), load(at, _LANES, like), load(at, 2 * _LANES, like)
        others = Box(x1, y1, x2, load(at, 3 * _LANES, like), load(at, 4 * _LANES, like))
        lanes = lanes_above(iou(striker.box, others, striker.offset), striker.threshold)
        if striker.has_label:
            lanes &= lanes_equal(load(shelves.labels, block * _LANES, zeros(shelves.labels, _LANES)), striker.label)
        shelves.struck[block] |= lanes
