"""`grad_weight = samples.T @ grad_output`, with the samples interpolated again, and `grad_bias`.

Both are small arrays summed over all positions, so the blocks of positions are dealt out in turn to several programs
(split-K). Each split keeps its partial sums from one chunk of images to the next. A last kernel adds them in order.
"""

from dataclasses import replace

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, element
from regionops.ops.deform_conv.cuda.blocks import (
    NUM_SMS,
    ConvBlocks,
    Grouping,
    block_channels,
    block_positions,
    channel_and_tap,
    folded_lanes,
    zero_accumulator,
)
from regionops.ops.deform_conv.cuda.chunks import chunk_as_maps
from regionops.ops.deform_conv.cuda.packed_weight import (
    PackedWeight,
    as_packed,
    packed_element,
    packed_size,
    unpacked_element,
)
from regionops.ops.deform_conv.cuda.samples import Sampling, fetch, gather, interpolate, locate
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import multiply_parts, split, transposed, wait_for_dot
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ITEM_SIZES, arithmetic_type, ceil_divide, next_power_of_two

_BIAS_BLOCKS = ConvBlocks(positions=128, lanes=1, out_channels=64, num_warps=4)
_REDUCE_BLOCK = 2048  # splits times elements, in one step of the last kernel


class _SplitSum:
    """A gradient's partial sums, each laid out as a packed weight."""

    def __init__(self, recipe: Recipe, grouping: Grouping, dtype: str, num_splits: int) -> None:
        self._recipe, self._grouping, self._num_splits = recipe, grouping, num_splits
        partials = recipe.allocate((num_splits, packed_size(grouping)), arithmetic_type(dtype))
        self._partials = as_packed(partials, grouping, out_last=True)
        self._has_sums = 0  # not a bool constant, so that all chunks share one compilation

    def reduce(self, grad: Buffer) -> None:
        if len(grad.shape) == 1:
            grad = replace(grad, shape=(*grad.shape, 1, 1, 1), strides=(*grad.strides, 0, 0, 0))
        num_splits = self._num_splits if self._has_sums else 0  # an empty batch gives zeros
        # The larger a gradient, the fewer splits it has.
        size = packed_size(self._grouping)
        block = min(max(next_power_of_two(size // 1024), 8), _REDUCE_BLOCK // 4)
        block_splits = _REDUCE_BLOCK // block
        self._recipe.launch(deform_conv_reduce_grad_weight_kernel, ceil_divide(size, block))(
            as_constants(self._grouping), self._partials, num_splits, as_maps(grad), BLOCK=block, SPLITS=block_splits
        )


class WeightGradient(_SplitSum):
    def __init__(self, recipe: Recipe, grouping: Grouping, grad_output: Buffer, chunk_size: int) -> None:
        blocks, programs_per_sm = _choose_blocks(recipe, grouping, ITEM_SIZES[grad_output.dtype])
        self._blocks = blocks = blocks.fit(grouping)
        channel_blocks = blocks.channel_blocks(grouping, grouping.in_channels)
        self._programs_per_split = channel_blocks * blocks.tap_blocks * blocks.out_blocks
        self._per_image = blocks.per_image(grad_output)
        num_splits = max(min(programs_per_sm * NUM_SMS // self._programs_per_split, chunk_size * self._per_image), 1)
        super().__init__(recipe, grouping, grad_output.dtype, num_splits)

    def add(self, grad_output: Buffer, input: Buffer, sampling: Sampling) -> None:
        programs = self._num_splits * self._programs_per_split
        grad_maps, input_maps = chunk_as_maps(grad_output), chunk_as_maps(input)
        self._blocks.launch(self._recipe, deform_conv_grad_weight_kernel, programs, self._grouping)(
            grad_maps, input_maps, sampling, self._per_image, self._partials, self._num_splits, self._has_sums
        )
        self._has_sums = 1


class BiasGradient(_SplitSum):
    """A bias is the weight of a 1×1 convolution of one channel of ones."""

    def __init__(self, recipe: Recipe, grad_output: Buffer, chunk_size: int) -> None:
        ones = Grouping._make([1] * len(Grouping._fields))
        grouping = ones._replace(out_channels=grad_output.shape[1], out_per_group=grad_output.shape[1])
        self._blocks = blocks = _BIAS_BLOCKS.fit(grouping)
        self._per_image = blocks.per_image(grad_output)
        num_splits = min(ceil_divide(4 * NUM_SMS, blocks.out_blocks), chunk_size * self._per_image)
        super().__init__(recipe, grouping, grad_output.dtype, num_splits)

    def add(self, grad_output: Buffer) -> None:
        programs = self._num_splits * self._blocks.out_blocks
        self._blocks.launch(self._recipe, deform_conv_grad_bias_kernel, programs, self._grouping)(
            chunk_as_maps(grad_output), self._per_image, self._partials, self._num_splits, self._has_sums
        )
        self._has_sums = 1


def _choose_blocks(recipe: Recipe, grouping: Grouping, item_size: int) -> tuple[ConvBlocks, int]:
    """The blocks, and how many programs each multiprocessor should get."""
    wide = grouping.span > 64 and grouping.out_per_group > 64
    if item_size == 8 or not recipe.has_tensor_cores:
        return ConvBlocks(16, 32, 64, 4), 4
    if item_size == 4:
        if wide and not recipe.has_tensor_memory:  # Blackwell's, of whose 512 columns Triton 3.6 would need 768
            return ConvBlocks(64, 128, 128, 8, folds=4), 3
        return ConvBlocks(32, 64, 64, 4, max_registers=168, folds=2), 3
    if grouping.out_per_group > 128:
        return ConvBlocks(64, 64, 256, 4, num_stages=3, folds=2, prefetch_corners=True), 2
    if wide:
        return ConvBlocks(32, 128, 128, 4, num_stages=3, folds=4, prefetch_corners=True), 2
    return ConvBlocks(64, 64, 128, 4, max_registers=128, num_stages=2, folds=2), 4


@jit
def deform_conv_grad_weight_kernel(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_output: Maps,  # (N, O, H', W')
    input: Maps,  # (N, C, H, W)
    sampling: Sampling,
    per_image: tl.tensor,  # blocks of positions
    partials: PackedWeight,  # (num_splits, taps, C, out_per_group)
    num_splits: tl.tensor,
    has_sums: tl.tensor,  # whether an earlier chunk has written `partials`
) -> None:
    """One program sums one split's positions, for one block each of input channels, taps and output channels."""
    pdl_wait()
    channel_blocks: tl.constexpr = grouping.in_channels // grouping.span * blocks.blocks_per_span
    program = tl.program_id(0)
    out_channel = (program % blocks.out_blocks * blocks.out_channels + tl.arange(0, blocks.out_channels))[None, :]
    program //= blocks.out_blocks
    first_tap = program % blocks.tap_blocks * blocks.taps
    channel_block = program // blocks.tap_blocks % channel_blocks
    split_index = program // blocks.tap_blocks // channel_blocks
    lane = folded_lanes(blocks)
    tap = first_tap + tl.arange(0, blocks.taps)[None, :, None]
    group, offset_group, channel, has_channel = block_channels(blocks, grouping, channel_block, lane)
    has_out = out_channel < grouping.out_per_group

    # Locations are loaded one step ahead. With `prefetch_corners`, corners are one step ahead and locations two.
    acc = zero_accumulator(input.data, blocks.taps * blocks.lanes, blocks.out_channels)
    next_location = _locate_block(blocks, grouping, sampling, offset_group, tap, split_index, per_image)
    if blocks.prefetch_corners:
        fetched = fetch(input, split_index // per_image, channel, has_channel, next_location)
        second_block = split_index + num_splits
        next_location = _locate_block(blocks, grouping, sampling, offset_group, tap, second_block, per_image)
    for block in tl.range(split_index, grad_output.images * per_image, num_splits, num_stages=blocks.num_stages):
        image, location = block // per_image, next_location
        row, column, exists = block_positions(blocks, block % per_image, grad_output.height, grad_output.width)
        later_block = block + (1 + blocks.prefetch_corners) * num_splits
        next_location = _locate_block(blocks, grouping, sampling, offset_group, tap, later_block, per_image)
        grad_channel = group * grouping.out_per_group + out_channel
        grad_ptr = element(grad_output, image, grad_channel, row[:, None], column[:, None])
        grad = tl.load(grad_ptr, exists[:, None] & has_out, 0)
        if blocks.prefetch_corners:
            samples = interpolate(blocks, fetched)
            fetched = fetch(input, (block + num_splits) // per_image, channel, has_channel, location)
        else:
            samples = gather(blocks, input, image, channel, has_channel, location)
        acc = wait_for_dot(
            multiply_parts(transposed(split(samples, BF16_PARTS=True)), split(grad, BF16_PARTS=True), acc)
        )

    flat = tl.arange(0, blocks.taps * blocks.lanes)[:, None]
    acc_channel, acc_tap, has_row = channel_and_tap(blocks, grouping, channel_block, first_tap, flat)
    partials_ptr = packed_element(partials, out_channel, acc_channel, acc_tap)
    _add_to_partials(partials_ptr + split_index.to(tl.int64) * partials.size, acc, has_row & has_out, has_sums)


@jit
def _locate_block(
    blocks: ConvBlocks,
    grouping: Grouping,
    sampling: Sampling,
    offset_group: tl.tensor,
    tap: tl.tensor,
    block: tl.tensor,  # numbered through all images; it may be past the last
    per_image: tl.tensor,
) -> tl.tuple:
    image = block // per_image
    row, column, exists = block_positions(blocks, block % per_image, sampling.offset.height, sampling.offset.width)
    exists = exists[:, None, None] & (tap < grouping.taps) & (image < sampling.offset.images)
    return locate(grouping, sampling, image, offset_group, tap, row[:, None, None], column[:, None, None], exists)


@jit
def deform_conv_grad_bias_kernel(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_output: Maps,  # (N, O, H', W')
    per_image: tl.tensor,  # blocks of positions
    partials: PackedWeight,  # (num_splits, O)
    num_splits: tl.tensor,
    has_sums: tl.tensor,
) -> None:
    """One program sums one split's positions, for a block of output channels."""
    pdl_wait()
    split_index = tl.program_id(0) // blocks.out_blocks
    out_channel = tl.program_id(0) % blocks.out_blocks * blocks.out_channels + tl.arange(0, blocks.out_channels)
    acc = zero_accumulator(grad_output.data, blocks.positions, blocks.out_channels)
    for block in range(split_index, grad_output.images * per_image, num_splits):
        row, column, exists = block_positions(blocks, block % per_image, grad_output.height, grad_output.width)
        grad_ptr = element(grad_output, block // per_image, out_channel[None, :], row[:, None], column[:, None])
        acc += tl.load(grad_ptr, exists[:, None] & (out_channel < grouping.out_channels)[None, :], 0).to(acc.dtype)
    partials_ptr = partials.data + split_index * partials.size + out_channel
    _add_to_partials(partials_ptr, tl.sum(acc, 0), out_channel < grouping.out_channels, has_sums)


@jit
def _add_to_partials(partials_ptr: tl.tensor, acc: tl.tensor, exists: tl.tensor, has_sums: tl.tensor) -> None:
    tl.store(partials_ptr, acc + tl.load(partials_ptr, exists & (has_sums != 0), 0), exists)


@jit
def deform_conv_reduce_grad_weight_kernel(
    grouping: Grouping,
    partials: PackedWeight,  # (num_splits, taps, C, out_per_group)
    num_splits: tl.tensor,
    grad_weight: Maps,  # (O, C / g, kh, kw), or the bias's gradient as (O, 1, 1, 1)
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program adds up `BLOCK` packed elements, `SPLITS` splits at a time, and unpacks them."""
    pdl_wait()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    acc = zero_accumulator(partials.data, SPLITS, BLOCK)
    for first_split in range(0, num_splits, SPLITS):
        split_index = first_split + tl.arange(0, SPLITS)[:, None]
        partials_ptr = partials.data + split_index.to(tl.int64) * partials.size + index[None, :]
        acc += tl.load(partials_ptr, (split_index < num_splits) & (index < partials.size)[None, :], 0)
    grad_weight_ptr, exists = unpacked_element(grouping, grad_weight, partials, index)
    tl.store(grad_weight_ptr, tl.sum(acc, 0), exists)
