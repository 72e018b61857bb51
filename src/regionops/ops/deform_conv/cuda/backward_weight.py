"""The gradients of weight and bias. Positions are shared out in parts, whose sums are then added in order."""

from dataclasses import replace

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, element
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
from regionops.ops.deform_conv.cuda.filters import Filters, as_filters, filter_element, size_of, weight_element
from regionops.ops.deform_conv.cuda.samples import Samples, blend, fetch, gather, locate
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import awaited, multiply_parts, split, transposed
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ITEM_SIZES, arithmetic_type, ceil_divide, next_power_of_two

_BIAS_BLOCKS = Blocks(positions=128, lanes=1, outputs=64, warps=4)
_ADDED_TILE = 2048


def _blocks(grouping: Grouping, item_size: int, has_tensor_memory: bool) -> tuple[Blocks, int]:
    """The blocks, and how many programs each multiprocessor should get."""
    wide = grouping.span > 64 and grouping.group_outputs > 64
    if item_size == 8:
        return Blocks(16, 32, 64, 4), 4
    if item_size == 4:
        if wide and not has_tensor_memory:  # of whose 512 columns Triton 3.6 would need 768
            return Blocks(64, 128, 128, 8, folds=4), 3
        return Blocks(32, 64, 64, 4, registers=168, folds=2), 3
    if grouping.group_outputs > 128:
        return Blocks(64, 64, 256, 4, stages=3, folds=2, fetches_ahead=True), 2
    if wide:
        return Blocks(32, 128, 128, 4, stages=3, folds=4, fetches_ahead=True), 2
    return Blocks(64, 64, 128, 4, registers=128, stages=2, folds=2), 4


