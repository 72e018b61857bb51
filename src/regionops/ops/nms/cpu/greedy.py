"""Greedy NMS: each box that is kept strikes all that it suppresses, a vector of them at a time.

Most boxes are struck before their turn, and then cost a single test of a bit. For the rest there is no early exit to
mispredict.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.grid import Grid, Span
from regionops.ops.nms.cpu.overlap import Box, iou
from regionops.ops.nms.cpu.shelves import LANES, Shelves, allocate, box_at, boxes_in, labels_in, lay_out, shelve
from regionops.ops.nms.kernels import NmsOptions, most_kept
from regionops.runtime.cpu.arithmetic import lanes_above, lanes_equal
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.interrupts import checkpoint
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray

_FEWEST_FOR_GRID = 1000  # clustered boxes take as long either way

_NO_CLASSES = np.empty((0, 0), np.int64)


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
        scratch = allocate(length, grid, boxes.dtype)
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
    shelves = lay_out(length, floats, labels, integers)
    loose, has_labels, fewest = 1 << grid.bucket_bits, len(classes) > 0, limit
    for image in range(len(order)):
        levels = shelve(shelves, grid, boxes[image], classes, image, order[image, :length], threshold, offset)
        kept = 0
        for place in range(length):
            spot = shelves.spots[place]
            if spot < 0 or shelves.struck[spot // LANES] >> spot % LANES & 1:
                continue
            if kept == limit:
                break
            indices[image, kept] = order[image, place]
            kept += 1
            if spot >= shelves.starts[loose + 1]:
                continue
            checkpoint()
            box = box_at(shelves, spot)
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
def _strike_nearby(
    shelves: Shelves, grid: Grid, levels: tuple[int, int], across: Span, down: Span, striker: _Striker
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
            allowance -= rows * (columns + LANES)
            if allowance < 0:
                return False
            for row in range(top, top + rows):
                first = (grids.row_start(grid, striker.label, level_across, level_down, row) + column) & (buckets - 1)
                _strike(shelves, shelves.starts[first], shelves.starts[min(first + columns, buckets)], striker)
                if first + columns > buckets:
                    _strike(shelves, 0, shelves.starts[first + columns - buckets], striker)
    return True


@inlined
def _strike(shelves: Shelves, first: int, stop: int, striker: _Striker) -> None:
    """The spots from `first` to `stop`, and the rest of their blocks."""
    for block in range(first // LANES, (stop + LANES - 1) // LANES):
        lanes = lanes_above(iou(striker.box, boxes_in(shelves, block), striker.offset), striker.threshold)
        if striker.has_label:
            lanes &= lanes_equal(labels_in(shelves, block), striker.label)
        shelves.struck[block] |= lanes
