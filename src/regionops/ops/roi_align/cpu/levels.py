"""Assigning boxes to the levels of a pyramid. On the CPU, the levels then run one after another."""

from collections.abc import Iterator, Sequence

import numpy as np

from regionops.ops.common.cpu.axis_weights import Plan
from regionops.ops.common.cpu.boxes import Rois
from regionops.ops.common.cpu.jobs import channels_first
from regionops.ops.common.pooling import PADDING
from regionops.ops.roi_align.cpu.axis_weights import find_weights
from regionops.ops.roi_align.shapes import AnyOptions
from regionops.runtime.cpu.memory import HostArray


def each_level(
    options: AnyOptions, pyramid: Sequence[HostArray], boxes: HostArray
) -> Iterator[tuple[HostArray, Rois, Plan, HostArray]]:
    """Yield a level's NCHW maps, its RoIs and plan, and the order of its own boxes. The others count as padding."""
    levels = options.levels()
    if len(levels) > 1:
        with np.errstate(all="ignore"):
            areas = (boxes[:, 3] - boxes[:, 1]) * (boxes[:, 4] - boxes[:, 2])
        assigned = np.sum([areas >= boxes.dtype.type(level.min_area) for level in levels[1:]], 0)
    for index, level in enumerate(levels):
        maps = channels_first(pyramid[index], options.layout)
        own = boxes if len(levels) == 1 else np.where(assigned[:, None] == index, boxes, boxes.dtype.type(PADDING))
        rois, plan, _ = find_weights(options, level.scale, own, maps.shape)
        order = rois.order()
        yield maps, rois, plan, order if len(levels) == 1 else order[assigned[order] == index]
