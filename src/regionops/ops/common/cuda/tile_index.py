"""Finding the bins that touch a tile of the feature map, so that `grad_input` is gathered instead of scattered.

Scattering needs float atomics and a zeroed result, and rounds differently in every run. Here one program computes one
tile for a block of channels, and adds up its bins in a fixed order: by box, then row, then column. It takes two passes:

1. A first kernel stores each bin's *support*, the range of pixels that it reads along each axis. From those it builds
   the index: each image's range of boxes (`index_image`), and each box's range of bins in every row and every column
   of tiles (`index_axis`). The bins that touch a tile are the product of two such ranges.
2. The gradient kernel finds its tile (`tile_work`) and scans that image's boxes a block at a time. It counts their
   bins on the tile (`count_bins`), lists those in a queue in registers (`queue_bins`), and adds up a few in each step
   (`take_bins`). The queue runs across boxes, so a step is full however few bins each box brings.

A small map has too few tiles to fill the GPU. Each image's boxes are then cut into `num_splits` ranges, each with its
own copy of the result, and a last kernel adds the copies (split-K). `hot_tiles.py` splits busy tiles further.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec

import triton.language as tl

from regionops.ops.common.cuda.boxes import Boxes
from regionops.ops.common.cuda.hot_tiles import HotTiles, find_split, is_hot_tile, is_probe, load_hit, record_hit
from regionops.runtime.cuda.language import find_ranks, jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ceil_divide

P = ParamSpec("P")

_BLOCK_BOXES = tl.constexpr(512)
_BLOCK_LINES = tl.constexpr(32)
# Leave a split this many bins per warp and unrolled step. On an H200, shorter ones cost more to add up than they save.
_MIN_BINS_PER_SPLIT = 512


class Supports(NamedTuple):
    """The pixels that bins read. A box has an *entry* for each row of bins, and then one for each column of bins."""

    images: Any  # (K,): each box's image, numbered through all levels of a pyramid, or negative for an invalid box
    first: Any  # (K, bin rows + bin columns): the first pixel
    stop: Any  # likewise, the pixel after the last. It is at most `first` for an empty bin

    @classmethod
    def allocate(cls, recipe: Recipe, pooled: Buffer) -> "Supports":
        num_boxes, _, bin_rows, bin_columns = pooled.shape
        shape = num_boxes, bin_rows + bin_columns
        images = recipe.allocate((num_boxes,), "int32")
        return cls(images, recipe.allocate(shape, "int32"), recipe.allocate(shape, "int32"))


class TileIndex(NamedTuple):
    """Filled by the kernel that fills the supports, since a launch of its own would slow a small call by a tenth."""

    images: Any  # (K,): `Supports.images`
    box_ranges: Any  # (N, 2): each image's first box, and the one after its last. Other images' boxes may lie between
    bin_ranges: Any  # (tile_rows + tile_columns, K): `count << 16 | first` of a box's bins in a row or column of tiles
    num_boxes: Any
    tile_rows: Any  # the most that any level has
    tile_columns: Any
    tile_height: Any
    tile_width: Any
    num_splits: Any  # of each image's range of boxes
    batch_size: Any
    tile_programs: Any  # that own a tile. The probes' programs come after them, where idle ones delay nobody
    hot: HotTiles


class TileConfig(NamedTuple):
    """One program's tile of `grad_input`, and how it steps through the bins."""

    height: int
    width: int
    channels: int
    bins: int  # added up in one step
    num_warps: int
    target_programs: int  # enough to fill the GPU. With half as many or fewer, the boxes are split
    boxes: int = 512  # scanned at a time
    queue: int = 128  # bins that one search finds: a multiple of `unroll * bins`
    unroll: int = 1  # steps whose loads are issued together, since those of one step may leave the memory idle
    max_registers: int = 0  # per thread, or 0 to leave that to the compiler


class TileWork(NamedTuple):
    """One program's tile, and the boxes that it scans: `range(first_box, stop_box, box_step)`."""

    level: Any
    target_image: Any  # `split * N + n`: where it stores, in its level's array of `TileGrid.targets`
    image: Any  # `level * N + n`, as in `Supports.images`
    tile_row: Any
    tile_column: Any
    channel_block: Any
    first_box: Any
    stop_box: Any
    box_step: Any


