"""The backward pass of `roi_pool`: adding each bin's `grad_output` to the pixel that its argmax names.

Many bins on a small map are accumulated in packed buffers, and the rest directly in `grad_input`. Where there is a
choice, both kernels add the boxes in the same order, and so give the same bits.
"""

import numpy as np

from regionops.ops.common.cpu import strategy
from regionops.ops.common.cpu.boxes import image_of
from regionops.ops.common.cpu.jobs import (
    Groups,
    channels_first,
    job_of,
    rows_of,
    run_in_parallel,
    run_jobs,
    tile_layout,
)
from regionops.ops.roi_pool.cpu.edges import bin_window, edges_of, find_edges
from regionops.ops.roi_pool.shapes import BackwardInputs, Grads, PoolOptions
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.clearing import clear
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, element_strides, load, no_unroll, store
from regionops.runtime.cpu.threads import useful_count
from regionops.runtime.spec import ceil_divide

# Use packed buffers from this many channels, and this many bins for each pixel of the maps. Of 96 cases with 1 to 1024
# boxes and 3 to 256 channels, three lost over a fifth by this choice, and at most a half.
_MIN_PACKED_CHANNELS, _MIN_PACKED_BINS = 32, 2
# A small bin compares each of its pixels with all lanes' argmax at once, which costs about as much as taking this many
# lanes one by one. It made 300 boxes of 7×7 bins and 512 channels a quarter faster.
_LANES_PER_PIXEL = 3
# A job of the direct kernel takes as many channels as make one cache line of argmax.
_DIRECT_CHANNELS = 16
# A bin takes the direct kernel a nanosecond, in which another kernel would move this many elements.
_DIRECT_BIN_COST = 4


def backward(options: PoolOptions, threads: int, x: BackwardInputs[HostArray], out: Grads[HostArray]) -> None:
    grad_input = channels_first(out.grad_input, options.layout)
    grad_output, argmax = channels_first(x.grad_output, options.layout), channels_first(x.argmax, "NHWC")
    if grad_input.shape[1] < _MIN_PACKED_CHANNELS and grad_input.itemsize > 2:
        _backward_direct(threads, grad_input, grad_output, x.boxes, argmax, np.arange(len(x.boxes)))
    else:
        _run_cheaper(threads, grad_input, grad_output, x.boxes, argmax, options)


def _run_cheaper(
    threads: int, grad_input: HostArray, grad: HostArray, boxes: HostArray, argmax: HostArray, options: PoolOptions
) -> None:
    def run_direct(part: slice) -> None:
        _backward_direct(threads, grad_input, grad, boxes, argmax, order[part])

    def run_packed(part: slice) -> None:
        lanes, tile_size, dtype = tile_layout(grad)
        tiles = (tile_size, dtype), (tile_size, np.int32)
        arguments = threads, rois, order[part], grad_input, grad, edges, argmax, Constant(lanes)
        run_jobs(roi_pool_grad_input_packed, *arguments, reads=reads, lanes=lanes, scratch=tiles, writes_maps=True)

    rois, edges, reads = find_edges(options, boxes, grad_input.shape)
    order = rois.order()
    if grad_input.itemsize == 2:  # half types are too coarse to accumulate in
        run_packed(strategy.ALL)
    else:
        strategy.run_chosen(run_direct, run_packed, grad.size < _MIN_PACKED_BINS * grad_input.size, grad)


def _backward_direct(
    threads: int, grad_input: HostArray, grad_output: HostArray, boxes: HostArray, argmax: HostArray, order: HostArray
) -> None:
    clear(grad_input, threads)
    blocks = ceil_divide(grad_input.shape[1], _DIRECT_CHANNELS)
    threads = useful_count(threads, _DIRECT_BIN_COST * grad_output.size)
    run_in_parallel(roi_pool_grad_input_direct, blocks, threads, order, boxes, grad_input, grad_output, argmax)


