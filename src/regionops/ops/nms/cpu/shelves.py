"""An image's boxes, filed for greedy NMS.

They lie in *blocks* of one vector each, sorted by the buckets of `grid`. Those that the grid cannot place, and all
boxes if they are few, are in the *loose* bucket. After it come the *idle* boxes, which can neither strike nor be
struck, and which no one reads.
"""

from typing import Any, NamedTuple

import numpy as np

from regionops.ops.nms.cpu import grid as grids
from regionops.ops.nms.cpu.grid import Grid
from regionops.ops.nms.cpu.overlap import Box, iou, read_box
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import CACHE_LINE, HostArray
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, load, prefetch, store, zeros

LANES = 16

_FIELDS = len(Box._fields)
_LOOK_AHEAD = 16


class Shelves(NamedTuple):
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


def allocate(length: int, grid: Grid, dtype: np.dtype[Any]) -> tuple[HostArray, HostArray, HostArray]:
    """The scratch for `lay_out`."""
    room = length + LANES
    integers = np.empty(length + room // LANES + 2**grid.bucket_bits + 4, np.int32)
    return np.empty(_FIELDS * room + CACHE_LINE, dtype), np.empty(room, np.int64), integers


@inlined
def lay_out(length: int, floats: HostArray, labels: HostArray, integers: HostArray) -> Shelves:
    """Blocks start on a cache line."""
    blocks = advance(address(floats), -np.int64(floats.ctypes.data) % CACHE_LINE // floats.itemsize)
    struck = advance(address(integers), length)
    return Shelves(blocks, address(labels), address(integers), struck, advance(struck, length // LANES + 1))


@inlined
def box_at(shelves: Shelves, spot: int) -> Box:
    at = advance(shelves.blocks, _offset_of(spot))
    return Box(at[0], at[LANES], at[2 * LANES], at[3 * LANES], at[4 * LANES])


@inlined
def boxes_in(shelves: Shelves, block: int) -> Box:
    at, like = advance(shelves.blocks, block * LANES * _FIELDS), zeros(shelves.blocks, LANES)
    x1, y1, x2 = load(at, 0, like), load(at, LANES, like), load(at, 2 * LANES, like)
    return Box(x1, y1, x2, load(at, 3 * LANES, like), load(at, 4 * LANES, like))


@inlined
def labels_in(shelves: Shelves, block: int) -> Vector:
    return load(shelves.labels, block * LANES, zeros(shelves.labels, LANES))


@inlined
def _offset_of(spot: int) -> int:
    return spot // LANES * LANES * _FIELDS + spot % LANES


@inlined
def shelve(
    shelves: Shelves,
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

    for block in range(filled // LANES + 1):
        shelves.struck[block] = 0
    # What the last block's spare lanes hold does not matter, unless it is subnormal and therefore slow.
    for field in range(_FIELDS):
        store(shelves.blocks, (filled // LANES * _FIELDS + field) * LANES, zeros(shelves.blocks, LANES))
    for place in range(len(order)):
        _look_ahead(boxes, order, place)
        index, bucket = order[place], shelves.spots[place]
        if bucket >= 0:
            spot = shelves.spots[place] = shelves.starts[bucket + 1]
            shelves.starts[bucket + 1] = spot + 1
            box, at = read_box(boxes, index, offset), advance(shelves.blocks, _offset_of(spot))
            at[0], at[LANES], at[2 * LANES], at[3 * LANES], at[4 * LANES] = box
            if len(classes):
                shelves.labels[spot] = classes[image, np.uint64(index)]
    return levels_across, levels_down


@inlined
def _look_ahead(boxes: HostArray, order: HostArray, place: int) -> None:
    index = order[np.uint64(min(place + _LOOK_AHEAD, len(order) - 1))]
    prefetch(advance(address(boxes), index * (boxes.strides[0] // boxes.itemsize)))