class TileGrid:
    """The scratch memory and the launch for one backward pass. `grad_inputs` has an array for each pyramid level."""

    def __init__(self, recipe: Recipe, config: TileConfig, grad_inputs: Sequence[Buffer], grad_output: Buffer) -> None:
        self._recipe, self._config, self._grad_inputs = recipe, config, grad_inputs
        batch_size = grad_inputs[0].shape[0]
        num_boxes, channels, bin_rows, bin_columns = grad_output.shape
        sides = config.height, config.width
        rows = [ceil_divide(maps.shape[2], config.height) for maps in grad_inputs]
        columns = [ceil_divide(maps.shape[3], config.width) for maps in grad_inputs]
        tiles = batch_size * sum(map(math.prod, zip(rows, columns, strict=True)))
        programs = tiles * ceil_divide(channels, config.channels)

        min_bins = _MIN_BINS_PER_SPLIT * config.num_warps * config.unroll
        max_splits = num_boxes * bin_rows * bin_columns // (batch_size * min_bins)
        num_splits = max(min(config.target_programs // programs, max_splits), 1)
        self.targets = grad_inputs
        """Where the kernel stores: `grad_inputs` itself, or partial sums of shape `(num_splits * N, C, H, W)`."""
        if recipe.either("split_k", num_splits > 1):
            self.targets = [allocate_partials(recipe, maps, num_splits) for maps in grad_inputs]
        else:
            num_splits = 1

        hot = HotTiles.allocate(recipe, grad_output, num_splits * tiles, math.prod(sides), config.channels)
        self.supports = Supports.allocate(recipe, grad_output)
        box_ranges = recipe.allocate((batch_size, 2), "int32")
        bin_ranges = recipe.allocate((max(rows) + max(columns), num_boxes), "int32")
        arrays = self.supports.images, box_ranges, bin_ranges
        sizes = num_boxes, max(rows), max(columns), *sides
        self.index = TileIndex(*arrays, *sizes, num_splits, batch_size, num_splits * programs, hot)

    def launch(
        self, kernel: Callable[Concatenate[TileConfig, TileIndex, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Once the index is filled, run `kernel(config, index, ...)` on all tiles, and add up any partial sums."""
        config, index = self._config, self.index
        programs = index.tile_programs + index.hot.num_probes * index.hot.channel_blocks
        launch = self._recipe.launch(kernel, programs, num_warps=config.num_warps, max_registers=config.max_registers)
        launch(as_constants(config), index, *args, **kwargs)
        if self.targets is not self._grad_inputs:
            for partials, grad_input in zip(self.targets, self._grad_inputs, strict=True):
                reduce_partials(self._recipe, partials, grad_input)


@jit
def index_image(index: TileIndex, boxes: Boxes, image: tl.tensor) -> None:
    """Fill in an image's range of boxes."""
    first, stop = index.num_boxes, 0
    for start in range(0, index.num_boxes, _BLOCK_BOXES):
        box = start + tl.arange(0, _BLOCK_BOXES)
        in_image = tl.load(boxes.data + box * boxes.box_stride, box < index.num_boxes, -1) == image
        first = tl.minimum(first, tl.min(tl.where(in_image, box, first)))
        stop = tl.maximum(stop, tl.max(tl.where(in_image, box + 1, 0)))
    tl.store(index.box_ranges + 2 * image, first)
    tl.store(index.box_ranges + 2 * image + 1, stop)


@jit
def index_axis(
    index: TileIndex, supports: Supports, box: tl.tensor, is_rows: tl.tensor, first_entry: tl.tensor, bins: tl.tensor
) -> None:
    """Fill in a box's ranges of bins along one axis, and a probe's hit. A *line* is a row or a column of tiles."""
    tl.debug_barrier()  # this program has just stored the supports, from `first_entry` on
    lines = tl.where(is_rows, index.tile_rows, index.tile_columns)
    side = tl.where(is_rows, index.tile_height, index.tile_width)
    lowest, highest = 2**31 - 1, 0  # of the pixels that the box reads
    for first_line in range(0, lines, _BLOCK_LINES):
        line = first_line + tl.arange(0, _BLOCK_LINES)
        first_bin, stop_bin = tl.zeros_like(line) + bins, tl.zeros_like(line)
        for bin in tl.range(bins, loop_unroll_factor=7):
            first, stop = tl.load(supports.first + first_entry + bin), tl.load(supports.stop + first_entry + bin)
            touches = tl.maximum(first, line * side) < tl.minimum(stop, (line + 1) * side)
            first_bin = tl.where(touches, tl.minimum(first_bin, bin), first_bin)
            stop_bin = tl.where(touches, bin + 1, stop_bin)
            lowest = tl.where(first < stop, tl.minimum(lowest, first), lowest)
            highest = tl.where(first < stop, tl.maximum(highest, stop - 1), highest)
        ptrs = index.bin_ranges + (tl.where(is_rows, 0, index.tile_rows) + line).to(tl.int64) * index.num_boxes + box
        tl.store(ptrs, first_bin + (tl.maximum(stop_bin - first_bin, 0) << 16), line < lines)
    if is_probe(index.hot, box):
        image = tl.load(supports.images + box, is_rows, 0)
        record_hit(index.hot, box, is_rows, image, (tl.minimum(lowest, highest), highest), side)


@jit
def tile_work(index: TileIndex, level: tl.tensor, program: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The work of a tile's own program, and whether the tile is hot, in which case its probes do that work.

    `program` counts within a level of `rows` by `columns` tiles. It runs over channel blocks, splits, images, rows and
    columns, with the channels slowest, so that the programs running at one time read the same data from L2.
    """
    line, target_images = program // columns, index.num_splits * index.batch_size
    row, column = line % rows, program % columns
    target_image, channel_block = line // rows % target_images, line // rows // target_images
    image = level * index.batch_size + target_image % index.batch_size
    image_first, image_stop, split_size = _box_range(index, target_image % index.batch_size)
    first_box = image_first + target_image // index.batch_size * split_size
    stop_box = tl.minimum(first_box + split_size, image_stop)
    work = TileWork(level, target_image, image, row, column, channel_block, first_box, stop_box, 1)
    return work, is_hot_tile(index.hot, (image, row, column), first_box, stop_box)


@jit
def probe_work(index: TileIndex) -> tl.tensor:
    """The work of a probe's program, and its `HotSplit`. It shares only the range of boxes in which the probe lies."""
    hot, program = index.hot, tl.program_id(0) - index.tile_programs
    probe, channel_block = program // hot.channel_blocks, program % hot.channel_blocks
    image, row, column = load_hit(hot, probe)
    image_first, image_stop, split_size = _box_range(index, tl.maximum(image, 0) % index.batch_size)
    box_split = (probe * hot.probe_step - image_first) // tl.maximum(split_size, 1)
    first_box = image_first + box_split * split_size
    stop_box = tl.minimum(image_first + (box_split + 1) * split_size, image_stop)
    split = find_split(hot, (image, row, column), first_box, stop_box, probe * hot.probe_step, channel_block)
    target_image = box_split * index.batch_size + image % index.batch_size
    box_step = (split.num_splits - 1) | 1  # odd, in case images alternate. That may leave the last probe no boxes
    first_box = tl.where(split.rank < box_step, first_box + split.rank, stop_box)
    level = image // index.batch_size
    return TileWork(level, target_image, image, row, column, channel_block, first_box, stop_box, box_step), split


@jit
def _box_range(index: TileIndex, image: tl.tensor) -> tl.tensor:
    """An image's first box, the one after its last, and the number of boxes in each split."""
    stop = tl.load(index.box_ranges + 2 * image + 1)
    first = tl.minimum(tl.load(index.box_ranges + 2 * image), stop)
    return first, stop, tl.cdiv(stop - first, index.num_splits)


@jit
def tile_coordinates(config: TileConfig, work: TileWork, CHANNELS: tl.constexpr) -> tl.tensor:
    """The rows, columns and channels at which to store a tile's `(pixels, CHANNELS)` sums."""
    pixels: tl.constexpr = config.height * config.width
    # Ranges from 0 would be merged with those of the loads, and then hold registers all through the loops.
    pixel = tl.arange(pixels, 2 * pixels)[:, None] - pixels
    lane = tl.arange(CHANNELS, 2 * CHANNELS)[None, :] - CHANNELS
    row = work.tile_row * config.height + pixel // config.width
    column = work.tile_column * config.width + pixel % config.width
    return row, column, work.channel_block * CHANNELS + lane


@jit
def count_bins(config: TileConfig, index: TileIndex, work: TileWork, first_box: tl.tensor) -> tl.tensor:
    """For a block of boxes, the cumulative count of their bins that touch the tile, and the total."""
    box = first_box + tl.arange(0, config.boxes) * work.box_step
    exists = box < work.stop_box
    rows, columns = _load_bin_ranges(index, work, box, exists)
    in_image = tl.load(index.images + box, exists, -1) == work.image
    counts = tl.where(in_image, (rows >> 16) * (columns >> 16), 0)
    return tl.cumsum(counts), tl.sum(counts)


@jit
def queue_bins(
    config: TileConfig,
    index: TileIndex,
    work: TileWork,
    first_box: tl.tensor,
    cumulative: tl.tensor,
    done: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The next of the counted bins after the first `done`, as flat indices into all boxes' bins, padded with -1."""
    rank = done + tl.arange(0, config.queue)
    slot, rank_in_box = find_ranks(cumulative, rank)  # a binary search for each bin's box
    box = first_box + slot * work.box_step
    exists = rank < tl.gather(cumulative, slot, 0)
    rows, columns = _load_bin_ranges(index, work, box, exists)
    width = tl.maximum(columns >> 16, 1)
    row, column = (rows & 0xFFFF) + rank_in_box // width, (columns & 0xFFFF) + rank_in_box % width
    return tl.where(exists, (box * BIN_ROWS + row) * BIN_COLUMNS + column, -1)


@jit
def take_bins(
    queue: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, BIN_ROWS: tl.constexpr, BIN_COLUMNS: tl.constexpr
) -> tl.tensor:
    """For `queue[start : start + COUNT]`: whether there is a bin, and its box, row and column."""
    bin = queue if queue.shape[0] == COUNT else tl.gather(queue, start + tl.arange(0, COUNT), 0)
    return bin >= 0, bin // (BIN_ROWS * BIN_COLUMNS), bin // BIN_COLUMNS % BIN_ROWS, bin % BIN_COLUMNS


@jit
def _load_bin_ranges(index: TileIndex, work: TileWork, box: tl.tensor, mask: tl.tensor) -> tl.tensor:
    rows_ptr = index.bin_ranges + work.tile_row.to(tl.int64) * index.num_boxes
    columns_ptr = index.bin_ranges + (index.tile_rows + work.tile_column).to(tl.int64) * index.num_boxes
    return tl.load(rows_ptr + box, mask, 0), tl.load(columns_ptr + box, mask, 0)
