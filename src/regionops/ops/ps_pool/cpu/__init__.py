"""Position-sensitive pooling on the CPU, one vector of output channels at a time."""

import numpy as np

from regionops.ops.ps_pool.cpu.jobs import Jobs, Scratch, find_items, job_of, lanes_for, piece_of, run_jobs, taps_in
from regionops.ops.ps_pool.cpu.taps import EXTENT, Items, find_taps
from regionops.ops.ps_pool.options import DeformOptions, PositionSensitive
from regionops.ops.regions.arguments import BROKEN
from regionops.ops.regions.cpu import channels_first
from regionops.runtime.cpu import simd, slabs
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address, advance, load, multiply_add, store
from regionops.runtime.cpu.slabs import Window
from regionops.runtime.spec import ceil_divide

# NaN as float16 and as bfloat16 alike.
_HALF_NAN = 0x7FC0


def forward(options: PositionSensitive, threads: int, input: HostArray, boxes: HostArray, pooled: HostArray) -> None:
    deformed_forward(options, threads, input, boxes, None, pooled)


def deformed_forward(
    options: PositionSensitive,
    threads: int,
    input: HostArray,
    boxes: HostArray,
    offset: HostArray | None,
    pooled: HostArray,
) -> None:
    maps, pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
    items = find_items(options, boxes, offset, len(maps))
    pooled[items.images < 0] = 0
    pooled[items.images == BROKEN] = np.nan if pooled.dtype.kind == "f" else _HALF_NAN
    run_jobs(average_items, threads, items, maps, pooled)


def map_gradient(
    options: PositionSensitive, threads: int, gradient: HostArray, boxes: HostArray, result: HostArray
) -> None:
    deformed_map_gradient(options, threads, gradient, boxes, None, result)


def deformed_map_gradient(
    options: PositionSensitive,
    threads: int,
    gradient: HostArray,
    boxes: HostArray,
    offset: HostArray | None,
    result: HostArray,
) -> None:
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    run_jobs(spread_items, threads, find_items(options, boxes, offset, len(maps)), maps, gradient, writes_maps=True)


