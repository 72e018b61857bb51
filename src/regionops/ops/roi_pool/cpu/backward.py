"""Adding each bin's gradient to its winning cell. Both kernels add in the same order, and so give the same bits."""

import numpy as np

from regionops.ops.common.cpu import strategy
from regionops.ops.common.cpu.jobs import Groups, channels_first, image_of, job_of, rows_of, run_in_parallel, run_jobs
from regionops.ops.roi_pool.cpu.edges import cells_of, edges_of, find_edges
from regionops.ops.roi_pool.cpu.forward import _lanes_and_tiles
from regionops.ops.roi_pool.shapes import BackwardInputs, Grads, PoolOptions
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.clearing import clear
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import PackedBuffer, Window
from regionops.runtime.cpu.simd import Pointer, Vector, address, advance, keep_rolled, load, steps_of, store
from regionops.runtime.cpu.threads import worth_using
from regionops.runtime.spec import ceil_divide

CHANNELS_IN_PLACE = 16
"""For each job. Their winners are one cache line."""

# A small bin compares each of its cells with all lanes' winners at once, which costs about as much as taking this many
# lanes one by one. It made 300 boxes of 7×7 bins and 512 channels a quarter faster.
_LANES_PER_CELL = 3


@kernel
def reward_winners(
    first: int,
    last: int,
    groups: Groups,
    space: HostArray,
    tile: HostArray,
    winner_tile: HostArray,
    maps: HostArray,
    gradient: HostArray,
    edges: HostArray,
    winners: HostArray,
    block: Constant,
) -> None:
    lanes = block.value
    _, channels, bin_rows, bin_columns = gradient.shape
    all_bins = Window(0, 0, bin_rows, bin_columns)
    zero, nobody = simd.zeros(address(tile), lanes), simd.zeros(address(winner_tile), lanes)
    for number in range(first, last):
        slab, start, stop = job_of(number, groups, space, channels, lanes)
        flushed = slab.window.top
        for position in range(start, stop):
            poll_interrupt()
            box, following = groups.order[position], groups.order[min(position + 1, stop - 1)]
            top, bottom = rows_of(groups, box, slab)
            if top == bottom:
                continue
            if bottom > flushed + slab.capacity:
                packing.flush_rows(slab, maps, flushed, top)
                flushed = top
            packing.pack(gradient, box, slab.channel, all_bins, address(tile), lanes)
            packing.pack(winners, box, slab.channel, all_bins, address(winner_tile), lanes)
            rows, columns = edges_of(edges, box, bin_rows)
            for bin_row in range(bin_rows):
                for bin_column in range(bin_columns):
                    bin = bin_row * bin_columns + bin_column
                    packing.prefetch_part(gradient, following, slab.channel, bin, lanes)
                    packing.prefetch_part(winners, following, slab.channel, bin, lanes)
                    upstream, chosen = advance(address(tile), bin * lanes), advance(address(winner_tile), bin * lanes)
                    cells = _within(cells_of(rows, columns, bin_row, bin_column), top, bottom)
                    if cells.rows * cells.columns * _LANES_PER_CELL <= lanes:
                        _reward_by_cell(slab, cells, load(upstream, 0, zero), load(chosen, 0, nobody))
                    else:
                        _reward_by_lane(slab, cells, upstream, chosen)
        packing.flush_rows(slab, maps, flushed, slab.window.top + slab.window.rows)


@inlined
def _within(cells: Window, top: int, bottom: int) -> Window:
    first = max(cells.top, top)
    return Window(first, cells.left, max(min(cells.top + cells.rows, bottom) - first, 0), cells.columns)


@inlined
def _reward_by_cell(slab: PackedBuffer, cells: Window, upstream: Vector, chosen: Vector) -> None:
    """Other lanes get zero added. Sparing them would take a masked store, which in AVX2 is very slow on AMD's cores."""
    zero = simd.full(upstream, 0)
    for row in range(cells.top, cells.top + cells.rows):
        line = packing.row_of(slab, row)
        for column in range(cells.left, cells.left + cells.columns):
            keep_rolled()
            reward = simd.where_equal(chosen, row * slab.window.columns + column, upstream, zero)
            store(line, column * slab.lanes, simd.multiply_add(1, reward, load(line, column * slab.lanes, zero)))


