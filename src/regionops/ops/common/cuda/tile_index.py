"""Finding the bins that touch a tile of the map, so that a gradient can be gathered instead of scattered.

One program owns a tile and adds up its bins in a fixed order: by box, then by row, then by column. That needs no
float atomics and no zeroed maps, and gives the same bits every time. The bins are numbered through all boxes, so that
a block of them is full however few each box has.

A small map has too few tiles to fill the GPU, so its boxes are cut into slices. Crowded tiles are shared out further.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Boxes
from regionops.ops.common.cuda.hot_tiles import Crowds, cast_vote, is_crowded, is_voter, load_vote, own_part
from regionops.runtime.cuda.language import find_ranks, jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ceil_divide

_BLOCK_BOXES = tl.constexpr(512)
_BLOCK_LINES = tl.constexpr(32)
_SHORTEST_SLICE = 512  # bins for each warp and step. Shorter ones cost an H200 more in adding up than they save


class Bands(NamedTuple):
    """The cells that each bin reads. A box has `BIN_ROWS` entries for its rows, then `BIN_COLUMNS` for its columns."""

    images: Any
    """`(K,)`: each box's image, or a negative number."""
    first: Any
    stop: Any
    """The cell after the last. It is no more than `first` for an empty bin."""

    @classmethod
    def allocate(cls, recipe: Recipe, pooled: Buffer) -> "Bands":
        count, _, bin_rows, bin_columns = pooled.shape
        shape = count, bin_rows + bin_columns
        return cls(recipe.allocate((count,), "int32"), recipe.allocate(shape, "int32"), recipe.allocate(shape, "int32"))


class TileIndex(NamedTuple):
    """Filled by the kernel that fills the bands, since a launch of its own would cost a small call a tenth."""

    images: Any
    spans: Any
    """`(N, 2)`: each image's first box, and the one after its last."""
    ranges: Any
    """`(tile rows + tile columns, K)`: the first bin that touches a line of tiles, plus their number times 2^16."""
    box_count: Any
    tile_rows: Any
    tile_columns: Any
    """The most that a level has, like `tile_rows`."""
    tile_height: Any
    tile_width: Any
    slices: Any
    """Of each image's span."""
    batch: Any
    owners: Any
    """Programs that own a tile. The voters' come after them, where idle ones delay nobody."""
    crowds: Crowds


class Tiling(NamedTuple):
    """How a gradient kernel's work is cut up: each program has one tile and some channels."""

    height: int
    width: int
    channels: int
    bins: int
    """Added up in one step."""
    warps: int
    enough: int
    """Programs. With half as many or fewer, the boxes are cut into slices."""
    boxes: int = 512
    """Looked through at a time."""
    queue: int = 128
    """Bins that one search finds. A multiple of `steps * bins`."""
    steps: int = 1
    """Loaded together, since one step's loads may leave the memory idle."""
    registers: int = 0
    """The most that a thread may have, or 0 to leave that to the compiler."""


class Work(NamedTuple):
    """One program's."""

    level: Any
    copy: Any
    """Of an image, in that level's `Tiles.sums`."""
    image: Any
    """Numbered through all levels."""
    row: Any
    column: Any
    """Of tiles, like `row`."""
    block: Any
    """Of channels."""
    start: Any
    stop: Any
    """The box after the last."""
    stride: Any
    """From one of its boxes to the next."""


