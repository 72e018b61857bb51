"""`grad_input`, without atomic additions: one program owns an 8×8 tile of it, for one block of channels.

`tile_lists.py` lists, for each tile and tap, the positions whose samples touch the tile. Adding those samples to the
tile is then a product on tensor cores, with the `(pixels, samples)` matrix `B` of bilinear weights times masks:

    tile += (B @ grad_output[listed positions]) @ weight[tap]

That needs no `grad_samples`. But in wide float32 layers the second product costs more than memory does, and in narrow
spans (see `blocks.py`) `grad_samples` is far less to read than `grad_output`. There `backward_offset.py` stores it:

    tile += B @ grad_samples[tap, listed positions]

Two kinds of split-K keep the GPU busy, and both add their partial sums in a fixed order. A small map has too few tiles,
so its taps are split across programs. A *hot* tile has very many samples, so its lists are cut into *segments*: a first
launch sums all but the first segment of each, and the tile's own program adds those sums to its own.
"""

import math

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda import chunks
from regionops.ops.deform_conv.cuda.blocks import (
    NARROW,
    NUM_SMS,
    ConvBlocks,
    Grouping,
    block_channels,
    zero_accumulator,
)
from regionops.ops.deform_conv.cuda.chunks import chunk_as_maps
from regionops.ops.deform_conv.cuda.narrow_tiles import sum_narrow_tile
from regionops.ops.deform_conv.cuda.packed_weight import PackedWeight, load_weight
from regionops.ops.deform_conv.cuda.samples import Sampling, linear_weight, locate
from regionops.ops.deform_conv.cuda.tile_lists import (
    TILE,
    TileListBuilder,
    TileLists,
    TileTask,
    entries_of,
    image_and_group,
    segment_range,
    unpack_entry,
)
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import multiply_add, multiply_parts, split
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ITEM_SIZES, arithmetic_type, ceil_divide

_TILE_PIXELS = tl.constexpr(TILE.value**2)
# Locate this many listed samples at once. Each thread then has one, and no work is repeated.
_LOCATED = tl.constexpr(128)
_NARROW = tl.constexpr(NARROW)
# Split the taps until there are this many warps. That takes a 7×7 layer from 290 µs to 210.
_MIN_WARPS = 8 * NUM_SMS


class InputGradient:
    """The scratch memory and launches for `grad_input`. With `stores`, another kernel must fill `grad_samples` first.

    A *plane* is one offset group of one image. A launch takes `num_groups` of them in each image of a chunk.
    """

    def __init__(
        self,
        recipe: Recipe,
        grouping: Grouping,
        grad_input: Buffer,
        offset: Buffer,
        chunk_size: int,
        num_groups: int,
        stores: bool,
    ) -> None:
        self._recipe, self._grouping = recipe, grouping
        blocks = _choose_blocks(recipe, grouping, ITEM_SIZES[grad_input.dtype], stores)
        self._blocks = blocks = blocks.fit(grouping)
        planes = chunk_size * num_groups
        shape = planes * grouping.taps, grouping.offset_channels, *offset.shape[2:]
        self.grad_samples = recipe.allocate(shape, grad_input.dtype, channels_last=True) if stores else None
        self._builder = TileListBuilder(recipe, grouping, grad_input, offset, planes)
        shape = max(self._builder.max_segments, 1), _TILE_PIXELS.value, grouping.offset_channels
        self._segment_sums = recipe.allocate(shape, arithmetic_type(grad_input.dtype))

        programs = chunk_size * self._builder.tiles * blocks.channel_blocks(grouping, grouping.in_channels)
        taps_per_split = ceil_divide(grouping.taps, ceil_divide(_MIN_WARPS, max(programs * blocks.num_warps, 1)))
        num_splits = ceil_divide(grouping.taps, taps_per_split)
        is_split = grouping.taps > 1 and recipe.either("split_k", num_splits > 1)
        self._num_splits = num_splits if is_split else 1
        self._partials = allocate_partials(recipe, grad_input.part(0, chunk_size), num_splits) if is_split else None

    @staticmethod
    def bytes_per_plane(grouping: Grouping, input: Buffer, offset: Buffer, stores: bool) -> int:
        stored_bytes = _grad_samples_bytes(grouping, input.dtype, offset) if stores else 0
        return TileListBuilder.bytes_per_plane(grouping, input, offset) + stored_bytes

    def launch(
        self, groups: range, grad_output: Buffer, sampling: Sampling, weight: PackedWeight, grad_input: Buffer
    ) -> None:
        """Compute these offset groups' channels. `grad_input` is complete after the last group."""
        grouping, builder, images = self._grouping, self._builder, grad_input.shape[0]
        planes = images * len(groups)
        lists = builder.build(sampling, planes)
        target = self._partials.part(0, self._num_splits * images) if self._partials else grad_input
        grad, maps = chunk_as_maps(self.grad_samples or grad_output), chunk_as_maps(target)
        is_stored = self.grad_samples is not None

        def run(count: int, num_splits: int, for_segments: int) -> None:
            programs = count * num_splits * self._blocks.channel_blocks(grouping, grouping.offset_channels)
            self._blocks.launch(self._recipe, deform_conv_grad_input_kernel, programs, grouping)(
                grad, sampling, lists, weight, self._segment_sums, maps, num_splits, for_segments, STORED=is_stored
            )

        run(builder.max_segments, num_splits=1, for_segments=1)
        run(planes * builder.tiles, self._num_splits, for_segments=0)
        if self._partials and groups.stop == grouping.offset_groups:
            reduce_partials(self._recipe, target, grad_input)


