"""The input's gradient, gathered by the tiles of the input.

For each tap, a tile first spreads the upstream gradients of its listed samples over its cells, and only then
multiplies by that tap's weights. Both are products on tensor cores, and no sample's own gradient is stored.

In wide float32 layers that second product costs more than memory does, and in narrow spans a sample's own gradient is
far less to read than the upstream one. There the kernel for offsets and masks leaves the samples' own gradients
*stored*, and a tile only spreads them.
"""

import math

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda import batches
from regionops.ops.deform_conv.cuda.batches import run_as_maps
from regionops.ops.deform_conv.cuda.blocks import PROCESSORS, Blocks, Grouping, slice_channels, zeros_for
from regionops.ops.deform_conv.cuda.filters import Filters, load_filters
from regionops.ops.deform_conv.cuda.samples import Samples, locate
from regionops.ops.deform_conv.cuda.tile_lists import TILE, Listing, Lists, entries_of, plane_of, unpack_entry
from regionops.runtime.cuda.language import clip, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_add, multiply_parts, split
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ITEM_SIZES, arithmetic_type, ceil_divide

_CELLS = tl.constexpr(TILE.value**2)
_QUEUE = tl.constexpr(128)
_NARROW = tl.constexpr(16)  # channels of a span. With one, an H200 takes both passes in 210 µs rather than 430
_ENOUGH_WARPS = 8 * PROCESSORS  # with fewer the taps are shared out, which takes a 7×7 layer from 290 µs to 210


def _blocks(grouping: Grouping, item_size: int, stores: bool, has_tensor_memory: bool) -> Blocks:
    if stores and grouping.span <= _NARROW.value:
        return Blocks(32, 16, 16, 1)
    if stores:  # With 128 lanes, Triton 3.6 would need 544 of tensor memory's 512 columns.
        return Blocks(32, 64 if has_tensor_memory else 128, 64, 4)
    if item_size == 8:
        return Blocks(16, 64, 64, 4)
    if item_size == 4:
        return Blocks(32, 128, 64, 4, registers=168 if grouping.span <= 64 else 0)
    if grouping.span <= 64:
        return Blocks(128, 64, 64, 4, registers=128)
    return Blocks(128, 128, 128, 4) if grouping.span <= 128 else Blocks(128, 256, 64, 4, looks_ahead=True)


def is_stored(recipe: Recipe, grouping: Grouping, gradient: Buffer, is_computed_anyway: bool) -> bool:
    """Whether the samples' own gradients are stored.

    On an H200, 256 channels are spread in 280 µs rather than 1270, and storing takes 100. In float16 it is a draw.
    """
    if grouping.span <= _NARROW.value:
        return True
    pays = is_computed_anyway and gradient.dtype == "float32" and grouping.group_outputs > 128
    return pays and recipe.either(
        "store_grad_samples", _stored_bytes(grouping, gradient.dtype, gradient) <= batches.SCRATCH_BYTES
    )


def _stored_bytes(grouping: Grouping, dtype: str, output: Buffer) -> int:
    """For one plane."""
    return grouping.taps * grouping.offset_channels * math.prod(output.shape[2:]) * ITEM_SIZES[dtype]


class InputGradient:
    """Takes as many planes at a time as the scratch budget holds: a whole run of images, or some groups of one.

    A small map has too few tiles to fill the GPU, so its taps are cut into shares.
    """

    def __init__(
        self, recipe: Recipe, grouping: Grouping, result: Buffer, offset: Buffer, run: int, stores: bool
    ) -> None:
        self._recipe, self._grouping = recipe, grouping
        self._blocks = blocks = _blocks(grouping, ITEM_SIZES[result.dtype], stores, recipe.has_tensor_memory).fit(
            grouping
        )
        all_groups = range(grouping.offset_groups)
        count, firsts = batches.runs_of(len(all_groups), self.bytes_per_plane(grouping, result, offset, stores))
        self.group_runs = [all_groups[first : first + count] for first in firsts]
        shape = run * count * grouping.taps, grouping.offset_channels, *offset.shape[2:]
        self.stored = recipe.allocate(shape, result.dtype, channels_last=True) if stores else None
        self._listing = Listing(recipe, grouping, result, offset, run * count)
        shape = max(self._listing.jobs, 1), _CELLS.value, grouping.offset_channels
        self._job_sums = recipe.allocate(shape, arithmetic_type(result.dtype))
        warps = run * self._listing.tiles * blocks.slices(grouping, grouping.channels) * blocks.warps
        own_taps = ceil_divide(grouping.taps, ceil_divide(_ENOUGH_WARPS, max(warps, 1)))
        self._shares = ceil_divide(grouping.taps, own_taps)
        is_shared = grouping.taps > 1 and recipe.either("split_k", self._shares > 1)
        self._sums = allocate_partials(recipe, result.part(0, run), self._shares) if is_shared else None

    @staticmethod
    def bytes_per_plane(grouping: Grouping, input: Buffer, offset: Buffer, stores: bool) -> int:
        return Listing.bytes_per_plane(grouping, input, offset) + stores * _stored_bytes(grouping, input.dtype, offset)

    def fill(self, groups: range, gradient: Buffer, samples: Samples, filters: Filters, result: Buffer) -> None:
        """The result is complete after the last of `group_runs`."""
        grouping, listing, planes = self._grouping, self._listing, result.shape[0] * len(groups)
        shares = self._shares if self._sums else 1
        sums = self._sums.part(0, shares * result.shape[0]) if self._sums else result
        lists = listing.fill(samples, groups.start, planes)
        arrays = run_as_maps(self.stored or gradient), samples, lists, filters, self._job_sums, run_as_maps(sums)
        for count, own_shares, does_jobs in (listing.jobs, 1, 1), (planes * listing.tiles, shares, 0):
            programs = count * own_shares * self._blocks.slices(grouping, grouping.offset_channels)
            arguments = grouping, *arrays, own_shares, does_jobs
            self._blocks.launch(self._recipe, spread_samples, programs, *arguments, STORED=self.stored is not None)
        if self._sums and groups == self.group_runs[-1]:
            reduce_partials(self._recipe, sums, result)


