"""The forward pass: a gather of four corners for each sample."""

from typing import NamedTuple

import triton.language as tl

from regionops.ops.ms_deform_attn.cuda.samples import (
    Samples,
    as_samples,
    channel_ptrs,
    corner_of,
    count_levels,
    has_nan_location,
    in_arithmetic_type,
    level_sizes,
    load_weights,
    locate,
    offset_of,
    top_left_pixel,
)
from regionops.ops.ms_deform_attn.shapes import Inputs, Options, Outputs
from regionops.runtime.cuda.copies import contiguous
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import ceil_divide, next_power_of_two

TUNE = dict(queries=16, warps=4, channels=128, regs=0, joined=0, prepass=1, order=0, static=0)


def forward(options: Options, recipe: Recipe, x: Inputs[Buffer], y: Outputs[Buffer]) -> None:
    samples = as_samples(recipe, options, x)
    images, _, heads, channels = x.value.shape
    block_channels = min(next_power_of_two(channels), TUNE["channels"])
    block_queries = TUNE["queries"]
    programs = images * ceil_divide(samples.queries, block_queries) * heads * ceil_divide(channels, block_channels)
    recipe.launch(ms_deform_attn_forward_kernel, programs, TUNE["warps"], max_registers=TUNE["regs"], enable_fp_fusion=True)(
        contiguous(recipe, x.value), samples, y.output, BLOCK_QUERIES=block_queries, BLOCK_CHANNELS=block_channels, JOINED=TUNE["joined"], PREPASS=TUNE["prepass"], ORDER=TUNE["order"], STATIC=TUNE["static"]
    )


@jit
def ms_deform_attn_forward_kernel(
    value_ptr: tl.tensor,  # (N, S, M, D)
    samples: Samples,
    output_ptr: tl.tensor,  # (N, Q, M, D)
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    JOINED: tl.constexpr,
    PREPASS: tl.constexpr,
    ORDER: tl.constexpr,
    STATIC: tl.constexpr,
) -> None:
    """One program owns a block of adjacent queries and a block of channels, in one head of one image."""
    pdl_wait()
    channel_blocks: tl.constexpr = (samples.channels + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    query_blocks = tl.cdiv(samples.queries, BLOCK_QUERIES)
    program = tl.program_id(0) // channel_blocks
    plane = program // samples.heads // query_blocks * samples.heads + program % samples.heads
    query = program // samples.heads % query_blocks * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    if ORDER:
        plane = program // query_blocks
        query = program % query_blocks * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    channel = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    has_query, has_channel = query < samples.queries, channel < samples.channels
    levels = count_levels(samples)
    is_broken = tl.zeros_like(query) + levels == 0
    if PREPASS:
        is_broken |= has_nan_location(samples, plane, query)

    acc = in_arithmetic_type(samples, tl.zeros((BLOCK_QUERIES, BLOCK_CHANNELS), tl.float32))
    first_pixel, first_point = 0, 0
    for level in tl.range(levels, loop_unroll_factor=1 + STATIC):
        height, width, points = level_sizes(samples, level)
        for first in range(0, points, samples.block_points):
            point = first + tl.arange(0, samples.block_points)[None, :]
            exists = has_query[:, None] & (point < points)
            y, x, is_inside = locate(samples, plane, query[:, None], first_point + point, exists, height, width)
            weight = load_weights(samples, plane, query[:, None], first_point + point, exists)
            if not PREPASS:
                weight += y * 0 + x * 0
            pixel = first_pixel + top_left_pixel(y, x, width)
            if JOINED:
                on0, r0, c0 = corner_of(y, x, is_inside, height, width, 0, 0)
                on1, _r, c1 = corner_of(y, x, is_inside, height, width, 0, 1)
                on2, r1, _c = corner_of(y, x, is_inside, height, width, 1, 0)
                on3, _r, _c = corner_of(y, x, is_inside, height, width, 1, 1)
                r0 *= weight
                r1 *= weight
                weights = tl.join(tl.join(r0 * c0, r1 * c0), tl.join(r0 * c1, r1 * c1))
                pixels = tl.join(tl.join(tl.where(on0, pixel, -1), tl.where(on2, pixel + width, -1)), tl.join(tl.where(on1, pixel + 1, -1), tl.where(on3, pixel + width + 1, -1)))
                weights = tl.reshape(weights, (BLOCK_QUERIES, 4 * samples.block_points))[:, :, None]
                pixels = tl.reshape(pixels, (BLOCK_QUERIES, 4 * samples.block_points))[:, :, None]
                values = tl.load(channel_ptrs(samples, value_ptr, plane, samples.pixels, pixels, channel), (pixels >= 0) & has_channel, 0)
                acc += tl.sum(weights * values.to(acc.dtype), 1)
            else:
                top_left_ptrs = channel_ptrs(samples, value_ptr, plane, samples.pixels, pixel[:, :, None], channel)
                for corner in tl.static_range(1 if samples.is_discrete else 4):
                    on_map, row_weight, column_weight = corner_of(y, x, is_inside, height, width, corner // 2, corner % 2)
                    step = offset_of(samples, corner // 2 * width + corner % 2, samples.heads * samples.channels)
                    values = tl.load(top_left_ptrs + step, on_map[:, :, None] & has_channel, 0)
                    acc += tl.sum((weight * row_weight * column_weight)[:, :, None] * values.to(acc.dtype), 1)
        first_pixel += height * width
        first_point += points

    output = tl.where(is_broken[:, None], float("nan"), acc)
    output_ptrs = channel_ptrs(samples, output_ptr, plane, samples.queries, query[:, None], channel[None, :])
    tl.store(output_ptrs, output, has_query[:, None] & has_channel[None, :])
