"""The gradient of `value`. Heads share no pixel, so each belongs to one job, which adds its samples in order."""

from regionops.ops.common.cpu.jobs import accumulator_type
from regionops.ops.ms_deform_attn.cpu import heads
from regionops.ops.ms_deform_attn.cpu.heads import CHUNK_PIXELS, Head, for_each_vector, pixel_of
from regionops.ops.ms_deform_attn.cpu.samples import (
    BLOCK,
    Block,
    Corners,
    Samples,
    Tables,
    allocate_tables,
    as_pointers,
    corners_of,
    load_grad_output,
    locate,
    prefetch_row,
    prefetch_samples,
)
from regionops.runtime.cpu import copies, simd, threads
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, kernel
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix, is_streamed
from regionops.runtime.cpu.simd import Pointer, address, advance, element_strides, load, multiply_add


def backward_value(thread_count: int, grad_output: HostArray, samples: Samples, grad_value: HostArray) -> None:
    images, pixels, head_count, channels = grad_value.shape
    dtype = accumulator_type(grad_value)

    def worker(turns: threads.JobRanges) -> None:
        tables, grad_block = allocate_tables(samples, dtype), aligned_empty((BLOCK, channels), dtype)
        packed = aligned_empty((pixels + 1, channels), dtype)
        packed.fill(0)
        for first, last in turns:
            _grad_value(first, last, grad_output, samples, tables, grad_block, packed, grad_value)

    thread_count = heads.useful_threads(thread_count, grad_value, samples, packs=True)
    threads.parallel_for(worker, images * head_count, thread_count)


@kernel
def _grad_value(
    first: int,
    last: int,
    grad_output: HostArray,  # (N, Q, M, D)
    samples: Samples,
    table_arrays: Tables,
    grad_block: HostArray,  # (BLOCK, D)
    packed: HostArray,  # (S + 1, D): zeros before and after a job, but for the last pixel, which is never used
    grad_value: HostArray,  # (N, S, M, D)
) -> None:
    """One job sums the gradient of one head in one image in `packed`, and then writes it out."""
    tables, sums = as_pointers(table_arrays), heads.packed_head(packed)
    _, queries, head_count, channels = grad_output.shape
    for job in range(first, last):
        image, head = job // head_count, job % head_count
        for first_query in range(0, queries, BLOCK):
            block = Block(image, head, first_query, min(queries - first_query, BLOCK))
            locate(samples, block, tables)
            load_grad_output(grad_output, block, address(grad_block))
            for query in range(block.queries):
                poll_interrupt()
                prefetch_samples(samples, block, query)
                prefetch_row(grad_output, block, query, channels)
                _add_to_corners(
                    sums, corners_of(samples, tables, query), advance(address(grad_block), query * channels)
                )
        _flush(sums, grad_value, image, head)


@for_each_vector
def _add_to_corners(lanes: int, channel: int, sums: Head, corners: Corners, grad_row: Pointer) -> None:
    pixels, weights, count = corners
    grad = load(grad_row, channel, simd.zeros(grad_row, lanes))
    for row in range(0, count * BLOCK, BLOCK):
        simd.no_unroll()
        pixel = pixel_of(sums, pixels[row])
        simd.store(pixel, 0, multiply_add(weights[row], grad, load(pixel, 0, grad)))


@helper
def _flush(sums: Head, grad_value: HostArray, image: int, head: int) -> None:
    """Write the sums to one head of `grad_value`, and zero each chunk of them while it is in cache."""
    _, pixels, _, channels = grad_value.shape
    image_stride, pixel_stride, head_stride, _ = element_strides(grad_value)
    for pixel in range(0, pixels, CHUNK_PIXELS):
        poll_interrupt()
        chunk = advance(sums.data, pixel * channels)
        target = advance(address(grad_value), image * image_stride + pixel * pixel_stride + head * head_stride)
        strides, shape = (1, pixel_stride), (channels, min(pixels - pixel, CHUNK_PIXELS))
        if not (is_streamed(grad_value) and copies.stream(chunk, channels, target, strides, shape)):
            copy_matrix(chunk, (1, channels), target, strides, shape)
        for offset in range(shape[0] * shape[1]):
            chunk[offset] = 0
