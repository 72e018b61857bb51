"""Listing, for each tile of the input and each tap, the positions whose samples touch the tile.

A list is found by searching a window of positions in row-major order, so its order never varies and nothing is
sorted. Beforehand, each sample widens the windows of its tiles to hold its own position. Atomics do that, and decide
where a list is stored and who does a job. None of this depends on their order in a way that changes any sum.

A *plane* is one offset group of one image. A tile with very many samples is *crowded*: its lists are cut into parts,
and each part but the first is a *job* for a program of its own.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.deform_conv.cuda import batches
from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.ops.deform_conv.cuda.samples import Axis, Samples, locate, undeformed
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, as_constants
from regionops.runtime.spec import ITEM_SIZES, ceil_divide, next_power_of_two

TILE = tl.constexpr(8)
_NEAR = tl.constexpr(3)  # cells around a tile. Samples from there claim that whole window, and so need no atomics
_TILES_TOUCHED = tl.constexpr(4)  # by one sample, at most
_COUNTER_SPACING = tl.constexpr(32)  # atomics on one cache line queue up
_SMALLEST_PART = 256  # samples for each tap; a tile usually has 81
_JOB_CHANNELS = 2**14  # of all jobs together, which makes 4 MB of sums unless the fewest jobs take more
_BLOCK = 512
_SEARCH_BLOCK = 128


class Lists(NamedTuple):
    entries: Any
    """`(planes, taps, 4 * positions)`: a position as `row << column_bits | column`."""
    extents: Any
    """`(planes, taps, tiles, 2)`: a list's first entry and its length."""
    reaches: Any
    """`(planes, taps, tiles, 4)`: a window's first row and its stop, then the same for columns.

    The first is counted back from the end, so that both grow from zero.
    """
    has_near: Any
    """`(planes, taps, tiles)`: whether the window holds the positions near the tile too."""
    used: Any
    """`(planes, taps)`, spaced out: the entries taken so far."""
    totals: Any
    """`(planes, tiles)`: the lengths of a tile's lists together."""
    job_count: Any
    jobs: Any
    """`(jobs, 2)`: a tile's place in `totals`, and a part."""
    part_size: Any
    column_bits: Any
    tile_rows: Any
    tile_columns: Any
    first_plane: Any
    most_jobs: Any