def offset_gradient(
    options: DeformOptions,
    threads: int,
    gradient: HostArray,
    input: HostArray,
    boxes: HostArray,
    offset: HostArray,
    result: HostArray,
) -> None:
    maps, gradient = channels_first(input, options.layout), channels_first(gradient, options.layout)
    items = find_items(options, boxes, offset, len(maps))
    (count, outputs, *bins), shifts = gradient.shape, items.offset.shape[1]
    lanes = lanes_for(items, gradient)
    shares = np.zeros((ceil_divide(outputs // (shifts // 2), lanes), *bins, count, shifts), boxes.dtype)
    # One register's worth of lanes, so that the running sums stay in registers.
    run_jobs(weigh_item_slopes, threads, items, maps, gradient, Constant(min(lanes, 32 // boxes.itemsize)), shares)
    result.fill(0)
    add_parts(items, shares, channels_first(result, options.layout))


@kernel
def average_items(
    first: int,
    last: int,
    jobs: Jobs,
    block: Constant,
    scratch: Scratch,
    items: Items,
    planes: HostArray,
    pooled: HostArray,
) -> None:
    lanes, sides = block.value, planes.shape[3:]
    slab, tile, down, across = address(scratch.slab), address(scratch.tile), taps_in(scratch, 0), taps_in(scratch, 1)
    zero = simd.zeros(slab, lanes)
    for number in range(first, last):
        job = job_of(number, jobs, items.rule, lanes)
        start, stop = piece_of(jobs.starts[job.image], jobs.starts[job.image + 1], jobs, job)
        if start == stop:
            continue
        slabs.pack(planes[job.position, :, job.channels], job.image, 0, Window(0, 0, *sides), slab, lanes)
        for box in jobs.order[start:stop]:
            place = tile
            for row in range(job.bins.top, job.bins.top + job.bins.rows):
                for column in range(job.bins.left, job.bins.left + job.bins.columns):
                    rows, columns = find_taps(items, box, job.class_, row, column, sides, down, across)
                    total = simd.full(zero, np.nan) if rows == BROKEN else zero
                    for y in range(rows):
                        line = advance(slab, down.cells[y] * sides[1] * lanes)
                        for x in range(columns):
                            values = load(line, across.cells[x] * lanes, zero)
                            total = multiply_add(down.weights[y] * across.weights[x], values, total)
                    store(place, 0, total)
                    place = advance(place, lanes)
            slabs.unpack(tile, lanes, pooled[:, job.channels], box, 0, job.bins)


@kernel
def spread_items(
    first: int,
    last: int,
    jobs: Jobs,
    block: Constant,
    scratch: Scratch,
    items: Items,
    planes: HostArray,
    gradient: HostArray,
) -> None:
    lanes, sides = block.value, planes.shape[3:]
    slab, tile, down, across = address(scratch.slab), address(scratch.tile), taps_in(scratch, 0), taps_in(scratch, 1)
    zero = simd.zeros(slab, lanes)
    for number in range(first, last):
        job = job_of(number, jobs, items.rule, lanes)
        top, bottom = piece_of(0, sides[0], jobs, job)
        window = Window(top, 0, bottom - top, sides[1])
        slabs.clear(slab, window, lanes)
        for box in jobs.order[jobs.starts[job.image] : jobs.starts[job.image + 1]]:
            slabs.pack(gradient[:, job.channels], box, 0, job.bins, tile, lanes)
            place = tile
            for row in range(job.bins.top, job.bins.top + job.bins.rows):
                for column in range(job.bins.left, job.bins.left + job.bins.columns):
                    rows, columns = find_taps(items, box, job.class_, row, column, sides, down, across)
                    upstream, place = load(place, 0, zero), advance(place, lanes)
                    for y in range(rows):
                        if not top <= down.cells[y] < bottom:
                            continue
                        line = advance(slab, (down.cells[y] - top) * sides[1] * lanes)
                        for x in range(columns):
                            weight, cell = down.weights[y] * across.weights[x], across.cells[x] * lanes
                            store(line, cell, multiply_add(weight, upstream, load(line, cell, zero)))
        slabs.unpack(slab, lanes, planes[job.position, :, job.channels], job.image, 0, window)


@kernel
def weigh_item_slopes(
    first: int,
    last: int,
    jobs: Jobs,
    block: Constant,
    scratch: Scratch,
    items: Items,
    planes: HostArray,
    gradient: HostArray,
    folded: Constant,
    shares: HostArray,
) -> None:
    """Each block of channels' share of the gradient for each item's shift."""
    lanes, sides = block.value, planes.shape[3:]
    slab, tile, down, across = address(scratch.slab), address(scratch.tile), taps_in(scratch, 0), taps_in(scratch, 1)
    wide, zero = simd.zeros(slab, lanes), simd.zeros(slab, folded.value)
    for number in range(first, last):
        job = job_of(number, jobs, items.rule, lanes)
        start, stop = piece_of(jobs.starts[job.image], jobs.starts[job.image + 1], jobs, job)
        if start == stop:
            continue
        slabs.pack(planes[job.position, :, job.channels], job.image, 0, Window(0, 0, *sides), slab, lanes)
        for box in jobs.order[start:stop]:
            slabs.pack(gradient[:, job.channels], box, 0, job.bins, tile, lanes)
            place = tile
            for row in range(job.bins.top, job.bins.top + job.bins.rows):
                for column in range(job.bins.left, job.bins.left + job.bins.columns):
                    rows, columns = find_taps(items, box, job.class_, row, column, sides, down, across)
                    upstream, place = load(place, 0, wide), advance(place, lanes)
                    by_x = by_y = zero
                    for y in range(rows):
                        line = advance(slab, down.cells[y] * sides[1] * lanes)
                        for x in range(columns):
                            product = simd.folded_product(upstream, load(line, across.cells[x] * lanes, wide), zero)
                            by_x = multiply_add(down.weights[y] * across.slopes[x], product, by_x)
                            by_y = multiply_add(down.slopes[y] * across.weights[x], product, by_y)
                    share = shares[job.block, row, column, box]
                    share[2 * job.class_] = simd.lane_sum(by_x) * items.spans[box, 1, EXTENT]
                    share[2 * job.class_ + 1] = simd.lane_sum(by_y) * items.spans[box, 0, EXTENT]


@kernel
def add_parts(items: Items, shares: HostArray, result: HostArray) -> None:
    """Add up the shares of each part, over its bins and over the blocks of channels."""
    blocks, bin_rows, bin_columns, count, shifts = shares.shape
    for box in range(count):
        for block in range(blocks):
            for row in range(bin_rows):
                for column in range(bin_columns):
                    part_row, part_column = items.parts[row], items.parts[bin_rows + column]
                    for shift in range(shifts):
                        result[box, shift, part_row, part_column] += (
                            shares[block, row, column, box, shift] * items.trans_std
                        )
