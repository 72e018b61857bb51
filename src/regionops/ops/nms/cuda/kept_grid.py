"""A hashed spatial grid of the boxes that are kept so far, so that a later box is tested against its neighbours alone.

Boxes that suppress each other have similar extents and close centres (see `search_limits.py`). So each axis has
*levels* of extents, and each level is divided into *cells*. Both are just so large that a box need search two of each
on either axis, or 16 cells in all. A label and the two axes' levels and cells are hashed to a *bucket*.

Each bucket has room for all of its candidates, which are counted first. Atomics order its entries, which has no effect
on whether one of them suppresses a box. The limits are widened beyond all rounding. They do not hold for boxes of
extreme size or distance, and an image that has such a candidate does without the grid.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.iou import extent, intersection_area, load_box
from regionops.ops.nms import search_limits
from regionops.ops.nms.cuda.sorted_boxes import FIELDS, WORD, SortedBoxes, decided_mask, exact_overlaps, make_state
from regionops.ops.nms.search_limits import MARGIN, MIN_EXTENT, rotated_limits, upright_limits
from regionops.ops.nms.shapes import GreedyOptions, RotatedOptions
from regionops.runtime.cuda.clearing import clear
from regionops.runtime.cuda.language import find_ranks, jit, pdl_wait
from regionops.runtime.cuda.recipe import Constant, Recipe, Scalar
from regionops.runtime.spec import ceil_divide, next_power_of_two

# H200, clustered boxes: the grid saves a fifth of the kernels' time at 30,000 boxes, and nine tenths at a million.
_MIN_BOXES = 2**14
_MIN_RATIO = 0.2  # of extents. Near it the cells are so large that testing all kept boxes is as fast
_MAX_RATIO = 0.7  # a higher one would make levels narrower than an octave, and in the end than the margins
_MAX_ROTATED_RATIO = 0.5  # far from the origin, rounding alone can take a rotated box's bounds down to 0.6
_MIN_RADIUS = 0.02  # keeps cells far wider than the rounding of a centre
_BLOCK = 256
_SEARCH_BLOCK = 64

_MAX_EXTENT = tl.constexpr(search_limits.MAX_EXTENT)
_MAX_DISTANCE = tl.constexpr(search_limits.MAX_DISTANCE)


class GridScale(NamedTuple):
    min_extent: Any
    max_octaves: Any  # between the extents of two boxes that overlap enough. A level is twice as wide
    own_radius: Any  # of `SearchLimits`. IoU is symmetric, so they hold from the side of the box that is tested too
    other_radius: Any
    cell_size: Any  # in units of the largest extent of the cell's level


class BoxSide(NamedTuple):
    """A box on one axis, in float64."""

    centre: Any
    extent: Any


class AxisCell(NamedTuple):
    level: Any
    number: Any


class KeptGrid(NamedTuple):
    starts_ptr: Any  # (B, num_buckets): each bucket's first entry. Before that, its number of candidates
    stops_ptr: Any  # (B, num_buckets): the entry after its last
    allotted_ptr: Any  # (B,): the entries that buckets have room for so far
    misfits_ptr: Any  # (B,): whether the image has a candidate that does not fit
    buckets_ptr: Any  # (B, capacity): each box's bucket, by rank, or -1 if it can suppress nothing
    table_ptr: Any  # (B, FIELDS, capacity): the entries' columns of `SortedBoxes.table_ptr`
    ranks_ptr: Any  # (B, capacity): their ranks
    num_buckets: Any  # a power of two, or 0 if the call has no grid
    scale: GridScale
    is_possible: Any  # a constant, so that calls with a small `max_output` pay nothing for the grid


def make_grid(recipe: Recipe, options: GreedyOptions, boxes: SortedBoxes, limit: int) -> KeptGrid:
    """An empty grid. It has no buckets unless `limit`, the most boxes that can be kept, is large enough to need it."""
    (images, _, capacity), dtype = boxes.table_ptr.shape, boxes.table_ptr.dtype
    scale, is_selective = _grid_scale(options)
    may_keep_many = options.max_output is None or options.max_output > _MIN_BOXES
    is_used = is_selective and may_keep_many and recipe.either("kept_grid", limit > _MIN_BOXES)
    num_buckets, capacity = (next_power_of_two(capacity // 2), capacity) if is_used else (0, 0)
    counters = recipe.allocate((images * (num_buckets + 2),), "int32")
    grid = KeptGrid(
        counters,
        recipe.allocate((images, num_buckets), "int32"),
        counters.part(images * num_buckets, images),
        counters.part(images * (num_buckets + 1), images),
        recipe.allocate((images, capacity), "int32"),
        recipe.allocate((images, FIELDS.value, capacity), dtype),
        recipe.allocate((images, capacity), "int32"),
        num_buckets,
        scale,
        Constant(may_keep_many),
    )
    if is_used:
        clear(recipe, counters)
        recipe.launch(nms_count_buckets_kernel, images * ceil_divide(capacity, _BLOCK))(
            boxes, grid, OFFSET=options.pixel_offset, BLOCK=_BLOCK
        )
        recipe.launch(nms_allot_buckets_kernel, images * ceil_divide(num_buckets, _BLOCK))(grid, BLOCK=_BLOCK)
    return grid


def _grid_scale(options: GreedyOptions) -> tuple[GridScale, bool]:
    """The scale, and whether its cells are small enough to be of use."""
    threshold = min(max(options.iou_threshold, 0.0), 1.0)
    if isinstance(options, RotatedOptions):
        limits, max_ratio = rotated_limits(threshold), _MAX_ROTATED_RATIO
    else:
        limits, max_ratio = upright_limits(threshold), _MAX_RATIO
    ratio = min(max(limits.min_ratio, _MIN_RATIO), max_ratio) * (1 - 4 * MARGIN)
    own_radius, other_radius = (max(radius, _MIN_RADIUS) + 4 * MARGIN for radius in limits[1:])
    cell_size = 2 * (own_radius / ratio + other_radius) * (1 + 4 * MARGIN)
    values = MARGIN if options.pixel_offset else MIN_EXTENT, -math.log2(ratio), own_radius, other_radius, cell_size
    return GridScale._make(Scalar(value, "float32") for value in values), limits.min_ratio >= _MIN_RATIO


def search_grid(
    recipe: Recipe, options: GreedyOptions, boxes: SortedBoxes, grid: KeptGrid, words: range, threshold: Scalar
) -> None:
    """Suppress those boxes of these words that overlap one in the grid."""
    count = len(words) * WORD.value
    recipe.launch(nms_search_grid_kernel, boxes.table_ptr.shape[0] * count, num_warps=1)(
        boxes, grid, words.start * WORD.value, count, threshold, OFFSET=options.pixel_offset, BLOCK=_SEARCH_BLOCK
    )


@jit
def has_grid(grid: KeptGrid, image: tl.tensor) -> tl.tensor:
    return grid.is_possible and tl.load(grid.misfits_ptr + image, grid.num_buckets > 0, 1) == 0


@jit
def nms_count_buckets_kernel(boxes: SortedBoxes, grid: KeptGrid, OFFSET: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program finds the buckets of a block of one image's boxes, and counts the boxes in."""
    pdl_wait()
    stride = boxes.num_words * WORD
    blocks = tl.cdiv(stride, BLOCK)
    image, ranks = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = ranks < stride
    x1_ptrs = boxes.table_ptr + image * FIELDS * stride + ranks
    box, min_overlap = load_box(x1_ptrs, stride, mask), tl.load(x1_ptrs + 4 * stride, mask, 0.0)
    decided = decided_mask(tl.load(boxes.states_ptr + image * boxes.num_words + ranks // WORD, mask, -1))
    x, y = _side_of(box.x1, box.x2, OFFSET), _side_of(box.y1, box.y2, OFFSET)
    can_overlap = ((decided >> ranks % WORD) & 1 == 0) & (x.extent > 0) & (y.extent > 0) & (min_overlap == min_overlap)
    fits = _fits(grid.scale, x) & _fits(grid.scale, y)
    tl.store(grid.misfits_ptr + image + tl.zeros_like(ranks), 1, can_overlap & ~fits)

    labels = _load_labels(boxes, image, ranks, mask)
    buckets = _hash(grid, labels, _own_cell(grid.scale, x), _own_cell(grid.scale, y))
    tl.atomic_add(grid.starts_ptr + image * grid.num_buckets + buckets, 1, can_overlap, sem="relaxed")
    tl.store(grid.buckets_ptr + image * stride + ranks, tl.where(can_overlap, buckets, -1), mask)


@jit
def nms_allot_buckets_kernel(grid: KeptGrid, BLOCK: tl.constexpr) -> None:
    """One program gives a block of one image's buckets their ranges of entries."""
    pdl_wait()
    blocks = tl.cdiv(grid.num_buckets, BLOCK)
    image, buckets = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = image * grid.num_buckets + buckets, buckets < grid.num_buckets
    counts = tl.load(grid.starts_ptr + offsets, mask, 0)
    starts = tl.atomic_add(grid.allotted_ptr + image, tl.sum(counts), sem="relaxed") + tl.cumsum(counts) - counts
    tl.store(grid.starts_ptr + offsets, starts, mask)
    tl.store(grid.stops_ptr + offsets, starts, mask)


@jit
def add_to_grid(boxes: SortedBoxes, grid: KeptGrid, image: tl.tensor, ranks: tl.tensor, is_kept: tl.tensor) -> None:
    stride = boxes.num_words * WORD
    buckets = tl.load(grid.buckets_ptr + image * stride + ranks, is_kept, -1)
    source_ptrs = boxes.table_ptr + image * FIELDS * stride + ranks
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields += (tl.load(source_ptrs + field * stride),)
    entries = tl.atomic_add(grid.stops_ptr + image * grid.num_buckets + buckets, 1, buckets >= 0, sem="relaxed")
    tl.store(grid.ranks_ptr + image * stride + entries, ranks, buckets >= 0)
    for field in tl.static_range(FIELDS):
        tl.store(grid.table_ptr + (image * FIELDS + field) * stride + entries, fields[field], buckets >= 0)


@jit
def nms_search_grid_kernel(
    boxes: SortedBoxes,
    grid: KeptGrid,
    first_rank: tl.tensor,
    count: tl.tensor,  # of the boxes to test in each image
    threshold: tl.tensor,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program tests one box against the entries of its 16 cells, a block at a time, until one suppresses it."""
    pdl_wait()
    image, rank = (tl.program_id(0) // count).to(tl.int64), first_rank + tl.program_id(0) % count
    stride = boxes.num_words * WORD
    x1_ptr = boxes.table_ptr + image * FIELDS * stride + rank
    own, min_overlap = load_box(x1_ptr, stride, rank < stride), tl.load(x1_ptr + 4 * stride)
    label = _load_labels(boxes, image, rank, rank < stride)
    can_overlap = has_grid(grid, image) & (tl.load(grid.buckets_ptr + image * stride + rank) >= 0)

    neighbours = tl.arange(0, 16)
    x, has_x = _near_cells(grid.scale, _side_of(own.x1, own.x2, OFFSET), neighbours % 4)
    y, has_y = _near_cells(grid.scale, _side_of(own.y1, own.y2, OFFSET), neighbours // 4)
    buckets = image * grid.num_buckets + _hash(grid, label, x, y)
    starts = tl.load(grid.starts_ptr + buckets, can_overlap & has_x & has_y, 0)
    counts = tl.load(grid.stops_ptr + buckets, can_overlap & has_x & has_y, 0) - starts
    running_count, total = tl.cumsum(counts), tl.sum(counts)

    first = tl.zeros_like(total)
    while first < total:
        numbers = first + tl.arange(0, BLOCK)
        neighbour, within = find_ranks(running_count, numbers)
        entries, mask = tl.gather(starts, neighbour, 0) + within, numbers < total
        entry_ptrs = grid.table_ptr + image * FIELDS * stride + entries
        others = tl.load(grid.ranks_ptr + image * stride + entries, mask, 0)
        intersection = intersection_area(own, load_box(entry_ptrs, stride, mask), OFFSET)
        is_close = mask & (intersection > min_overlap + tl.load(entry_ptrs + 4 * stride, mask, 0.0))
        first += BLOCK
        if tl.max(is_close.to(tl.int32)):
            overlaps = exact_overlaps(
                boxes, image, own, rank + tl.zeros_like(others), others, is_close, threshold, OFFSET
            )
            if tl.max(overlaps.to(tl.int32)):
                state = make_state(1 << rank % WORD, tl.zeros_like(rank))
                tl.atomic_or(boxes.states_ptr + image * boxes.num_words + rank // WORD, state, sem="relaxed")
                first = total


@jit
def _load_labels(boxes: SortedBoxes, image: tl.tensor, ranks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(boxes.labels_ptr + image * boxes.num_words * WORD + ranks, mask & boxes.has_labels, 0)


@jit
def _side_of(start: tl.tensor, end: tl.tensor, OFFSET: tl.constexpr) -> BoxSide:
    return BoxSide(0.5 * (start.to(tl.float64) + end.to(tl.float64)), extent(start, end, OFFSET).to(tl.float64))


@jit
def _fits(scale: GridScale, side: BoxSide) -> tl.tensor:
    centre, length = side
    return (length >= scale.min_extent) & (length < _MAX_EXTENT) & (tl.abs(centre) < length * _MAX_DISTANCE)


@jit
def _own_cell(scale: GridScale, side: BoxSide) -> AxisCell:
    centre, length = side
    level = tl.floor(tl.log2(length.to(tl.float32)) / (2 * scale.max_octaves))
    return AxisCell(level, tl.floor(centre * _cells_per_unit(scale, level)))


@jit
def _near_cells(scale: GridScale, side: BoxSide, choice: tl.tensor) -> tuple[AxisCell, tl.tensor]:
    """On one axis, the cell for each `choice` of four, and whether it is to be searched."""
    centre, length = side
    octave = tl.log2(length.to(tl.float32))
    level = tl.floor((octave - scale.max_octaves) / (2 * scale.max_octaves)) + choice // 2
    max_other = tl.exp2(tl.minimum(2 * scale.max_octaves * (level + 1), octave + scale.max_octaves))
    radius, cells_per_unit = scale.own_radius * length + scale.other_radius * max_other, _cells_per_unit(scale, level)
    cell = tl.floor((centre - radius) * cells_per_unit) + choice % 2
    return AxisCell(level, cell), cell <= (centre + radius) * cells_per_unit


@jit
def _cells_per_unit(scale: GridScale, level: tl.tensor) -> tl.tensor:
    return (tl.exp2(-2 * scale.max_octaves * (level + 1)) / scale.cell_size).to(tl.float64)


@jit
def _hash(grid: KeptGrid, label: tl.tensor, x: AxisCell, y: AxisCell) -> tl.tensor:
    """The bucket of a level and a cell on each axis. The odd constants have no other significance."""
    levels = (x.level.to(tl.int32) * 512 + y.level.to(tl.int32)) * 0x1B873593
    cells = x.number.to(tl.int64).to(tl.int32) * 0x61C88647 + y.number.to(tl.int64).to(tl.int32) * 0x3C79AC49
    mixed = (label ^ (label >> 32)).to(tl.int32) * 0x2545F491 + levels + cells
    mixed = (mixed ^ (mixed >> 15)) * 0x2C1B3C6D
    return (mixed ^ (mixed >> 13)) & (grid.num_buckets - 1)