@kernel
def roi_pool_grad_input_packed(
    first: int,
    last: int,
    groups: Groups,
    storage: HostArray,  # (pixels, lanes), zeroed
    tile: HostArray,  # (bins * lanes,)
    argmax_tile: HostArray,  # (bins * lanes,)
    grad_input: HostArray,  # (N, C, H, W)
    grad_output: HostArray,  # (K, C, bin_rows, bin_columns)
    edges: HostArray,  # (K, bin_rows + bin_columns, 2)
    argmax: HostArray,  # like grad_output
    block_channels: Constant,
) -> None:
    """A job owns some rows of one image for one block of channels. It writes them out once the boxes have passed."""
    lanes = block_channels.value
    _, channels, bin_rows, bin_columns = grad_output.shape
    all_bins = Window(0, 0, bin_rows, bin_columns)
    zero, like_index = simd.zeros(address(tile), lanes), simd.zeros(address(argmax_tile), lanes)
    for job in range(first, last):
        packed, start, stop = job_of(job, groups, storage, channels, lanes)
        flushed = packed.window.top
        for rank in range(start, stop):
            poll_interrupt()
            box, next_box = groups.order[rank], groups.order[min(rank + 1, stop - 1)]
            top, bottom = rows_of(groups, box, packed)
            if top == bottom:
                continue
            if bottom > flushed + packed.capacity:
                packing.flush_rows(packed, grad_input, flushed, top)
                flushed = top
            packing.pack(grad_output, box, packed.channel, all_bins, address(tile), lanes)
            packing.pack(argmax, box, packed.channel, all_bins, address(argmax_tile), lanes)
            row_edges, column_edges = edges_of(edges, box, bin_rows)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    packing.prefetch_bin(grad_output, next_box, packed.channel, bin, lanes)
                    packing.prefetch_bin(argmax, next_box, packed.channel, bin, lanes)
                    grad, index = advance(address(tile), bin * lanes), advance(address(argmax_tile), bin * lanes)
                    window = _clip_rows(bin_window(row_edges, column_edges, bin_row, bin_column), top, bottom)
                    if window.rows * window.columns * _LANES_PER_PIXEL <= lanes:
                        _add_by_pixel(packed, window, load(grad, 0, zero), load(index, 0, like_index))
                    else:
                        _add_by_lane(packed, window, grad, index)
        packing.flush_rows(packed, grad_input, flushed, packed.window.top + packed.window.rows)


@inlined
def _clip_rows(bin: Window, top: int, bottom: int) -> Window:
    first = max(bin.top, top)
    return Window(first, bin.left, max(min(bin.top + bin.rows, bottom) - first, 0), bin.columns)


@inlined
def _add_by_pixel(packed: PackedBuffer, bin: Window, grad: Vector, index: Vector) -> None:
    """Lanes whose argmax is elsewhere get zero added, since a masked store in AVX2 is very slow on AMD's cores."""
    zero = simd.full(grad, 0)
    for y in range(bin.top, bin.top + bin.rows):
        row = packing.row_of(packed, y)
        for x in range(bin.left, bin.left + bin.columns):
            no_unroll()
            addend = simd.where_equal(index, y * packed.window.columns + x, grad, zero)
            store(row, x * packed.lanes, simd.multiply_add(1, addend, load(row, x * packed.lanes, zero)))


@inlined
def _add_by_lane(packed: PackedBuffer, bin: Window, grad: Pointer, index: Pointer) -> None:
    """The bin's rows are one range of indices in the map. In the ring buffer, that range may wrap around once."""
    width = packed.window.columns
    ring_size = packed.capacity * width
    ring_start = ((bin.top - packed.window.top) & (packed.capacity - 1)) * width
    for lane in range(packed.lanes):
        pixel = index[lane] - bin.top * width
        if np.uint64(pixel) < np.uint64(bin.rows * width):  # as unsigned, earlier pixels and -1 are too large
            slot = pixel + ring_start if pixel + ring_start < ring_size else pixel + ring_start - ring_size
            packed.data[slot * packed.lanes + lane] += grad[lane]


@kernel
def roi_pool_grad_input_direct(
    first: int,
    last: int,
    order: HostArray,  # the indices of the boxes to run
    boxes: HostArray,  # (K, 5)
    grad_input: HostArray,  # (N, C, H, W), dense and zeroed
    grad_output: HostArray,  # (K, C, bin_rows, bin_columns)
    argmax: HostArray,  # like grad_output
) -> None:
    """A job owns one block of channels of `grad_input`, and adds all boxes to it in order."""
    (images, channels, height, width), (_, _, bin_rows, bin_columns) = grad_input.shape, grad_output.shape
    target, source, indexed = element_strides(grad_input), element_strides(grad_output), element_strides(argmax)
    pixel_stride = target[3] if width > 1 else target[2]
    for block in range(first * _DIRECT_CHANNELS, last * _DIRECT_CHANNELS, _DIRECT_CHANNELS):
        for box in order:
            poll_interrupt()
            image = image_of(boxes, box, images)
            if image < 0:
                continue
            for channel in range(block, min(block + _DIRECT_CHANNELS, channels)):
                plane = advance(address(grad_input), image * target[0] + channel * target[1])
                for row in range(bin_rows):
                    grad = advance(address(grad_output), box * source[0] + channel * source[1] + row * source[2])
                    index = advance(address(argmax), box * indexed[0] + channel * indexed[1] + row * indexed[2])
                    for column in range(bin_columns):
                        no_unroll()
                        pixel = index[column * indexed[3]]
                        if np.uint64(pixel) < np.uint64(height * width):  # as unsigned, -1 is too large
                            plane[pixel * pixel_stride] += grad[column * source[3]]
