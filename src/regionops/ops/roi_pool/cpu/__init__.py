"""RoI pool on the CPU."""

import numpy as np

from regionops.ops.regions.cpu import channels_first, run_jobs, share_jobs, sum_type, ways
from regionops.ops.roi_pool.api import PoolOptions
from regionops.ops.roi_pool.cpu.edges import find_edges
from regionops.ops.roi_pool.cpu.maxima import take_maxima
from regionops.ops.roi_pool.cpu.rewards import CHANNELS_IN_PLACE, reward_in_place, reward_winners
from regionops.runtime.cpu import slabs
from regionops.runtime.cpu.clearing import clear
from regionops.runtime.cpu.jit import Constant
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.threads import worth_using
from regionops.runtime.spec import ceil_divide

_NO_WINNERS = np.empty((0, 0, 0, 0), np.int32)

# The gradient goes through slabs if it has this many channels, and this many bins for each cell of the maps. Of 96
# cases with 1 to 1024 boxes and 3 to 256 channels, three lost over a fifth by this choice, and at most a half.
_SLAB_CHANNELS, _SLAB_BINS = 32, 2
# In place a bin takes a nanosecond, in which a kernel would move this many elements.
_REWARD_COST = 4


def forward(options: PoolOptions, threads: int, input: HostArray, boxes: HostArray, pooled: HostArray) -> None:
    forward_with_winners(options, threads, input, boxes, pooled, _NO_WINNERS)


def forward_with_winners(
    options: PoolOptions, threads: int, input: HostArray, boxes: HostArray, pooled: HostArray, winners: HostArray
) -> None:
    maps, pooled = channels_first(input, options.layout), channels_first(pooled, options.layout)
    regions, edges, reads = find_edges(options, boxes, maps.shape)
    lanes, tiles = _lanes_and_tiles(pooled)
    arguments = maps, pooled, edges, channels_first(winners, "NHWC"), Constant(lanes)
    run_jobs(take_maxima, threads, regions, regions.order(), *arguments, reads=reads, lanes=lanes, scratch=tiles)


def map_gradient(
    options: PoolOptions, threads: int, gradient: HostArray, boxes: HostArray, winners: HostArray, result: HostArray
) -> None:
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
        through_slabs(ways.ALL)
    else:
        ways.take_the_quicker(in_place, through_slabs, gradient.size < _SLAB_BINS * maps.size, gradient)


def _reward_in_place(
    threads: int, maps: HostArray, gradient: HostArray, boxes: HostArray, winners: HostArray, order: HostArray
) -> None:
    clear(maps, threads)
    blocks, threads = ceil_divide(maps.shape[1], CHANNELS_IN_PLACE), worth_using(threads, _REWARD_COST * gradient.size)
    share_jobs(reward_in_place, blocks, threads, order, boxes, maps, gradient, winners)


def _lanes_and_tiles(pooled: HostArray) -> tuple[int, list[tuple[int, type]]]:
    """A slab's lanes, and the sizes and types of the tiles for one box's values and winners."""
    dtype, (_, channels, rows, columns) = sum_type(pooled), pooled.shape
    lanes = slabs.lanes_for(channels, dtype.itemsize)
    return lanes, [(rows * columns * lanes, dtype.type), (rows * columns * lanes, np.int32)]
