"""The forward pass."""

import triton.language as tl

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda.batches import run_as_maps
from regionops.ops.deform_conv.cuda.blocks import (
    PROCESSORS,
    Blocks,
    Grouping,
    block_positions,
    folded_lanes,
    product_depth,
    slice_channels,
    zeros_for,
)
from regionops.ops.deform_conv.cuda.filters import Filters, load_filters
from regionops.ops.deform_conv.cuda.samples import Samples, blend, fetch, gather, locate
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import awaited, multiply_parts, split
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ITEM_SIZES

# In a share. On an H200, shares take 512 channels on two maps of 25×38 from 105 µs to 49.
_FEWEST_STEPS = 8


def _blocks(grouping: Grouping, item_size: int) -> Blocks:
    if item_size == 8:
        return Blocks(32, 16, 64, 4)
    if item_size == 4:
        return Blocks(64, 32, 128, 4, 128 if grouping.group_outputs <= 64 else 0, stages=2, looks_ahead=True, folds=2)
    if grouping.group_outputs > 128:
        return Blocks(64, 64, 256, 4, stages=3, folds=2, fetches_ahead=True)
    return Blocks(64, 64, 128, 4, registers=128, looks_ahead=grouping.span <= 16)


class Convolution:
    """A deep layer on a small map has too few blocks to fill the GPU, so the sum over its steps is cut into shares."""

    def __init__(self, recipe: Recipe, grouping: Grouping, output: Buffer, run: int) -> None:
        self._recipe, self._grouping = recipe, grouping
        self._blocks = blocks = _blocks(grouping, ITEM_SIZES[output.dtype]).fit(grouping)
        self._per_image = blocks.per_image(output)
        self._programs = self._per_image * grouping.outputs // grouping.group_outputs * blocks.output_blocks
        most = blocks.steps(grouping) // _FEWEST_STEPS
        self._shares = max(min(2 * PROCESSORS // (run * self._programs), most), 1)
        is_shared = most > 1 and recipe.either("split_k", self._shares > 1)
        self._sums = allocate_partials(recipe, output.part(0, run), self._shares) if is_shared else None

    def fill(self, input: Buffer, samples: Samples, filters: Filters, bias: Buffer, output: Buffer) -> None:
        copies = self._shares * output.shape[0]
        sums = self._sums.part(0, copies) if self._sums else output
        arrays = run_as_maps(input), samples, filters, bias, Scalar(bias.strides[0], "int64"), run_as_maps(sums)
        arguments = self._grouping, *arrays, self._per_image, self._shares if self._sums else Constant(1)
        self._blocks.launch(
            self._recipe, convolve_samples, copies * self._programs, *arguments, WITH_BIAS=bias.shape != ABSENT
        )
        if self._sums:
            reduce_partials(self._recipe, sums, output)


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
    shares: tl.tensor,
    WITH_BIAS: tl.constexpr,
) -> None:
    """One program has a block of positions, a block of one group's outputs and a share of the steps."""
    pdl_wait()
    groups: tl.constexpr = grouping.outputs // grouping.group_outputs
    program = tl.program_id(0)
    output = (program % blocks.output_blocks * blocks.outputs + tl.arange(0, blocks.outputs))[None, :]
    group, block = program // blocks.output_blocks % groups, program // (blocks.output_blocks * groups)
    copy = block // per_image
    share, image = copy % shares, copy // shares
    steps: tl.constexpr = grouping.group_channels // grouping.span * blocks.span_slices * blocks.tap_blocks
    length = (steps + shares - 1) // shares
    first_step, own_steps = group * steps + share * length, tl.minimum((share + 1) * length, steps) - share * length
    row, column, exists = block_positions(blocks, block % per_image, result.height, result.width)
    at = image, row[:, None, None], column[:, None, None], exists[:, None, None]
    task = at, output, first_step, own_steps

    total = _sum_products(blocks, grouping, input, samples, filters, task, None)
    if grouping.merged > 1 and tl.max((total != total).to(tl.int32)):
        # The zeros between merged groups would hand one group's NaN to the others, so take them one at a time.
        for member in range(grouping.merged):
            alone = _sum_products(blocks, grouping, input, samples, filters, task, member)
            total = tl.where(output // (grouping.group_outputs // grouping.merged) == member, alone, total)

    has_output = output < grouping.group_outputs
    output += group * grouping.group_outputs
    if WITH_BIAS:
        total += tl.load(bias + output * bias_stride, has_output & (share == 0), 0).to(total.dtype)
    tl.store(
        element(result, share * input.images + image, output, row[:, None], column[:, None]),
        total,
        exists[:, None] & has_output,
    )


@jit
def _sum_products(
    blocks: Blocks,
    grouping: Grouping,
    input: Maps,
    samples: Samples,
    filters: Filters,
    task: tl.tuple,
    member: tl.tensor | None,
) -> tl.tensor:
    """Over some steps through a group's channels, or through those of one member of it.

    Taps change faster than slices, so that the cells which one tap brought into L1 serve the next.
    """
    at, output, first_step, steps = task
    depth = tl.arange(0, blocks.taps * blocks.lanes)[:, None]
    total = zeros_for(input.data, blocks.positions, blocks.outputs)
    if blocks.looks_ahead or blocks.fetches_ahead:
        next_sample = _locate_step(blocks, grouping, samples, at, first_step, steps > 0)
    if blocks.fetches_ahead:
        fetched = fetch(input, at[0], *_step_channels(blocks, grouping, first_step, member), next_sample)
        next_sample = _locate_step(blocks, grouping, samples, at, first_step + 1, steps > 1)
    for own_step in tl.range(steps, num_stages=blocks.stages):
        step = first_step + own_step
        if blocks.looks_ahead:
            sample = next_sample
            next_sample = _locate_step(blocks, grouping, samples, at, step + 1, own_step + 1 < steps)
        elif not blocks.fetches_ahead:
            sample = _locate_step(blocks, grouping, samples, at, step, True)
        slice, first_tap = step // blocks.tap_blocks, step % blocks.tap_blocks * blocks.taps
        depth_channel, tap, has_depth = product_depth(blocks, grouping, slice, first_tap, depth)
        weights = load_filters(filters, output, depth_channel, tap, has_depth & (output < grouping.group_outputs))
        if blocks.fetches_ahead:
            values = blend(blocks, fetched)
            fetched = fetch(input, at[0], *_step_channels(blocks, grouping, step + 1, member), next_sample)
            next_sample = _locate_step(blocks, grouping, samples, at, step + 2, own_step + 2 < steps)
        else:
            values = gather(blocks, input, at[0], *_step_channels(blocks, grouping, step, member), sample)
        total = awaited(multiply_parts(split(values), weights, total))
    return total


@jit
def _step_channels(
    blocks: Blocks, grouping: Grouping, step: tl.tensor, member: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's channel, and whether it is to be read."""
    _, _, channel, has_channel = slice_channels(blocks, grouping, step // blocks.tap_blocks, folded_lanes(blocks))
    if member is not None:
        has_channel &= channel // (grouping.group_channels // grouping.merged) % grouping.merged == member
    return channel, has_channel


@jit
def _locate_step(
    blocks: Blocks, grouping: Grouping, samples: Samples, at: tl.tensor, step: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    image, row, column, exists = at
    _, offset_group, _, _ = slice_channels(blocks, grouping, step // blocks.tap_blocks, 0)
    tap = step % blocks.tap_blocks * blocks.taps + tl.arange(0, blocks.taps)[None, :, None]
    return locate(grouping, samples, image, offset_group, tap, row, column, exists & (tap < grouping.taps) & wanted)
