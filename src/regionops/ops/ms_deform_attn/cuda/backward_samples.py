"""`grad_locations` and `grad_weights`: the forward pass's gather, with each corner multiplied by `grad_output`."""

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.samples import (
    Samples,
    channel_ptrs,
    corner_of,
    count_levels,
    has_nan_location,
    in_arithmetic_type,
    level_sizes,
    load_weights,
    locate,
    offset_of,
    plane_and_block,
    sample_ptrs,
    top_left_pixel,
)
from regionops.ops.ms_deform_attn.shapes import BackwardOptions, Grads
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide, next_power_of_two

TUNE = dict(queries=8, warps=1, channels=16, regs=0)


def launch_grad_samples(
    recipe: Recipe, options: BackwardOptions, grad_output: Buffer, value: Buffer, samples: Samples, grads: Grads[Buffer]
) -> None:
    images, _, heads, channels = value.shape
    block_channels = min(next_power_of_two(channels), TUNE["channels"])
    block_queries = TUNE["queries"]
    programs = images * ceil_divide(samples.queries, block_queries) * heads
    launch = recipe.launch(ms_deform_attn_grad_samples_kernel, programs, TUNE["warps"], True, TUNE["regs"])
    launch(
        grad_output,
        value,
        samples,
        grads.grad_locations,
        grads.grad_weights,
        NEEDS_LOCATIONS=options.needs_grad_locations,
        NEEDS_WEIGHTS=options.needs_grad_weights,
        BLOCK_QUERIES=block_queries,
        BLOCK_CHANNELS=block_channels,
    )


@jit
def ms_deform_attn_grad_samples_kernel(
    grad_output_ptr: tl.tensor,  # (N, Q, M, D)
    value_ptr: tl.tensor,  # (N, S, M, D)
    samples: Samples,
    grad_locations_ptr: tl.tensor,  # (N, Q, M, total_points, 2)
    grad_weights_ptr: tl.tensor,  # (N, Q, M, total_points)
    NEEDS_LOCATIONS: tl.constexpr,
    NEEDS_WEIGHTS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One program owns all samples of a block of adjacent queries, in one head of one image."""
    pdl_wait()
    plane, block = plane_and_block(samples, tl.program_id(0), tl.cdiv(samples.queries, BLOCK_QUERIES))
    query = block * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    is_sound = (~has_nan_location(samples, plane, query) & (count_levels(samples) > 0))[:, None]
    query = query[:, None]
    has_query = query < samples.queries

    first_pixel, first_point = 0, 0
    for level in range(len(samples.points)):
        height, width, points = level_sizes(samples, level)
        for first in range(0, points, samples.block_points):
            point = first + tl.arange(0, samples.block_points)[None, :]
            exists = has_query & (point < points)
            y, x, is_inside = locate(samples, plane, query, first_point + point, exists, height, width)
            weight = load_weights(samples, plane, query, first_point + point, exists)
            is_inside &= is_sound
            pixel = first_pixel + top_left_pixel(y, x, width)
            grad_weight, grad_y, grad_x = tl.zeros_like(y), tl.zeros_like(y), tl.zeros_like(y)
            for corner in tl.static_range(1 if samples.is_discrete else 4):
                on_map, row_weight, column_weight = corner_of(y, x, is_inside, height, width, corner // 2, corner % 2)
                step = offset_of(samples, corner // 2 * width + corner % 2, samples.heads * samples.channels)
                products = tl.zeros((BLOCK_QUERIES, samples.block_points, BLOCK_CHANNELS), y.dtype)
                for first_channel in tl.range(0, samples.channels, BLOCK_CHANNELS, loop_unroll_factor=2):
                    channel = first_channel + tl.arange(0, BLOCK_CHANNELS)
                    has_channel = channel < samples.channels
                    grad_ptrs = channel_ptrs(samples, grad_output_ptr, plane, samples.queries, query[:, :, None], channel)
                    grad = tl.load(grad_ptrs, has_query[:, :, None] & has_channel, 0)
                    top_left_ptrs = channel_ptrs(samples, value_ptr, plane, samples.pixels, pixel[:, :, None], channel)
                    values = tl.load(top_left_ptrs + step, on_map[:, :, None] & has_channel, 0)
                    products += grad.to(y.dtype) * values.to(y.dtype)
                dot = tl.where(on_map, tl.sum(products, 2), 0)
                grad_weight += row_weight * column_weight * dot
                grad_y += (1 if corner // 2 else -1) * column_weight * dot
                grad_x += (1 if corner % 2 else -1) * row_weight * dot

            if NEEDS_WEIGHTS:
                tl.store(sample_ptrs(samples, grad_weights_ptr, plane, query, first_point + point, 1), grad_weight, exists)
            if NEEDS_LOCATIONS:
                weight = tl.where(is_sound, weight, 0)
                pair = tl.join(grad_x * weight * width, grad_y * weight * height)
                pair_ptrs = sample_ptrs(samples, grad_locations_ptr, plane, query, first_point + point, 2)
                tl.store(pair_ptrs[:, :, None] + tl.arange(0, 2), pair, exists[:, :, None])
        first_pixel += height * width
        first_point += points
