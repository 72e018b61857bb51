"""How kernels reach the pixels of one head, and how heads are shared among threads.

In `value` a head's pixels lie `M * D` elements apart, and so fall into a few of a cache's sets. A job that reads each
pixel many times first *packs* its head: it copies it to `(S, D)`, in the type of the sums. Strides and half types end
there too.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.jobs import accumulator_type
from regionops.ops.ms_deform_attn.cpu.samples import BLOCK, OFF_MAP, Corners, Samples
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import helper, inlined, specialised
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.simd import Pointer, address, advance, element_strides, line_length, no_unroll, prefetch
from regionops.runtime.spec import ceil_divide

CHUNK_PIXELS = 1024  # copied between two polls for Ctrl-C
# A head is packed if a pixel is read this often on average. At 1 read, packing takes twice the time of reading `value`
# directly, and at 11 reads, 0.6 times.
_MIN_READS_TO_PACK = 4
_JOBS_PER_THREAD = 4  # with this many, it matters little that some threads get one more


class Head(NamedTuple):
    """One head's pixels in one image. Each pixel's channels are adjacent."""

    data: Pointer
    pixel_stride: int
    channels: int
    off_map: Pointer  # one more pixel, which stands for all that is off the map


class Source(NamedTuple):
    """One thread's way of reading `value`."""

    value: HostArray  # (N, S, M, D)
    direct: HostArray  # `value` if it is read where it lies, and otherwise empty and in the type of the sums
    packed: HostArray  # (S + 1, D), or (1, D) if `value` is read directly. The last pixel is zeros


class Jobs(NamedTuple):
    """A job is one part of the queries of one head in one image."""

    total: int
    parts: int  # of each head
    part_length: int  # in queries
    threads: int
    packs: bool


def useful_threads(thread_count: int, value: HostArray, samples: Samples, packs: bool) -> int:
    """Threads that pack have a buffer each, and together those must not outgrow the inputs and the output."""
    images, pixels, heads, channels = value.shape
    queries = samples.weights.shape[1]
    # A corner's geometry counts as 8 channels, and four multiply-adds on cached pixels as moving one element.
    elements = images * heads * (queries * samples.corners * (channels + 8) // 4 + packs * pixels * channels)
    thread_count = threads.useful_count(thread_count, elements)
    if thread_count == 1 or not packs:
        return thread_count
    output_bytes = images * queries * heads * channels * value.itemsize
    room = value.nbytes + samples.locations.nbytes + samples.weights.nbytes + output_bytes
    return max(min(thread_count, room // max(pixels * channels * accumulator_type(value).itemsize, 1)), 1)


def plan_jobs(thread_count: int, value: HostArray, samples: Samples) -> Jobs:
    """For kernels that read `value`. No query depends on another, so the cuts have no bearing on the result."""
    images, pixels, heads, channels = value.shape
    queries = samples.weights.shape[1]
    can_be_direct = value.itemsize > 2 and (channels == 1 or value.strides[3] == value.itemsize)
    packs = not can_be_direct or queries * samples.corners >= _MIN_READS_TO_PACK * pixels
    thread_count = useful_threads(thread_count, value, samples, packs)
    # Each part packs its head again, so heads are cut only if there are too few to share out evenly.
    even_parts = thread_count // math.gcd(images * heads, thread_count)
    parts = min(even_parts, ceil_divide(_JOBS_PER_THREAD * thread_count, images * heads))
    part_length = ceil_divide(queries, parts * BLOCK) * BLOCK
    return Jobs(images * heads * parts, parts, part_length, thread_count, packs)


def allocate_source(value: HostArray, packs: bool) -> Source:
    dtype = accumulator_type(value)
    packed = aligned_empty((value.shape[1] + 1 if packs else 1, value.shape[3]), dtype)
    packed[-1] = 0
    return Source(value, np.empty((0, 0, 0, 0), dtype) if packs else value, packed)


@inlined
def job_extent(jobs: Jobs, job: int, samples: Samples) -> tuple[int, int, int, int]:
    """The job's image and head, its first query, and the one after its last."""
    queries, heads = samples.weights.shape[1:3]
    row, start = job // jobs.parts, job % jobs.parts * jobs.part_length
    return row // heads, row % heads, start, min(start + jobs.part_length, queries)


@helper
def load_head(source: Source, image: int, head: int) -> Head:
    value, direct, packed = source
    _, pixels, _, channels = value.shape
    image_stride, pixel_stride, head_stride, channel_stride = element_strides(value)
    offset = image * image_stride + head * head_stride
    if len(direct):
        return Head(advance(address(direct), offset), pixel_stride, channels, address(packed))
    for pixel in range(0, pixels, CHUNK_PIXELS):
        poll_interrupt()
        chunk, target = (
            advance(address(value), offset + pixel * pixel_stride),
            advance(address(packed), pixel * channels),
        )
        shape = channels, min(pixels - pixel, CHUNK_PIXELS)
        copy_matrix(chunk, (channel_stride, pixel_stride), target, (1, channels), shape)
    return packed_head(packed)


@inlined
def packed_head(packed: HostArray) -> Head:
    rows, channels = packed.shape
    return Head(address(packed), channels, channels, advance(address(packed), (rows - 1) * channels))


@inlined
def pixel_of(head: Head, pixel: int) -> Pointer:
    return advance(head.data, pixel * head.pixel_stride) if pixel != OFF_MAP else head.off_map


@helper
def prefetch_corners(head: Head, corners: Corners) -> None:
    """Start loading the first two cache lines of a query's corners. Unless a head is packed, most are in no cache."""
    for row in range(0, corners.length * BLOCK, BLOCK):
        no_unroll()
        pixel = pixel_of(head, corners.pixels[row])
        prefetch(pixel)
        prefetch(advance(pixel, min(line_length(pixel), head.channels - 1)))


def for_each_vector(function: Callable[..., None]) -> Callable[..., None]:
    """A helper for one query, which cuts the channels into vectors and calls `function` on each.

    Its arguments are `(head, corners, rows)`. `function` gets the vector's lanes, as a constant, and its first channel
    before those, and a `head` whose pointers have been advanced to that channel.
    """
    for_lanes = specialised(function)

    @inlined
    def dispatch(head: Head, corners: Corners, rows: Any) -> None:
        data, pixel_stride, channels, off_map = head
        channel = 0
        while channel < channels:
            rest = Head(advance(data, channel), pixel_stride, channels, advance(off_map, channel))
            if channel + 32 <= channels:
                for_lanes(32, channel, rest, corners, rows)
                channel += 32
            elif channel + 16 <= channels:
                for_lanes(16, channel, rest, corners, rows)
                channel += 16
            elif channel + 8 <= channels:
                for_lanes(8, channel, rest, corners, rows)
                channel += 8
            else:
                for_lanes(1, channel, rest, corners, rows)
                channel += 1

    return dispatch
