"""The forward pass, as an implicit matrix product: `(positions, C * taps) @ (C * taps, O)` in each weight group.

A program goes through the summed axis in steps (see `blocks.py`). In each it interpolates
the samples in registers and multiplies them by the weights. A deep layer on a small map has too few blocks of output to
fill the GPU, so its steps are split across programs (split-K), whose partial sums are then added in a fixed order.
"""

import triton.language as tl

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.cuda.arrays import Maps, element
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
from regionops.ops.deform_conv.cuda.chunks import as_nchw, chunk_as_maps, optional_chunk, split_into_chunks
from regionops.ops.deform_conv.cuda.packed_input import InputLoader, SpanMaps
from regionops.ops.deform_conv.cuda.packed_weight import PackedWeight, load_weight, pack_weight
from regionops.ops.deform_conv.cuda.samples import (
    Sampling,
    as_sampling,
    fetch,
    gather,
    interpolate,
    locate,
    locate_adjacent,
)
from regionops.ops.deform_conv.shapes import ConvOptions, Inputs, Outputs
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import multiply_parts, split, wait_for_dot
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ITEM_SIZES

# Split only so far that each program keeps this many steps. H200, 512 channels, two maps of 25×38: 49 µs, 105 unsplit.
_MIN_STEPS_PER_SPLIT = 8


