"""`grad_weight = samples.T @ grad_output`, with the samples interpolated again, and `grad_bias`.

Both are small arrays summed over all positions, so the blocks of positions are dealt out in turn to several programs
(split-K). Each split keeps its partial sums from one chunk of images to the next. A last kernel adds them in order.
"""

from dataclasses import replace

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, element
from regionops.ops.deform_conv.cuda.blocks import (
    NARROW,
    NUM_SMS,
    ConvBlocks,
    Grouping,
    block_channels,
    block_positions,
    span_lanes,
    step_rows,
    step_taps,
    zero_accumulator,
)
from regionops.ops.deform_conv.cuda.chunks import chunk_as_maps
from regionops.ops.deform_conv.cuda.packed_input import SpanMaps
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
        self._programs_per_split = grouping.in_channels // grouping.in_per_group * blocks.steps * blocks.out_blocks
        self._per_image = blocks.per_image(grad_output)
        num_splits = max(min(programs_per_sm * NUM_SMS // self._programs_per_split, chunk_size * self._per_image), 1)
        super().__init__(recipe, grouping, grad_output.dtype, num_splits)

    def add(self, grad_output: Buffer, input: SpanMaps, sampling: Sampling) -> None:
        programs = self._num_splits * self._programs_per_split
        self._blocks.launch(self._recipe, deform_conv_grad_weight_kernel, programs, self._grouping)(
            chunk_as_maps(grad_output),
            input,
            sampling,
            self._per_image,
            self._partials,
            self._num_splits,
            self._has_sums,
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
        return ConvBlocks(32, 64, 64, 4, max_registers=168, folds=2, min_side=64), 3
    if grouping.out_per_group > 128:
        return ConvBlocks(64, 64, 256, 4, num_stages=3, folds=2, prefetch_corners=True), 2
    if grouping.span <= NARROW and grouping.out_per_group <= 64:
        return ConvBlocks(64, 64, 64, 4, min_side=128), 4
    if wide:
        return ConvBlocks(32, 128, 128, 4, num_stages=3, folds=4, prefetch_corners=True), 2
    return ConvBlocks(64, 64, 128, 4, max_registers=128, num_stages=2, folds=2, min_side=64), 4


@jit
def deform_conv_grad_weight_kernel(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_output: Maps,  # (N, O, H', W')
    input: SpanMaps,
    sampling: Sampling,
    per_image: tl.tensor,  # blocks of positions
    partials: PackedWeight,  # (num_splits, taps, C, out_per_group)
    num_splits: tl.tensor,
    has_sums: tl.tensor,  # whether an earlier chunk has written `partials`
) -> None:
    """One program sums one split's positions, for one step of one weight group and a block of output channels."""
    pdl_wait()
    groups: tl.constexpr = grouping.in_channels // grouping.in_per_group
    program = tl.program_id(0)
    out_channel = (program % blocks.out_blocks * blocks.out_channels + tl.arange(0, blocks.out_channels))[None, :]
    program //= blocks.out_blocks
    step, group, split_index = (
        program % blocks.steps,
        program // blocks.steps % groups,
        program // blocks.steps // groups,
    )
    channel_block, tap, has_tap = step_taps(blocks, grouping, group, step, tl.arange(0, blocks.taps)[None, :, None])
    _, offset_group, _, _ = block_channels(blocks, grouping, channel_block, 0)
    taps, lanes = (offset_group, tap, has_tap), span_lanes(blocks, grouping, channel_block)
    has_out = out_channel < grouping.out_per_group

    # Locations are loaded one step ahead. With `prefetch_corners`, corners are one step ahead and locations two.
    acc = zero_accumulator(grad_output.data, blocks.taps * blocks.lanes, blocks.out_channels)
    next_location = _locate_block(blocks, grouping, sampling, taps, split_index, per_image)
    if blocks.prefetch_corners:
        fetched = fetch(input, split_index // per_image, lanes, next_location)
        second_block = split_index + num_splits
        next_location = _locate_block(blocks, grouping, sampling, taps, second_block, per_image)
    for block in tl.range(split_index, grad_output.images * per_image, num_splits, num_stages=blocks.num_stages):
        image, location = block // per_image, next_location
        row, column, exists = block_positions(blocks, block % per_image, grad_output.height, grad_output.width)
        later_block = block + (1 + blocks.prefetch_corners) * num_splits
        next_location = _locate_block(blocks, grouping, sampling, taps, later_block, per_image)
        grad_channel = group * grouping.out_per_group + out_channel
        grad_ptr = element(grad_output, image, grad_channel, row[:, None], column[:, None])
        grad = tl.load(grad_ptr, exists[:, None] & has_out, 0)
        if blocks.prefetch_corners:
            samples = interpolate(blocks, fetched)
            fetched = fetch(input, (block + num_splits) // per_image, lanes, location)
        else:
            samples = gather(blocks, input, image, lanes, location)
        acc = wait_for_dot(
            multiply_parts(transposed(split(samples, BF16_PARTS=True)), split(grad, BF16_PARTS=True), acc)
        )

    acc_channel, acc_tap, has_row = step_rows(blocks, grouping, group, step)
    partials_ptr = packed_element(partials, out_channel, acc_channel, acc_tap)
    _add_to_partials(partials_ptr + split_index.to(tl.int64) * partials.size, acc, has_row & has_out, has_sums)


@jit
def _locate_block(
    blocks: ConvBlocks,
    grouping: Grouping,
    sampling: Sampling,
    taps: tl.tuple,  # the offset group and the tap of each, and whether it exists
    block: tl.tensor,  # numbered through all images; it may be past the last
    per_image: tl.tensor,
) -> tl.tuple:
    offset_group, tap, has_tap = taps
    image = block // per_image
    row, column, exists = block_positions(blocks, block % per_image, sampling.offset.height, sampling.offset.width)
    exists = exists[:, None, None] & has_tap & (image < sampling.offset.images)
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
