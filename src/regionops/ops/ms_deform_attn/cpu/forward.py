"""The forward pass. A query's sum stays in registers while its corners are added, a vector of channels at a time."""

from typing import Any

import numpy as np

from regionops.ops.ms_deform_attn.cpu import heads
from regionops.ops.ms_deform_attn.cpu.heads import Head, Jobs, Source, for_each_vector, pixel_of
from regionops.ops.ms_deform_attn.cpu.samples import (
    BLOCK,
    Block,
    Corners,
    Samples,
    Tables,
    allocate_tables,
    as_pointers,
    corners_of,
    describe_samples,
    first_row,
    locate,
    prefetch_row,
    prefetch_samples,
)
from regionops.ops.ms_deform_attn.shapes import Inputs, Options, Outputs
from regionops.runtime.cpu import simd, threads
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, advance, element_strides, load, multiply_add

_HALF_NAN = 0x7FFF  # in both 16-bit formats


def forward(options: Options, thread_count: int, x: Inputs[HostArray], out: Outputs[HostArray]) -> None:
    samples = describe_samples(options, x)
    if samples is None:
        out.output.fill(_HALF_NAN if out.output.itemsize == 2 else np.nan)
        return
    output = out.output.reshape(*out.output.shape[:2], *x.value.shape[2:])
    jobs = heads.plan_jobs(thread_count, x.value, samples)

    def worker(turns: threads.JobRanges) -> None:
        source = heads.allocate_source(x.value, jobs.packs)
        tables = allocate_tables(samples, source.packed.dtype)
        for first, last in turns:
            _attend(first, last, jobs, samples, source, tables, output)

    threads.parallel_for(worker, jobs.total, jobs.threads)


@kernel
def _attend(
    first: int,
    last: int,
    jobs: Jobs,
    samples: Samples,
    source: Source,
    table_arrays: Tables,
    output: HostArray,  # (N, Q, M, D)
) -> None:
    """One job computes one head's output for a range of queries in one image."""
    tables = as_pointers(table_arrays)
    for job in range(first, last):
        image, head, start, stop = heads.job_extent(jobs, job, samples)
        pixels = heads.load_head(source, image, head)
        for first_query in range(start, stop, BLOCK):
            block = Block(image, head, first_query, min(stop - first_query, BLOCK))
            locate(samples, block, tables)
            for query in range(block.queries):
                poll_interrupt()
                prefetch_samples(samples, block, query)
                if not jobs.packs and query + 1 < block.queries:
                    heads.prefetch_corners(pixels, corners_of(samples, tables, query + 1))
                prefetch_row(output, block, query, pixels.channels)
                row = advance(first_row(output, block), query * element_strides(output)[1])
                _sum_corners(pixels, corners_of(samples, tables, query), (tables.nan_or_zero[query], row))


@for_each_vector
def _sum_corners(lanes: int, channel: int, head: Head, corners: Corners, rows: tuple[Any, Pointer]) -> None:
    """Even and odd corners have a sum each, so that a multiply-add need not wait for the one before."""
    (pixels, weights, count), (nan_or_zero, output) = corners, rows
    zero = simd.zeros(head.data, lanes)
    even, odd = simd.full(zero, nan_or_zero), zero
    for row in range(0, count * BLOCK, 2 * BLOCK):
        simd.no_unroll()
        even = multiply_add(weights[row], load(pixel_of(head, pixels[row]), 0, zero), even)
        odd = multiply_add(weights[row + BLOCK], load(pixel_of(head, pixels[row + BLOCK]), 0, zero), odd)
    simd.store(output, channel, even + odd)
