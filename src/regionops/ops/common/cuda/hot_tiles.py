"""Splitting the tiles of `grad_input` that many boxes overlap.

In the backward pass one program computes one tile (see `tile_index.py`). When many boxes overlap a tile, that program
keeps running while the rest of the GPU stands idle. So up to 128 evenly spaced boxes serve as *probes*: each records
one tile that it overlaps, and gets an extra program for each block of channels. A tile that enough probes hit is *hot*.
Its own program returns at once, and its probes' programs split its boxes (split-K). They take them round-robin, so that
a run of similar boxes is shared evenly. The last to finish adds up their partial sums in a fixed order. The probes
depend on the boxes alone, so the result is deterministic.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import arithmetic_type, ceil_divide

_MAX_PROBES = tl.constexpr(128)
# Elements in all partial sums. Even with the largest tiles, that allows two programs for each SM of an H200.
_MAX_PARTIALS = 2**20
# Split a hot tile only so far that each program keeps about this many bins.
# H200, roi_pool, 300 boxes on one pixel: 43 µs at 128, 80 µs at 512, 540 µs unsplit.
_MIN_BINS_PER_SPLIT = 128
# Merging more channels at once would take the shared memory that the other programs use as L1 cache.
MAX_PROBE_CHANNELS = tl.constexpr(64)


class HotTiles(NamedTuple):
    hits: Any  # (3, _MAX_PROBES): the image (negative for an invalid box), tile row and tile column of each probe
    arrivals: Any  # (num_probes, channel_blocks): at a hot tile's first slot, how many of its splits are done
    partials: Any  # (num_probes, channel_blocks, tile pixels, block channels). A hot tile's splits have adjacent slots
    num_probes: Any
    probe_step: Any  # probe `i` is box `i * probe_step`
    channel_blocks: Any
    min_hits: Any  # that make a tile hot. Splitting tiles that are hit by chance would only delay the kernel's end

    @classmethod
    def allocate(cls, recipe: Recipe, pooled: Buffer, tiles: int, tile_pixels: int, block_channels: int) -> "HotTiles":
        num_boxes, channels, bin_rows, bin_columns = pooled.shape
        block_channels = min(block_channels, MAX_PROBE_CHANNELS.value)
        channel_blocks = ceil_divide(channels, block_channels)
        max_slots = _MAX_PARTIALS // (channel_blocks * tile_pixels * block_channels)
        max_probes = min(_MAX_PROBES.value, max_slots, num_boxes * bin_rows * bin_columns // _MIN_BINS_PER_SPLIT)
        probe_step = ceil_divide(num_boxes, max(max_probes, 1)) | 1  # odd, in case the boxes of two images alternate
        num_probes = ceil_divide(num_boxes, probe_step) if max_probes > 2 else 0
        hits = recipe.allocate((3, _MAX_PROBES.value), "int32")
        arrivals = recipe.allocate((num_probes, channel_blocks), "int32")
        partials = recipe.allocate((*arrivals.shape, tile_pixels, block_channels), arithmetic_type(pooled.dtype))
        return cls(hits, arrivals, partials, num_probes, probe_step, channel_blocks, 3 + 2 * num_probes // tiles)


class HotSplit(NamedTuple):
    """What one probe's program takes of a hot tile."""

    rank: Any  # among the probes that hit the tile
    num_splits: Any  # how many hit it, or 0 if it is not hot
    first_slot: Any  # of the tile, in `partials` and `arrivals`
    channel_block: Any


