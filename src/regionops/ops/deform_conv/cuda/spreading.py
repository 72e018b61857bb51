"""The input's gradient, gathered by the tiles of the input.

For each tap, a tile first spreads the upstream gradients of its listed samples over its cells, and only then
multiplies by that tap's weights. Both are products on tensor cores, and no sample's own gradient is ever stored.
"""

import triton.language as tl

from regionops.ops.deform_conv.cuda.batches import run_as_maps
from regionops.ops.deform_conv.cuda.blocks import (
    SMALLEST_PRODUCT,
    Blocks,
    Grouping,
    multiply_add,
    slice_channels,
    zeros_for,
)
from regionops.ops.deform_conv.cuda.filters import Filters, filter_element
from regionops.ops.deform_conv.cuda.listing import TILE, Listing, Lists, entries_of, plane_of
from regionops.ops.deform_conv.cuda.samples import Samples, locate
from regionops.ops.regions.cuda.arrays import Maps, element
from regionops.runtime.cuda.language import clip, jit
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ITEM_SIZES, arithmetic_type

_CELLS = tl.constexpr(TILE.value**2)
_QUEUE = tl.constexpr(128)


def _blocks(grouping: Grouping, item_size: int) -> Blocks:
    return {2: Blocks(32, 128, 128, 4), 4: Blocks(32, 64, 64, 4), 8: Blocks(16, 32, 32, 4)}[item_size]


class InputGradient:
    def __init__(self, recipe: Recipe, grouping: Grouping, input: Buffer, offset: Buffer, run: int) -> None:
        self._recipe, self._grouping = recipe, grouping
        blocks = _blocks(grouping, ITEM_SIZES[input.dtype]).fit(grouping)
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
            arrays = run_as_maps(gradient), samples, lists, filters, self._job_sums, run_as_maps(result)
            for count, does_jobs in (listing.jobs, 1), (planes * listing.tiles, 0):
                self._blocks.launch(self._recipe, spread_samples, count * slices, grouping, *arrays, does_jobs)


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
) -> None:
    """One program has a slice, and either a job or a tile. A tile's program runs later, and adds its jobs' sums."""
    slices: tl.constexpr = grouping.offset_channels // grouping.run * blocks.run_slices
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
        entries, count = entries_of(samples, lists, plane_tap) + tl.load(extent), tl.load(extent + 1)
        share = tl.cdiv(count, parts)
        stop = tl.minimum((part + 1) * share, count)
        for first in range(part * share, stop, _QUEUE):
            number = first + tl.arange(0, _QUEUE)
            entry = tl.load(entries + number, number < stop, -1)
            row, column = _unpack(lists, entry)
            y, x, factor = locate(grouping, samples, image, offset_group, tap, row, column, entry >= 0)
            queue = entry, y - top, x - left, factor
            queued = tl.minimum(stop - first, _QUEUE)
            if blocks.mode & 64:
                for done in range(0, queued, blocks.positions):
                    some = _take(blocks, queue, done)
                    own_gradient = zeros_for(gradient.data, blocks.positions, blocks.lanes)
                    for output_block in range(blocks.output_blocks):
                        output = output_block * blocks.outputs + tl.arange(0, blocks.outputs)
                        has_output = output < grouping.group_outputs
                        outputs = (group * grouping.group_outputs + output)[None, :], has_output[None, :]
                        weights = tl.load(filter_element(filters, output[:, None], channel, tap), has_output[:, None] & has_channel, 0)
                        own_gradient = multiply_add(_upstream(gradient, lists, image, outputs, some), weights, own_gradient, blocks.mode)
                    dtype: tl.constexpr = gradient.data.dtype.element_ty
                    total = multiply_add(_cell_weights(some).to(dtype), own_gradient.to(dtype), total, blocks.mode)
            else:
                if blocks.mode & 2:
                    kept = _cell_weights(queue).to(gradient.data.dtype.element_ty)
                for output_block in tl.range(blocks.output_blocks, num_stages=blocks.stages if blocks.positions == _QUEUE else 1):
                    output = output_block * blocks.outputs + tl.arange(0, blocks.outputs)
                    has_output = output < grouping.group_outputs
                    places = filter_element(filters, output[:, None], channel, tap)
                    if blocks.mode & 1:
                        weights = tl.load(places, has_output[:, None] & has_channel, 0)
                    outputs = (group * grouping.group_outputs + output)[None, :], has_output[None, :]
                    spread = zeros_for(gradient.data, _CELLS, blocks.outputs)
                    first_mode: tl.constexpr = 32 if blocks.mode & 128 else blocks.mode
                    if blocks.positions == _QUEUE:
                        upstream = _upstream(gradient, lists, image, outputs, queue)
                        spread = multiply_add(kept if blocks.mode & 2 else _cell_weights(queue).to(upstream.dtype), upstream, spread, first_mode)
                    else:
                        for done in tl.range(0, queued, blocks.positions, num_stages=blocks.stages):
                            some = _take(blocks, queue, done)
                            upstream = _upstream(gradient, lists, image, outputs, some)
                            spread = multiply_add(_cell_weights(some).to(upstream.dtype), upstream, spread, first_mode)
                    if not blocks.mode & 1:
                        weights = tl.load(places, has_output[:, None] & has_channel, 0)
                    total = multiply_add(spread.to(weights.dtype), weights, total, blocks.mode)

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
def _take(blocks: Blocks, queue: tl.tensor, first: tl.tensor) -> tl.tensor:
    if blocks.positions < _QUEUE:
        # A pipelined loop runs this for steps beyond its last, and Triton does not guard a gather there.
        taken = (first + tl.arange(0, blocks.positions)) % _QUEUE
        entry, y, x, factor = queue
        some = tl.gather(entry, taken, 0), tl.gather(y, taken, 0), tl.gather(x, taken, 0), tl.gather(factor, taken, 0)
    else:
        some = queue
    return some


@jit
def _upstream(gradient: Maps, lists: Lists, image: tl.tensor, outputs: tl.tensor, queue: tl.tensor) -> tl.tensor:
    entry = queue[0][:, None]
    row, column = _unpack(lists, entry)
    return tl.load(element(gradient, image, outputs[0], row, column), (entry >= 0) & outputs[1], 0)


@jit
def _cell_weights(queue: tl.tensor) -> tl.tensor:
    _, y, x, factor = queue
    cell = tl.arange(0, _CELLS)[:, None]
    return _tent(y[None, :] - cell // TILE) * (_tent(x[None, :] - cell % TILE) * factor[None, :])


@jit
def _unpack(lists: Lists, entry: tl.tensor) -> tl.tensor:
    row = entry >> lists.column_bits
    return row, entry - (row << lists.column_bits)


@jit
def _tent(distance: tl.tensor) -> tl.tensor:
    return clip(1 - tl.abs(distance), 0.0, 1.0)


@jit
def _job_of(lists: Lists, plane_tile: tl.tensor, part: tl.tensor) -> tl.tensor:
    job = tl.arange(0, lists.most_jobs)
    posted = job < tl.load(lists.job_count)
    tiles, parts = tl.load(lists.jobs + 2 * job, posted, -1), tl.load(lists.jobs + 2 * job + 1, posted, -1)
    return tl.max(tl.where((tiles == plane_tile) & (parts == part), job, 0))