@jit
def spread_samples(
    blocks: Blocks,
    grouping: Grouping,
    gradient: Maps,
    samples: Samples,
    lists: Lists,
    filters: Filters,
    job_sums: tl.tensor,
    result: Maps,
    shares: tl.tensor,
    does_jobs: tl.tensor,
    STORED: tl.constexpr,
) -> None:
    """One program has a slice, and either a job or a share of a tile. A tile's first share later adds its jobs' sums.

    With `STORED`, `gradient` is that of the samples rather than the upstream one.
    """
    pdl_wait()
    slices: tl.constexpr = grouping.offset_channels // grouping.span * blocks.span_slices
    own_slice, share = tl.program_id(0) % slices, tl.program_id(0) // slices % shares
    own = tl.program_id(0) // slices // shares
    plane_tile, part = own, 0
    if does_jobs:
        if own >= tl.load(lists.job_count):
            return
        plane_tile, part = tl.load(lists.jobs + 2 * own), tl.load(lists.jobs + 2 * own + 1)
    parts = tl.load(lists.totals + plane_tile) // lists.part_size + 1
    tiles = lists.tile_rows * lists.tile_columns
    plane, tile = plane_tile // tiles, plane_tile % tiles
    image, offset_group = plane_of(grouping, lists, plane)
    top, left = tile // lists.tile_columns * TILE, tile % lists.tile_columns * TILE
    lane = tl.arange(0, blocks.lanes)[None, :]
    group, _, channel, has_channel = slice_channels(blocks, grouping, offset_group * slices + own_slice, lane)
    own_channel = channel - offset_group * grouping.offset_channels

    is_narrow: tl.constexpr = blocks.lanes <= _NARROW
    step: tl.constexpr = blocks.positions if is_narrow else _QUEUE
    if is_narrow:
        total = zeros_for(gradient.data, TILE * blocks.lanes, TILE)
    else:
        total = zeros_for(gradient.data, _CELLS, blocks.lanes)
    for tap in range(share, grouping.taps, shares):
        plane_tap = plane * grouping.taps + tap
        extent = lists.extents + 2 * (plane_tap * tiles + tile)
        entries, length = entries_of(samples, lists, plane_tap) + tl.load(extent), tl.load(extent + 1)
        part_length = tl.cdiv(length, parts)
        stop = tl.minimum((part + 1) * part_length, length)
        for first in range(part * part_length, stop, step):
            number = first + tl.arange(0, step)
            entry = tl.load(entries + number, number < stop, -1)
            row, column = unpack_entry(lists, entry)
            y, x, factor = locate(grouping, samples, image, offset_group, tap, row, column, entry >= 0)
            queue, count = (entry, y - top, x - left, factor), tl.minimum(stop - first, _QUEUE)
            source = plane_tap, own_channel, has_channel
            if is_narrow:
                total = _spread_by_axes(_load_stored(gradient, lists, source, queue), queue, total)
            elif STORED:
                total = _spread_by_cells(blocks, gradient, lists, source, queue, count, total)
            else:
                task = image, group, channel, has_channel, tap
                total = _spread_then_multiply(blocks, grouping, gradient, lists, filters, task, queue, count, total)
    if is_narrow:
        total = tl.trans(tl.reshape(total, (blocks.lanes, _CELLS)))

    cell = tl.arange(0, _CELLS)[:, None]
    sums = job_sums + (cell * grouping.offset_channels + own_channel)
    job_stride: tl.constexpr = _CELLS * grouping.offset_channels
    if does_jobs:
        tl.store(sums + own.to(tl.int64) * job_stride, total, has_channel)
    else:
        for later_part in range(1, tl.where(share == 0, parts, 1)):
            total += tl.load(sums + _job_of(lists, plane_tile, later_part).to(tl.int64) * job_stride, has_channel, 0)
        cell_row, cell_column = top + cell // TILE, left + cell % TILE
        mask = (cell_row < result.height) & (cell_column < result.width) & has_channel
        tl.store(element(result, share * samples.offset.images + image, channel, cell_row, cell_column), total, mask)


