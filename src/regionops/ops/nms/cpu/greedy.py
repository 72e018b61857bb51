"""Greedy NMS: each box that is kept strikes all that it suppresses, a vector of them at a time.

Most boxes are struck before their turn, and then cost a single test of a bit. For the rest there is no early exit to
mispredict.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from regionops.ops.common.cpu.iou import Box, iou
from regionops.ops.nms.cpu import buckets as shelving
from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.buckets import LANES, Shelves, boxes_in, is_standing, labels_in
from regionops.ops.nms.cpu.grid import Extents, Grid
from regionops.ops.nms.shapes import NmsOptions, most_kept
from regionops.runtime.cpu.arithmetic import lanes_above, lanes_equal
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray

_FEWEST_FOR_GRID = 200  # from 100 to 300 clustered boxes take as long either way
_BOXES_PER_BUCKET = 2  # at the most. From 1 to 4 made no difference.
_FEWEST_FOR_PREFETCH = 30_000  # whose shelves take about 2 MB
_ROUND = 64  # places, each with a bit of one integer

_NO_CLASSES = np.empty((0, 0), np.int64)


class _Rule(NamedTuple):
    threshold: Any
    offset: Any
    has_labels: bool


class _Striker(NamedTuple):
    box: Box
    label: int
    rule: _Rule


def as_labels(classes: HostArray) -> HostArray:
    """int64 labels that are equal where the classes are. Each NaN gets a label of its own."""
    if classes.dtype.kind != "f":
        return classes.astype(np.int64, copy=False)
    with np.errstate(invalid="ignore"):
        labels = classes.astype(np.int64)
    if (labels == classes).all():  # as they nearly always are, which saves a sort
        return labels
    _, labels = np.unique(classes, return_inverse=True, equal_nan=False)
    return labels.astype(np.int64, copy=False).reshape(classes.shape)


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
    rule = options.iou_threshold, options.pixel_offset
    classes = _NO_CLASSES if classes is None else as_labels(classes)
    # Boxes beyond the last one kept would be filed and struck in vain, so a start is made without them.
    length = 3 * limit
    while True:
        length = total if 3 * length > 2 * total else length
        bucket_bits = (length // _BOXES_PER_BUCKET).bit_length() if length >= _FEWEST_FOR_GRID else 0
        scratch = shelving.allocate(length, bucket_bits, boxes.dtype)
        fewest = _suppress(boxes, classes, order, length, limit, *rule, bucket_bits, *scratch, indices, counts)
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
    iou_threshold: float,
    pixel_offset: int,
    bucket_bits: int,
    floats: HostArray,
    labels: HostArray,
    integers: HostArray,
    indices: HostArray,
    counts: HostArray,
) -> int:
    """Visit the first `length` of each order, and return the least count."""
    shelves = shelving.lay_out(length, floats, labels, integers)
    threshold, offset = boxes.dtype.type(iou_threshold), boxes.dtype.type(pixel_offset)
    has_labels, fewest = len(classes) > 0, limit
    for image in range(len(order)):
        kept = 0
        if length:
            shelving.enqueue(shelves, boxes[image], classes, image, order[image])
            grid = grids.make_grid(threshold, offset, *shelving.typical_size(shelves, offset), bucket_bits)
            filed = shelving.choose_buckets(shelves, grid, threshold, offset)
            shelving.shelve(shelves, 1 << bucket_bits, has_labels, offset)
            rule = _Rule(threshold, offset, has_labels)
            kept = _keep(shelves, grid, filed, rule, order[image], indices[image, :limit])
        counts[image], fewest = kept, min(fewest, kept)
        for slot in range(kept, indices.shape[1]):
            indices[image, slot] = -1
    return fewest


@inlined
def _keep(
    shelves: Shelves, grid: Grid, filed: tuple[Extents, Extents], rule: _Rule, order: HostArray, indices: HostArray
) -> int:
    """Fill `indices` for as long as there are boxes to keep, and return how many there were."""
    first_loose, first_idle = shelves.starts[1 << grid.bucket_bits], shelves.starts[(1 << grid.bucket_bits) + 1]
    kept = 0
    for start in range(0, shelves.length, _ROUND):
        standing = _standing(shelves, start, min(start + _ROUND, shelves.length))
        while standing:
            place, standing = start + _lowest_bit(standing), standing & standing - 1
            spot = shelves.spots[place]
            if not is_standing(shelves, spot):
                continue
            if kept == len(indices):
                return kept
            indices[np.uint64(kept)] = order[np.uint64(place)]
            kept += 1
            if spot >= first_idle:
                continue
            poll_interrupt()
            striker = _Striker(shelving.queued_box(shelves, place, rule.offset), shelves.queued_labels[place], rule)
            # With no box in the grid, those before this one have had their turn.
            first = spot + 1 if first_loose == 0 else 0
            if spot < first_loose and _strike_nearby(shelves, grid, filed, striker):
                first = first_loose
            if first < first_idle:
                _strike(shelves, first, first_idle, striker)
    return kept


@inlined
def _standing(shelves: Shelves, start: int, stop: int) -> int:
    """A bit for each of these places that is not yet struck. A branch for each would often be mispredicted."""
    standing = 0
    for place in range(start, stop):
        standing |= int(is_standing(shelves, shelves.spots[place])) << place - start
    coming = standing if shelves.length >= _FEWEST_FOR_PREFETCH else 0
    while coming:
        shelving.prefetch_block(shelves, shelves.spots[start + _lowest_bit(coming)] // LANES)
        coming &= coming - 1
    return standing


@inlined
def _lowest_bit(bits: int) -> int:
    position: int = trailing_zeros(bits)
    return position


@inlined
def _strike_nearby(shelves: Shelves, grid: Grid, filed: tuple[Extents, Extents], striker: _Striker) -> bool:
    """Strike in the grid's buckets. It gives up, and returns False, once reading them all would be quicker."""
    allowance = buckets = 1 << grid.bucket_bits
    box, offset = striker.box, striker.rule.offset
    across, down = grids.span_of(box.x1, box.x2, offset), grids.span_of(box.y1, box.y2, offset)
    widths, heights = grids.extents_near(grid, across, filed[0]), grids.extents_near(grid, down, filed[1])
    for level_across in range(*grids.levels_of(grid.across, widths)):
        column, columns = grids.cells_near(grid, grid.across, across, level_across, widths[1])
        for level_down in range(*grids.levels_of(grid.down, heights)):
            top, rows = grids.cells_near(grid, grid.down, down, level_down, heights[1])
            allowance -= rows * (columns + LANES // _BOXES_PER_BUCKET)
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
    box, label, rule = striker
    for block in range(first // LANES, (stop + LANES - 1) // LANES):
        lanes = lanes_above(iou(box, boxes_in(shelves, block), rule.offset), rule.threshold)
        if rule.has_labels:
            lanes &= lanes_equal(labels_in(shelves, block), label)
        shelves.struck[block] |= lanes
