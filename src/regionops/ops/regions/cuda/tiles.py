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

from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.cuda.slices import add_up, allocate_sums
from regionops.runtime.spec import ceil_divide

# Boxes that a program looks through at a time.
_BOX_BITS = tl.constexpr(9)
BLOCK_BOXES = tl.constexpr(1 << _BOX_BITS.value)
# Bins that one search finds.
QUEUE = tl.constexpr(128)
_RANGE_BLOCK = 128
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
    images: Any
    spans: Any
    """`(N, 2)`: each image's first box, and the one after its last."""
    ranges: Any
    """`(tile rows + tile columns, K)`: the first bin that touches a line of tiles, plus their number times 2^16."""
    box_count: Any
    tile_rows: Any
    tile_columns: Any
    """The most that a level has, like `tile_rows`."""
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

    def sums_for(self, recipe: Recipe, pyramid: Sequence[Buffer], pooled: Buffer) -> Sequence[Buffer]:
        """Where the kernel is to store: the maps themselves, or a copy for each slice of the boxes."""
        count, channels, bin_rows, bin_columns = pooled.shape
        most = count * bin_rows * bin_columns // (pyramid[0].shape[0] * _SHORTEST_SLICE)
        slices = max(min(self.enough // self._programs(pyramid, channels), most), 1)
        return [allocate_sums(recipe, maps, slices) for maps in pyramid] if recipe.either(slices > 1) else pyramid

    def _grids(self, pyramid: Sequence[Buffer]) -> list[tuple[int, int]]:
        return [(ceil_divide(maps.shape[2], self.height), ceil_divide(maps.shape[3], self.width)) for maps in pyramid]

    def _programs(self, pyramid: Sequence[Buffer], channels: int) -> int:
        return pyramid[0].shape[0] * sum(map(math.prod, self._grids(pyramid))) * ceil_divide(channels, self.channels)

    def launch(
        self,
        recipe: Recipe,
        kernel: Any,
        pyramid: Sequence[Buffer],
        sums: Sequence[Buffer],
        pooled: Buffer,
        bands: Bands,
        *arguments: Any,
        **constants: Any,
    ) -> None:
        """Index the tiles of all levels, and run `kernel(index, *arguments)` on them."""
        batch, (count, channels, bin_rows, bin_columns) = pyramid[0].shape[0], pooled.shape
        images, (tile_rows, tile_columns) = batch * len(pyramid), map(max, zip(*self._grids(pyramid), strict=True))
        spans = recipe.allocate((images, 2), "int32")
        ranges = recipe.allocate((tile_rows + tile_columns, count), "int32")
        index = TileIndex(bands.images, spans, ranges, count, tile_rows, tile_columns, sums[0].shape[0] // batch)
        sizes: dict[str, Any] = {
            "BIN_ROWS": bin_rows,
            "BIN_COLUMNS": bin_columns,
            "TILE_HEIGHT": self.height,
            "TILE_WIDTH": self.width,
        }
        range_programs = (tile_rows + tile_columns) * ceil_divide(count, _RANGE_BLOCK)
        recipe.launch(index_tiles, images + range_programs, index, bands, images, BLOCK=_RANGE_BLOCK, **sizes)
        recipe.launch(
            kernel,
            self._programs(sums, channels),
            index,
            *arguments,
            warps=self.warps,
            BLOCK_BINS=self.bins,
            BLOCK_CHANNELS=self.channels,
            **sizes,
            **constants,
        )
        if sums is not pyramid:
            for level_sums, maps in zip(sums, pyramid, strict=True):
                add_up(recipe, level_sums, maps)


@jit
def index_tiles(
    index: TileIndex,
    bands: Bands,
    images: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first programs find one image's span each. The others find one line of tiles' ranges for some boxes."""
    program = tl.program_id(0)
    if program < images:
        _find_span(index, program)
    else:
        lines = index.tile_rows + index.tile_columns
        line, box = (program - images) % lines, (program - images) // lines * BLOCK + tl.arange(0, BLOCK)
        exists = box < index.box_count
        entries = box.to(tl.int64) * (BIN_ROWS + BIN_COLUMNS)
        if line < index.tile_rows:
            found = _find_range(bands, entries, exists, line * TILE_HEIGHT, TILE_HEIGHT, BIN_ROWS)
        else:
            left = (line - index.tile_rows) * TILE_WIDTH
            found = _find_range(bands, entries + BIN_ROWS, exists, left, TILE_WIDTH, BIN_COLUMNS)
        tl.store(index.ranges + line.to(tl.int64) * index.box_count + box, found, exists)


@jit
def _find_span(index: TileIndex, image: tl.tensor) -> None:
    first, stop = tl.full((2 * BLOCK_BOXES,), 2**31 - 1, tl.int32), tl.zeros((2 * BLOCK_BOXES,), tl.int32)
    for start in range(0, index.box_count, 2 * BLOCK_BOXES):
        box = start + tl.arange(0, 2 * BLOCK_BOXES)
        mine = tl.load(index.images + box, box < index.box_count, -1) == image
        first, stop = tl.where(mine, tl.minimum(first, box), first), tl.where(mine, box + 1, stop)
    tl.store(index.spans + 2 * image, tl.min(first))
    tl.store(index.spans + 2 * image + 1, tl.max(stop))


@jit
def _find_range(
    bands: Bands, entries: tl.tensor, exists: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BINS: tl.constexpr
) -> tl.tensor:
    first, stop = tl.full(entries.shape, BINS, tl.int32), tl.zeros(entries.shape, tl.int32)
    for bin in tl.range(BINS, loop_unroll_factor=7):
        first_cell, stop_cell = (
            tl.load(bands.first + entries + bin, exists),
            tl.load(bands.stop + entries + bin, exists),
        )
        touches = tl.maximum(first_cell, start) < tl.minimum(stop_cell, start + SIZE)
        first, stop = tl.where(touches, tl.minimum(first, bin), first), tl.where(touches, bin + 1, stop)
    return first + (tl.maximum(stop - first, 0) << 16)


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
    image = level * batch + copy % batch
    stop = tl.load(index.spans + 2 * image + 1)
    start = tl.minimum(tl.load(index.spans + 2 * image), stop)
    length = tl.cdiv(stop - start, index.slices)
    start += copy // batch * length
    return image, start, tl.minimum(start + length, stop)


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
