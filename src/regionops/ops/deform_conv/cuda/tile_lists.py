"""For each 8×8 tile of the input and each tap, the list of positions whose samples touch the tile.

Appending with atomics would order each list, and so each sum, differently from run to run. Instead, one program makes
a list by searching a rectangular *window* of positions in a fixed order. A sample is *near* a tile if its tap would
read within `_NEAR` pixels of it with no offset, and otherwise *far*. After the counters are cleared, the steps are:

1. Each sample widens the windows of the tiles that it touches, so that they hold its position.
2. Each list searches its window. If offsets point all over a large map, that would take the square of its area. So a
   list whose window is far larger than itself is *scattered*, and searches only the near positions.
3. The far samples of scattered lists append themselves with atomics,
4. and those lists are sorted.

Atomics also decide where a list is stored, and which *slot* of scratch memory takes the sums of a hot tile's segment
(see `backward_input.py`). Neither changes any sum. A *plane* is one offset group of one image.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.ops.deform_conv.cuda.samples import ConvAxis, Sampling, locate, undeformed
from regionops.runtime.cuda.clearing import clear
from regionops.runtime.cuda.language import bit_index, count_bits, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, as_constants
from regionops.runtime.cuda.sorting import sort_in_place
from regionops.runtime.spec import ITEM_SIZES, ceil_divide, next_power_of_two

TILE = tl.constexpr(8)
_NEAR = tl.constexpr(4)  # pixels. A near sample claims all near positions with one flag, and so needs no atomics
_CORNERS = tl.constexpr(4)  # so a sample touches at most this many tiles
_COUNTER_STRIDE = tl.constexpr(32)  # atomics on one cache line would queue up
_MIN_SEGMENT = 256  # a tile is hot from at least this many samples for each tap on; it usually has 81
_SEGMENT_CHANNELS = 2**14  # slots times an offset group's channels: 4 MB of sums, unless the fewest slots take more
_BLOCK = 512
_PATCH = tl.constexpr(32)  # a window is searched in squares of this side: a lane for each column, a bit for each row
_SEARCH_ROWS = 8  # whose loads are issued together

# With fewer positions than this, even the longest search costs less than the two launches of steps 3 and 4.
_MIN_POSITIONS_TO_SORT = 2**15
# A list is scattered if its window exceeds `_MAX_WINDOW` positions, plus `_POSITIONS_PER_SAMPLE` for each far sample.
_MAX_WINDOW = 2048
_POSITIONS_PER_SAMPLE = tl.constexpr(16)
_UNLIMITED = tl.constexpr(2**31 - 1)
_MAX_SORT_PROGRAMS = 4096


class TileLists(NamedTuple):
    """All arrays are int32. `lists` in a shape stands for `planes, taps, tiles`."""

    entries_ptr: Any  # (planes, taps, 4 * H' * W'): positions, as `row << column_bits | column`
    extents_ptr: Any  # (lists, 2): a list's first entry and its length
    bounds_ptr: Any  # (lists, 4): its far samples' `H' - first row, last row + 1`, then columns; all grow from zero
    has_near_ptr: Any  # (lists,): whether its window holds the near positions too
    far_ptr: Any  # (lists,): its number of far samples. After step 2, where the next one goes, or -1 unless scattered
    any_scattered_ptr: Any
    used_ptr: Any  # (planes, taps, _COUNTER_STRIDE): the entries taken so far
    totals_ptr: Any  # (planes, tiles): the lengths of a tile's lists together
    segment_count_ptr: Any  # the slots taken so far
    segments_ptr: Any  # (segment_slots, 2): a hot tile's index in `totals_ptr`, and one of its segments from 1 on
    segment_size: Any  # a tile gets one more segment for each multiple of this in its total
    column_bits: Any
    tile_rows: Any
    tile_columns: Any
    max_window: Any
    segment_slots: Any


class TileTask(NamedTuple):
    """What one program of `backward_input.py` sums: one segment of a tile's lists, for every `num_splits`th tap."""

    plane: Any
    image: Any
    offset_group: Any
    tile: Any  # its index in the plane
    top: Any
    left: Any
    first_tap: Any
    num_splits: Any
    segment: Any
    num_segments: Any


