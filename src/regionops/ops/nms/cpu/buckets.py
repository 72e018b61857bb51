"""One image's boxes, sorted by their bucket in the `grid`, so that neighbours can be tested a SIMD vector at a time.

A box's position in that order is its *slot*, and `LANES` slots form a *block*. Two more buckets follow the grid's. The
*overflow* bucket has the boxes that the grid cannot hold, and all boxes if they are few. The last has the *inert*
boxes, which can neither suppress nor be suppressed, and so are never read.
"""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.iou import BoxWithArea, iou, make_box
from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.grid import HashGrid, SizeRange
from regionops.runtime.cpu.arithmetic import from_bits, to_bits
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, full, load, prefetch, store, zeros

LANES = 16

_FIELDS = len(BoxWithArea._fields)
_SIZE_SAMPLES = 32  # boxes, whose mean is taken for the typical size


class BucketTable(NamedTuple):
    length: int
    sorted_boxes: Pointer  # (length, 4), by rank
    sorted_labels: Pointer  # (length,), by rank
    blocks: Pointer  # (blocks, _FIELDS, LANES): the boxes by slot
    labels: Pointer  # (blocks, LANES): their labels
    slot_of_rank: Pointer  # (length,); -1 for a box that is no candidate, or that the best box suppresses
    rank_of_slot: Pointer  # (length,)
    suppressed: Pointer  # (blocks,): a bit for each lane
    starts: Pointer  # the first slot of each bucket, the overflow and inert ones included


