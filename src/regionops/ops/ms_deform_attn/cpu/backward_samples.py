"""The gradients of the locations and weights. Both follow from the dot products of `grad_output` with the corners."""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.jobs import accumulator_type
from regionops.ops.ms_deform_attn.cpu import heads
from regionops.ops.ms_deform_attn.cpu.heads import Head, Jobs, Source, for_each_vector, pixel_of
from regionops.ops.ms_deform_attn.cpu.samples import (
    BLOCK,
    CORNERS,
    OFF_MAP,
    Block,
    Corners,
    Samples,
    Tables,
    allocate_tables,
    as_pointers,
    corners_of,
    first_row,
    load_grad_output,
    locate,
    prefetch_row,
    prefetch_samples,
)
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.simd import Pointer, address, advance, element_strides, load


class _Arrays(NamedTuple):
    grad_output: HostArray  # (N, Q, M, D)
    grad_locations: HostArray  # (N, Q, M, 2 * points), with an empty last axis if it is not needed
    grad_weights: HostArray  # (N, Q, M, points), likewise


def backward_samples(
    thread_count: int,
    grad_output: HostArray,
    value: HostArray,
    samples: Samples,
    grad_locations: HostArray,
    grad_weights: HostArray,
) -> None:
    rows, dtype = grad_output.shape[:3], accumulator_type(value)
    arrays = _Arrays(grad_output, grad_locations.reshape(*rows, -1), grad_weights.reshape(*rows, -1))
    jobs = heads.plan_jobs(thread_count, value, samples)

    def worker(turns: threads.JobRanges) -> None:
        source, tables = heads.allocate_source(value, jobs.packs), allocate_tables(samples, dtype)
        grad_block, dots = aligned_empty((BLOCK, value.shape[3]), dtype), np.zeros((BLOCK, samples.corners), dtype)
        for first, last in turns:
            _grad_samples(first, last, jobs, samples, source, arrays, tables, grad_block, dots)

    threads.parallel_for(worker, jobs.total, jobs.threads)


@kernel
def _grad_samples(
    first: int,
    last: int,
    jobs: Jobs,
    samples: Samples,
    source: Source,
    arrays: _Arrays,
    table_arrays: Tables,
    grad_block: HostArray,  # (BLOCK, D)
    dots: HostArray,  # (BLOCK, corners)
) -> None:
    """One job computes the gradients of one head's samples for a range of queries in one image."""
    tables, corners = as_pointers(table_arrays), samples.corners
    for job in range(first, last):
        image, head, start, stop = heads.job_extent(jobs, job, samples)
        pixels = heads.load_head(source, image, head)
        for first_query in range(start, stop, BLOCK):
            block = Block(image, head, first_query, min(stop - first_query, BLOCK))
            locate(samples, block, tables)
            load_grad_output(arrays.grad_output, block, address(grad_block))
            for query in range(block.queries):
                poll_interrupt()
                prefetch_samples(samples, block, query)
                if not jobs.packs and query + 1 < block.queries:
                    heads.prefetch_corners(pixels, corners_of(samples, tables, query + 1))
                prefetch_row(arrays.grad_output, block, query, pixels.channels)
                prefetch_row(arrays.grad_locations, block, query, arrays.grad_locations.shape[3])
                prefetch_row(arrays.grad_weights, block, query, arrays.grad_weights.shape[3])
                rows = advance(address(grad_block), query * pixels.channels), advance(address(dots), query * corners)
                _dot_corners(pixels, corners_of(samples, tables, query), rows)
            _transpose_dots(address(dots), corners, tables)
            if not samples.is_discrete:
                _differentiate_bilinear(samples.levels, tables)
            _store_rows(tables.locations, block, arrays.grad_locations)
            _store_rows(tables.corner_weights if samples.is_discrete else tables.weights, block, arrays.grad_weights)


@for_each_vector
def _dot_corners(lanes: int, channel: int, head: Head, corners: Corners, rows: tuple[Pointer, Pointer]) -> None:
    grad_row, dots = rows
    grad, zeros = load(grad_row, channel, simd.zeros(grad_row, lanes)), simd.zeros(dots, CORNERS)
    for corner in range(0, corners.length, CORNERS):
        simd.no_unroll()
        pixels = advance(corners.pixels, corner * BLOCK)
        upper = load(pixel_of(head, pixels[0]), 0, grad), load(pixel_of(head, pixels[BLOCK]), 0, grad)
        lower = load(pixel_of(head, pixels[2 * BLOCK]), 0, grad), load(pixel_of(head, pixels[3 * BLOCK]), 0, grad)
        simd.store(dots, corner, simd.add_dots(grad, upper + lower, load(dots, corner, zeros) if channel else zeros))


@helper
def _transpose_dots(dots: Pointer, corners: int, tables: Tables) -> None:
    """Replace `corner_weights` with the dot products. Off the map they are 0, even if `grad_output` is NaN."""
    copy_matrix(dots, (1, corners), tables.corner_weights, (BLOCK, 1), (corners, BLOCK))
    zero, integers = simd.zeros(dots, BLOCK), simd.zeros(tables.corner_pixels, BLOCK)
    for row in range(0, corners * BLOCK, BLOCK):
        pixels, found = load(tables.corner_pixels, row, integers), load(tables.corner_weights, row, zero)
        simd.store(tables.corner_weights, row, simd.where_equal(pixels, OFF_MAP, zero, found))


@helper
def _differentiate_bilinear(levels: HostArray, tables: Tables) -> None:
    """From the dot products in `corner_weights`, replace `locations` and `weights` with their gradients."""
    zero = simd.zeros(tables.weights, BLOCK)
    for point in range(len(levels)):
        locations, weights = advance(tables.locations, 2 * point * BLOCK), advance(tables.weights, point * BLOCK)
        dots = advance(tables.corner_weights, CORNERS * point * BLOCK)
        frac_x, frac_y, weight = load(locations, 0, zero), load(locations, BLOCK, zero), load(weights, 0, zero)
        rest_x, rest_y = 1 - frac_x, 1 - frac_y
        upper_left, upper_right = load(dots, 0, zero), load(dots, BLOCK, zero)
        lower_left, lower_right = load(dots, 2 * BLOCK, zero), load(dots, 3 * BLOCK, zero)
        upper, lower = rest_x * upper_left + frac_x * upper_right, rest_x * lower_left + frac_x * lower_right
        grad_x = rest_y * (upper_right - upper_left) + frac_y * (lower_right - lower_left)
        simd.store(locations, 0, grad_x * weight * levels[point, 1])
        simd.store(locations, BLOCK, (lower - upper) * weight * levels[point, 0])
        simd.store(weights, 0, rest_y * upper + frac_y * lower)


@inlined
def _store_rows(table: Pointer, block: Block, grad: HostArray) -> None:
    """Transpose a table into its block of an `(N, Q, M, rows of the table)` gradient."""
    rows, query_stride = grad.shape[3], element_strides(grad)[1]
    copy_matrix(table, (BLOCK, 1), first_row(grad, block), (1, query_stride), (rows, block.queries))