def stores_grad_samples(recipe: Recipe, grouping: Grouping, grad_output: Buffer, is_computed_anyway: bool) -> bool:
    """Store it in narrow spans, and in wide float32 layers if it is computed anyway and one plane's fits.

    H200, 256 channels: `grad_input` takes 280 µs rather than 1270, and storing takes 100. In float16 it is a draw.
    With a span of one, both passes take 210 µs rather than 430.
    """
    if grouping.span <= NARROW:
        return True
    pays = is_computed_anyway and grad_output.dtype == "float32" and grouping.out_per_group > 128
    fits = _grad_samples_bytes(grouping, grad_output.dtype, grad_output) <= chunks.SCRATCH_BYTES
    return pays and recipe.either("store_grad_samples", fits)


def _grad_samples_bytes(grouping: Grouping, dtype: str, output: Buffer) -> int:
    """For one plane."""
    return grouping.taps * grouping.offset_channels * math.prod(output.shape[2:]) * ITEM_SIZES[dtype]


def _choose_blocks(recipe: Recipe, grouping: Grouping, item_size: int, stores: bool) -> ConvBlocks:
    """Here `positions` is the number of listed samples in one product."""
    if stores and grouping.span <= NARROW:
        if item_size == 2 and grouping.span <= 8:
            return ConvBlocks(64, 16, 16, 1, 128)  # Triton stores whole vectors only if a thread has two samples
        return ConvBlocks(16 if item_size == 4 and 4 < grouping.span <= 8 else 32, 16, 16, 1)
    if stores:  # With 128 lanes, Triton 3.6 would need 544 of the 512 columns of Blackwell's tensor memory.
        return ConvBlocks(32, 64 if recipe.has_tensor_memory else 128, 64, 4)
    if item_size == 8 or not recipe.has_tensor_cores:
        return ConvBlocks(16, 64, 64, 4)
    if item_size == 4:
        return ConvBlocks(32, 128, 64, 4, max_registers=168 if grouping.span <= 64 else 0)
    if grouping.span <= 64:
        return ConvBlocks(128, 64, 64, 4, max_registers=128)
    return ConvBlocks(128, 128, 128, 4) if grouping.span <= 128 else ConvBlocks(128, 256, 64, 4, prefetch=True)


