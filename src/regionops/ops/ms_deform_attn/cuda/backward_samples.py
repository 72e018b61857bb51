"""`grad_locations` and `grad_weights`: the forward pass's gather, with each corner multiplied by `grad_output`."""

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.blocks import BlockConfig, choose_blocks
from regionops.ops.ms_deform_attn.cuda.samples import (
    Samples,
    channel_ptrs,
    corner_ptrs,
    corner_weights,
    count_levels,
    has_nan_location,
    level_sizes,
    load_weights,
    locate,
    sample_ptrs,
)
from regionops.ops.ms_deform_attn.shapes import BackwardOptions, Grads
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe, as_constants
from regionops.runtime.spec import ceil_divide

# Fewer threads on a sample have less to exchange for its dot products. H100, the `encoder` workload in float32:
# 297 µs with 64 bytes of channels at a time, 500 with 128, and 400 with 32.
_MAX_BYTES = 64
_MAX_POINTS = 4


def launch_grad_samples(
    recipe: Recipe, options: BackwardOptions, grad_output: Buffer, value: Buffer, samples: Samples, grads: Grads[Buffer]
) -> None:
    images, _, heads, _ = value.shape
    block = choose_blocks(samples, value.dtype, _MAX_POINTS, _MAX_BYTES)
    programs = images * heads * ceil_divide(samples.queries, block.queries)
    recipe.launch(ms_deform_attn_grad_samples_kernel, programs, num_warps=1, enable_fp_fusion=True)(
        as_constants(block),
        grad_output,
        value,
        samples,
        grads.grad_locations,
        grads.grad_weights,
        NEEDS_LOCATIONS=options.needs_grad_locations,
        NEEDS_WEIGHTS=options.needs_grad_weights,
    )


@jit
def ms_deform_attn_grad_samples_kernel(
    block: BlockConfig,
    grad_output_ptr: tl.tensor,  # (N, Q, M, D)
    value_ptr: tl.tensor,  # (N, S, M, D)
    samples: Samples,
    grad_locations_ptr: tl.tensor,  # (N, Q, M, total_points, 2)
    grad_weights_ptr: tl.tensor,  # (N, Q, M, total_points)
    NEEDS_LOCATIONS: tl.constexpr,
    NEEDS_WEIGHTS: tl.constexpr,
) -> None:
    """One program owns all samples of a block of adjacent queries, in one head."""
    pdl_wait()
    query_blocks = tl.cdiv(samples.queries, block.queries)
    batch_head = tl.program_id(0) // query_blocks
    query = tl.program_id(0) % query_blocks * block.queries + tl.arange(0, block.queries)
    is_broken = has_nan_location(samples, batch_head, query) | (count_levels(samples) == 0)
    query, has_query, is_broken = query[:, None], query[:, None] < samples.queries, is_broken[:, None]
    channel = tl.arange(0, block.channels)
    grad_ptrs = channel_ptrs(samples, grad_output_ptr, batch_head, samples.queries, query[:, :, None], channel)

    first_pixel, first_point = 0, 0
    for level in range(len(samples.points)):  # even if their shapes are wrong, since zeros must be written
        height, width, points = level_sizes(samples, level)
        level_ptrs = channel_ptrs(samples, value_ptr, batch_head, samples.pixels, first_pixel, channel)
        for first in range(0, points, block.points):
            within = first + tl.arange(0, block.points)[None, :]
            point, exists = first_point + within, has_query & (within < points)
            y, x, is_inside = locate(samples, batch_head, query, point, exists, height, width)
            is_inside &= ~is_broken
            weight = tl.where(is_inside, load_weights(samples, batch_head, query, point, exists), 0)

            grad_weight, grad_y, grad_x = tl.zeros_like(y), tl.zeros_like(y), tl.zeros_like(y)
            for corner in tl.static_range(1 if samples.is_discrete else 4):
                on_map, row_weight, column_weight = corner_weights(y, x, height, width, corner)
                value_ptrs = corner_ptrs(samples, level_ptrs, y, x, width, corner)
                dot = _dot(block, samples, grad_ptrs, has_query, value_ptrs, is_inside & on_map, y.dtype)
                grad_weight += row_weight * column_weight * dot
                grad_y += (1 if corner // 2 else -1) * column_weight * dot
                grad_x += (1 if corner % 2 else -1) * row_weight * dot

            if NEEDS_WEIGHTS:
                tl.store(sample_ptrs(samples, grad_weights_ptr, batch_head, query, point, 1), grad_weight, exists)
            if NEEDS_LOCATIONS:
                pair_ptrs = sample_ptrs(samples, grad_locations_ptr, batch_head, query, point, 2)[:, :, None]
                pair = tl.join(grad_x * weight * width, grad_y * weight * height)
                tl.store(pair_ptrs + tl.arange(0, 2), pair, exists[:, :, None])
        first_pixel += height * width
        first_point += points


@jit
def _dot(
    block: BlockConfig,
    samples: Samples,
    grad_ptrs: tl.tensor,  # (queries, 1, channels), at the first block of channels
    has_query: tl.tensor,
    value_ptrs: tl.tensor,  # (queries, points, channels), likewise
    is_read: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The dot product of each corner with its query's `grad_output`, or 0 where the corner is not read."""
    products = tl.zeros(value_ptrs.shape, DTYPE)
    for first in tl.range(0, samples.channels, block.channels, loop_unroll_factor=2):
        has_channel = first + tl.arange(0, block.channels) < samples.channels
        grad = tl.load(grad_ptrs + first, has_query[:, :, None] & has_channel, 0)
        values = tl.load(value_ptrs + first, is_read[:, :, None] & has_channel, 0)
        products += grad.to(DTYPE) * values.to(DTYPE)
    return tl.where(is_read, tl.sum(products, 2), 0)