class TileListBuilder:
    """The memory for the lists of up to `planes` planes, and the launches that fill it."""

    def __init__(self, recipe: Recipe, grouping: Grouping, input: Buffer, offset: Buffer, planes: int) -> None:
        self._recipe, self._grouping = recipe, grouping
        _, _, rows, columns = offset.shape
        self._positions = rows * columns
        tile_rows, tile_columns = (ceil_divide(size, TILE.value) for size in input.shape[2:])
        self.tiles = tile_rows * tile_columns
        plane_taps = planes * grouping.taps
        capacity = int(_CORNERS.value) * plane_taps * self._positions
        slots = min(max(_SEGMENT_CHANNELS // next_power_of_two(grouping.offset_channels), 64), 1024)
        segment_size = max(ceil_divide(capacity, slots), _MIN_SEGMENT * grouping.taps)
        self.max_segments = capacity // segment_size  # not counting any tile's first
        self._sorts = recipe.either("sort_lists", self._positions >= _MIN_POSITIONS_TO_SORT)

        # One allocation holds the arrays from `bounds_ptr` on, then extents and entries. The counters come first.
        num_lists = plane_taps * self.tiles
        counters = 4 * num_lists, num_lists, num_lists, 1, _COUNTER_STRIDE.value * plane_taps, planes * self.tiles, 1
        sizes = *counters, 2 * slots, 2 * num_lists, capacity
        memory = recipe.allocate((sum(sizes),), "int32")
        *tables, extents, entries = (memory.part(sum(sizes[:index]), size) for index, size in enumerate(sizes))
        self._counters = memory.part(0, sum(counters))
        max_window = _MAX_WINDOW if self._sorts else _UNLIMITED.value
        scalars = segment_size, (columns - 1).bit_length(), tile_rows, tile_columns, max_window, Constant(slots)
        self._lists = TileLists._make([entries, extents, *tables, *scalars])

    @staticmethod
    def bytes_per_plane(grouping: Grouping, input: Buffer, offset: Buffer) -> int:
        tiles = ceil_divide(input.shape[2], TILE.value) * ceil_divide(input.shape[3], TILE.value)
        entries = _CORNERS.value * offset.shape[2] * offset.shape[3]
        # A list has two extents, four bounds, a flag and a count.
        return int(grouping.taps * (entries + 8 * tiles + _COUNTER_STRIDE.value) + tiles) * ITEM_SIZES["int32"]

    def build(self, sampling: Sampling, planes: int) -> TileLists:
        launch, grouping, lists = self._recipe.launch, as_constants(self._grouping), self._lists
        blocks = planes * self._grouping.taps * ceil_divide(self._positions, _BLOCK)
        num_lists = planes * self._grouping.taps * self.tiles
        clear(self._recipe, self._counters)
        launch(deform_conv_widen_windows_kernel, blocks)(grouping, sampling, lists, BLOCK=_BLOCK)
        launch(deform_conv_search_kernel, num_lists, num_warps=1)(grouping, sampling, lists, ROWS=_SEARCH_ROWS)
        if self._sorts:
            launch(deform_conv_append_far_kernel, blocks)(grouping, sampling, lists, BLOCK=_BLOCK)
            programs = min(num_lists, _MAX_SORT_PROGRAMS)
            launch(deform_conv_sort_lists_kernel, programs, num_warps=1)(sampling, lists, num_lists)
        return lists


@jit
def image_and_group(grouping: Grouping, sampling: Sampling, plane: tl.tensor) -> tl.tuple:
    number = sampling.first_group + plane
    return number // grouping.offset_groups, number % grouping.offset_groups


@jit
def entries_of(sampling: Sampling, lists: TileLists, plane_tap: tl.tensor) -> tl.tensor:
    """A pointer to the entries that all tiles' lists share for `plane_tap`, which is `plane * taps + tap`."""
    start = tl.cast(plane_tap, tl.int64) * (_CORNERS * sampling.offset.height * sampling.offset.width)
    return lists.entries_ptr + start


@jit
def segment_range(grouping: Grouping, lists: TileLists, task: TileTask, tap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a task's segment of a tap's list starts and stops, in `entries_of` that tap."""
    list_index = (task.plane * grouping.taps + tap) * lists.tile_rows * lists.tile_columns + task.tile
    start = tl.load(lists.extents_ptr + 2 * list_index, tap < grouping.taps, 0)
    length = tl.load(lists.extents_ptr + 2 * list_index + 1, tap < grouping.taps, 0)
    segment_length = tl.cdiv(length, task.num_segments)
    stop = tl.minimum((task.segment + 1) * segment_length, length)
    return start + tl.minimum(task.segment * segment_length, stop), start + stop


@jit
def unpack_entry(lists: TileLists, entry: tl.tensor) -> tl.tuple:
    row = entry >> lists.column_bits
    return row, entry - (row << lists.column_bits)


@jit
def deform_conv_widen_windows_kernel(
    grouping: Grouping, sampling: Sampling, lists: TileLists, BLOCK: tl.constexpr
) -> None:
    """Step 1. One program owns a block of positions, for one tap of one plane."""
    pdl_wait()
    _, row, column, touched = _touched_lists(grouping, sampling, lists, BLOCK)
    bounds = sampling.offset.height - row, row + 1, sampling.offset.width - column, column + 1
    for corner in tl.static_range(_CORNERS):
        list_index, is_near, is_far = touched[corner]
        tl.store(lists.has_near_ptr + list_index, 1, is_near)
        for side in tl.static_range(4):
            tl.atomic_max(lists.bounds_ptr + 4 * list_index + side, bounds[side], is_far, sem="relaxed")
        tl.atomic_add(lists.far_ptr + list_index, 1, is_far & (lists.max_window != _UNLIMITED), sem="relaxed")


@jit
def _touched_lists(grouping: Grouping, sampling: Sampling, lists: TileLists, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's samples, and for each corner its tile's list and whether the sample joins it as near or as far."""
    rows, columns = sampling.offset.height, sampling.offset.width
    blocks = tl.cdiv(rows * columns, BLOCK)
    plane_tap = tl.program_id(0) // blocks
    position = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    image, offset_group = image_and_group(grouping, sampling, plane_tap // grouping.taps)
    tap, row, column = plane_tap % grouping.taps, position // columns, position % columns
    y, x, _ = locate(grouping, sampling, image, offset_group, tap, row, column, row < rows)
    on_map = (y > -1) & (y < sampling.y_axis.length) & (x > -1) & (x < sampling.x_axis.length)
    base_y, base_x = undeformed(grouping, sampling, tap, row, column)
    touched: tl.tuple = ()
    for corner in tl.static_range(_CORNERS):
        tile_row, is_new_row, is_near_row = _corner_tile(sampling.y_axis, y, base_y, on_map, corner // 2)
        tile_column, is_new_column, is_near_column = _corner_tile(sampling.x_axis, x, base_x, on_map, corner % 2)
        list_index = (plane_tap * lists.tile_rows + tile_row) * lists.tile_columns + tile_column
        joins, is_near = is_new_row & is_new_column, is_near_row & is_near_column
        touched += ((list_index, joins & is_near, joins & ~is_near),)
    return plane_tap, row, column, touched


@jit
def _corner_tile(
    axis: ConvAxis, coordinate: tl.tensor, base: tl.tensor, on_map: tl.tensor, SECOND: tl.constexpr
) -> tl.tuple:
    """On one axis: the tile of a sample's first or second pixel, whether it counts, and whether the sample is near.

    The second pixel counts only if it starts a new tile, so that no sample joins a list twice.
    """
    pixel = tl.floor(tl.where(on_map, coordinate, 0)).to(tl.int32) + SECOND
    is_new = on_map & (pixel >= 0) & (pixel < axis.length)
    if SECOND:
        is_new &= pixel % TILE == 0
    tile = tl.maximum(pixel, 0) // TILE
    return tile, is_new, (base >= tile * TILE - _NEAR) & (base < tile * TILE + TILE + _NEAR)


@jit
def deform_conv_search_kernel(grouping: Grouping, sampling: Sampling, lists: TileLists, ROWS: tl.constexpr) -> None:
    """Step 2. One warp makes one list. It must count before it can take memory, so it searches later patches twice."""
    pdl_wait()
    tiles, list_index = lists.tile_rows * lists.tile_columns, tl.program_id(0)
    plane_tap, tile = list_index // tiles, list_index % tiles
    plane, tap = plane_tap // grouping.taps, plane_tap % grouping.taps
    image, offset_group = image_and_group(grouping, sampling, plane)
    top, left = tile // lists.tile_columns * TILE, tile % lists.tile_columns * TILE
    base_y, base_x = undeformed(grouping, sampling, tap, 0, 0)
    bounds_ptr = lists.bounds_ptr + 4 * list_index
    has_near = tl.load(lists.has_near_ptr + list_index) != 0
    vertical = sampling.y_axis, top - base_y, has_near, bounds_ptr, sampling.offset.height
    horizontal = sampling.x_axis, left - base_x, has_near, bounds_ptr + 2, sampling.offset.width
    first_row, rows = _window(*vertical, True)
    first_column, columns = _window(*horizontal, True)
    num_far = tl.load(lists.far_ptr + list_index)
    is_scattered = (rows * columns - lists.max_window) // _POSITIONS_PER_SAMPLE > num_far
    if is_scattered:
        first_row, rows = _window(*vertical, False)
        first_column, columns = _window(*horizontal, False)
    target, stop = (image, offset_group, tap, top, left), (first_row + rows, first_column + columns)

    first_found = _search(grouping, sampling, target, (first_row, first_column), stop, ROWS)
    counts = count_bits(first_found)
    for patch_row in range(first_row, stop[0], _PATCH):
        for patch_column in range(first_column + tl.where(patch_row == first_row, _PATCH, 0), stop[1], _PATCH):
            counts += count_bits(_search(grouping, sampling, target, (patch_row, patch_column), stop, ROWS))
    count = tl.sum(counts) + tl.where(is_scattered, num_far, 0)
    start = tl.atomic_add(lists.used_ptr + _COUNTER_STRIDE * plane_tap, count, sem="relaxed")
    tl.store(lists.extents_ptr + 2 * list_index, start)
    tl.store(lists.extents_ptr + 2 * list_index + 1, count)
    _add_segments(lists, plane * tiles + tile, count)

    entries_ptr = entries_of(sampling, lists, plane_tap)
    start = _append(lists, entries_ptr, start, first_found, (first_row, first_column))
    for patch_row in range(first_row, stop[0], _PATCH):
        for patch_column in range(first_column + tl.where(patch_row == first_row, _PATCH, 0), stop[1], _PATCH):
            found = _search(grouping, sampling, target, (patch_row, patch_column), stop, ROWS)
            start = _append(lists, entries_ptr, start, found, (patch_row, patch_column))
    tl.store(lists.far_ptr + list_index, tl.where(is_scattered, start, -1))
    tl.store(lists.any_scattered_ptr, 1, is_scattered)


@jit
def _window(
    axis: ConvAxis, edge: tl.tensor, has_near: tl.tensor, bounds_ptr: tl.tensor, size: tl.tensor, with_far: tl.tensor
) -> tl.tuple:
    """On an axis of `size` positions, a window's start and length. The tile is `edge` pixels past position 0's tap."""
    first = size - tl.where(with_far, tl.load(bounds_ptr), 0)
    stop = tl.where(with_far, tl.load(bounds_ptr + 1), 0)
    if has_near:
        first = tl.minimum(first, tl.cdiv(tl.maximum(edge - _NEAR, 0), axis.stride))
        stop = tl.maximum(stop, tl.minimum(tl.cdiv(edge + TILE + _NEAR, axis.stride), size))
    return first, tl.maximum(stop - first, 0)


@jit
def _search(
    grouping: Grouping, sampling: Sampling, target: tl.tuple, patch: tl.tuple, stop: tl.tuple, ROWS: tl.constexpr
) -> tl.tensor:
    """For each column of a patch of the window, a bit for each row whose sample touches the tile."""
    image, offset_group, tap, top, left = target
    rows, column = tl.minimum(stop[0] - patch[0], _PATCH), patch[1] + tl.arange(0, _PATCH)
    found = tl.zeros_like(column)
    for first in range(0, tl.where(patch[1] < stop[1], rows, 0), ROWS):
        touching = tl.zeros_like(column)
        for line in tl.static_range(ROWS):
            # Reading the window's last row and column again takes fewer instructions than masking the loads.
            position = tl.minimum(patch[0] + first + line, stop[0] - 1), tl.minimum(column, stop[1] - 1)
            y, x, _ = locate(grouping, sampling, image, offset_group, tap, *position, column == column)
            touching |= tl.where((y > top - 1) & (y < top + TILE) & (x > left - 1) & (x < left + TILE), 1 << line, 0)
        found |= touching << first
    return tl.where(column < stop[1], found & tl.where(rows < _PATCH, (1 << rows) - 1, -1), 0)


@jit
def _append(lists: TileLists, entries_ptr: tl.tensor, start: tl.tensor, found: tl.tensor, patch: tl.tuple) -> tl.tensor:
    """List a patch's samples from `start` on, column by column, and return where they stop."""
    counts = count_bits(found)
    entry_ptrs = entries_ptr + (start + tl.cumsum(counts) - counts)
    first_entries = patch[0] << lists.column_bits | patch[1] + tl.arange(0, _PATCH)
    for index in range(tl.max(counts)):
        bit = found & -found
        tl.store(entry_ptrs + index, first_entries + (bit_index(bit) << lists.column_bits), bit != 0)
        found ^= bit
    return start + tl.sum(counts)


@jit
def _add_segments(lists: TileLists, plane_tile: tl.tensor, count: tl.tensor) -> None:
    """Add a list's length to its tile's total, and take a slot for each multiple of `segment_size` that this passes."""
    before = tl.atomic_add(lists.totals_ptr + plane_tile, count, sem="relaxed")
    for segment in range(before // lists.segment_size, (before + count) // lists.segment_size):
        slot = tl.atomic_add(lists.segment_count_ptr, 1, sem="relaxed")
        tl.store(lists.segments_ptr + 2 * slot, plane_tile)
        tl.store(lists.segments_ptr + 2 * slot + 1, segment + 1)


@jit
def deform_conv_append_far_kernel(
    grouping: Grouping, sampling: Sampling, lists: TileLists, BLOCK: tl.constexpr
) -> None:
    """Step 3. One program owns a block of positions, for one tap of one plane."""
    pdl_wait()
    if tl.load(lists.any_scattered_ptr) != 0:
        plane_tap, row, column, touched = _touched_lists(grouping, sampling, lists, BLOCK)
        for corner in tl.static_range(_CORNERS):
            list_index, _, is_far = touched[corner]
            is_missing = tl.load(lists.far_ptr + list_index, is_far, -1) >= 0
            index = tl.atomic_add(lists.far_ptr + list_index, 1, is_missing, sem="relaxed")
            tl.store(entries_of(sampling, lists, plane_tap) + index, row << lists.column_bits | column, is_missing)


@jit
def deform_conv_sort_lists_kernel(sampling: Sampling, lists: TileLists, num_lists: tl.tensor) -> None:
    """Step 4. The programs take the lists in turn, and one program sorts a whole list."""
    pdl_wait()
    if tl.load(lists.any_scattered_ptr) != 0:
        for list_index in range(tl.program_id(0), num_lists, tl.num_programs(0)):
            if tl.load(lists.far_ptr + list_index) >= 0:
                entries_ptr = entries_of(sampling, lists, list_index // (lists.tile_rows * lists.tile_columns))
                extent_ptr = lists.extents_ptr + 2 * list_index
                sort_in_place(entries_ptr + tl.load(extent_ptr), tl.load(extent_ptr + 1))