@jit
def deform_conv_grad_input_kernel(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad: Maps,  # grad_output, (N, O, H', W'); or with STORED grad_samples, (planes * taps, C / D, H', W')
    sampling: Sampling,
    lists: TileLists,
    weight: PackedWeight,
    segment_sums_ptr: tl.tensor,  # (max_segments, pixels of a tile, C / D), by slot
    grad_input: Maps,  # (num_splits * N, C, H, W)
    num_splits: tl.tensor,  # of the taps
    for_segments: tl.tensor,  # not a constant, so that both launches share one compilation
    STORED: tl.constexpr,
) -> None:
    """One program owns one tile of one plane, one channel block, and one segment of each of its taps' lists.

    With `for_segments`, it takes a later segment of a hot tile, for all taps, and writes `segment_sums_ptr`. Otherwise
    it takes the first segment, which is usually the whole list, for one split of the taps, and writes `grad_input`.
    """
    pdl_wait()
    channel_blocks: tl.constexpr = grouping.offset_channels // grouping.span * blocks.blocks_per_span
    block_in_plane = tl.program_id(0) % channel_blocks
    split_index = tl.program_id(0) // channel_blocks % num_splits
    owned = tl.program_id(0) // channel_blocks // num_splits  # a segment's slot, or else a plane's tile
    plane_tile, segment = owned, 0
    if for_segments:
        if owned >= tl.load(lists.segment_count_ptr):  # the host does not know the count, and launches the most
            return
        plane_tile = tl.load(lists.segments_ptr + 2 * owned)
        segment = tl.load(lists.segments_ptr + 2 * owned + 1)
    num_segments = tl.load(lists.totals_ptr + plane_tile) // lists.segment_size + 1
    tiles = lists.tile_rows * lists.tile_columns
    plane, tile = plane_tile // tiles, plane_tile % tiles
    image, offset_group = image_and_group(grouping, sampling, plane)
    top, left = tile // lists.tile_columns * TILE, tile % lists.tile_columns * TILE
    lane = tl.arange(0, blocks.lanes)[None, :]
    channel_block = offset_group * channel_blocks + block_in_plane
    group, _, channel, has_channel = block_channels(blocks, grouping, channel_block, lane)
    plane_channel = channel - offset_group * grouping.offset_channels

    tile_task = TileTask(plane, image, offset_group, tile, top, left, split_index, num_splits, segment, num_segments)
    if blocks.lanes <= _NARROW:  # which implies STORED
        acc = sum_narrow_tile(blocks, grouping, grad, sampling, lists, tile_task, plane_channel, has_channel)
    else:
        acc = zero_accumulator(grad.data, _TILE_PIXELS, blocks.lanes)
        for tap in range(split_index, grouping.taps, num_splits):
            plane_tap = plane * grouping.taps + tap
            start, stop = segment_range(grouping, lists, tile_task, tap)
            for first in range(start, stop, _LOCATED):
                index = first + tl.arange(0, _LOCATED)
                # Past the end, a sample with no weights.
                entry = tl.load(entries_of(sampling, lists, plane_tap) + index, index < stop, -1)
                row, column = unpack_entry(lists, entry)
                y, x, mask = locate(grouping, sampling, image, offset_group, tap, row, column, entry >= 0)
                located = entry, y - top, x - left, mask  # the helpers below take coordinates within the tile
                count = tl.minimum(stop - first, _LOCATED)
                if STORED:
                    source = plane_tap, plane_channel, has_channel
                    acc = _add_from_grad_samples(blocks, grad, lists, source, located, count, acc)
                else:
                    task = image, group, channel, has_channel, tap
                    acc = _add_from_grad_output(blocks, grouping, grad, lists, weight, task, located, count, acc)

    pixel = tl.arange(0, _TILE_PIXELS)[:, None]
    sums_ptr = segment_sums_ptr + (pixel * grouping.offset_channels + plane_channel)
    slot_stride: tl.constexpr = _TILE_PIXELS * grouping.offset_channels
    if for_segments:
        tl.store(sums_ptr + owned.to(tl.int64) * slot_stride, acc, has_channel)
    else:
        for later_segment in range(1, tl.where(split_index == 0, num_segments, 1)):  # one split adds them all
            later_slot = _find_slot(lists, plane_tile, later_segment)
            acc += tl.load(sums_ptr + later_slot.to(tl.int64) * slot_stride, has_channel, 0)
        pixel_row, pixel_column = top + pixel // TILE, left + pixel % TILE
        exists = (pixel_row < grad_input.height) & (pixel_column < grad_input.width) & has_channel
        split_image = split_index * sampling.offset.images + image
        tl.store(element(grad_input, split_image, channel, pixel_row, pixel_column), acc, exists)