class Tiles:
    """A pyramid's gradient, cut up by a tiling."""

    def __init__(self, recipe: Recipe, tiling: Tiling, pyramid: Sequence[Buffer], pooled: Buffer) -> None:
        self._recipe, self._tiling, self._pyramid, self._pooled = recipe, tiling, pyramid, pooled
        batch, (count, channels, bin_rows, bin_columns) = pyramid[0].shape[0], pooled.shape
        sides = tiling.height, tiling.width
        grids = [[*map(ceil_divide, maps.shape[2:], sides)] for maps in pyramid]
        tiles = batch * sum(map(math.prod, grids))
        programs = tiles * ceil_divide(channels, tiling.channels)
        most = count * bin_rows * bin_columns // (batch * _SHORTEST_SLICE * tiling.warps * tiling.steps)
        slices = max(min(tiling.enough // programs, most), 1)
        self.sums = (
            [allocate_partials(recipe, maps, slices) for maps in pyramid]
            if recipe.either("split_k", slices > 1)
            else pyramid
        )
        """Where the kernel is to store: the maps themselves, or a copy for each slice of the boxes."""
        slices = self.sums[0].shape[0] // batch
        crowds = Crowds.allocate(recipe, pooled, slices * tiles, math.prod(sides), tiling.channels)
        self._programs = slices * programs + crowds.voters * crowds.blocks
        self.bands = Bands.allocate(recipe, pooled)
        division = slices, batch, slices * programs, crowds
        lines = [*map(max, zip(*grids, strict=True))]
        spans, ranges = recipe.allocate((batch, 2), "int32"), recipe.allocate((sum(lines), count), "int32")
        self.index = TileIndex._make([self.bands.images, spans, ranges, count, *lines, *sides, *division])

    def launch(self, kernel: Any, *arguments: Any) -> None:
        """Run `kernel(tiling, index, *arguments)` on the tiles of all levels, once the index is filled."""
        tiling, (_, _, bin_rows, bin_columns) = self._tiling, self._pooled.shape
        self._recipe.launch(kernel, self._programs, num_warps=tiling.warps, max_registers=tiling.registers)(
            as_constants(tiling), self.index, *arguments, BIN_ROWS=bin_rows, BIN_COLUMNS=bin_columns
        )
        if self.sums is not self._pyramid:
            for sums, maps in zip(self.sums, self._pyramid, strict=True):
                reduce_partials(self._recipe, sums, maps)


@jit
def index_image(index: TileIndex, boxes: Boxes, image: tl.tensor) -> None:
    """Fill in an image's span."""
    first, stop = index.box_count, 0
    for start in range(0, index.box_count, _BLOCK_BOXES):
        box = start + tl.arange(0, _BLOCK_BOXES)
        mine = tl.load(boxes.data + box * boxes.box_stride, box < index.box_count, -1) == image
        first = tl.minimum(first, tl.min(tl.where(mine, box, first)))
        stop = tl.maximum(stop, tl.max(tl.where(mine, box + 1, 0)))
    tl.store(index.spans + 2 * image, first)
    tl.store(index.spans + 2 * image + 1, stop)


@jit
def index_axis(
    index: TileIndex, bands: Bands, box: tl.tensor, is_rows: tl.tensor, entries: tl.tensor, bins: tl.tensor
) -> None:
    """Fill in a box's ranges and vote along one axis, from the bands that this program has stored from `entries` on."""
    tl.debug_barrier()
    lines = tl.where(is_rows, index.tile_rows, index.tile_columns)
    size = tl.where(is_rows, index.tile_height, index.tile_width)
    lowest, highest = 2**31 - 1, 0
    for first_line in range(0, lines, _BLOCK_LINES):
        line = first_line + tl.arange(0, _BLOCK_LINES)
        first, stop = tl.zeros_like(line) + bins, tl.zeros_like(line)
        for bin in tl.range(bins, loop_unroll_factor=7):
            first_cell, stop_cell = tl.load(bands.first + entries + bin), tl.load(bands.stop + entries + bin)
            touches = tl.maximum(first_cell, line * size) < tl.minimum(stop_cell, (line + 1) * size)
            first, stop = tl.where(touches, tl.minimum(first, bin), first), tl.where(touches, bin + 1, stop)
            lowest = tl.where(first_cell < stop_cell, tl.minimum(lowest, first_cell), lowest)
            highest = tl.where(first_cell < stop_cell, tl.maximum(highest, stop_cell - 1), highest)
        places = index.ranges + (tl.where(is_rows, 0, index.tile_rows) + line).to(tl.int64) * index.box_count + box
        tl.store(places, first + (tl.maximum(stop - first, 0) << 16), line < lines)
    if is_voter(index.crowds, box):
        image = tl.load(bands.images + box, is_rows, 0)
        cast_vote(index.crowds, box, is_rows, image, (tl.minimum(lowest, highest), highest), size)


@jit
def owner_work(index: TileIndex, level: tl.tensor, owner: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """For an owner's number within a level of `rows` by `columns` tiles: its work, and whether voters do that.

    Channels change slowest, for L2's sake.
    """
    line, copies = owner // columns, index.slices * index.batch
    row, column, copy, block = line % rows, owner % columns, line // rows % copies, line // rows // copies
    image = level * index.batch + copy % index.batch
    first, stop, length = _span(index, copy % index.batch)
    start = first + copy // index.batch * length
    stop = tl.minimum(start + length, stop)
    work = Work(level, copy, image, row, column, block, start, stop, 1)
    return work, is_crowded(index.crowds, (image, row, column), start, stop)


@jit
def voter_work(index: TileIndex) -> tl.tensor:
    """This program's work, and its part in a crowd. A crowd lies within one slice."""
    crowds, program = index.crowds, tl.program_id(0) - index.owners
    voter, block = program // crowds.blocks, program % crowds.blocks
    image, row, column = load_vote(crowds, voter)
    first, stop, length = _span(index, tl.maximum(image, 0) % index.batch)
    slice = (voter * crowds.step - first) // tl.maximum(length, 1)
    start, stop = first + slice * length, tl.minimum(first + (slice + 1) * length, stop)
    part = own_part(crowds, (image, row, column), start, stop, voter * crowds.step, block)
    copy = slice * index.batch + image % index.batch
    stride = (part.count - 1) | 1  # odd, in case images take turns. That may leave the last voter without boxes
    start = tl.where(part.rank < stride, start + part.rank, stop)
    return Work(image // index.batch, copy, image, row, column, block, start, stop, stride), part


@jit
def _span(index: TileIndex, image: tl.tensor) -> tl.tensor:
    """An image's first box, the one after its last, and how many a slice has."""
    stop = tl.load(index.spans + 2 * image + 1)
    first = tl.minimum(tl.load(index.spans + 2 * image), stop)
    return first, stop, tl.cdiv(stop - first, index.slices)


@jit
def places_of(tiling: Tiling, work: Work, LANES: tl.constexpr) -> tl.tensor:
    """The rows, columns and channels of a tile's `(cells, lanes)`, for storing them.

    Ranges from 0 would be merged with those of the loads, and then take up registers all through the loops.
    """
    cells: tl.constexpr = tiling.height * tiling.width
    cell, lane = tl.arange(cells, 2 * cells)[:, None] - cells, tl.arange(LANES, 2 * LANES)[None, :] - LANES
    row, column = work.row * tiling.height + cell // tiling.width, work.column * tiling.width + cell % tiling.width
    return row, column, work.block * LANES + lane


@jit
def count_bins(tiling: Tiling, index: TileIndex, work: Work, first_box: tl.tensor) -> tl.tensor:
    """For a block of boxes, the running count of their bins that touch a tile, and the total."""
    box = first_box + tl.arange(0, tiling.boxes) * work.stride
    exists = box < work.stop
    rows, columns = _ranges(index, work, box, exists)
    counts = tl.where(tl.load(index.images + box, exists, -1) == work.image, (rows >> 16) * (columns >> 16), 0)
    return tl.cumsum(counts), tl.sum(counts)


@jit
def queue_bins(
    tiling: Tiling,
    index: TileIndex,
    work: Work,
    first_box: tl.tensor,
    running_count: tl.tensor,
    first_number: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The next bins that touch the tile, and -1 after the last."""
    number = first_number + tl.arange(0, tiling.queue)
    slot, rank = find_ranks(running_count, number)
    box, exists = first_box + slot * work.stride, number < tl.gather(running_count, slot, 0)
    rows, columns = _ranges(index, work, box, exists)
    width = tl.maximum(columns >> 16, 1)
    row, column = (rows & 0xFFFF) + rank // width, (columns & 0xFFFF) + rank % width
    return tl.where(exists, (box * BIN_ROWS + row) * BIN_COLUMNS + column, -1)


@jit
def take_bins(
    queue: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, BIN_ROWS: tl.constexpr, BIN_COLUMNS: tl.constexpr
) -> tl.tensor:
    """For some places in the queue: whether there is a bin, and its box, row and column."""
    bin = queue if queue.shape[0] == COUNT else tl.gather(queue, start + tl.arange(0, COUNT), 0)
    return bin >= 0, bin // (BIN_ROWS * BIN_COLUMNS), bin // BIN_COLUMNS % BIN_ROWS, bin % BIN_COLUMNS


@jit
def _ranges(index: TileIndex, work: Work, box: tl.tensor, mask: tl.tensor) -> tl.tensor:
    rows = index.ranges + work.row.to(tl.int64) * index.box_count
    columns = index.ranges + (index.tile_rows + work.column).to(tl.int64) * index.box_count
    return tl.load(rows + box, mask, 0), tl.load(columns + box, mask, 0)
