"""The gradients of offsets and masks: each sample's own gradient, multiplied by its four cells."""

import triton.language as tl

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
from regionops.ops.deform_conv.cuda.samples import Samples, locate, read_corners, sample_element
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import multiply_parts, split
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT, Buffer, Constant, Recipe
from regionops.runtime.spec import ITEM_SIZES, ceil_divide


def _blocks(grouping: Grouping, item_size: int) -> Blocks:
    if item_size == 8:
        return Blocks(64, 32, 32, 4)
    if item_size == 4:
        return Blocks(64, 128, 32, 4, stages=2, folds=4) if grouping.span > 64 else Blocks(64, 64, 64, 4, folds=2)
    if grouping.group_outputs <= 128:
        return Blocks(64, 64, 128, 4, registers=128)
    if grouping.span > 128:
        return Blocks(64, 256, 64, 4, stages=2, folds=4)
    return Blocks(128, 64, 256 if grouping.outputs <= 256 else 64, 8, registers=128)


def sample_gradients(
    recipe: Recipe,
    grouping: Grouping,
    offset_groups: range,
    gradient: Buffer,
    input: Buffer,
    samples: Samples,
    filters: Filters,
    to_offset: Buffer | None,
    to_mask: Buffer | None,
    to_values: Buffer | None,
    slope_at_border: bool,
) -> None:
    """`to_values` takes the samples' own gradients, as `(planes * taps, a plane's channels, rows, columns)`."""
    blocks = _blocks(grouping, ITEM_SIZES[input.dtype]).fit(grouping)
    per_image = blocks.per_image(gradient)
    programs = gradient.shape[0] * per_image * len(offset_groups)
    # Taps have nothing to add up between them, so on a small map they too are shared out.
    own_tap_blocks = ceil_divide(blocks.tap_blocks, ceil_divide(PROCESSORS, programs))
    blocks.launch(
        recipe,
        weigh_corners,
        programs * ceil_divide(blocks.tap_blocks, own_tap_blocks),
        grouping,
        run_as_maps(gradient),
        run_as_maps(input),
        samples,
        filters,
        *(run_as_maps(result or gradient) for result in (to_offset, to_mask, to_values)),
        per_image,
        *((offset_groups.start, len(offset_groups)) if grouping.offset_groups > 1 else (Constant(0), Constant(1))),
        own_tap_blocks * blocks.taps,
        TO_OFFSET=to_offset is not None,
        TO_MASK=to_mask is not None,
        TO_VALUES=to_values is not None,
        SLOPE_AT_BORDER=slope_at_border,
        VECTOR=min(POINTER_ALIGNMENT // ITEM_SIZES[input.dtype], blocks.lanes // blocks.folds),
    )


@jit
def weigh_corners(
    blocks: Blocks,
    grouping: Grouping,
    gradient: Maps,
    input: Maps,
    samples: Samples,
    filters: Filters,
    to_offset: Maps,
    to_mask: Maps,
    to_values: Maps,
    per_image: tl.tensor,
    first_group: tl.tensor,
    group_count: tl.tensor,
    own_taps: tl.tensor,
    TO_OFFSET: tl.constexpr,
    TO_MASK: tl.constexpr,
    TO_VALUES: tl.constexpr,
    SLOPE_AT_BORDER: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One program has a block of positions, one offset group and some taps."""
    pdl_wait()
    slices: tl.constexpr = grouping.offset_channels // grouping.span * blocks.span_slices
    tap_shares = tl.cdiv(grouping.taps, own_taps)
    start, program = tl.program_id(0) % tap_shares * own_taps, tl.program_id(0) // tap_shares
    offset_group, block = first_group + program % group_count, program // group_count
    image = block // per_image
    plane = image * group_count + program % group_count
    row, column, exists = block_positions(blocks, block % per_image, gradient.height, gradient.width)
    at = image, row[:, None], column[:, None], exists[:, None]
    lane = folded_lanes(blocks)
    row, column, exists = row[:, None, None], column[:, None, None], exists[:, None, None]

    kept = None
    if blocks.output_blocks == 1 and grouping.group_channels == grouping.channels:
        kept = _load_upstream(grouping, gradient, at, 0, tl.arange(0, blocks.outputs))
    for first_tap in range(start, tl.minimum(start + own_taps, grouping.taps), blocks.taps):
        tap = first_tap + tl.arange(0, blocks.taps)[None, :, None]
        has_sample = exists & (tap < grouping.taps)
        y, x, factor = locate(grouping, samples, image, offset_group, tap, row, column, has_sample)
        # One sum for each thread's vector of lanes, so that threads exchange nothing until the last slice is in.
        zeros = tl.zeros((blocks.positions, blocks.taps, blocks.lanes // blocks.folds // VECTOR), y.dtype)
        by_y, by_x, by_factor = zeros, zeros, zeros
        for own_slice in range(slices):
            slice = offset_group * slices + own_slice
            # The corners come second. Triton keeps the later operand's layout, and would otherwise convert all four.
            own = _own_gradients(blocks, grouping, gradient, filters, at, slice, first_tap, kept)
            _, _, channel, has_channel = slice_channels(blocks, grouping, slice, lane)
            if TO_VALUES:
                own_channel = channel - offset_group * grouping.offset_channels
                places = element(to_values, plane * grouping.taps + tap, own_channel, row, column)
                tl.store(places, own, has_sample & has_channel)
            corners, down, across = read_corners(input, image, channel, has_channel, y, x)
            top_left, top_right = _add_own(blocks, own * corners[0], VECTOR), _add_own(blocks, own * corners[1], VECTOR)
            bottom_left, bottom_right = (
                _add_own(blocks, own * corners[2], VECTOR),
                _add_own(blocks, own * corners[3], VECTOR),
            )
            top = top_left + across * (top_right - top_left)
            bottom = bottom_left + across * (bottom_right - bottom_left)
            by_y += bottom - top
            by_x += (1 - down) * (top_right - top_left) + down * (bottom_right - bottom_left)
            by_factor += top + down * (bottom - top)

        number = offset_group * grouping.taps + tap
        if TO_OFFSET:
            if not SLOPE_AT_BORDER:
                factor = tl.where((y == -1) | (x == -1), 0, factor)
            place = sample_element(to_offset, image, 2 * number, row, column)
            tl.store(place, factor * tl.sum(by_y, 2, keep_dims=True), has_sample)
            tl.store(place + to_offset.channel_stride, factor * tl.sum(by_x, 2, keep_dims=True), has_sample)
        if TO_MASK:
            place = sample_element(to_mask, image, number, row, column)
            tl.store(place, tl.sum(by_factor, 2, keep_dims=True), has_sample)


@jit
def _own_gradients(
    blocks: Blocks,
    grouping: Grouping,
    gradient: Maps,
    filters: Filters,
    at: tl.tensor,
    slice: tl.tensor,
    first_tap: tl.tensor,
    kept: tl.tensor | None,
) -> tl.tensor:
    """Of the samples' values, as a gathered tile. `kept` is the upstream gradient, if that is one block."""
    depth = tl.arange(0, blocks.taps * blocks.lanes)[None, :]
    group, _, _, _ = slice_channels(blocks, grouping, slice, 0)
    channel, tap, has_depth = product_depth(blocks, grouping, slice, first_tap, depth)
    total = zeros_for(gradient.data, blocks.positions, blocks.taps * blocks.lanes)
    for first_output in tl.range(0, grouping.group_outputs, blocks.outputs, num_stages=blocks.stages):
        output = first_output + tl.arange(0, blocks.outputs)
        upstream = _load_upstream(grouping, gradient, at, group, output) if kept is None else kept
        weights = load_filters(
            filters, output[:, None], channel, tap, (output < grouping.group_outputs)[:, None] & has_depth
        )
        total = multiply_parts(split(upstream), weights, total)
    return tl.reshape(total, (blocks.positions, blocks.taps * blocks.folds, blocks.lanes // blocks.folds))


@jit
def _load_upstream(grouping: Grouping, gradient: Maps, at: tl.tensor, group: tl.tensor, output: tl.tensor) -> tl.tensor:
    image, row, column, exists = at
    places = element(gradient, image, (output + group * grouping.group_outputs)[None, :], row, column)
    return tl.load(places, exists & (output < grouping.group_outputs)[None, :], 0)


@jit
def _add_own(blocks: Blocks, products: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Add up the lanes that one thread has."""
    if blocks.folds > 1:
        products = tl.sum(products, 1, keep_dims=True)
    return tl.sum(tl.reshape(products, (blocks.positions, blocks.taps, products.shape[2] // VECTOR, VECTOR)), 3)