@jit
def _add_from_grad_output(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_output: Maps,
    lists: TileLists,
    weight: PackedWeight,
    task: tl.tuple,
    located: tl.tuple,
    count: tl.tensor,
    acc: tl.tensor,
) -> tl.tensor:
    """`acc + (B @ grad_output) @ weight`, as `(pixels, lanes)`, for the first `count` of the located samples."""
    for first_out in range(0, grouping.out_per_group, blocks.out_channels):
        out = first_out + tl.arange(0, blocks.out_channels)
        if blocks.prefetch:
            weights = _load_tap_weight(grouping, weight, task, out)
        pixel_grad = zero_accumulator(grad_output.data, _TILE_PIXELS, blocks.out_channels)
        for first in range(0, count if blocks.positions < _LOCATED else 1, blocks.positions):
            samples = _take_block(blocks, located, first)
            grad = _load_grad_output(grouping, grad_output, lists, task, out, samples)
            pixel_grad = multiply_add(_bilinear_matrix(samples).to(grad.dtype), grad, pixel_grad, BF16_PARTS=True)
        if not blocks.prefetch:
            weights = _load_tap_weight(grouping, weight, task, out)
        acc = multiply_parts(split(pixel_grad.to(grad_output.data.dtype.element_ty)), weights, acc)
    return acc


@jit
def _add_from_grad_samples(
    blocks: ConvBlocks,
    grad_samples: Maps,
    lists: TileLists,
    source: tl.tuple,
    located: tl.tuple,
    count: tl.tensor,
    acc: tl.tensor,
) -> tl.tensor:
    """`acc + B @ grad_samples`, as `(pixels, lanes)`, for the first `count` of the located samples."""
    for first in range(0, count, blocks.positions):
        samples = _take_block(blocks, located, first)
        grad = _load_grad_samples(grad_samples, lists, source, samples)
        acc = multiply_add(_bilinear_matrix(samples).to(grad.dtype), grad, acc, BF16_PARTS=True)
    return acc


@jit
def _take_block(blocks: ConvBlocks, located: tl.tuple, first: tl.tensor) -> tl.tuple:
    """`located[first : first + blocks.positions]`."""
    if blocks.positions < _LOCATED:
        index = first + tl.arange(0, blocks.positions)
        entry, y, x, mask = located
        block = tl.gather(entry, index, 0), tl.gather(y, index, 0), tl.gather(x, index, 0), tl.gather(mask, index, 0)
    else:
        block = located
    return block


@jit
def _load_grad_samples(grad_samples: Maps, lists: TileLists, source: tl.tuple, samples: tl.tuple) -> tl.tensor:
    """`(samples, lanes)`."""
    plane_tap, channel, has_channel = source
    entry = samples[0][:, None]
    row, column = unpack_entry(lists, entry)
    return tl.load(element(grad_samples, plane_tap, channel, row, column), (entry >= 0) & has_channel, 0)


@jit
def _load_grad_output(
    grouping: Grouping, grad_output: Maps, lists: TileLists, task: tl.tuple, out: tl.tensor, samples: tl.tuple
) -> tl.tensor:
    """`(samples, out_channels)`."""
    image, group, _, _, _ = task
    entry = samples[0][:, None]
    row, column = unpack_entry(lists, entry)
    grad_ptr = element(grad_output, image, (group * grouping.out_per_group + out)[None, :], row, column)
    return tl.load(grad_ptr, (entry >= 0) & (out < grouping.out_per_group)[None, :], 0)


@jit
def _load_tap_weight(grouping: Grouping, weight: PackedWeight, task: tl.tuple, out: tl.tensor) -> tl.tuple:
    """`(out_channels, lanes)`."""
    _, _, channel, has_channel, tap = task
    return load_weight(weight, out[:, None], channel, tap, (out < grouping.out_per_group)[:, None] & has_channel)


@jit
def _bilinear_matrix(samples: tl.tuple) -> tl.tensor:
    """`B`, as `(pixels, samples)`."""
    _, y, x, mask = samples
    pixel = tl.arange(0, _TILE_PIXELS)[:, None]
    return linear_weight(y[None, :] - pixel // TILE) * (linear_weight(x[None, :] - pixel % TILE) * mask[None, :])


@jit
def _find_slot(lists: TileLists, plane_tile: tl.tensor, segment: tl.tensor) -> tl.tensor:
    """Slots are taken in any order, so a segment's must be searched for."""
    slot = tl.arange(0, lists.segment_slots)
    is_used = slot < tl.load(lists.segment_count_ptr)
    slot_tile = tl.load(lists.segments_ptr + 2 * slot, is_used, -1)
    slot_segment = tl.load(lists.segments_ptr + 2 * slot + 1, is_used, -1)
    return tl.max(tl.where((slot_tile == plane_tile) & (slot_segment == segment), slot, 0))
