"""An image's boxes, filed for greedy NMS.

They lie in *blocks* of one vector each, sorted by the buckets of `grid`. Those that the grid cannot place, and all
boxes if they are few, are in the *loose* bucket. After it come the *idle* boxes, which can neither strike nor be
struck, and which no one reads.
"""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.iou import Box, iou, make_box
from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.grid import Extents, Grid
from regionops.runtime.cpu.arithmetic import from_bits, to_bits
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, full, gather, load, prefetch, store, zeros

LANES = 16

_FIELDS = len(Box._fields)
_SAMPLES = 32  # of boxes, whose mean tells the typical size


class Shelves(NamedTuple):
    """Pointers into the scratch. A *place* is a position in the order, and a *spot* a lane, counted over all blocks."""

    length: int
    queue: Pointer
    """The four coordinates at each place."""
    queued_labels: Pointer
    blocks: Pointer
    labels: Pointer
    """The class in each spot."""
    spots: Pointer
    """For each place, or -1 if it is out of the running."""
    places: Pointer
    """For each spot."""
    struck: Pointer
    """For each block, a bit for each lane."""
    starts: Pointer
    """The first spot of each bucket, of the loose one, and of the idle boxes."""


def allocate(length: int, bucket_bits: int, dtype: np.dtype[Any]) -> tuple[HostArray, HostArray, HostArray]:
    """The scratch for `lay_out`."""
    floats = np.empty(4 * length + _FIELDS * (length + LANES) + CACHE_LINE, dtype)
    integers = np.empty(2 * length + length // LANES + (1 << bucket_bits) + 5, np.int32)
    return floats, np.empty(2 * length + LANES, np.int64), integers


@inlined
def lay_out(length: int, floats: HostArray, labels: HostArray, integers: HostArray) -> Shelves:
    """Blocks start on a cache line."""
    gap = -(np.int64(floats.ctypes.data) // floats.itemsize + 4 * length) % (CACHE_LINE // floats.itemsize)
    queue, classes, spots = address(floats), address(labels), address(integers)
    blocks, places, struck = advance(queue, 4 * length + gap), advance(spots, length), advance(spots, 2 * length)
    starts = advance(struck, length // LANES + 1)
    return Shelves(length, queue, classes, blocks, advance(classes, length), spots, places, struck, starts)


@inlined
def queued_box(shelves: Shelves, place: int, offset: Any) -> Box:
    at = advance(shelves.queue, 4 * place)
    return make_box(at[0], at[1], at[2], at[3], offset)


@inlined
def boxes_in(shelves: Shelves, block: int) -> Box:
    at, like = advance(shelves.blocks, block * LANES * _FIELDS), zeros(shelves.blocks, LANES)
    x1, y1, x2 = load(at, 0, like), load(at, LANES, like), load(at, 2 * LANES, like)
    return Box(x1, y1, x2, load(at, 3 * LANES, like), load(at, 4 * LANES, like))


@inlined
def labels_in(shelves: Shelves, block: int) -> Vector:
    return load(shelves.labels, block * LANES, zeros(shelves.labels, LANES))


@inlined
def is_standing(shelves: Shelves, spot: int) -> Any:
    """Without a branch. For spot -1 it reads the word before `struck`, which is the last of `places`."""
    return (spot >= 0) & (shelves.struck[spot // LANES] >> spot % LANES & 1 == 0)


@inlined
def prefetch_block(shelves: Shelves, block: int) -> None:
    for field in range(_FIELDS):
        prefetch(advance(shelves.blocks, (block * _FIELDS + field) * LANES))
    prefetch(advance(shelves.labels, block * LANES))
    prefetch(advance(shelves.labels, block * LANES + LANES // 2))


@inlined
def enqueue(shelves: Shelves, boxes: HostArray, classes: HostArray, image: int, order: HostArray) -> None:
    """Copy the boxes in their order, so that later passes need not jump about. `spots` gets the order itself."""
    row_step, column_step = boxes.strides[0] // boxes.itemsize, boxes.strides[1] // boxes.itemsize
    like = zeros(shelves.queue, 4)
    for place in range(shelves.length):
        index = shelves.spots[place] = order[np.uint64(place)]
        store(shelves.queue, 4 * place, gather(address(boxes), max(index, 0) * row_step, column_step, 4, like))
    for place in range(shelves.length):
        shelves.queued_labels[place] = classes[image, np.uint64(max(shelves.spots[place], 0))] if len(classes) else 0


@inlined
def typical_size(shelves: Shelves, offset: Any) -> tuple[float, float]:
    """Roughly the geometric means of width and height, since a float's bits are roughly its logarithm."""
    widths = heights = count = 0
    for place in range(0, shelves.length, shelves.length // _SAMPLES + 1):
        box = queued_box(shelves, place, offset)
        width, height = np.float64(box.x2 - box.x1 + offset), np.float64(box.y2 - box.y1 + offset)
        if (box.area > 0) & (width > 0):
            widths += to_bits(width) // _SAMPLES
            heights += to_bits(height) // _SAMPLES
            count += 1
    return from_bits(widths // max(count, 1) * _SAMPLES), from_bits(heights // max(count, 1) * _SAMPLES)


@inlined
def choose_buckets(shelves: Shelves, grid: Grid, threshold: Any, offset: Any) -> tuple[Extents, Extents]:
    """Put each place's bucket in `spots`, in a loop that becomes vectors. Returns the extents in the grid.

    The best box is sure to be kept, and strikes at once. A crowd of its copies is then not filed at all.
    """
    first = 0
    while first < shelves.length - 1 and shelves.spots[first] < 0:
        first += 1
    best, best_label, loose = queued_box(shelves, first, offset), shelves.queued_labels[first], 1 << grid.bucket_bits
    narrowest = lowest = endless = to_bits(np.inf)
    widest = highest = 0
    for place in range(first, shelves.length):
        box, label = queued_box(shelves, place, offset), shelves.queued_labels[place]
        across, down = grids.span_of(box.x1, box.x2, offset), grids.span_of(box.y1, box.y2, offset)
        is_struck = (iou(best, box, offset) > threshold) & (label == best_label) & (place > first)
        # No IoU is above 1, and that of a box without extent is 0 or NaN.
        is_flat = (across.extent <= 0) | (down.extent <= 0)
        is_idle = (box.area != box.area) | (threshold >= 1) | ((threshold >= 0) & is_flat)
        fits = grids.fits(grid, across) & grids.fits(grid, down)
        bucket = grids.own_bucket(grid, label, across, down)
        bucket = loose + 1 if is_idle else bucket if fits else loose
        shelves.spots[place] = -1 if is_struck | (shelves.spots[place] < 0) else bucket
        width, height = to_bits(across.extent), to_bits(down.extent)
        narrowest, widest = min(narrowest, width if fits else endless), max(widest, width if fits else 0)
        lowest, highest = min(lowest, height if fits else endless), max(highest, height if fits else 0)
    return (from_bits(narrowest), from_bits(widest)), (from_bits(lowest), from_bits(highest))


@inlined
def shelve(shelves: Shelves, loose: int, has_labels: bool, offset: Any) -> None:
    """A counting sort by the buckets in `spots`."""
    for bucket in range(loose + 4):
        shelves.starts[bucket] = 0
    for place in range(shelves.length):
        shelves.starts[shelves.spots[place] + 2] += shelves.spots[place] >= 0
    filled = 0
    for bucket in range(loose + 4):
        filled = shelves.starts[bucket] = filled + shelves.starts[bucket]

    for block in range(filled // LANES + 1):
        shelves.struck[block] = 0
    for place in range(shelves.length):
        bucket = shelves.spots[place]
        if bucket >= 0:
            spot = shelves.spots[place] = shelves.starts[bucket + 1]
            shelves.starts[bucket + 1] = spot + 1
            shelves.places[spot] = place
    # The last block's spare lanes may be the spots of idle boxes, which nothing must strike.
    nothing = full(zeros(shelves.blocks, LANES), np.nan)
    for field in range(_FIELDS):
        store(shelves.blocks, (shelves.starts[loose + 1] // LANES * _FIELDS + field) * LANES, nothing)
    # Fetching each spot's box misses the cache once. Sending each box to its spot would, once for each field.
    for spot in range(shelves.starts[loose + 1]):
        at = advance(shelves.blocks, spot // LANES * LANES * _FIELDS + spot % LANES)
        box = queued_box(shelves, shelves.places[spot], offset)
        at[0], at[LANES], at[2 * LANES], at[3 * LANES], at[4 * LANES] = box
    for spot in range(shelves.starts[loose + 1] if has_labels else 0):
        shelves.labels[spot] = shelves.queued_labels[shelves.places[spot]]
