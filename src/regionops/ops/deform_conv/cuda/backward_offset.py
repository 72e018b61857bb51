"""`grad_offset` and `grad_mask`.

Both are sums over an offset group's channels, of `grad_samples` times the sample's four corners with different weights.
A program computes a block of `grad_samples = grad_output @ weight` on tensor cores and uses it while it is in
registers. Where `backward_input.py` asks for it, the program also stores it.
"""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda.blocks import (
    NARROW,
    NUM_SMS,
    ConvBlocks,
    Grouping,
    block_channels,
    block_positions,
    span_lanes,
    zero_accumulator,
)
from regionops.ops.deform_conv.cuda.chunks import chunk_as_maps, groups_as_maps
from regionops.ops.deform_conv.cuda.packed_input import SpanMaps
from regionops.ops.deform_conv.cuda.packed_weight import PackedWeight, load_weight
from regionops.ops.deform_conv.cuda.samples import Sampling, load_corners, locate, sample_element
from regionops.ops.deform_conv.shapes import BackwardOptions
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import multiply_parts, split
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT, Buffer, Constant, Recipe
from regionops.runtime.spec import ITEM_SIZES, ceil_divide


def launch_grad_offset(
    options: BackwardOptions,
    recipe: Recipe,
    grouping: Grouping,
    num_groups: int,
    grad_output: Buffer,
    input: SpanMaps,
    sampling: Sampling,
    weight: PackedWeight,
    grad_offset: Buffer | None,
    grad_mask: Buffer | None,
    grad_samples: Buffer | None,
) -> None:
    blocks = _choose_blocks(recipe, grouping, ITEM_SIZES[grad_output.dtype]).fit(grouping)
    blocks_per_image = blocks.per_image(grad_output)
    programs = grad_output.shape[0] * blocks_per_image * num_groups
    # No sum runs across taps, so on a small map they too are split across programs, with nothing to reduce.
    tap_blocks = ceil_divide(grouping.taps, blocks.taps)
    tap_blocks_per_split = ceil_divide(tap_blocks, ceil_divide(NUM_SMS, programs))
    programs *= ceil_divide(tap_blocks, tap_blocks_per_split)
    blocks.launch(recipe, deform_conv_grad_offset_kernel, programs, grouping)(
        chunk_as_maps(grad_output),
        input,
        sampling,
        weight,
        groups_as_maps(grad_offset or grad_output),  # `grad_output` is a placeholder here, and is never written
        groups_as_maps(grad_mask or grad_output),
        chunk_as_maps(grad_samples or grad_output),
        blocks_per_image,
        num_groups if grouping.offset_groups > 1 else Constant(1),
        tap_blocks_per_split * blocks.taps,
        STORE_OFFSET=grad_offset is not None,
        STORE_MASK=grad_mask is not None,
        STORE_SAMPLES=grad_samples is not None,
        SLOPE_AT_BORDER=options.slope_at_border,
        VECTOR=min(POINTER_ALIGNMENT // ITEM_SIZES[grad_output.dtype], blocks.lanes // blocks.folds),
    )


def _choose_blocks(recipe: Recipe, grouping: Grouping, item_size: int) -> ConvBlocks:
    if item_size == 8 or not recipe.has_tensor_cores:
        return ConvBlocks(64, 32, 32, 4)
    if item_size == 4 and grouping.span > 64:
        return ConvBlocks(64, 128, 32, 4, num_stages=2, folds=4)
    if item_size == 4:
        return ConvBlocks(64, 64, 64, 4, folds=2)
    if grouping.span <= NARROW and grouping.out_per_group <= 64:
        return ConvBlocks(128, 64, 64, 4)
    if grouping.out_per_group <= 128:
        return ConvBlocks(64, 64, 128, 4, max_registers=128)
    if grouping.span > 128:
        return ConvBlocks(64, 256, 64, 4, num_stages=2, folds=4)
    return ConvBlocks(128, 64, 256 if grouping.out_channels <= 256 else 64, 8, max_registers=128)


@jit
def deform_conv_grad_offset_kernel(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_output: Maps,  # (N, O, H', W')
    input: SpanMaps,
    sampling: Sampling,
    weight: PackedWeight,
    grad_offset: Maps,  # (N, num_groups * taps * 2, H', W')
    grad_mask: Maps,  # (N, num_groups * taps, H', W')
    grad_samples: Maps,  # (N * num_groups * taps, C / D, H', W')
    blocks_per_image: tl.tensor,
    num_groups: tl.tensor,  # the launch covers so many offset groups, from `sampling.first_group` on
    taps_per_split: tl.tensor,
    STORE_OFFSET: tl.constexpr,
    STORE_MASK: tl.constexpr,
    STORE_SAMPLES: tl.constexpr,
    SLOPE_AT_BORDER: tl.constexpr,
    VECTOR: tl.constexpr,  # the adjacent channels that one thread loads at once
) -> None:
    """One program owns a block of positions, one offset group and some taps, and loops over the group's channels."""
    pdl_wait()
    channel_blocks: tl.constexpr = grouping.offset_channels // grouping.span * blocks.blocks_per_span
    num_splits = tl.cdiv(grouping.taps, taps_per_split)
    start_tap = tl.program_id(0) % num_splits * taps_per_split
    program = tl.program_id(0) // num_splits
    offset_group = sampling.first_group + program % num_groups
    block = program // num_groups
    image = block // blocks_per_image
    plane = image * num_groups + program % num_groups  # one offset group of one image
    row, column, exists = block_positions(blocks, block % blocks_per_image, grad_output.height, grad_output.width)
    positions = image, row[:, None], column[:, None], exists[:, None]
    row, column, exists = row[:, None, None], column[:, None, None], exists[:, None, None]

    preloaded = None  # all of these positions' `grad_output`, if one block holds it
    if blocks.out_blocks == 1 and grouping.in_per_group == grouping.in_channels:
        preloaded = _load_grad_output(grouping, grad_output, positions, 0, tl.arange(0, blocks.out_channels))
    for first_tap in range(start_tap, tl.minimum(start_tap + taps_per_split, grouping.taps), blocks.taps):
        tap = first_tap + tl.arange(0, blocks.taps)[None, :, None]
        has_sample = exists & (tap < grouping.taps)
        y, x, mask = locate(grouping, sampling, image, offset_group, tap, row, column, has_sample)
        # Keep a sum for each thread's vector of lanes, so that threads exchange nothing until the last channel is in.
        zeros = tl.zeros((blocks.positions, blocks.taps, blocks.lanes // blocks.folds // VECTOR), y.dtype)
        acc_y, acc_x, acc_mask = zeros, zeros, zeros
        for index in range(channel_blocks):
            channel_block = offset_group * channel_blocks + index
            grad = _grad_samples(blocks, grouping, grad_output, weight, positions, channel_block, first_tap, preloaded)
            span, channel, has_channel = span_lanes(blocks, grouping, channel_block)
            if STORE_SAMPLES:
                plane_channel = index // blocks.blocks_per_span * grouping.span + channel
                grad_samples_ptr = element(grad_samples, plane * grouping.taps + tap, plane_channel, row, column)
                tl.store(grad_samples_ptr, grad, has_sample & has_channel)
            # Load the corners after `grad`. Triton keeps the later operand's layout, and would else convert all four.
            corners, frac_y, frac_x = load_corners(input, image, (span, channel, has_channel), y, x)
            top_left = _sum_thread_lanes(blocks, grad * corners[0], VECTOR)
            top_right = _sum_thread_lanes(blocks, grad * corners[1], VECTOR)
            bottom_left = _sum_thread_lanes(blocks, grad * corners[2], VECTOR)
            bottom_right = _sum_thread_lanes(blocks, grad * corners[3], VECTOR)
            top = top_left + frac_x * (top_right - top_left)
            bottom = bottom_left + frac_x * (bottom_right - bottom_left)
            acc_y += bottom - top
            acc_x += (1 - frac_y) * (top_right - top_left) + frac_y * (bottom_right - bottom_left)
            acc_mask += top + frac_y * (bottom - top)

        mask_channel = (offset_group - sampling.first_group) * grouping.taps + tap
        if STORE_OFFSET:
            if not SLOPE_AT_BORDER:
                mask = tl.where((y == -1) | (x == -1), 0, mask)
            grad_y_ptr = sample_element(grad_offset, image, 2 * mask_channel, row, column)
            tl.store(grad_y_ptr, mask * tl.sum(acc_y, 2, keep_dims=True), has_sample)
            tl.store(grad_y_ptr + grad_offset.channel_stride, mask * tl.sum(acc_x, 2, keep_dims=True), has_sample)
        if STORE_MASK:
            grad_mask_ptr = sample_element(grad_mask, image, mask_channel, row, column)
            tl.store(grad_mask_ptr, tl.sum(acc_mask, 2, keep_dims=True), has_sample)


@jit
def _grad_samples(
    blocks: ConvBlocks,
    grouping: Grouping,
    grad_output: Maps,
    weight: PackedWeight,
    positions: tl.tuple,
    channel_block: tl.tensor,
    first_tap: tl.tensor,
    preloaded: tl.tensor | None,
) -> tl.tensor:
    """`grad_output @ weight` for one channel block and one block of taps, in the shape of a gathered block."""
    flat = tl.arange(0, blocks.taps * blocks.lanes)[None, :]
    group, _, channel, exists = block_channels(blocks, grouping, channel_block, flat % blocks.lanes)
    tap = first_tap + flat // blocks.lanes
    if grouping.taps % blocks.taps:
        exists &= tap < grouping.taps
    acc = zero_accumulator(grad_output.data, blocks.positions, blocks.taps * blocks.lanes)
    for first_out in tl.range(0, grouping.out_per_group, blocks.out_channels, num_stages=blocks.num_stages):
        out = first_out + tl.arange(0, blocks.out_channels)
        grad = _load_grad_output(grouping, grad_output, positions, group, out) if preloaded is None else preloaded
        weights = load_weight(weight, out[:, None], channel, tap, (out < grouping.out_per_group)[:, None] & exists)
        acc = multiply_parts(split(grad), weights, acc)
    return tl.reshape(acc, (blocks.positions, blocks.taps * blocks.folds, blocks.lanes // blocks.folds))


@jit
def _load_grad_output(
    grouping: Grouping, grad_output: Maps, positions: tl.tuple, group: tl.tensor, out_channel: tl.tensor
) -> tl.tensor:
    image, row, column, exists = positions
    grad_ptr = element(grad_output, image, (out_channel + group * grouping.out_per_group)[None, :], row, column)
    return tl.load(grad_ptr, exists & (out_channel < grouping.out_per_group)[None, :], 0)


@jit
def _sum_thread_lanes(blocks: ConvBlocks, products: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Add up the lanes that one thread holds: a vector in each fold."""
    if blocks.folds > 1:
        products = tl.sum(products, 1, keep_dims=True)
    return tl.sum(tl.reshape(products, (blocks.positions, blocks.taps, products.shape[2] // VECTOR, VECTOR)), 3)