@jit
def is_probe(hot: HotTiles, box: tl.tensor) -> tl.tensor:
    return (box % hot.probe_step == 0) & (box // hot.probe_step < hot.num_probes)


@jit
def record_hit(
    hot: HotTiles, box: tl.tensor, is_rows: tl.tensor, image: tl.tensor, pixels: tl.tuple, tile_side: tl.tensor
) -> None:
    """Along one axis, pick one of the pixels that a probe reads and record its tile, so that hits go where the work is.

    The program for the rows also records the image, and clears the probe's arrival counters.
    """
    first_pixel, last_pixel = pixels
    probe = box // hot.probe_step
    phase = probe * tl.where(is_rows, 0.7548777, 0.5698403) + 0.5  # the R2 sequence, which covers a square evenly
    pixel = first_pixel + ((phase - tl.floor(phase)) * (last_pixel - first_pixel + 1)).to(tl.int32)
    tl.store(hot.hits + tl.where(is_rows, 1, 2) * _MAX_PROBES + probe, tl.minimum(pixel, last_pixel) // tile_side)
    if is_rows:
        tl.store(hot.hits + probe, image)
        for first_block in range(0, hot.channel_blocks, 32):
            block = first_block + tl.arange(0, 32)
            tl.store(hot.arrivals + probe * hot.channel_blocks + block, 0, block < hot.channel_blocks)


@jit
def load_hit(hot: HotTiles, probe: tl.tensor) -> tl.tensor:
    """The tile that a probe hit, as `(image, tile row, tile column)`."""
    hit_ptr, exists = hot.hits + probe, probe < hot.num_probes
    image = tl.load(hit_ptr, exists, -1)
    return image, tl.load(hit_ptr + _MAX_PROBES, exists, 0), tl.load(hit_ptr + 2 * _MAX_PROBES, exists, 0)


@jit
def is_hot_tile(hot: HotTiles, tile: tl.tuple, first_box: tl.tensor, stop_box: tl.tensor) -> tl.tensor:
    """Whether enough of the probes among a range of boxes hit a tile.

    Each warp counts for itself. A sum across warps would tie up predicates, and slow the loops after it by a tenth.
    """
    hits = tl.zeros((32,), tl.int32)
    if hot.num_probes:
        for first_probe in range(0, _MAX_PROBES, 32):
            box, is_hit, _ = _compare_hits(hot, tile, first_probe + tl.arange(0, 32))
            hits += is_hit & (first_box <= box) & (box < stop_box)
    return tl.sum(hits) >= hot.min_hits


@jit
def find_split(
    hot: HotTiles, tile: tl.tuple, first_box: tl.tensor, stop_box: tl.tensor, probe_box: tl.tensor, block: tl.tensor
) -> HotSplit:
    """A probe's split of the tile that it hit, counting the probes among a range of boxes."""
    box, is_hit, is_earlier = _compare_hits(hot, tile, tl.arange(0, _MAX_PROBES))
    is_peer = is_hit & (first_box <= box) & (box < stop_box)
    hits = tl.sum(is_peer.to(tl.int32))
    rank = tl.sum((is_peer & (box < probe_box)).to(tl.int32))
    first_slot = tl.sum((is_earlier | is_hit & (box < first_box)).to(tl.int32))  # slots go by tile, then by box
    return HotSplit(rank, tl.where(hits >= hot.min_hits, hits, 0), first_slot, block)


@jit
def _compare_hits(hot: HotTiles, tile: tl.tuple, probe: tl.tensor) -> tl.tensor:
    """Each probe's box, whether it hit this tile, and whether it hit an earlier one."""
    image, row, column = tile
    images, rows, columns = load_hit(hot, probe)
    is_hit = (images == image) & (rows == row) & (columns == column)
    is_earlier = (images < image) | (images == image) & ((rows < row) | (rows == row) & (columns < column))
    return probe * hot.probe_step, is_hit & (images >= 0), is_earlier & (images >= 0)


@jit
def merge_splits(hot: HotTiles, split: HotSplit, partial: tl.tensor) -> tl.tensor:
    """Store a split's `(pixels, channels)` sum. Returns whether it was the last to finish, and if so the total."""
    size: tl.constexpr = partial.shape[0] * partial.shape[1]
    first = split.first_slot * hot.channel_blocks + split.channel_block
    pixel, channel = tl.arange(0, partial.shape[0])[:, None], tl.arange(0, partial.shape[1])[None, :]
    ptrs = hot.partials + first * size + (pixel * partial.shape[1] + channel)
    tl.store(ptrs + split.rank * hot.channel_blocks * size, partial)
    tl.debug_barrier()  # all threads have stored before the program counts as done
    is_last = tl.atomic_add(hot.arrivals + first, 1, sem="acq_rel") == split.num_splits - 1
    total = tl.zeros_like(partial)
    for rank in tl.range(tl.where(is_last, split.num_splits, 0), loop_unroll_factor=8 if size <= 512 else 1):
        total += tl.load(ptrs + rank * hot.channel_blocks * size, cache_modifier=".cg")
    return is_last, total
