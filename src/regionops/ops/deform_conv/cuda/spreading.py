"""The input's gradient, gathered by the tiles of the input.

For each tap, a tile first spreads the upstream gradients of its listed samples over its cells, and only then
multiplies by that tap's weights. Both are products on tensor cores, and no sample's own gradient is stored.

In wide float32 layers that second product costs more than memory does. There the gradients of offsets and masks leave
the samples' own gradients *stored*, and a tile only spreads them.
"""

import math

import triton.language as tl

from regionops.ops.deform_conv.cuda import batches
from regionops.ops.deform_conv.cuda.batches import run_as_maps
from regionops.ops.deform_conv.cuda.blocks import SMALLEST_PRODUCT, Blocks, Grouping, slice_channels, zeros_for
from regionops.ops.deform_conv.cuda.filters import Filters, load_filters
from regionops.ops.deform_conv.cuda.listing import TILE, Listing, Lists, entries_of, plane_of, unpack_entry
from regionops.ops.deform_conv.cuda.samples import Samples, locate
from regionops.ops.regions.cuda.arrays import Maps, element
from regionops.runtime.cuda.language import clip, jit
from regionops.runtime.cuda.products import multiply_add, multiply_parts, split
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ITEM_SIZES, arithmetic_type

_CELLS = tl.constexpr(TILE.value**2)
_QUEUE = tl.constexpr(128)
_NARROW = tl.constexpr(SMALLEST_PRODUCT)
_STORED_BLOCKS = Blocks(32, 128, 64, 4)


def _blocks(grouping: Grouping, item_size: int) -> Blocks:
    narrow = grouping.span <= SMALLEST_PRODUCT
    if item_size == 8:
        return Blocks(32, 16, 32, 4) if narrow else Blocks(16, 64, 64, 4)
    if item_size == 4:
        return Blocks(32, 16, 32, 1) if narrow else Blocks(32, 128, 64, 4, registers=168 if grouping.span <= 64 else 0)
    if grouping.span <= 64:
        return Blocks(128, 64, 64, 4, registers=128)
    return Blocks(128, 128, 128, 4) if grouping.span <= 128 else Blocks(128, 256, 64, 4, looks_ahead=True)


def bytes_to_store(recipe: Recipe, grouping: Grouping, gradient: Buffer) -> int:
    """What one image's stored gradients take, or 0 if storing does not pay or they would not fit.

    On an H200, 256 channels are spread in 280 µs rather than 1270, and storing takes 100. In float16 it is a draw.
    """
    size = grouping.taps * grouping.channels * math.prod(gradient.shape[2:]) * ITEM_SIZES[gradient.dtype]
    pays = gradient.dtype == "float32" and grouping.group_outputs > 128
    return size if pays and recipe.either(size <= batches.SCRATCH_BYTES) else 0