class Listing:
    """Memory for the lists of as many planes as the scratch budget holds."""

    def __init__(self, recipe: Recipe, grouping: Grouping, input: Buffer, offset: Buffer, run: int) -> None:
        self._recipe, self._grouping = recipe, grouping
        _, _, rows, columns = offset.shape
        self._positions = rows * columns
        offset_groups = grouping.channels // grouping.offset_channels
        self.planes, _ = batches.image_runs(run * offset_groups, _bytes_per_plane(grouping, input, offset))
        tile_rows, tile_columns = (ceil_divide(size, TILE.value) for size in input.shape[2:])
        self.tiles = tile_rows * tile_columns
        taps = self.planes * grouping.taps
        capacity = int(_TILES_TOUCHED.value) * taps * self._positions
        most_jobs = min(max(_JOB_CHANNELS // next_power_of_two(grouping.offset_channels), 64), 1024)
        part_size = max(ceil_divide(capacity, most_jobs), _SMALLEST_PART * grouping.taps)
        self.jobs = capacity // part_size

        zeroed = 4 * taps * self.tiles, taps * self.tiles, _COUNTER_SPACING.value * taps, self.planes * self.tiles, 1
        sizes = *zeroed, 2 * most_jobs, 2 * taps * self.tiles, capacity
        memory = recipe.allocate((sum(sizes),), "int32")
        reaches, has_near, used, totals, job_count, jobs, extents, entries = (
            memory.part(sum(sizes[:number]), size) for number, size in enumerate(sizes)
        )
        self._zeroed = memory.part(0, sum(zeroed))
        tables = entries, extents, reaches, has_near, used, totals, job_count, jobs
        self._lists = Lists(
            *tables, part_size, (columns - 1).bit_length(), tile_rows, tile_columns, 0, Constant(most_jobs)
        )

    @staticmethod
    def bytes_per_image(grouping: Grouping, input: Buffer, offset: Buffer) -> int:
        return grouping.channels // grouping.offset_channels * _bytes_per_plane(grouping, input, offset)

    def fill(self, samples: Samples, first_plane: int, planes: int) -> Lists:
        lists, (zeroed,) = self._lists._replace(first_plane=first_plane), self._zeroed.shape
        arguments, taps = (as_constants(self._grouping), samples, lists), planes * self._grouping.taps
        self._recipe.launch(clear_counts, ceil_divide(zeroed, _BLOCK), self._zeroed, zeroed, BLOCK=_BLOCK)
        self._recipe.launch(widen_windows, taps * ceil_divide(self._positions, _BLOCK), *arguments, BLOCK=_BLOCK)
        self._recipe.launch(search_windows, taps * self.tiles, *arguments, warps=1, BLOCK=_SEARCH_BLOCK)
        return lists


def _bytes_per_plane(grouping: Grouping, input: Buffer, offset: Buffer) -> int:
    tiles = ceil_divide(input.shape[2], TILE.value) * ceil_divide(input.shape[3], TILE.value)
    entries = _TILES_TOUCHED.value * offset.shape[2] * offset.shape[3]
    # A list has two extents, four reaches and a flag.
    return int(grouping.taps * (entries + 7 * tiles + _COUNTER_SPACING.value) + tiles) * ITEM_SIZES["int32"]


@jit
def plane_of(grouping: Grouping, lists: Lists, plane: tl.tensor) -> tl.tensor:
    """Its image and offset group."""
    offset_groups: tl.constexpr = grouping.channels // grouping.offset_channels
    return (lists.first_plane + plane) // offset_groups, (lists.first_plane + plane) % offset_groups


@jit
def entries_of(samples: Samples, lists: Lists, plane_tap: tl.tensor) -> tl.tensor:
    return lists.entries + plane_tap.to(tl.int64) * (_TILES_TOUCHED * samples.offset.height * samples.offset.width)


@jit
def unpack_entry(lists: Lists, entry: tl.tensor) -> tl.tensor:
    row = entry >> lists.column_bits
    return row, entry - (row << lists.column_bits)


@jit
def clear_counts(counts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counts + number, 0, number < size)


@jit
def widen_windows(grouping: Grouping, samples: Samples, lists: Lists, BLOCK: tl.constexpr) -> None:
    """One program has a block of positions, for one tap of one plane."""
    rows, columns = samples.offset.height, samples.offset.width
    blocks = tl.cdiv(rows * columns, BLOCK)
    plane_tap, position = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    image, offset_group = plane_of(grouping, lists, plane_tap // grouping.taps)
    tap, row, column = plane_tap % grouping.taps, position // columns, position % columns
    y, x, _ = locate(grouping, samples, image, offset_group, tap, row, column, row < rows)
    on_map = (y > -1) & (y < samples.down.length) & (x > -1) & (x < samples.across.length)
    origin_y, origin_x = undeformed(grouping, samples, tap, row, column)
    for corner in tl.static_range(4):
        tile_row, is_new_row, is_near_row = _tile_touched(samples.down, y, origin_y, on_map, corner // 2)
        tile_column, is_new_column, is_near_column = _tile_touched(samples.across, x, origin_x, on_map, corner % 2)
        own = (plane_tap * lists.tile_rows + tile_row) * lists.tile_columns + tile_column
        touches, is_near = is_new_row & is_new_column, is_near_row & is_near_column
        tl.store(lists.has_near + own, 1, touches & is_near)
        reaches = rows - row, row + 1, columns - column, column + 1
        for side in tl.static_range(4):
            tl.atomic_max(lists.reaches + 4 * own + side, reaches[side], touches & ~is_near, sem="relaxed")


@jit
def _tile_touched(
    axis: Axis, position: tl.tensor, origin: tl.tensor, on_map: tl.tensor, LATER: tl.constexpr
) -> tl.tensor:
    """The tile of a sample's earlier or later cell, whether that is news, and whether the sample comes from near it."""
    cell = tl.floor(tl.where(on_map, position, 0)).to(tl.int32) + LATER
    is_new = on_map & (cell >= 0) & (cell < axis.length)
    if LATER:
        is_new &= cell % TILE == 0
    tile = tl.maximum(cell, 0) // TILE
    return tile, is_new, (origin >= tile * TILE - _NEAR) & (origin < tile * TILE + TILE + _NEAR)


@jit
def search_windows(grouping: Grouping, samples: Samples, lists: Lists, BLOCK: tl.constexpr) -> None:
    """One program makes one list. It searches twice, since it must count before it can take memory."""
    tiles, own = lists.tile_rows * lists.tile_columns, tl.program_id(0)
    plane_tap, tile = own // tiles, own % tiles
    plane, tap = plane_tap // grouping.taps, plane_tap % grouping.taps
    image, offset_group = plane_of(grouping, lists, plane)
    top, left = tile // lists.tile_columns * TILE, tile % lists.tile_columns * TILE
    origin_y, origin_x = undeformed(grouping, samples, tap, 0, 0)
    reaches, has_near = lists.reaches + 4 * own, tl.load(lists.has_near + own) != 0
    first_row, rows = _window(samples.down, top - origin_y, has_near, reaches, samples.offset.height)
    first_column, columns = _window(samples.across, left - origin_x, has_near, reaches + 2, samples.offset.width)
    search = image, offset_group, tap, top, left, first_row, first_column, rows, columns

    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, rows * columns, BLOCK):
        counts += _search(grouping, samples, search, first + tl.arange(0, BLOCK))[0]
    count = tl.sum(counts)
    start = tl.atomic_add(lists.used + _COUNTER_SPACING * plane_tap, count, sem="relaxed")
    tl.store(lists.extents + 2 * own, start)
    tl.store(lists.extents + 2 * own + 1, count)
    _post_jobs(lists, plane * tiles + tile, count)

    entries = entries_of(samples, lists, plane_tap)
    for first in range(0, rows * columns, BLOCK):
        touches, row, column = _search(grouping, samples, search, first + tl.arange(0, BLOCK))
        tl.store(entries + start + tl.cumsum(touches) - 1, row << lists.column_bits | column, touches != 0)
        start += tl.sum(touches)


@jit
def _window(axis: Axis, corner: tl.tensor, has_near: tl.tensor, reaches: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """A window's first position and its size. `corner` is the tile's first cell, from the one that position 0 reads."""
    first, stop = positions - tl.load(reaches), tl.load(reaches + 1)
    if has_near:
        first = tl.minimum(first, tl.cdiv(tl.maximum(corner - _NEAR, 0), axis.stride))
        stop = tl.maximum(stop, tl.minimum(tl.cdiv(corner + TILE + _NEAR, axis.stride), positions))
    return first, tl.maximum(stop - first, 0)


@jit
def _search(grouping: Grouping, samples: Samples, search: tl.tensor, number: tl.tensor) -> tl.tensor:
    """For some of a window's positions: 1 if the sample touches the tile or else 0, and the row and column."""
    image, offset_group, tap, top, left, first_row, first_column, rows, columns = search
    row, column = first_row + number // columns, first_column + number % columns
    y, x, _ = locate(grouping, samples, image, offset_group, tap, row, column, number < rows * columns)
    return ((y > top - 1) & (y < top + TILE) & (x > left - 1) & (x < left + TILE)).to(tl.int32), row, column


@jit
def _post_jobs(lists: Lists, tile: tl.tensor, count: tl.tensor) -> None:
    """A tile has one job for each multiple of `part_size` in its total, posted by whichever list passes it."""
    before = tl.atomic_add(lists.totals + tile, count, sem="relaxed")
    for part in range(before // lists.part_size, (before + count) // lists.part_size):
        job = tl.atomic_add(lists.job_count, 1, sem="relaxed")
        tl.store(lists.jobs + 2 * job, tile)
        tl.store(lists.jobs + 2 * job + 1, part + 1)