class _Sum:
    """A gradient in the layout of filters, summed over runs of images."""

    def __init__(self, recipe: Recipe, grouping: Grouping, dtype: str, parts: int) -> None:
        self._recipe, self._grouping, self._parts = recipe, grouping, parts
        sums = recipe.allocate((parts, size_of(grouping)), arithmetic_type(dtype))
        self._sums = as_filters(sums, grouping, outputs_last=True)
        self._runs = 0

    def _next_run(self) -> tuple[Filters, int, int]:
        """The sums, their number of parts, and whether they hold anything yet."""
        self._runs += 1
        return self._sums, self._parts, int(self._runs > 1)

    def finish(self, result: Buffer) -> None:
        if len(result.shape) == 1:
            result = replace(result, shape=(*result.shape, 1, 1, 1), strides=(*result.strides, 0, 0, 0))
        arguments = as_constants(self._grouping), self._sums, self._parts if self._runs else 0, as_maps(result)
        # The larger a gradient, the fewer parts it has.
        size = size_of(self._grouping)
        block = min(max(next_power_of_two(size // 1024), 8), _ADDED_TILE // 4)
        self._recipe.launch(add_parts, ceil_divide(size, block))(
            *arguments, BLOCK=block, BLOCK_PARTS=_ADDED_TILE // block
        )


class WeightGradient(_Sum):
    def __init__(self, recipe: Recipe, grouping: Grouping, gradient: Buffer, run: int) -> None:
        blocks, resident = _blocks(grouping, ITEM_SIZES[gradient.dtype], recipe.has_tensor_memory)
        self._blocks = blocks = blocks.fit(grouping)
        self._tiles = blocks.slices(grouping, grouping.channels) * blocks.tap_blocks * blocks.output_blocks
        parts = max(min(resident * PROCESSORS // self._tiles, run * blocks.per_image(gradient)), 1)
        super().__init__(recipe, grouping, gradient.dtype, parts)

    def add(self, gradient: Buffer, input: Buffer, samples: Samples) -> None:
        arrays = run_as_maps(gradient), run_as_maps(input), samples, self._blocks.per_image(gradient)
        programs = self._parts * self._tiles
        self._blocks.launch(self._recipe, weigh_samples, programs, self._grouping, *arrays, *self._next_run())


class BiasGradient(_Sum):
    """A bias is the weight of a 1×1 convolution of one channel of ones."""

    def __init__(self, recipe: Recipe, gradient: Buffer, run: int) -> None:
        outputs = gradient.shape[1]
        grouping = Grouping._make([1] * len(Grouping._fields))._replace(outputs=outputs, group_outputs=outputs)
        self._blocks = blocks = _BIAS_BLOCKS.fit(grouping)
        parts = min(ceil_divide(4 * PROCESSORS, blocks.output_blocks), run * blocks.per_image(gradient))
        super().__init__(recipe, grouping, gradient.dtype, parts)

    def add(self, gradient: Buffer) -> None:
        arrays = run_as_maps(gradient), self._blocks.per_image(gradient)
        programs = self._parts * self._blocks.output_blocks
        self._blocks.launch(self._recipe, sum_outputs, programs, self._grouping, *arrays, *self._next_run())


@jit
def weigh_samples(
    blocks: Blocks,
    grouping: Grouping,
    gradient: Maps,
    input: Maps,
    samples: Samples,
    per_image: tl.tensor,
    sums: Filters,
    parts: tl.tensor,
    resumes: tl.tensor,
) -> None:
    """One program has one part's positions, a slice, a block of taps and a block of outputs."""
    pdl_wait()
    slices: tl.constexpr = grouping.channels // grouping.span * blocks.span_slices
    program = tl.program_id(0)
    output = (program % blocks.output_blocks * blocks.outputs + tl.arange(0, blocks.outputs))[None, :]
    program //= blocks.output_blocks
    first_tap = program % blocks.tap_blocks * blocks.taps
    slice, part = program // blocks.tap_blocks % slices, program // blocks.tap_blocks // slices
    lane, tap = folded_lanes(blocks), first_tap + tl.arange(0, blocks.taps)[None, :, None]
    group, offset_group, channel, has_channel = slice_channels(blocks, grouping, slice, lane)
    has_output = output < grouping.group_outputs

    total = zeros_for(input.data, blocks.taps * blocks.lanes, blocks.outputs)
    next_sample = _locate_block(blocks, grouping, samples, offset_group, tap, part, per_image)
    if blocks.fetches_ahead:
        fetched = fetch(input, part // per_image, channel, has_channel, next_sample)
        next_sample = _locate_block(blocks, grouping, samples, offset_group, tap, part + parts, per_image)
    for block in tl.range(part, gradient.images * per_image, parts, num_stages=blocks.stages):
        image, sample = block // per_image, next_sample
        row, column, exists = block_positions(blocks, block % per_image, gradient.height, gradient.width)
        located = block + (1 + blocks.fetches_ahead) * parts
        next_sample = _locate_block(blocks, grouping, samples, offset_group, tap, located, per_image)
        places = element(gradient, image, group * grouping.group_outputs + output, row[:, None], column[:, None])
        upstream = tl.load(places, exists[:, None] & has_output, 0)
        if blocks.fetches_ahead:
            values = blend(blocks, fetched)
            fetched = fetch(input, (block + parts) // per_image, channel, has_channel, sample)
        else:
            values = gather(blocks, input, image, channel, has_channel, sample)
        total = awaited(multiply_parts(transposed(split(values, THIRDS=True)), split(upstream, THIRDS=True), total))

    depth = tl.arange(0, blocks.taps * blocks.lanes)[:, None]
    depth_channel, depth_tap, has_depth = product_depth(blocks, grouping, slice, first_tap, depth)
    places = filter_element(sums, output, depth_channel, depth_tap) + part.to(tl.int64) * sums.size
    _add_to(places, total, has_depth & has_output, resumes)


@jit
def _locate_block(
    blocks: Blocks,
    grouping: Grouping,
    samples: Samples,
    offset_group: tl.tensor,
    tap: tl.tensor,
    block: tl.tensor,
    per_image: tl.tensor,
) -> tl.tensor:
    image = block // per_image
    row, column, exists = block_positions(blocks, block % per_image, samples.offset.height, samples.offset.width)
    exists = exists[:, None, None] & (tap < grouping.taps) & (image < samples.offset.images)
    return locate(grouping, samples, image, offset_group, tap, row[:, None, None], column[:, None, None], exists)


@jit
def sum_outputs(
    blocks: Blocks,
    grouping: Grouping,
    gradient: Maps,
    per_image: tl.tensor,
    sums: Filters,
    parts: tl.tensor,
    resumes: tl.tensor,
) -> None:
    """One program has one part's positions and a block of outputs."""
    pdl_wait()
    part = tl.program_id(0) // blocks.output_blocks
    output = tl.program_id(0) % blocks.output_blocks * blocks.outputs + tl.arange(0, blocks.outputs)
    total = zeros_for(gradient.data, blocks.positions, blocks.outputs)
    for block in range(part, gradient.images * per_image, parts):
        row, column, exists = block_positions(blocks, block % per_image, gradient.height, gradient.width)
        places = element(gradient, block // per_image, output[None, :], row[:, None], column[:, None])
        total += tl.load(places, exists[:, None] & (output < grouping.outputs)[None, :], 0).to(total.dtype)
    _add_to(sums.data + part * sums.size + output, tl.sum(total, 0), output < grouping.outputs, resumes)


@jit
def _add_to(places: tl.tensor, total: tl.tensor, mask: tl.tensor, resumes: tl.tensor) -> None:
    tl.store(places, total + tl.load(places, mask & (resumes != 0), 0), mask)


@jit
def add_parts(
    grouping: Grouping, sums: Filters, parts: tl.tensor, weight: Maps, BLOCK: tl.constexpr, BLOCK_PARTS: tl.constexpr
) -> None:
    pdl_wait()
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = zeros_for(sums.data, BLOCK_PARTS, BLOCK)
    for first_part in range(0, parts, BLOCK_PARTS):
        part = first_part + tl.arange(0, BLOCK_PARTS)[:, None]
        places = sums.data + part.to(tl.int64) * sums.size + number[None, :]
        total += tl.load(places, (part < parts) & (number < sums.size)[None, :], 0)
    places, exists = weight_element(grouping, weight, sums, number)
    tl.store(places, tl.sum(total, 0), exists)