def allocate_scratch(length: int, bucket_bits: int, dtype: np.dtype[Any]) -> tuple[HostArray, HostArray, HostArray]:
    floats = np.empty(4 * length + _FIELDS * (length + LANES) + CACHE_LINE, dtype)
    integers = np.empty(2 * length + length // LANES + (1 << bucket_bits) + 5, np.int32)
    return floats, np.empty(2 * length + LANES, np.int64), integers


@inlined
def make_table(length: int, floats: HostArray, labels: HostArray, integers: HostArray) -> BucketTable:
    """Divide up the arrays of `allocate_scratch`. A gap lets the blocks start on a cache line."""
    gap = -(np.int64(floats.ctypes.data) // floats.itemsize + 4 * length) % (CACHE_LINE // floats.itemsize)
    sorted_boxes, sorted_labels, slots = address(floats), address(labels), address(integers)
    blocks = advance(sorted_boxes, 4 * length + gap)
    ranks, suppressed = advance(slots, length), advance(slots, 2 * length)
    starts = advance(suppressed, length // LANES + 1)
    block_labels = advance(sorted_labels, length)
    return BucketTable(length, sorted_boxes, sorted_labels, blocks, block_labels, slots, ranks, suppressed, starts)


@inlined
def sorted_box(table: BucketTable, rank: int, offset: Any) -> BoxWithArea:
    row = advance(table.sorted_boxes, 4 * rank)
    return make_box(row[0], row[1], row[2], row[3], offset)


@inlined
def block_boxes(table: BucketTable, block: int) -> BoxWithArea:
    start, like = advance(table.blocks, block * LANES * _FIELDS), zeros(table.blocks, LANES)
    x1, y1 = load(start, 0, like), load(start, LANES, like)
    x2, y2 = load(start, 2 * LANES, like), load(start, 3 * LANES, like)
    return BoxWithArea(x1, y1, x2, y2, load(start, 4 * LANES, like))


@inlined
def replace_area(table: BucketTable, slot: int, area: Any) -> None:
    table.blocks[(slot // LANES * _FIELDS + 4) * LANES + slot % LANES] = area


@inlined
def block_labels(table: BucketTable, block: int) -> Vector:
    return load(table.labels, block * LANES, zeros(table.labels, LANES))


@inlined
def is_alive(table: BucketTable, slot: int) -> Any:
    """It has no branch. For slot -1 it reads the word before `suppressed`, which is the last of `rank_of_slot`."""
    return (slot >= 0) & (((table.suppressed[slot // LANES] >> (slot % LANES)) & 1) == 0)


@inlined
def mark_suppressed(table: BucketTable, slot: int, condition: bool) -> None:
    table.suppressed[slot // LANES] |= condition << (slot % LANES)


@inlined
def prefetch_block(table: BucketTable, block: int) -> None:
    for field in range(_FIELDS):
        prefetch(advance(table.blocks, (block * _FIELDS + field) * LANES))
    prefetch(advance(table.labels, block * LANES))
    prefetch(advance(table.labels, block * LANES + LANES // 2))


@inlined
def gather_order(table: BucketTable, labels: HostArray, image: int, order: HostArray) -> None:
    """Copy the labels by rank, so that later passes read them in sequence. `slot_of_rank` holds the order for now."""
    for rank in range(table.length):
        table.slot_of_rank[rank] = order[np.uint64(rank)]
    for rank in range(table.length):
        table.sorted_labels[rank] = labels[image, np.uint64(max(table.slot_of_rank[rank], 0))] if len(labels) else 0


@inlined
def typical_size(table: BucketTable, offset: Any) -> tuple[float, float]:
    """Roughly the geometric means of width and height, since a float's bits are roughly its logarithm."""
    widths = heights = count = 0
    for rank in range(0, table.length, table.length // _SIZE_SAMPLES + 1):
        box = sorted_box(table, rank, offset)
        width, height = np.float64(box.x2 - box.x1 + offset), np.float64(box.y2 - box.y1 + offset)
        if (box.area > 0) & (width > 0):
            widths += to_bits(width) // _SIZE_SAMPLES
            heights += to_bits(height) // _SIZE_SAMPLES
            count += 1
    return from_bits(widths // max(count, 1) * _SIZE_SAMPLES), from_bits(heights // max(count, 1) * _SIZE_SAMPLES)


@inlined
def assign_buckets(table: BucketTable, grid: HashGrid, threshold: Any, bounds_threshold: Any, offset: Any) -> SizeRange:
    """Put each box's bucket in `slot_of_rank`, in a loop that vectorises. Returns the range of sizes in the grid.

    The best box is sure to be kept, and suppresses others here already. Its many duplicates then get no slot at all.
    """
    first = 0
    while first < table.length - 1 and table.slot_of_rank[first] < 0:
        first += 1
    best, best_label = sorted_box(table, first, offset), table.sorted_labels[first]
    overflow = 1 << grid.bucket_bits
    # Sizes are compared by their bits, which positive floats sort by.
    min_width = min_height = infinity = to_bits(np.inf)
    max_width = max_height = 0
    for rank in range(first, table.length):
        box, label = sorted_box(table, rank, offset), table.sorted_labels[rank]
        x, y = grids.side_of(box.x1, box.x2, offset), grids.side_of(box.y1, box.y2, offset)
        is_suppressed = (iou(best, box, offset) > bounds_threshold) & (label == best_label) & (rank > first)
        # No IoU is above 1, and that of an empty box is 0 or NaN.
        is_empty = (x.extent <= 0) | (y.extent <= 0)
        is_inert = (box.area != box.area) | (threshold >= 1) | ((threshold >= 0) & is_empty)
        fits = grids.fits(grid, x) & grids.fits(grid, y)
        bucket = grids.bucket_of(grid, label, x, y)
        bucket = overflow + 1 if is_inert else bucket if fits else overflow
        table.slot_of_rank[rank] = -1 if is_suppressed | (table.slot_of_rank[rank] < 0) else bucket
        width, height = to_bits(x.extent), to_bits(y.extent)
        min_width, max_width = min(min_width, width if fits else infinity), max(max_width, width if fits else 0)
        min_height, max_height = min(min_height, height if fits else infinity), max(max_height, height if fits else 0)
    return (from_bits(min_width), from_bits(max_width)), (from_bits(min_height), from_bits(max_height))


@inlined
def sort_by_bucket(table: BucketTable, overflow: int, has_labels: bool, offset: Any) -> int:
    """A counting sort, which turns the buckets in `slot_of_rank` into slots. Returns how many it put in blocks."""
    for bucket in range(overflow + 4):
        table.starts[bucket] = 0
    for rank in range(table.length):
        table.starts[table.slot_of_rank[rank] + 2] += table.slot_of_rank[rank] >= 0
    num_slots = 0
    for bucket in range(overflow + 4):
        num_slots = table.starts[bucket] = num_slots + table.starts[bucket]

    for block in range(num_slots // LANES + 1):
        table.suppressed[block] = 0
    # `starts[bucket + 1]` is the bucket's next free slot, and so ends up as the start of the next bucket.
    for rank in range(table.length):
        bucket = table.slot_of_rank[rank]
        if bucket >= 0:
            slot = table.slot_of_rank[rank] = table.starts[bucket + 1]
            table.starts[bucket + 1] = slot + 1
            table.rank_of_slot[slot] = rank
    # The last block's spare lanes may be the slots of inert boxes, which nothing must suppress.
    nans = full(zeros(table.blocks, LANES), np.nan)
    for field in range(_FIELDS):
        store(table.blocks, (table.starts[overflow + 1] // LANES * _FIELDS + field) * LANES, nans)
    # Gathering a slot's box misses the cache once. Scattering a box to its slot would miss once for each field.
    for slot in range(table.starts[overflow + 1]):
        lane = advance(table.blocks, slot // LANES * LANES * _FIELDS + slot % LANES)
        box = sorted_box(table, table.rank_of_slot[slot], offset)
        lane[0], lane[LANES], lane[2 * LANES], lane[3 * LANES], lane[4 * LANES] = box
    for slot in range(table.starts[overflow + 1] if has_labels else 0):
        table.labels[slot] = table.sorted_labels[table.rank_of_slot[slot]]
    return int(table.starts[overflow + 1])
