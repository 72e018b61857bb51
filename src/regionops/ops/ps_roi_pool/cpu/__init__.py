"""Position-sensitive pooling on the CPU, one vector of output channels at a time."""

import numpy as np

from regionops.ops.common.cpu import direct
from regionops.ops.common.cpu.jobs import channels_first
from regionops.ops.common.pooling import BROKEN, PADDING
from regionops.ops.ps_roi_pool.cpu.jobs import (
    Jobs,
    Scratch,
    job_of,
    piece_of,
    reads_little,
    room_in,
    row_in,
    run_jobs,
    window_of,
)
from regionops.ops.ps_roi_pool.cpu.stage import empty_stage, from_stage, item_in, to_stage
from regionops.ops.ps_roi_pool.cpu.taps import EXTENT, Items, find_taps, items_of, read_boxes
from regionops.ops.ps_roi_pool.shapes import AnyOptions, DeformOptions
from regionops.runtime.cpu import packing, simd
from regionops.runtime.cpu.interrupts import poll_interrupt
from regionops.runtime.cpu.jit import Constant, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import address, load, multiply_add, store


def forward(options: AnyOptions, threads: int, input: HostArray, boxes: HostArray, pooled: HostArray) -> None:
    def through_slabs(part: slice) -> None:
        _average(threads, items_of(options, reading._replace(images=reading.images[part]), spans), maps, pooled[part])

    maps, pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
    reading, spans = read_boxes(options, boxes, maps.shape)
    direct.average(threads, maps, pooled, reading, np.arange(len(boxes)), through_slabs)


def deformed_forward(
    options: AnyOptions, threads: int, input: HostArray, boxes: HostArray, offset: HostArray, pooled: HostArray
) -> None:
    maps, pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
    _average(threads, items_of(options, *read_boxes(options, boxes, maps.shape), offset), maps, pooled)


def _average(threads: int, items: Items, maps: HostArray, pooled: HostArray) -> None:
    stage = empty_stage(items, pooled, threads)
    stage[:, :, items.images == PADDING] = 0
    stage[:, :, items.images == BROKEN] = np.nan
    run_jobs(average_items, threads, items, maps, stage)
    from_stage(stage, pooled, threads)


def map_gradient(options: AnyOptions, threads: int, gradient: HostArray, boxes: HostArray, result: HostArray) -> None:
    def through_slabs(part: slice) -> None:
        _spread(threads, items_of(options, reading._replace(images=reading.images[part]), spans), maps, gradient[part])

    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    reading, spans = read_boxes(options, boxes, maps.shape)
    direct.spread(threads, maps, gradient, reading, np.arange(len(boxes)), through_slabs)


def deformed_map_gradient(
    options: AnyOptions, threads: int, gradient: HostArray, boxes: HostArray, offset: HostArray, result: HostArray
) -> None:
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    _spread(threads, items_of(options, *read_boxes(options, boxes, maps.shape), offset), maps, gradient)