@jit
def _spread_then_multiply(
    blocks: Blocks,
    grouping: Grouping,
    gradient: Maps,
    lists: Lists,
    filters: Filters,
    task: tl.tensor,
    queue: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    for first_output in range(0, grouping.group_outputs, blocks.outputs):
        output = first_output + tl.arange(0, blocks.outputs)
        if blocks.looks_ahead:
            weights = _load_weights(grouping, filters, task, output)
        spread = zeros_for(gradient.data, _CELLS, blocks.outputs)
        for done in range(0, count if blocks.positions < _QUEUE else 1, blocks.positions):
            some = _take(blocks, queue, done)
            upstream = _load_upstream(grouping, gradient, lists, task, output, some)
            spread = multiply_add(_cell_weights(some).to(upstream.dtype), upstream, spread, THIRDS=True)
        if not blocks.looks_ahead:
            weights = _load_weights(grouping, filters, task, output)
        total = multiply_parts(split(spread.to(gradient.data.dtype.element_ty)), weights, total)
    return total


@jit
def _spread_by_cells(
    blocks: Blocks, stored: Maps, lists: Lists, source: tl.tuple, queue: tl.tensor, count: tl.tensor, total: tl.tensor
) -> tl.tensor:
    for done in range(0, count, blocks.positions):
        some = _take(blocks, queue, done)
        own = _load_stored(stored, lists, source, some)
        total = multiply_add(_cell_weights(some).to(own.dtype), own, total, THIRDS=True)
    return total


@jit
def _spread_by_axes(own: tl.tensor, some: tl.tensor, total: tl.tensor) -> tl.tensor:
    """For few lanes, whose `total` is `(lanes * rows, columns)`.

    Scaling the lanes by each row's weight is less work than making each cell's: on an H200, 34 µs rather than 132.
    """
    _, y, x, factor = some
    line = tl.arange(0, TILE)[:, None]
    by_rows = _tent(y[None, :] - line)[None, :, :] * tl.trans(own)[:, None, :]
    by_rows = tl.reshape(by_rows, (total.shape[0], own.shape[0])).to(own.dtype)
    return multiply_add(by_rows, tl.trans((_tent(x[None, :] - line) * factor[None, :]).to(own.dtype)), total)


@jit
def _load_stored(stored: Maps, lists: Lists, source: tl.tuple, some: tl.tensor) -> tl.tensor:
    """`(samples, lanes)`."""
    plane_tap, channel, has_channel = source
    entry = some[0][:, None]
    row, column = unpack_entry(lists, entry)
    return tl.load(element(stored, plane_tap, channel, row, column), (entry >= 0) & has_channel, 0)


@jit
def _take(blocks: Blocks, queue: tl.tensor, first: tl.tensor) -> tl.tensor:
    """A block of the queue's samples. Locating a whole queue at once gives each thread one, and repeats no work."""
    if blocks.positions < _QUEUE:
        taken = first + tl.arange(0, blocks.positions)
        entry, y, x, factor = queue
        some = tl.gather(entry, taken, 0), tl.gather(y, taken, 0), tl.gather(x, taken, 0), tl.gather(factor, taken, 0)
    else:
        some = queue
    return some


@jit
def _load_weights(grouping: Grouping, filters: Filters, task: tl.tensor, output: tl.tensor) -> tl.tensor:
    """`(outputs, lanes)`."""
    _, _, channel, has_channel, tap = task
    return load_filters(
        filters, output[:, None], channel, tap, (output < grouping.group_outputs)[:, None] & has_channel
    )


@jit
def _load_upstream(
    grouping: Grouping, gradient: Maps, lists: Lists, task: tl.tensor, output: tl.tensor, some: tl.tensor
) -> tl.tensor:
    """`(samples, outputs)`."""
    image, group, entry = task[0], task[1], some[0][:, None]
    row, column = unpack_entry(lists, entry)
    places = element(gradient, image, (group * grouping.group_outputs + output)[None, :], row, column)
    return tl.load(places, (entry >= 0) & (output < grouping.group_outputs)[None, :], 0)


@jit
def _cell_weights(some: tl.tensor) -> tl.tensor:
    """`(cells, samples)`."""
    _, y, x, factor = some
    cell = tl.arange(0, _CELLS)[:, None]
    return _tent(y[None, :] - cell // TILE) * (_tent(x[None, :] - cell % TILE) * factor[None, :])


@jit
def _tent(distance: tl.tensor) -> tl.tensor:
    return clip(1 - tl.abs(distance), 0.0, 1.0)


@jit
def _job_of(lists: Lists, plane_tile: tl.tensor, part: tl.tensor) -> tl.tensor:
    job = tl.arange(0, lists.most_jobs)
    posted = job < tl.load(lists.job_count)
    tiles, parts = tl.load(lists.jobs + 2 * job, posted, -1), tl.load(lists.jobs + 2 * job + 1, posted, -1)
    return tl.max(tl.where((tiles == plane_tile) & (parts == part), job, 0))
