"""Greedy NMS of sorted boxes.

Testing all pairs would take quadratic time. So the boxes are first sorted into the `buckets` of a spatial `grid`, and a
kept box tests only the buckets near it, a SIMD vector of boxes at a time, with no early exit to mispredict. Most boxes
are suppressed before their turn, and then cost a single test of a bit.
"""

import numpy as np

from regionops.ops.nms.cpu import buckets, criteria
from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.buckets import LANES, BucketTable
from regionops.ops.nms.cpu.criteria import Criterion, KeptBox, make_criterion
from regionops.ops.nms.cpu.grid import HashGrid, SizeRange
from regionops.ops.nms.shapes import GreedyOptions, max_kept
from regionops.runtime.cpu.arithmetic import lowest_bit
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray

_MIN_BOXES_FOR_GRID = 200  # from 100 to 300 clustered boxes take as long with it as without
_MAX_BOXES_PER_BUCKET = 2  # on average; 1 to 4 were equally fast
_MIN_BOXES_FOR_PREFETCH = 30_000  # whose table takes about 2 MB
_MASK_BITS = 64

_NO_LABELS = np.empty((0, 0), np.int64)


def suppress(
    options: GreedyOptions,
    boxes: HostArray,
    classes: HostArray | None,
    order: HostArray,
    indices: HostArray,
    counts: HostArray,
) -> None:
    """NMS of the boxes that each row of `order` lists. `_suppress` gives the arrays' shapes."""
    total = order.shape[1]
    limit = max_kept(options, total)
    labels = _NO_LABELS if classes is None else as_labels(classes)
    # Work on boxes beyond the last one kept is wasted. So try a prefix of the order, and lengthen it if need be.
    length = 3 * limit
    while True:
        length = total if 3 * length > 2 * total else length
        bucket_bits = (length // _MAX_BOXES_PER_BUCKET).bit_length() if length >= _MIN_BOXES_FOR_GRID else 0
        criterion = make_criterion(options, boxes.dtype, classes is not None, length)
        scratch = buckets.allocate_scratch(length, bucket_bits, criterion.offset.dtype)
        fewest = _suppress(boxes, labels, order, length, limit, criterion, bucket_bits, *scratch, indices, counts)
        if length == total or fewest == limit:
            return
        # The prefix grows more than in proportion, since later boxes are kept at a falling rate.
        length = int(1.5 * length * (limit / fewest) ** 2) if fewest else total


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


@kernel
def _suppress(
    boxes: HostArray,  # (B, n, 4), or (B, n, 5) if they are rotated
    labels: HostArray,  # (B, n), or empty if all boxes are of one class
    order: HostArray,  # (B, at least length): box indices by falling score, in which -1 stands for no box
    length: int,
    limit: int,
    criterion: Criterion,
    bucket_bits: int,
    float_scratch: HostArray,  # these three vectors come from `allocate_scratch`
    label_scratch: HostArray,
    int_scratch: HostArray,
    indices: HostArray,  # (B, at least limit): the kept boxes, padded with -1
    counts: HostArray,  # (B,)
) -> int:
    """One job takes whole images, and keeps up to `limit` of each one's `length` best. Returns the least count."""
    table = buckets.make_table(length, float_scratch, label_scratch, int_scratch)
    offset, fewest = criterion.offset, limit
    for image in range(len(order)):
        num_kept = 0
        if length:
            buckets.gather_order(table, labels, image, order[image])
            criteria.gather_boxes(criterion, table, boxes[image])
            grid = grids.make_grid(criterion.limits, offset, *buckets.typical_size(table, offset), bucket_bits)
            sizes = buckets.assign_buckets(table, grid, criterion.threshold, criterion.bounds_threshold, offset)
            num_slots = buckets.sort_by_bucket(table, 1 << bucket_bits, criterion.has_labels, offset)
            criteria.prepare_slots(criterion, table, num_slots)
            num_kept = _keep_boxes(table, grid, sizes, criterion, order[image], indices[image, :limit])
        counts[image], fewest = num_kept, min(fewest, num_kept)
        for column in range(num_kept, indices.shape[1]):
            indices[image, column] = -1
    return fewest


@inlined
def _keep_boxes(
    table: BucketTable, grid: HashGrid, sizes: SizeRange, criterion: Criterion, order: HostArray, indices: HostArray
) -> int:
    """Visit one image's boxes by rank until `indices` is full or none is left, and return how many were kept."""
    overflow_start, inert_start = table.starts[1 << grid.bucket_bits], table.starts[(1 << grid.bucket_bits) + 1]
    num_kept = 0
    for start in range(0, table.length, _MASK_BITS):
        alive = _alive_mask(table, start, min(start + _MASK_BITS, table.length))
        while alive:
            rank = start + lowest_bit(alive)
            alive &= alive - 1
            slot = table.slot_of_rank[rank]
            if not buckets.is_alive(table, slot):  # suppressed since the mask was made
                continue
            if num_kept == len(indices):
                return num_kept
            indices[np.uint64(num_kept)] = order[np.uint64(rank)]
            num_kept += 1
            if slot >= inert_start:
                continue
            poll_interrupt()
            buckets.mark_suppressed(table, slot, True)  # so that no later box is tested against it
            kept = KeptBox(buckets.sorted_box(table, rank, criterion.offset), table.sorted_labels[rank], rank)
            # Scan every slot that the grid does not cover. With no box in the grid, earlier slots have had their turn.
            first = slot + 1 if overflow_start == 0 else 0
            if slot < overflow_start and _suppress_nearby(criterion, table, grid, sizes, kept):
                first = overflow_start
            if first < inert_start:
                criteria.suppress_slots(criterion, table, first, inert_start, kept)
            criteria.finish(criterion, table)
    return num_kept


@inlined
def _alive_mask(table: BucketTable, start: int, stop: int) -> int:
    """A bit for each of these ranks that is not yet suppressed. A branch for each would often be mispredicted."""
    alive = 0
    for rank in range(start, stop):
        alive |= int(buckets.is_alive(table, table.slot_of_rank[rank])) << (rank - start)
    to_prefetch = alive if table.length >= _MIN_BOXES_FOR_PREFETCH else 0
    while to_prefetch:
        buckets.prefetch_block(table, table.slot_of_rank[start + lowest_bit(to_prefetch)] // LANES)
        to_prefetch &= to_prefetch - 1
    return alive


@inlined
def _suppress_nearby(criterion: Criterion, table: BucketTable, grid: HashGrid, sizes: SizeRange, kept: KeptBox) -> bool:
    """Test the grid's buckets near the kept box. Gives up, and returns False, once reading them all would be faster."""
    budget = num_buckets = 1 << grid.bucket_bits
    box, offset = kept.box, criterion.offset
    x, y = grids.side_of(box.x1, box.x2, offset), grids.side_of(box.y1, box.y2, offset)
    widths, heights = grids.extents_near(grid, x, sizes[0]), grids.extents_near(grid, y, sizes[1])
    for x_level in range(*grids.level_range(grid.x, widths)):
        left, columns = grids.cells_near(grid, grid.x, x, x_level, widths[1])
        for y_level in range(*grids.level_range(grid.y, heights)):
            top, rows = grids.cells_near(grid, grid.y, y, y_level, heights[1])
            budget -= rows * (columns + LANES // _MAX_BOXES_PER_BUCKET)
            if budget < 0:
                return False
            for row in range(top, top + rows):
                first = (grids.hash_row(grid, kept.label, x_level, y_level, row) + left) & (num_buckets - 1)
                stop = table.starts[min(first + columns, num_buckets)]
                criteria.suppress_slots(criterion, table, table.starts[first], stop, kept)
                if first + columns > num_buckets:  # the row wraps around
                    criteria.suppress_slots(criterion, table, 0, table.starts[first + columns - num_buckets], kept)
    return True
