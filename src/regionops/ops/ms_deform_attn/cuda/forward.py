"""The forward pass: a gather of four corners for each sample."""

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.blocks import BlockConfig, choose_blocks
from regionops.ops.ms_deform_attn.cuda.samples import (
    Samples,
    as_samples,
    channel_ptrs,
    corner_ptrs,
    corner_weights,
    count_levels,
    has_nan_location,
    in_arithmetic_type,
    level_sizes,
    load_weights,
    locate,
)
from regionops.ops.ms_deform_attn.shapes import Inputs, Options, Outputs
from regionops.runtime.cuda.copies import contiguous
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ITEM_SIZES, ceil_divide

# Few registers let many warps wait for their gathers at once, so a thread takes few points at a time: two, or one in a
# half type. H200, the `encoder` workload: 200 µs in float32 and 143 in float16, or 261 and 174 with twice as many.
_MAX_POINTS = {2: 1, 4: 2, 8: 2}  # by the size of an element
_MAX_BYTES = 256


def forward(options: Options, recipe: Recipe, x: Inputs[Buffer], y: Outputs[Buffer]) -> None:
    samples = as_samples(recipe, options, x)
    images, _, heads, channels = x.value.shape
    block = choose_blocks(samples, x.value.dtype, _MAX_POINTS[ITEM_SIZES[x.value.dtype]], _MAX_BYTES)
    programs = images * heads * ceil_divide(channels, block.channels) * ceil_divide(samples.queries, block.queries)
    launch = recipe.launch(ms_deform_attn_forward_kernel, programs, num_warps=1, enable_fp_fusion=True)
    launch(as_constants(block), contiguous(recipe, x.value), samples, y.output)


@jit
def ms_deform_attn_forward_kernel(
    block: BlockConfig,
    value_ptr: tl.tensor,  # (N, S, M, D)
    samples: Samples,
    output_ptr: tl.tensor,  # (N, Q, M, D)
) -> None:
    """One program owns a block of adjacent queries and a block of channels, in one head.

    Queries vary fastest, so that programs which run together read the same head, and share it in their L1 cache.
    """
    pdl_wait()
    channel_blocks: tl.constexpr = (samples.channels + block.channels - 1) // block.channels
    query_blocks = tl.cdiv(samples.queries, block.queries)
    query = tl.program_id(0) % query_blocks * block.queries + tl.arange(0, block.queries)
    channel = tl.program_id(0) // query_blocks % channel_blocks * block.channels + tl.arange(0, block.channels)
    batch_head = tl.program_id(0) // query_blocks // channel_blocks
    levels = count_levels(samples)
    is_broken = has_nan_location(samples, batch_head, query) | (
        levels == 0
    )  # which also brings the locations into cache
    query, has_query, has_channel = query[:, None], query[:, None] < samples.queries, channel < samples.channels

    acc = in_arithmetic_type(samples, tl.zeros((block.queries, block.points, block.channels), tl.float32))
    first_pixel, first_point = 0, 0
    for level in range(levels):
        height, width, points = level_sizes(samples, level)
        level_ptrs = channel_ptrs(samples, value_ptr, batch_head, samples.pixels, first_pixel, channel)
        for first in range(0, points, block.points):
            point = first + tl.arange(0, block.points)[None, :]
            exists = has_query & (point < points)
            y, x, is_inside = locate(samples, batch_head, query, first_point + point, exists, height, width)
            weight = tl.where(is_inside, load_weights(samples, batch_head, query, first_point + point, exists), 0)
            for corner in tl.static_range(1 if samples.is_discrete else 4):
                on_map, row_weight, column_weight = corner_weights(y, x, height, width, corner)
                is_read = (is_inside & on_map)[:, :, None] & has_channel
                values = tl.load(corner_ptrs(samples, level_ptrs, y, x, width, corner), is_read, 0)
                acc += (weight * row_weight * column_weight)[:, :, None] * values.to(acc.dtype)
        first_pixel += height * width
        first_point += points

    output_ptrs = channel_ptrs(samples, output_ptr, batch_head, samples.queries, query, channel[None, :])
    output = tl.where(is_broken[:, None], float("nan"), tl.sum(acc, 1))
    tl.store(output_ptrs, output, has_query & has_channel[None, :])