def _spread(threads: int, items: Items, maps: HostArray, gradient: HostArray) -> None:
    run_jobs(spread_items, threads, items, maps, to_stage(items, gradient, threads), writes_maps=True)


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
    items = items_of(options, *read_boxes(options, boxes, maps.shape), offset)
    stage = to_stage(items, gradient, threads)
    classes, blocks, count, bin_rows, bin_columns, lanes = stage.shape
    shares = np.zeros((classes, blocks, bin_rows, bin_columns, count, 2), stage.dtype)
    # One register's worth of lanes, so that the running sums stay in registers.
    run_jobs(weigh_item_slopes, threads, items, maps, stage, Constant(min(lanes, 32 // stage.itemsize)), shares)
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
    stage: HostArray,
) -> None:
    lanes, sides = block.value, planes.shape[3:]
    slab, room = address(scratch.slab), room_in(scratch)
    zero = simd.zeros(slab, lanes)
    for number in range(first, last):
        job = job_of(number, jobs, items.rule, lanes)
        start, stop = piece_of(jobs.starts[job.image], jobs.starts[job.image + 1], jobs, job)
        maps, window = planes[job.position, :, job.channels], Window(0, 0, *sides)
        is_sparse = reads_little(items, job, jobs.order[start:stop], window)
        if not is_sparse:
            packing.pack(maps, job.image, 0, window, slab, lanes)
        for box in jobs.order[start:stop]:
            poll_interrupt()
            for row in range(*job.rows):
                for column in range(*job.columns):
                    down, rows, across, columns = find_taps(items, box, job.class_, row, column, sides, room)
                    if is_sparse and min(rows, columns) > 0:
                        window = window_of(down, rows, across, columns)
                        packing.pack(maps, job.image, 0, window, slab, lanes)
                    total = simd.full(zero, np.nan) if rows == BROKEN else zero
                    for y in range(rows):
                        line = row_in(slab, window, down.cells[y], lanes)
                        line_total = zero  # one running sum of a million cells would lose two digits
                        for x in range(columns):
                            simd.keep_rolled()
                            values = load(line, across.cells[x] * lanes, zero)
                            line_total = multiply_add(across.weights[x], values, line_total)
                        total = multiply_add(down.weights[y], line_total, total)
                    store(item_in(stage, job.class_, job.block, box, row, column), 0, total)


@kernel
def spread_items(
    first: int,
    last: int,
    jobs: Jobs,
    block: Constant,
    scratch: Scratch,
    items: Items,
    planes: HostArray,
    stage: HostArray,
) -> None:
    lanes, sides = block.value, planes.shape[3:]
    slab, room = address(scratch.slab), room_in(scratch)
    zero = simd.zeros(slab, lanes)
    for number in range(first, last):
        job = job_of(number, jobs, items.rule, lanes)
        top, bottom = piece_of(0, sides[0], jobs, job)
        window = Window(top, 0, bottom - top, sides[1])
        packing.clear(slab, window, lanes)
        for box in jobs.order[jobs.starts[job.image] : jobs.starts[job.image + 1]]:
            poll_interrupt()
            for row in range(*job.rows):
                for column in range(*job.columns):
                    upstream = load(item_in(stage, job.class_, job.block, box, row, column), 0, zero)
                    down, rows, across, columns = find_taps(items, box, job.class_, row, column, sides, room)
                    for y in range(rows):
                        if not top <= down.cells[y] < bottom:
                            continue
                        line = row_in(slab, window, down.cells[y], lanes)
                        for x in range(columns):
                            simd.keep_rolled()
                            weight, cell = down.weights[y] * across.weights[x], across.cells[x] * lanes
                            store(line, cell, multiply_add(weight, upstream, load(line, cell, zero)))
        packing.unpack(slab, lanes, planes[job.position, :, job.channels], job.image, 0, window)


@kernel
def weigh_item_slopes(
    first: int,
    last: int,
    jobs: Jobs,
    block: Constant,
    scratch: Scratch,
    items: Items,
    planes: HostArray,
    stage: HostArray,
    folded: Constant,
    shares: HostArray,
) -> None:
    """Each block of channels' share of the gradient for each item's shift."""
    lanes, sides = block.value, planes.shape[3:]
    slab, room = address(scratch.slab), room_in(scratch)
    wide, zero = simd.zeros(slab, lanes), simd.zeros(slab, folded.value)
    for number in range(first, last):
        job = job_of(number, jobs, items.rule, lanes)
        start, stop = piece_of(jobs.starts[job.image], jobs.starts[job.image + 1], jobs, job)
        maps, window = planes[job.position, :, job.channels], Window(0, 0, *sides)
        is_sparse = reads_little(items, job, jobs.order[start:stop], window)
        if not is_sparse:
            packing.pack(maps, job.image, 0, window, slab, lanes)
        for box in jobs.order[start:stop]:
            poll_interrupt()
            for row in range(*job.rows):
                for column in range(*job.columns):
                    upstream = load(item_in(stage, job.class_, job.block, box, row, column), 0, wide)
                    down, rows, across, columns = find_taps(items, box, job.class_, row, column, sides, room)
                    if is_sparse and min(rows, columns) > 0:
                        window = window_of(down, rows, across, columns)
                        packing.pack(maps, job.image, 0, window, slab, lanes)
                    by_x = by_y = zero
                    for y in range(rows):
                        line = row_in(slab, window, down.cells[y], lanes)
                        for x in range(columns):
                            simd.keep_rolled()
                            product = simd.folded_product(upstream, load(line, across.cells[x] * lanes, wide), zero)
                            by_x = multiply_add(down.weights[y] * across.slopes[x], product, by_x)
                            by_y = multiply_add(down.slopes[y] * across.weights[x], product, by_y)
                    share = shares[job.class_, job.block, row, column, box]
                    share[0] = simd.lane_sum(by_x) * items.spans[box, 1, EXTENT] * items.trans_std
                    share[1] = simd.lane_sum(by_y) * items.spans[box, 0, EXTENT] * items.trans_std


@kernel
def add_parts(items: Items, shares: HostArray, result: HostArray) -> None:
    """Add up the shares of each part, over its bins and over the blocks of channels."""
    classes, blocks, bin_rows, bin_columns, count, _ = shares.shape
    for class_, block, row, column in np.ndindex(classes, blocks, bin_rows, bin_columns):
        part = result[:, 2 * class_ :, items.parts[row], items.parts[bin_rows + column]]
        for box in range(count):
            part[box, 0] += shares[class_, block, row, column, box, 0]
            part[box, 1] += shares[class_, block, row, column, box, 1]
