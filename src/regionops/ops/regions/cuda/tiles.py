"""Finding the bins that touch a tile of the map, so that a gradient can be gathered instead of scattered.

One program owns a tile and adds up its bins in a fixed order: by box, then by row, then by column. That needs no
atomics and no zeroing, and gives the same bits every time. The bins are numbered through all boxes, so that a
block of them is full however few each box has.

A small map has too few tiles to fill the GPU, and all boxes may lie on one of them. Its boxes are cut into slices.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.regions.cuda.arrays import Boxes
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.cuda.slices import add_up, allocate_sums
from regionops.runtime.spec import ceil_divide

# Boxes that a program looks through at a time.
_BOX_BITS = tl.constexpr(9)
BLOCK_BOXES = tl.constexpr(1 << _BOX_BITS.value)
# Bins that one search finds.
QUEUE = tl.constexpr(128)
_BLOCK_LINES = tl.constexpr(32)
_SHORTEST_SLICE = 512  # bins. Even on one tile they take an H200 only 30 µs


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


class Tiles:
    """A pyramid's gradient, cut up by a tiling."""

    def __init__(self, recipe: Recipe, tiling: Tiling, pyramid: Sequence[Buffer], pooled: Buffer) -> None:
        self._recipe, self._tiling, self._pyramid, self._pooled = recipe, tiling, pyramid, pooled
        batch, (count, channels, bin_rows, bin_columns) = pyramid[0].shape[0], pooled.shape
        sides = tiling.height, tiling.width
        grids = [[*map(ceil_divide, maps.shape[2:], sides)] for maps in pyramid]
        programs = batch * sum(map(math.prod, grids)) * ceil_divide(channels, tiling.channels)
        most = count * bin_rows * bin_columns // (batch * _SHORTEST_SLICE)
        slices = max(min(tiling.enough // programs, most), 1)
        self.sums = [allocate_sums(recipe, maps, slices) for maps in pyramid] if recipe.either(slices > 1) else pyramid
        """Where the kernel is to store: the maps themselves, or a copy for each slice of the boxes."""
        slices = self.sums[0].shape[0] // batch
        self._programs = slices * programs
        self.bands = Bands.allocate(recipe, pooled)
        lines = [*map(max, zip(*grids, strict=True))]
        spans, ranges = recipe.allocate((batch, 2), "int32"), recipe.allocate((sum(lines), count), "int32")
        self.index = TileIndex._make([self.bands.images, spans, ranges, count, *lines, *sides, slices])

    def launch(self, kernel: Any, *arguments: Any) -> None:
        """Run `kernel(index, *arguments)` on the tiles of all levels, once the index is filled."""
        tiling, (_, _, bin_rows, bin_columns) = self._tiling, self._pooled.shape
        self._recipe.launch(
            kernel,
            self._programs,
            self.index,
            *arguments,
            warps=tiling.warps,
            BIN_ROWS=bin_rows,
            BIN_COLUMNS=bin_columns,
            TILE_HEIGHT=tiling.height,
            TILE_WIDTH=tiling.width,
            BLOCK_BINS=tiling.bins,
            BLOCK_CHANNELS=tiling.channels,
        )
        if self.sums is not self._pyramid:
            for sums, maps in zip(self.sums, self._pyramid, strict=True):
                add_up(self._recipe, sums, maps)


@jit
def index_image(index: TileIndex, boxes: Boxes, image: tl.tensor) -> None:
    """Fill in an image's span."""
    first, stop = index.box_count, 0
    for start in range(0, index.box_count, BLOCK_BOXES):
        box = start + tl.arange(0, BLOCK_BOXES)
        mine = tl.load(boxes.data + box * boxes.box_stride, box < index.box_count, -1) == image
        first = tl.minimum(first, tl.min(tl.where(mine, box, first)))
        stop = tl.maximum(stop, tl.max(tl.where(mine, box + 1, 0)))
    tl.store(index.spans + 2 * image, first)
    tl.store(index.spans + 2 * image + 1, stop)


@jit
def index_axis(
    index: TileIndex, bands: Bands, box: tl.tensor, is_rows: tl.tensor, entries: tl.tensor, bins: tl.tensor
) -> None:
    """Fill in a box's ranges along one axis, from the bands that this program has stored from `entries` on."""
    tl.debug_barrier()
    lines = tl.where(is_rows, index.tile_rows, index.tile_columns)
    size = tl.where(is_rows, index.tile_height, index.tile_width)
    for first_line in range(0, lines, _BLOCK_LINES):
        line = first_line + tl.arange(0, _BLOCK_LINES)
        first, stop = tl.zeros_like(line) + bins, tl.zeros_like(line)
        for bin in tl.range(bins, loop_unroll_factor=7):
            first_cell, stop_cell = tl.load(bands.first + entries + bin), tl.load(bands.stop + entries + bin)
            touches = tl.maximum(first_cell, line * size) < tl.minimum(stop_cell, (line + 1) * size)
            first, stop = tl.where(touches, tl.minimum(first, bin), first), tl.where(touches, bin + 1, stop)
        places = index.ranges + (tl.where(is_rows, 0, index.tile_rows) + line).to(tl.int64) * index.box_count + box
        tl.store(places, first + (tl.maximum(stop - first, 0) << 16), line < lines)


@jit
def own_tile(
    program: tl.tensor, images: tl.tensor, tile_rows: tl.tensor, tile_columns: tl.tensor, BLOCK_CHANNELS: tl.constexpr
) -> tl.tensor:
    """A program's copy of an image, row and column of tiles, and channels. Those change slowest, for L2's sake."""
    line = program // tile_columns
    plane = line // tile_rows
    channel = plane // images * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    return plane % images, line % tile_rows, program % tile_columns, channel


@jit
def box_span(index: TileIndex, copies: tl.tensor, level: tl.tensor, copy: tl.tensor) -> tl.tensor:
    """For one copy of an image: the image's number among all levels, and the range of boxes in that copy's slice."""
    batch = copies // index.slices
    stop = tl.load(index.spans + 2 * (copy % batch) + 1)
    start = tl.minimum(tl.load(index.spans + 2 * (copy % batch)), stop)
    length = tl.cdiv(stop - start, index.slices)
    start += copy // batch * length
    return level * batch + copy % batch, start, tl.minimum(start + length, stop)


@jit
def count_bins(
    index: TileIndex,
    image: tl.tensor,
    tile_row: tl.tensor,
    tile_column: tl.tensor,
    first_box: tl.tensor,
    stop: tl.tensor,
) -> tl.tensor:
    """For a block of boxes, the running count of their bins that touch a tile, and the total."""
    box = first_box + tl.arange(0, BLOCK_BOXES)
    exists = box < stop
    rows, columns = _ranges(index, tile_row, tile_column, box, exists)
    counts = tl.where(tl.load(index.images + box, exists, -1) == image, (rows >> 16) * (columns >> 16), 0)
    return tl.cumsum(counts), tl.sum(counts)


@jit
def queue_bins(
    index: TileIndex,
    tile_row: tl.tensor,
    tile_column: tl.tensor,
    first_box: tl.tensor,
    running_count: tl.tensor,
    first_number: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The next `QUEUE` bins that touch the tile, by binary search in the running count, and -1 after the last."""
    number = first_number + tl.arange(0, QUEUE)
    slot, skipped = tl.zeros_like(number), tl.zeros_like(number)
    for level in tl.static_range(1, _BOX_BITS + 1):
        probe = tl.gather(running_count, slot + ((BLOCK_BOXES >> level) - 1), 0)
        slot = tl.where(probe <= number, slot + (BLOCK_BOXES >> level), slot)
        skipped = tl.where(probe <= number, probe, skipped)
    exists = number < tl.gather(running_count, slot, 0)
    rows, columns = _ranges(index, tile_row, tile_column, first_box + slot, exists)
    width = tl.maximum(columns >> 16, 1)
    row, column = ((rows & 0xFFFF) + (number - skipped) // width, (columns & 0xFFFF) + (number - skipped) % width)
    return tl.where(exists, ((first_box + slot) * BIN_ROWS + row) * BIN_COLUMNS + column, -1)


@jit
def take_bins(
    queue: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, BIN_ROWS: tl.constexpr, BIN_COLUMNS: tl.constexpr
) -> tl.tensor:
    """For some places in the queue: whether there is a bin, and its box, row and column."""
    bin = tl.gather(queue, start + tl.arange(0, COUNT), 0)
    return bin >= 0, bin // (BIN_ROWS * BIN_COLUMNS), bin // BIN_COLUMNS % BIN_ROWS, bin % BIN_COLUMNS


@jit
def _ranges(
    index: TileIndex, tile_row: tl.tensor, tile_column: tl.tensor, box: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    rows = index.ranges + tile_row.to(tl.int64) * index.box_count
    columns = index.ranges + (index.tile_rows + tile_column).to(tl.int64) * index.box_count
    return tl.load(rows + box, mask, 0), tl.load(columns + box, mask, 0)
