"""The steps of `greedy` that differ between upright and rotated boxes. It calls them as methods of a `Criterion`.

The grid and the buckets hold upright boxes: for rotated ones, their bounds.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.common.cpu.iou import BoxWithArea, intersection_area, iou
from regionops.ops.common.cpu.rotated_pairs import (
    QUEUE_LENGTH,
    BoxTable,
    box_at,
    empty_table,
    fill_table,
    queued_overlaps,
)
from regionops.ops.common.rotated import AngleUnit, angle_unit
from regionops.ops.nms.cpu import buckets
from regionops.ops.nms.cpu.buckets import LANES, BucketTable
from regionops.ops.nms.search_limits import SearchLimits, rotated_limits, upright_limits
from regionops.ops.nms.shapes import ROTATED_MARGIN, GreedyOptions, RotatedOptions
from regionops.runtime.cpu.arithmetic import lanes_above, lanes_below, lanes_equal, lowest_bit
from regionops.runtime.cpu.casts import rounded
from regionops.runtime.cpu.jit import method
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import address, advance, element_strides, gather, on_stack, store, zeros


class KeptBox(NamedTuple):
    box: BoxWithArea
    label: int
    rank: int


class UprightCriterion(NamedTuple):
    threshold: Any
    limits: SearchLimits
    bounds_threshold: Any  # an IoU of two boxes' bounds above this proves a match
    offset: Any  # in the type of the buckets
    has_labels: bool

    def gather_boxes(self, table: BucketTable, boxes: HostArray) -> None:
        (row_stride, column_stride), like = element_strides(boxes), zeros(table.sorted_boxes, 4)
        for rank in range(table.length):
            row = max(table.slot_of_rank[rank], 0) * row_stride
            store(table.sorted_boxes, 4 * rank, gather(address(boxes), row, column_stride, 4, like))

    def prepare_slots(self, table: BucketTable, num_slots: int) -> None:
        pass

    def suppress_slots(self, table: BucketTable, first: int, stop: int, kept: KeptBox) -> None:
        for block in range(first // LANES, (stop + LANES - 1) // LANES):
            lanes = lanes_above(iou(kept.box, buckets.block_boxes(table, block), self.offset), self.threshold)
            if self.has_labels:
                lanes &= lanes_equal(buckets.block_labels(table, block), kept.label)
            table.suppressed[block] |= lanes

    def finish(self, table: BucketTable) -> None:
        pass


class RotatedCriterion(NamedTuple):
    """A pair is queued for the exact test if the bounds' intersection is large enough to be that of a match.

    `IoU > t` is the same as `intersection > t / (1 + t) * (area_a + area_b)`. The blocks hold each box's term of that
    in the place of its area. A match also needs the smaller area to be above `t` times the larger.
    """

    threshold: Any
    limits: SearchLimits
    bounds_threshold: Any  # infinite, since two thin boxes that cross can have the same bounds
    offset: Any
    has_labels: bool
    min_area_ratio: float
    overlap_per_area: float
    unit: AngleUnit
    rows: HostArray  # (length, 5): the boxes by rank
    boxes: BoxTable  # likewise
    queue: HostArray  # (1 + 2 * QUEUE_LENGTH,): the number of pairs, the kept box's rank for each, and the other's

    def gather_boxes(self, table: BucketTable, boxes: HostArray) -> None:
        for rank in range(table.length):
            for column in range(5):
                address(self.rows)[5 * rank + column] = boxes[np.uint64(max(table.slot_of_rank[rank], 0)), column]
        fill_table(self.rows, self.unit, self.boxes)
        for rank in range(table.length):
            bounds = gather(address(self.boxes.bounds), rank, self.boxes.bounds.shape[1], 4, zeros(table.blocks, 4))
            store(table.sorted_boxes, 4 * rank, bounds)

    def prepare_slots(self, table: BucketTable, num_slots: int) -> None:
        self.queue[0] = 0
        for slot in range(num_slots):
            min_overlap = self.overlap_per_area * box_at(self.boxes, table.rank_of_slot[slot]).area
            buckets.replace_area(table, slot, -np.inf if self.threshold < 0 else min_overlap)

    def suppress_slots(self, table: BucketTable, first: int, stop: int, kept: KeptBox) -> None:
        queue, min_overlap = address(self.queue), self.overlap_per_area * box_at(self.boxes, kept.rank).area
        for block in range(first // LANES, (stop + LANES - 1) // LANES):
            others = buckets.block_boxes(table, block)
            lanes = lanes_above(intersection_area(kept.box, others, self.offset) - others.area, min_overlap)
            lanes &= ~table.suppressed[block]
            if self.min_area_ratio > 0:
                lanes &= lanes_above(others.area, self.min_area_ratio * min_overlap)
                lanes &= lanes_below(others.area, min_overlap / self.min_area_ratio)
            if self.has_labels:
                lanes &= lanes_equal(buckets.block_labels(table, block), kept.label)
            count = queue[0]
            while lanes:
                count += 1
                queue[count], queue[QUEUE_LENGTH + count] = (
                    kept.rank,
                    table.rank_of_slot[block * LANES + lowest_bit(lanes)],
                )
                lanes &= lanes - 1
            queue[0] = count
            if count > QUEUE_LENGTH - LANES:
                finish(self, table)

    def finish(self, table: BucketTable) -> None:
        queue, ious = address(self.queue), on_stack(address(self.rows), QUEUE_LENGTH)
        others = advance(queue, 1 + QUEUE_LENGTH)
        queued_overlaps((self.boxes, self.boxes), (advance(queue, 1), others), queue[0], False, ious)
        for pair in range(queue[0]):
            buckets.mark_suppressed(table, table.slot_of_rank[others[pair]], ious[pair] > self.threshold)
        queue[0] = 0


Criterion = UprightCriterion | RotatedCriterion


def make_criterion(options: GreedyOptions, dtype: np.dtype[Any], has_labels: bool, length: int) -> Criterion:
    threshold = rounded(options.iou_threshold, dtype)
    if not isinstance(options, RotatedOptions):
        limits = upright_limits(float(threshold))
        return UprightCriterion(threshold, limits, threshold, dtype.type(options.pixel_offset), has_labels)
    lowered = max(min(options.iou_threshold, 1.0) - ROTATED_MARGIN, 0.0)
    # The buckets are float64. Far from the origin, float32 would round a small box's bounds out of proportion.
    shared = threshold, rotated_limits(-1.0 if threshold < 0 else lowered), math.inf, np.float64(0)
    scratch = np.empty((length, 5), dtype), empty_table(length, np.float64), np.empty(1 + 2 * QUEUE_LENGTH, np.int64)
    unit = angle_unit(options.degrees, options.clockwise)
    return RotatedCriterion(*shared, has_labels, lowered, lowered / (1 + lowered), unit, *scratch)


@method
def gather_boxes(criterion: Criterion, table: BucketTable, boxes: HostArray) -> None:
    """Fill `table.sorted_boxes` from one image's boxes, in the order that `gather_order` has left."""


@method
def prepare_slots(criterion: Criterion, table: BucketTable, num_slots: int) -> None:
    """Once the boxes are in their blocks."""


@method
def suppress_slots(criterion: Criterion, table: BucketTable, first: int, stop: int, kept: KeptBox) -> None:
    """Test the slots from `first` to `stop`, and the rest of their blocks. The outcome may wait for `finish`."""


@method
def finish(criterion: Criterion, table: BucketTable) -> None:
    """Mark all that the last kept box suppresses."""
