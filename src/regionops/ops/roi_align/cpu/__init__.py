"""RoI align and precise RoI pooling on the CPU."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu import direct
from regionops.ops.common.cpu.jobs import Regions, channels_first
from regionops.ops.common.cpu.taps import Reading
from regionops.ops.common.pooling import PADDING
from regionops.ops.roi_align.cpu import backward, forward, forward_channels_last
from regionops.ops.roi_align.cpu.taps import find_taps
from regionops.ops.roi_align.shapes import AnyOptions, SingleMapOptions
from regionops.runtime.cpu.memory import HostArray


class _Level(NamedTuple):
    maps: HostArray
    regions: Regions
    reading: Reading
    order: HostArray
    """Of the boxes that belong to this level."""


def forward(options: AnyOptions, threads: int, *arrays: HostArray) -> None:
    *inputs, boxes, pooled = arrays
    for level in _levels(options, inputs, boxes):
        _average(threads, channels_first(pooled, options.layout), *level)


def _average(
    threads: int, pooled: HostArray, maps: HostArray, regions: Regions, reading: Reading, order: HostArray
) -> None:
    def through_slabs(part: slice) -> None:
        forward.average(threads, regions, order[part], maps, pooled, reading)

    if forward_channels_last.suits(maps):
        forward_channels_last.average(threads, maps, pooled, reading, regions, order, through_slabs)
    else:
        direct.average(threads, maps, pooled, reading, order, through_slabs)


def map_gradient(options: AnyOptions, threads: int, gradient: HostArray, boxes: HostArray, *results: HostArray) -> None:
    for level in _levels(options, results, boxes):
        _spread(threads, channels_first(gradient, options.layout), *level)


def _spread(
    threads: int, gradient: HostArray, maps: HostArray, regions: Regions, reading: Reading, order: HostArray
) -> None:
    def through_slabs(part: slice) -> None:
        backward.spread(threads, regions, order[part], maps, gradient, reading)

    direct.spread(threads, maps, gradient, reading, order, through_slabs)


def _levels(options: AnyOptions, pyramid: Sequence[HostArray], boxes: HostArray) -> Iterator[_Level]:
    levels = options.levels()
    if len(levels) > 1:
        with np.errstate(all="ignore"):
            areas = (boxes[:, 3] - boxes[:, 1]) * (boxes[:, 4] - boxes[:, 2])
        chosen = np.sum([areas >= boxes.dtype.type(level.least_area) for level in levels[1:]], 0)
    for number, level in enumerate(levels):
        maps = channels_first(pyramid[number], options.layout)
        own = boxes if len(levels) == 1 else np.where(chosen[:, None] == number, boxes, boxes.dtype.type(PADDING))
        regions, reading, _ = find_taps(options, level.scale, own, maps.shape)
        order = regions.order()
        yield _Level(maps, regions, reading, order if len(levels) == 1 else order[chosen[order] == number])


def box_gradient(
    options: SingleMapOptions, threads: int, gradient: HostArray, input: HostArray, boxes: HostArray, result: HostArray
) -> None:
    maps, gradient = channels_first(input, options.layout), channels_first(gradient, options.layout)
    regions, reading, slopes = find_taps(options, options.spatial_scale, boxes, maps.shape, with_slopes=True)
    backward.weigh(threads, regions, maps, gradient, reading, slopes, result)
