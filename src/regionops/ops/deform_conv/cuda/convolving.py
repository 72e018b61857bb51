"""The forward pass."""

import triton.language as tl

from regionops.ops.deform_conv.cuda.batches import run_as_maps
from regionops.ops.deform_conv.cuda.blocks import (
    Blocks,
    Grouping,
    block_positions,
    multiply_add,
    slice_channels,
    zeros_for,
)
from regionops.ops.deform_conv.cuda.filters import Filters, filter_element
from regionops.ops.deform_conv.cuda.samples import Samples, gather, locate
from regionops.ops.deform_conv.shapes import ABSENT
from regionops.ops.regions.cuda.arrays import Maps, element
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ITEM_SIZES


def _blocks(grouping: Grouping, item_size: int) -> Blocks:
    return {2: Blocks(64, 64, 128, 4), 4: Blocks(64, 32, 128, 4), 8: Blocks(32, 16, 32, 4)}[item_size]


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
    """One program has a block of positions and a block of one group's outputs.

    Taps change faster than slices, so that the cells which one tap brought into L1 serve the next.
    """
    groups: tl.constexpr = grouping.outputs // grouping.group_outputs
    group_slices: tl.constexpr = grouping.group_channels // grouping.run * blocks.run_slices
    program = tl.program_id(0)
    output = program % blocks.output_blocks * blocks.outputs + tl.arange(0, blocks.outputs)
    group, block = program // blocks.output_blocks % groups, program // (blocks.output_blocks * groups)
    image = block // per_image
    row, column, exists = block_positions(blocks, block % per_image, result.height, result.width)
    at = image, row[:, None, None], column[:, None, None], exists[:, None, None]
    lane, depth = tl.arange(0, blocks.lanes)[None, None, :], tl.arange(0, blocks.taps * blocks.lanes)[:, None]
    has_output = (output < grouping.group_outputs)[None, :]

    total = zeros_for(input.data, blocks.positions, blocks.outputs)
    steps: tl.constexpr = group_slices // blocks.unroll * blocks.tap_blocks
    if blocks.mode & 1:
        ahead = _locate_step(blocks, grouping, samples, at, group * steps, True)
    for own_step in tl.range(steps, num_stages=blocks.stages):
        step = group * steps + own_step
        first_tap = step % blocks.tap_blocks * blocks.taps
        if blocks.mode & 1:
            y, x, factor = ahead
            ahead = _locate_step(blocks, grouping, samples, at, step + 1, own_step + 1 < steps)
        else:
            y, x, factor = _locate_step(blocks, grouping, samples, at, step, True)
        for sub in tl.static_range(blocks.unroll):
            slice = step // blocks.tap_blocks * blocks.unroll + sub
            _, _, channel, has_channel = slice_channels(blocks, grouping, slice, depth % blocks.lanes)
            tap = first_tap + depth // blocks.lanes
            places = filter_element(filters, output[None, :], channel, tap)
            has_weight = has_channel & has_output
            if grouping.taps % blocks.taps:
                has_weight &= tap < grouping.taps
            weights = tl.load(places, has_weight, 0)
            _, _, lane_channel, has_lane = slice_channels(blocks, grouping, slice, lane)
            values = gather(blocks, input, image, lane_channel, has_lane, y, x, factor)
            total = multiply_add(values, weights, total, blocks.mode)

    output = (group * grouping.group_outputs + output)[None, :]
    if WITH_BIAS:
        total += tl.load(bias + output * bias_stride, has_output, 0).to(total.dtype)
    tl.store(element(result, image, output, row[:, None], column[:, None]), total, exists[:, None] & has_output)


@jit
def _locate_step(
    blocks: Blocks, grouping: Grouping, samples: Samples, at: tl.tensor, step: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    image, row, column, exists = at
    _, offset_group, _, _ = slice_channels(blocks, grouping, step // blocks.tap_blocks * blocks.unroll, 0)
    tap = step % blocks.tap_blocks * blocks.taps + tl.arange(0, blocks.taps)[None, :, None]
    return locate(grouping, samples, image, offset_group, tap, row, column, exists & (tap < grouping.taps) & wanted)