def forward(options: ConvOptions, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    input, offset, mask, output = as_nchw(options.layout, x.input, x.offset, x.mask, out.output)
    grouping = Grouping.of(input, offset, x.weight)
    weight = pack_weight(recipe, grouping, x.weight, out_last=False)
    chunk_size, chunk_starts = split_into_chunks(input.shape[0], InputLoader.bytes_per_image(grouping, input))
    inputs = InputLoader(recipe, grouping, input, chunk_size)

    blocks = _choose_blocks(recipe, grouping, ITEM_SIZES[output.dtype]).fit(grouping)
    blocks_per_image = blocks.per_image(output)
    programs_per_image = blocks_per_image * grouping.out_channels // grouping.out_per_group * blocks.out_blocks
    max_splits = blocks.steps // _MIN_STEPS_PER_SPLIT
    num_splits = max(min(2 * NUM_SMS // (chunk_size * programs_per_image), max_splits), 1)
    is_split = max_splits > 1 and recipe.either("split_k", num_splits > 1)
    partials = allocate_partials(recipe, output.part(0, chunk_size), num_splits) if is_split else None

    for first in chunk_starts:
        input_chunk, output_chunk = inputs.load(first), output.part(first, chunk_size)
        images = num_splits * output_chunk.shape[0]
        target = partials.part(0, images) if partials else output_chunk
        blocks.launch(recipe, deform_conv_forward_kernel, images * programs_per_image, grouping)(
            input_chunk,
            as_sampling(options, input, offset.part(first, chunk_size), optional_chunk(mask, first, chunk_size)),
            weight,
            x.bias,
            Scalar(x.bias.strides[0], "int64"),
            chunk_as_maps(target),
            blocks_per_image,
            num_splits if partials else Constant(1),
            HAS_BIAS=x.bias.shape != ABSENT,
        )
        if partials:
            reduce_partials(recipe, target, output_chunk)


def _choose_blocks(recipe: Recipe, grouping: Grouping, item_size: int) -> ConvBlocks:
    if item_size == 8 or not recipe.has_tensor_cores:
        return ConvBlocks(32, 16, 64, 4)
    if item_size == 4:
        max_registers = 128 if grouping.out_per_group <= 64 else 0
        return ConvBlocks(64, 32, 128, 4, max_registers, num_stages=2, prefetch=True, folds=2)
    if grouping.out_per_group > 128:
        return ConvBlocks(64, 64, 256, 4, num_stages=3, folds=2, prefetch_corners=True)
    if grouping.span <= NARROW:
        return ConvBlocks(128 if grouping.out_per_group <= 64 else 64, 64, 128, 4, prefetch=True, min_side=32)
    return ConvBlocks(64, 64, 128, 4, max_registers=128)


@jit
def deform_conv_forward_kernel(
    blocks: ConvBlocks,
    grouping: Grouping,
    input: SpanMaps,
    sampling: Sampling,
    weight: PackedWeight,
    bias_ptr: tl.tensor,  # (O,)
    bias_stride: tl.tensor,
    output: Maps,  # (num_splits * N, O, H', W')
    blocks_per_image: tl.tensor,
    num_splits: tl.tensor,
    HAS_BIAS: tl.constexpr,
) -> None:
    """One program sums one split's steps, for a block of positions and a block of one group's output channels."""
    pdl_wait()
    groups: tl.constexpr = grouping.out_channels // grouping.out_per_group
    program = tl.program_id(0)
    out_channel = (program % blocks.out_blocks * blocks.out_channels + tl.arange(0, blocks.out_channels))[None, :]
    group = program // blocks.out_blocks % groups
    block = program // (blocks.out_blocks * groups)
    image_split = block // blocks_per_image
    split_index, image = image_split % num_splits, image_split // num_splits
    split_steps = (blocks.steps + num_splits - 1) // num_splits
    first_step = split_index * split_steps
    num_steps = tl.minimum(first_step + split_steps, blocks.steps) - first_step
    row, column, exists = block_positions(blocks, block % blocks_per_image, output.height, output.width)
    positions = image, row[:, None, None], column[:, None, None], exists[:, None, None]
    task = positions, group, out_channel, first_step, num_steps

    acc = _sum_steps(blocks, grouping, input, sampling, weight, task, None)
    if grouping.merged > 1 and tl.max((acc != acc).to(tl.int32)):
        # The zeros between merged groups would hand one group's NaN to the others, so take them one at a time.
        for member in range(grouping.merged):
            member_acc = _sum_steps(blocks, grouping, input, sampling, weight, task, member)
            acc = tl.where(out_channel // (grouping.out_per_group // grouping.merged) == member, member_acc, acc)

    has_out = out_channel < grouping.out_per_group
    out_channel += group * grouping.out_per_group
    if HAS_BIAS:
        acc += tl.load(bias_ptr + out_channel * bias_stride, has_out & (split_index == 0), 0).to(acc.dtype)
    output_ptr = element(
        output, split_index * sampling.offset.images + image, out_channel, row[:, None], column[:, None]
    )
    tl.store(output_ptr, acc, exists[:, None] & has_out)


@jit
def _sum_steps(
    blocks: ConvBlocks,
    grouping: Grouping,
    input: SpanMaps,
    sampling: Sampling,
    weight: PackedWeight,
    task: tl.tuple,
    member: tl.tensor | None,
) -> tl.tensor:
    """The `(positions, out_channels)` sums. With `member`, only that one of the merged weight groups is read.

    Taps change faster than channel blocks, so that the pixels which one tap brought into L1 serve the next.
    """
    positions, group, out_channel, first_step, num_steps = task
    image = positions[0]
    acc = zero_accumulator(weight.data, blocks.positions, blocks.out_channels)
    if blocks.prefetch or blocks.prefetch_corners:
        next_location = _locate_step(blocks, grouping, sampling, positions, group, first_step, num_steps > 0)
    if blocks.prefetch_corners:
        fetched = fetch(input, image, _step_lanes(blocks, grouping, group, first_step, member), next_location)
        next_location = _locate_step(blocks, grouping, sampling, positions, group, first_step + 1, num_steps > 1)
    for index in tl.range(num_steps, num_stages=blocks.num_stages):
        step = first_step + index
        if blocks.prefetch:
            location = next_location
            next_location = _locate_step(blocks, grouping, sampling, positions, group, step + 1, index + 1 < num_steps)
        elif not blocks.prefetch_corners:
            location = _locate_step(blocks, grouping, sampling, positions, group, step, True)
        channel, tap, exists = step_rows(blocks, grouping, group, step)
        weights = load_weight(weight, out_channel, channel, tap, exists & (out_channel < grouping.out_per_group))
        if blocks.prefetch_corners:
            samples = interpolate(blocks, fetched)
            fetched = fetch(input, image, _step_lanes(blocks, grouping, group, step + 1, member), next_location)
            next_location = _locate_step(blocks, grouping, sampling, positions, group, step + 2, index + 2 < num_steps)
        else:
            samples = gather(blocks, input, image, _step_lanes(blocks, grouping, group, step, member), location)
        acc = wait_for_dot(multiply_parts(split(samples), weights, acc))
    return acc


@jit
def _step_lanes(
    blocks: ConvBlocks, grouping: Grouping, group: tl.tensor, step: tl.tensor, member: tl.tensor | None
) -> tl.tuple:
    """A step's `span_lanes`."""
    channel_block, _, _ = step_taps(blocks, grouping, group, step, tl.arange(0, blocks.taps)[None, :, None])
    span, channel, has_channel = span_lanes(blocks, grouping, channel_block)
    if member is not None:
        unmerged: tl.constexpr = grouping.in_per_group // grouping.merged
        has_channel &= (span * grouping.span + channel) // unmerged % grouping.merged == member
    return span, channel, has_channel


@jit
def _locate_step(
    blocks: ConvBlocks,
    grouping: Grouping,
    sampling: Sampling,
    positions: tl.tuple,
    group: tl.tensor,
    step: tl.tensor,
    has_step: tl.tensor,
) -> tl.tuple:
    image, row, column, exists = positions
    # If one weight group's channel blocks are the offset groups, its steps go through the mask's channels in order.
    in_order: tl.constexpr = (
        blocks.steps * blocks.taps == grouping.offset_groups * grouping.taps
        and grouping.in_per_group == grouping.in_channels
        and blocks.lanes >= grouping.span
    )
    if in_order and blocks.taps > 1 and sampling.offset.channels_last:
        location = locate_adjacent(
            grouping, sampling, (image, row, column, exists & has_step), step * blocks.taps, blocks.taps
        )
    else:
        channel_block, tap, has_tap = step_taps(blocks, grouping, group, step, tl.arange(0, blocks.taps)[None, :, None])
        _, offset_group, _, _ = block_channels(blocks, grouping, channel_block, 0)
        location = locate(grouping, sampling, image, offset_group, tap, row, column, exists & has_tap & has_step)
    return location
