"""The forward pass."""

import triton.language as tl

from regionops.ops.checks import ABSENT
from regionops.ops.deform_conv.cuda.batches import run_as_maps
from regionops.ops.deform_conv.cuda.blocks import (
    Blocks,
    Grouping,
    block_positions,
    multiply_add,
    product_depth,
    slice_channels,
    zeros_for,
)
from regionops.ops.deform_conv.cuda.filters import Filters, filter_element
from regionops.ops.deform_conv.cuda.samples import Samples, gather, locate
from regionops.ops.regions.cuda.arrays import Maps, element
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ITEM_SIZES


def _blocks(grouping: Grouping, item_size: int) -> Blocks:
    wide = grouping.group_outputs > 128
    if item_size == 8:
        return Blocks(32, 16, 64, 4)
    if item_size == 4:
        return Blocks(128, 32, 128, 8, looks_ahead=True) if wide else Blocks(64, 32, 128, 4, looks_ahead=True)
    if wide:
        return Blocks(64, 64, 256, 4, stages=2, looks_ahead=True)
    return Blocks(64, 64, 128, 4, registers=128, looks_ahead=grouping.span <= 16)


def convolve(
    recipe: Recipe, grouping: Grouping, input: Buffer, samples: Samples, filters: Filters, bias: Buffer, output: Buffer
) -> None:
    blocks = _blocks(grouping, ITEM_SIZES[input.dtype]).fit(grouping)
    per_image = blocks.per_image(output)
    programs = output.shape[0] * per_image * grouping.outputs // grouping.group_outputs * blocks.output_blocks
    arrays = run_as_maps(input), samples, filters, bias, Scalar(bias.strides[0], "int64"), run_as_maps(output)
    blocks.launch(recipe, convolve_samples, programs, grouping, *arrays, per_image, WITH_BIAS=bias.shape != ABSENT)


@jit
def convolve_samples(
    blocks: Blocks,
    grouping: Grouping,
    input: Maps,
    samples: Samples,
    filters: Filters,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    result: Maps,
    per_image: tl.tensor,
    WITH_BIAS: tl.constexpr,
) -> None:
    """One program has a block of positions and a block of one group's outputs."""
    groups: tl.constexpr = grouping.outputs // grouping.group_outputs
    program = tl.program_id(0)
    output = (program % blocks.output_blocks * blocks.outputs + tl.arange(0, blocks.outputs))[None, :]
    group, block = program // blocks.output_blocks % groups, program // (blocks.output_blocks * groups)
    image = block // per_image
    row, column, exists = block_positions(blocks, block % per_image, result.height, result.width)
    at = image, row[:, None, None], column[:, None, None], exists[:, None, None]

    total = _sum_products(blocks, grouping, input, samples, filters, at, group, output, None)
    if grouping.merged > 1 and tl.max((total != total).to(tl.int32)):
        # The zeros between merged groups would hand one group's NaN to the others, so take them one at a time.
        for member in range(grouping.merged):
            alone = _sum_products(blocks, grouping, input, samples, filters, at, group, output, member)
            total = tl.where(output // (grouping.group_outputs // grouping.merged) == member, alone, total)

    has_output = output < grouping.group_outputs
    output += group * grouping.group_outputs
    if WITH_BIAS:
        total += tl.load(bias + output * bias_stride, has_output, 0).to(total.dtype)
    tl.store(element(result, image, output, row[:, None], column[:, None]), total, exists[:, None] & has_output)


@jit
def _sum_products(
    blocks: Blocks,
    grouping: Grouping,
    input: Maps,
    samples: Samples,
    filters: Filters,
    at: tl.tensor,
    group: tl.tensor,
    output: tl.tensor,
    member: tl.tensor | None,
) -> tl.tensor:
    """Over a group's channels, or those of one member of it.

    Taps change faster than slices, so that the cells which one tap brought into L1 serve the next.
    """
    steps: tl.constexpr = grouping.group_channels // grouping.span * blocks.span_slices * blocks.tap_blocks
    lane, depth = tl.arange(0, blocks.lanes)[None, None, :], tl.arange(0, blocks.taps * blocks.lanes)[:, None]
    total = zeros_for(input.data, blocks.positions, blocks.outputs)
    if blocks.looks_ahead:
        next_sample = _locate_step(blocks, grouping, samples, at, group * steps, True)
    for own_step in tl.range(steps, num_stages=blocks.stages):
        step = group * steps + own_step
        if blocks.looks_ahead:
            sample = next_sample
            next_sample = _locate_step(blocks, grouping, samples, at, step + 1, own_step + 1 < steps)
        else:
            sample = _locate_step(blocks, grouping, samples, at, step, True)
        slice, first_tap = step // blocks.tap_blocks, step % blocks.tap_blocks * blocks.taps
        depth_channel, tap, has_depth = product_depth(blocks, grouping, slice, first_tap, depth)
        places = filter_element(filters, output, depth_channel, tap)
        weights = tl.load(places, has_depth & (output < grouping.group_outputs), 0)
        _, _, channel, has_channel = slice_channels(blocks, grouping, slice, lane)
        if member is not None:
            has_channel &= channel // (grouping.group_channels // grouping.merged) % grouping.merged == member
        total = multiply_add(gather(blocks, input, at[0], channel, has_channel, sample), weights, total)
    return total


@jit
def _locate_step(
    blocks: Blocks, grouping: Grouping, samples: Samples, at: tl.tensor, step: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    image, row, column, exists = at
    _, offset_group, _, _ = slice_channels(blocks, grouping, step // blocks.tap_blocks, 0)
    tap = step % blocks.tap_blocks * blocks.taps + tl.arange(0, blocks.taps)[None, :, None]
    return locate(grouping, samples, image, offset_group, tap, row, column, exists & (tap < grouping.taps) & wanted)