class InputGradient:
    def __init__(
        self, recipe: Recipe, grouping: Grouping, input: Buffer, offset: Buffer, run: int, stores: bool
    ) -> None:
        self._recipe, self._grouping = recipe, grouping
        blocks = (_STORED_BLOCKS if stores else _blocks(grouping, ITEM_SIZES[input.dtype])).fit(grouping)
        shape = run * grouping.taps, grouping.channels, *offset.shape[2:]
        self.stored = recipe.allocate(shape, input.dtype, channels_last=True) if stores else None
        self._blocks = blocks._replace(lanes=max(blocks.lanes, SMALLEST_PRODUCT))
        self._listing = Listing(recipe, grouping, input, offset, run)
        shape = max(self._listing.jobs, 1), _CELLS.value, grouping.offset_channels
        self._job_sums = recipe.allocate(shape, arithmetic_type(input.dtype))

    def fill(self, gradient: Buffer, samples: Samples, filters: Filters, result: Buffer) -> None:
        grouping, listing = self._grouping, self._listing
        all_planes = result.shape[0] * grouping.channels // grouping.offset_channels
        slices = self._blocks.slices(grouping, grouping.offset_channels)
        for first_plane in range(0, all_planes, listing.planes):
            planes = min(listing.planes, all_planes - first_plane)
            lists = listing.fill(samples, first_plane, planes)
            arrays = run_as_maps(self.stored or gradient), samples, lists, filters, self._job_sums, run_as_maps(result)
            for count, does_jobs in (listing.jobs, 1), (planes * listing.tiles, 0):
                self._blocks.launch(
                    self._recipe,
                    spread_samples,
                    count * slices,
                    grouping,
                    *arrays,
                    does_jobs,
                    STORED=self.stored is not None,
                )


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
    does_jobs: tl.tensor,
    STORED: tl.constexpr,
) -> None:
    """One program has a slice, and either a job or a tile. A tile's program runs later, and adds its jobs' sums.

    With `STORED`, `gradient` is that of the samples rather than the upstream one.
    """
    slices: tl.constexpr = grouping.offset_channels // grouping.span * blocks.span_slices
    own, own_slice = tl.program_id(0) // slices, tl.program_id(0) % slices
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

    total = zeros_for(gradient.data, _CELLS, blocks.lanes)
    for tap in range(grouping.taps):
        plane_tap = plane * grouping.taps + tap
        extent = lists.extents + 2 * (plane_tap * tiles + tile)
        entries, length = entries_of(samples, lists, plane_tap) + tl.load(extent), tl.load(extent + 1)
        share = tl.cdiv(length, parts)
        stop = tl.minimum((part + 1) * share, length)
        for first in range(part * share, stop, _QUEUE):
            number = first + tl.arange(0, _QUEUE)
            entry = tl.load(entries + number, number < stop, -1)
            row, column = unpack_entry(lists, entry)
            y, x, factor = locate(grouping, samples, image, offset_group, tap, row, column, entry >= 0)
            queue, count = (entry, y - top, x - left, factor), tl.minimum(stop - first, _QUEUE)
            task = image, group, channel, has_channel, tap
            if STORED:
                total = _spread_stored(blocks, grouping, gradient, lists, task, queue, count, total)
            elif blocks.lanes == _NARROW:
                total = _multiply_then_spread(blocks, grouping, gradient, lists, filters, task, queue, count, total)
            else:
                total = _spread_then_multiply(blocks, grouping, gradient, lists, filters, task, queue, count, total)

    cell = tl.arange(0, _CELLS)[:, None]
    sums = job_sums + (cell * grouping.offset_channels + (channel - offset_group * grouping.offset_channels))
    job_stride: tl.constexpr = _CELLS * grouping.offset_channels
    if does_jobs:
        tl.store(sums + own.to(tl.int64) * job_stride, total, has_channel)
    else:
        for later_part in range(1, parts):
            total += tl.load(sums + _job_of(lists, plane_tile, later_part).to(tl.int64) * job_stride, has_channel, 0)
        cell_row, cell_column = top + cell // TILE, left + cell % TILE
        mask = (cell_row < result.height) & (cell_column < result.width) & has_channel
        tl.store(element(result, image, channel, cell_row, cell_column), total, mask)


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
def _multiply_then_spread(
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
    """The same sum in the other order, which takes less work where a slice is narrower than the outputs."""
    dtype: tl.constexpr = gradient.data.dtype.element_ty
    for done in range(0, count, blocks.positions):
        some = _take(blocks, queue, done)
        own = zeros_for(gradient.data, blocks.positions, blocks.lanes)
        for first_output in range(0, grouping.group_outputs, blocks.outputs):
            output = first_output + tl.arange(0, blocks.outputs)
            weights = _load_weights(grouping, filters, task, output)
            own = multiply_parts(split(_load_upstream(grouping, gradient, lists, task, output, some)), weights, own)
        total = multiply_add(_cell_weights(some).to(dtype), own.to(dtype), total)
    return total


@jit
def _spread_stored(
    blocks: Blocks,
    grouping: Grouping,
    stored: Maps,
    lists: Lists,
    task: tl.tensor,
    queue: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    image, _, channel, has_channel, tap = task
    for done in range(0, count, blocks.positions):
        some = _take(blocks, queue, done)
        entry = some[0][:, None]
        row, column = unpack_entry(lists, entry)
        own = tl.load(element(stored, image * grouping.taps + tap, channel, row, column), (entry >= 0) & has_channel, 0)
        total = multiply_add(_cell_weights(some), own, total, THIRDS=True)
    return total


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
