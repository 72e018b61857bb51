"""The copy of a chunk of the input that samples are read from.

Each vector of channels has a *plane* of `(rows, W + 1, lanes)` in the type of the sums. Its images lie one below the
other with a row of zeros between them, and each row starts with a pixel of zeros. So a sample needs no test for the
border: its four corners are always there. The first two rows are zeros too, and samples off the map read pixel 0.
"""

from regionops.ops.deform_conv.cpu.layer import ChannelPartition, ConvLayer
from regionops.ops.deform_conv.cpu.tiles import clear, pointer_to
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL
from regionops.runtime.cpu.simd import address, advance
from regionops.runtime.spec import ceil_divide

OFF_MAP = 0
TOP_ROWS = 2
ROWS_PER_JOB = 16


def pack_input(input: HostArray, planes: HostArray, partition: ChannelPartition, thread_count: int) -> None:
    def worker(turns: threads.JobRanges) -> None:
        for first, last in turns:
            _pack_rows(first, last, input, planes, partition.vectors)

    row_blocks = ceil_divide(TOP_ROWS + len(input) * (input.shape[2] + 1) + 1, ROWS_PER_JOB)
    jobs = row_blocks * (len(partition.vectors) - 1)
    threads.parallel_for(worker, jobs, threads.useful_count(thread_count, 2 * input.size))


def plane_pixels(layer: ConvLayer, images: int) -> int:
    """The last sample's last corner begins one more row. Rounding up starts each plane on a cache line."""
    return ceil_divide((TOP_ROWS + images * (layer.height + 1) + 1) * (layer.width + 1), PANEL) * PANEL


@inlined
def first_row(image: int, height: int) -> int:
    return TOP_ROWS + image * (height + 1)


@kernel
def _pack_rows(first: int, last: int, input: HostArray, planes: HostArray, vectors: HostArray) -> None:
    """One job copies a block of rows of one vector's plane, from the `(N, C, H, W)` input.

    `planes` is `(C, plane_pixels)`, and a vector's plane takes the room of its channels' rows.
    """
    images, _, height, width = input.shape
    for job in range(first, last):
        row_block, vector = divmod(job, len(vectors) - 1)
        channel, lanes = vectors[vector], vectors[vector + 1] - vectors[vector]
        for row in range(row_block * ROWS_PER_JOB, min((row_block + 1) * ROWS_PER_JOB, first_row(images, height) + 1)):
            target = advance(address(planes), channel * planes.shape[1] + row * (width + 1) * lanes)
            image, y = divmod(row - TOP_ROWS, height + 1)
            if 0 <= image < images and y < height:
                clear(target, lanes)
                source, steps = pointer_to(input, image, channel, y, 0)
                copy_matrix(source, steps, advance(target, lanes), (1, lanes), (lanes, width))
            else:
                clear(target, (width + 1) * lanes)
