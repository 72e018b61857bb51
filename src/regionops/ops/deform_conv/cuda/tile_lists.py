"""Listing, for each tile of the input and each tap, the positions whose samples touch the tile.

A list is found by searching a window of positions in row-major order, so its order never varies. Beforehand, each
sample widens the windows of its tiles to hold its own position. Atomics do that, and decide where a list is stored
and who does a job. None of this depends on their order in a way that changes any sum.

If offsets point all over a large map, searching would take the square of its area. A list whose window is far
larger than itself is therefore *scattered*: its far samples add themselves, and it is then sorted.

A *plane* is one offset group of one image. A tile with very many samples is *crowded*: its lists are cut into parts,
and each part but the first is a *job* for a program of its own.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.ops.deform_conv.cuda.samples import Axis, Samples, locate, undeformed
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, as_constants
from regionops.runtime.cuda.sorting import sort_in_place
from regionops.runtime.spec import ITEM_SIZES, ceil_divide, next_power_of_two

TILE = tl.constexpr(8)
_NEAR = tl.constexpr(3)  # cells around a tile. Samples from there claim that whole window, and so need no atomics
_TILES_TOUCHED = tl.constexpr(4)  # by one sample, at most
_COUNTER_SPACING = tl.constexpr(32)  # atomics on one cache line queue up
_SMALLEST_PART = 256  # samples for each tap; a tile usually has 81
_JOB_CHANNELS = 2**14  # of all jobs together, which makes 4 MB of sums unless the fewest jobs take more
_BLOCK = 512
_SEARCH_BLOCK = 128

# With fewer positions than this, the longest search is not worth the two launches that avoid it.
_FEWEST_SCATTERED = 2**15
_WIDEST_WINDOW = 2048  # in positions, beyond those that the samples pay for
_POSITIONS_PER_SAMPLE = tl.constexpr(16)
_NEVER = tl.constexpr(2**31 - 1)
_MOST_SORTERS = 4096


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
    far: Any
    """`(planes, taps, tiles)`: the number of other samples. After the search, where the next one goes, or -1."""
    any_scattered: Any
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
    widest_window: Any
    first_plane: Any
    most_jobs: Any


class Listing:
    """Memory for the lists of some planes."""

    def __init__(self, recipe: Recipe, grouping: Grouping, input: Buffer, offset: Buffer, planes: int) -> None:
        self._recipe, self._grouping = recipe, grouping
        _, _, rows, columns = offset.shape
        self._positions = rows * columns
        tile_rows, tile_columns = (ceil_divide(size, TILE.value) for size in input.shape[2:])
        self.tiles = tile_rows * tile_columns
        taps = planes * grouping.taps
        capacity = int(_TILES_TOUCHED.value) * taps * self._positions
        most_jobs = min(max(_JOB_CHANNELS // next_power_of_two(grouping.offset_channels), 64), 1024)
        part_size = max(ceil_divide(capacity, most_jobs), _SMALLEST_PART * grouping.taps)
        self.jobs = capacity // part_size
        self._sorts = recipe.either("sort_lists", self._positions >= _FEWEST_SCATTERED)

        count = taps * self.tiles
        zeroed = 4 * count, count, count, 1, _COUNTER_SPACING.value * taps, planes * self.tiles, 1
        sizes = *zeroed, 2 * most_jobs, 2 * count, capacity
        memory = recipe.allocate((sum(sizes),), "int32")
        *tables, extents, entries = (memory.part(sum(sizes[:number]), size) for number, size in enumerate(sizes))
        self._zeroed = memory.part(0, sum(zeroed))
        widest = _WIDEST_WINDOW if self._sorts else _NEVER.value
        scalars = part_size, (columns - 1).bit_length(), tile_rows, tile_columns, widest, 0, Constant(most_jobs)
        self._lists = Lists._make([entries, extents, *tables, *scalars])

    @staticmethod
    def bytes_per_plane(grouping: Grouping, input: Buffer, offset: Buffer) -> int:
        tiles = ceil_divide(input.shape[2], TILE.value) * ceil_divide(input.shape[3], TILE.value)
        entries = _TILES_TOUCHED.value * offset.shape[2] * offset.shape[3]
        # A list has two extents, four reaches, a flag and a count.
        return int(grouping.taps * (entries + 8 * tiles + _COUNTER_SPACING.value) + tiles) * ITEM_SIZES["int32"]

    def fill(self, samples: Samples, first_plane: int, planes: int) -> Lists:
        lists, (zeroed,) = self._lists._replace(first_plane=first_plane), self._zeroed.shape
        arguments, taps = (as_constants(self._grouping), samples, lists), planes * self._grouping.taps
        self._recipe.launch(clear_counts, ceil_divide(zeroed, _BLOCK))(self._zeroed, zeroed, BLOCK=_BLOCK)
        blocks, count = taps * ceil_divide(self._positions, _BLOCK), taps * self.tiles
        self._recipe.launch(widen_windows, blocks)(*arguments, BLOCK=_BLOCK)
        self._recipe.launch(search_windows, count, num_warps=1)(*arguments, BLOCK=_SEARCH_BLOCK)
        if self._sorts:
            self._recipe.launch(add_far_samples, blocks)(*arguments, BLOCK=_BLOCK)
            self._recipe.launch(sort_scattered, min(count, _MOST_SORTERS), num_warps=1)(samples, lists, count)
        return lists


@jit
def plane_of(grouping: Grouping, lists: Lists, plane: tl.tensor) -> tl.tensor:
    """Its image and offset group."""
    return (lists.first_plane + plane) // grouping.offset_groups, (lists.first_plane + plane) % grouping.offset_groups


@jit
def entries_of(samples: Samples, lists: Lists, plane_tap: tl.tensor) -> tl.tensor:
    return lists.entries + tl.cast(plane_tap, tl.int64) * (
        _TILES_TOUCHED * samples.offset.height * samples.offset.width
    )


@jit
def unpack_entry(lists: Lists, entry: tl.tensor) -> tl.tensor:
    row = entry >> lists.column_bits
    return row, entry - (row << lists.column_bits)


@jit
def clear_counts(counts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    pdl_wait()
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counts + number, 0, number < size)


@jit
def widen_windows(grouping: Grouping, samples: Samples, lists: Lists, BLOCK: tl.constexpr) -> None:
    pdl_wait()
    _, row, column, corners = _own_samples(grouping, samples, lists, BLOCK)
    reaches = samples.offset.height - row, row + 1, samples.offset.width - column, column + 1
    for corner in tl.static_range(_TILES_TOUCHED):
        own, is_near, is_far = corners[corner]
        tl.store(lists.has_near + own, 1, is_near)
        for side in tl.static_range(4):
            tl.atomic_max(lists.reaches + 4 * own + side, reaches[side], is_far, sem="relaxed")
        tl.atomic_add(lists.far + own, 1, is_far & (lists.widest_window != _NEVER), sem="relaxed")


@jit
def _own_samples(grouping: Grouping, samples: Samples, lists: Lists, BLOCK: tl.constexpr) -> tl.tensor:
    """A program has a block of positions, for one tap of one plane.

    For each tile that their samples may touch: its list, and whether they touch it from near and from afar.
    """
    rows, columns = samples.offset.height, samples.offset.width
    blocks = tl.cdiv(rows * columns, BLOCK)
    plane_tap, position = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    image, offset_group = plane_of(grouping, lists, plane_tap // grouping.taps)
    tap, row, column = plane_tap % grouping.taps, position // columns, position % columns
    y, x, _ = locate(grouping, samples, image, offset_group, tap, row, column, row < rows)
    on_map = (y > -1) & (y < samples.down.length) & (x > -1) & (x < samples.across.length)
    origin_y, origin_x = undeformed(grouping, samples, tap, row, column)
    corners: tl.tuple = ()
    for corner in tl.static_range(_TILES_TOUCHED):
        tile_row, is_new_row, is_near_row = _tile_touched(samples.down, y, origin_y, on_map, corner // 2)
        tile_column, is_new_column, is_near_column = _tile_touched(samples.across, x, origin_x, on_map, corner % 2)
        own = (plane_tap * lists.tile_rows + tile_row) * lists.tile_columns + tile_column
        touches, is_near = is_new_row & is_new_column, is_near_row & is_near_column
        corners += ((own, touches & is_near, touches & ~is_near),)
    return plane_tap, row, column, corners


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
    pdl_wait()
    tiles, own = lists.tile_rows * lists.tile_columns, tl.program_id(0)
    plane_tap, tile = own // tiles, own % tiles
    plane, tap = plane_tap // grouping.taps, plane_tap % grouping.taps
    image, offset_group = plane_of(grouping, lists, plane)
    top, left = tile // lists.tile_columns * TILE, tile % lists.tile_columns * TILE
    origin_y, origin_x = undeformed(grouping, samples, tap, 0, 0)
    reaches, has_near = lists.reaches + 4 * own, tl.load(lists.has_near + own) != 0
    down = samples.down, top - origin_y, has_near, reaches, samples.offset.height
    across = samples.across, left - origin_x, has_near, reaches + 2, samples.offset.width
    area, far = _window(*down, True)[1] * _window(*across, True)[1], tl.load(lists.far + own)
    is_scattered = (area - lists.widest_window) // _POSITIONS_PER_SAMPLE > far
    first_row, rows = _window(*down, ~is_scattered)
    first_column, columns = _window(*across, ~is_scattered)
    search = image, offset_group, tap, top, left, first_row, first_column, rows, columns

    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, rows * columns, BLOCK):
        counts += _search(grouping, samples, search, first + tl.arange(0, BLOCK))[0]
    count = tl.sum(counts) + tl.where(is_scattered, far, 0)
    start = tl.atomic_add(lists.used + _COUNTER_SPACING * plane_tap, count, sem="relaxed")
    tl.store(lists.extents + 2 * own, start)
    tl.store(lists.extents + 2 * own + 1, count)
    _post_jobs(lists, plane * tiles + tile, count)

    entries = entries_of(samples, lists, plane_tap)
    for first in range(0, rows * columns, BLOCK):
        touches, row, column = _search(grouping, samples, search, first + tl.arange(0, BLOCK))
        tl.store(entries + start + tl.cumsum(touches) - 1, row << lists.column_bits | column, touches != 0)
        start += tl.sum(touches)
    tl.store(lists.far + own, tl.where(is_scattered, start, -1))
    tl.store(lists.any_scattered, 1, is_scattered)


@jit
def _window(
    axis: Axis, corner: tl.tensor, has_near: tl.tensor, reaches: tl.tensor, positions: tl.tensor, with_far: tl.tensor
) -> tl.tensor:
    """A window's first position and its size. `corner` is the tile's first cell, from the one that position 0 reads."""
    first, stop = positions - tl.where(with_far, tl.load(reaches), 0), tl.where(with_far, tl.load(reaches + 1), 0)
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


@jit
def add_far_samples(grouping: Grouping, samples: Samples, lists: Lists, BLOCK: tl.constexpr) -> None:
    pdl_wait()
    if tl.load(lists.any_scattered) != 0:
        plane_tap, row, column, corners = _own_samples(grouping, samples, lists, BLOCK)
        for corner in tl.static_range(_TILES_TOUCHED):
            own, _, is_far = corners[corner]
            is_missing = tl.load(lists.far + own, is_far, -1) >= 0
            place = tl.atomic_add(lists.far + own, 1, is_missing, sem="relaxed")
            tl.store(entries_of(samples, lists, plane_tap) + place, row << lists.column_bits | column, is_missing)


@jit
def sort_scattered(samples: Samples, lists: Lists, count: tl.tensor) -> None:
    pdl_wait()
    if tl.load(lists.any_scattered) != 0:
        for own in range(tl.program_id(0), count, tl.num_programs(0)):
            if tl.load(lists.far + own) >= 0:
                entries = entries_of(samples, lists, own // (lists.tile_rows * lists.tile_columns))
                sort_in_place(entries + tl.load(lists.extents + 2 * own), tl.load(lists.extents + 2 * own + 1))