@inlined
def _reward_by_lane(slab: PackedBuffer, cells: Window, upstream: Pointer, chosen: Pointer) -> None:
    """The bin's rows are one run of cells in the map. In the slab, the run may wrap around once."""
    width = slab.window.columns
    ring, shift = slab.capacity * width, ((cells.top - slab.window.top) & (slab.capacity - 1)) * width
    for lane in range(slab.lanes):
        cell = chosen[lane] - cells.top * width
        if np.uint64(cell) < np.uint64(cells.rows * width):  # as unsigned, earlier cells and -1 are too large
            place = cell + shift if cell + shift < ring else cell + shift - ring
            slab.data[place * slab.lanes + lane] += upstream[lane]


@kernel
def reward_in_place(
    first: int, last: int, order: HostArray, boxes: HostArray, maps: HostArray, gradient: HostArray, winners: HostArray
) -> None:
    """A job is one block of channels. The maps are dense, and start as zeros."""
    (images, channels, height, width), (_, _, bin_rows, bin_columns) = maps.shape, gradient.shape
    target, source, chooser = steps_of(maps), steps_of(gradient), steps_of(winners)
    cell_step = target[3] if width > 1 else target[2]
    for block in range(first * CHANNELS_IN_PLACE, last * CHANNELS_IN_PLACE, CHANNELS_IN_PLACE):
        for box in order:
            poll_interrupt()
            image = image_of(boxes, box, images)
            if image < 0:
                continue
            for channel in range(block, min(block + CHANNELS_IN_PLACE, channels)):
                plane = advance(address(maps), image * target[0] + channel * target[1])
                for row in range(bin_rows):
                    upstream = advance(address(gradient), box * source[0] + channel * source[1] + row * source[2])
                    chosen = advance(address(winners), box * chooser[0] + channel * chooser[1] + row * chooser[2])
                    for column in range(bin_columns):
                        keep_rolled()
                        cell = chosen[column * chooser[3]]
                        if np.uint64(cell) < np.uint64(height * width):  # as unsigned, -1 is too large
                            plane[cell * cell_step] += upstream[column * source[3]]


# The gradient goes through slabs if it has this many channels, and this many bins for each cell of the maps. Of 96
# cases with 1 to 1024 boxes and 3 to 256 channels, three lost over a fifth by this choice, and at most a half.
_SLAB_CHANNELS, _SLAB_BINS = 32, 2
# In place a bin takes a nanosecond, in which a kernel would move this many elements.
_REWARD_COST = 4


def backward(options: PoolOptions, threads: int, x: BackwardInputs[HostArray], out: Grads[HostArray]) -> None:
    gradient, boxes, winners, result = x.grad_output, x.boxes, x.argmax, out.grad_input
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    winners = channels_first(winners, "NHWC")
    if maps.shape[1] < _SLAB_CHANNELS and maps.itemsize > 2:
        _reward_in_place(threads, maps, gradient, boxes, winners, np.arange(len(boxes)))
    else:
        _reward(threads, maps, gradient, boxes, winners, options)


def _reward(
    threads: int, maps: HostArray, gradient: HostArray, boxes: HostArray, winners: HostArray, options: PoolOptions
) -> None:
    def in_place(part: slice) -> None:
        _reward_in_place(threads, maps, gradient, boxes, winners, order[part])

    def through_slabs(part: slice) -> None:
        lanes, tiles = _lanes_and_tiles(gradient)
        arguments = regions, order[part], maps, gradient, edges, winners, Constant(lanes)
        run_jobs(reward_winners, threads, *arguments, reads=reads, lanes=lanes, scratch=tiles, writes_maps=True)

    regions, edges, reads = find_edges(options, boxes, maps.shape)
    order = regions.order()
    if maps.itemsize == 2:  # too short to hold running sums
        through_slabs(strategy.ALL)
    else:
        strategy.take_the_quicker(in_place, through_slabs, gradient.size < _SLAB_BINS * maps.size, gradient)


def _reward_in_place(
    threads: int, maps: HostArray, gradient: HostArray, boxes: HostArray, winners: HostArray, order: HostArray
) -> None:
    clear(maps, threads)
    blocks, threads = ceil_divide(maps.shape[1], CHANNELS_IN_PLACE), worth_using(threads, _REWARD_COST * gradient.size)
    run_in_parallel(reward_in_place, blocks, threads, order, boxes, maps, gradient, winners)
