"""The overlaps of many pairs of rotated boxes.

Most pairs are far apart. So callers compare upright bounds first, and queue the few pairs that are left until there are
enough to fill SIMD vectors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from regionops.ops.common.cpu.boxes import Real
from regionops.ops.common.cpu.rotated import RotatedBox, make_box, overlap, upright_bounds
from regionops.ops.common.rotated import AngleUnit
from regionops.runtime.cpu.arithmetic import lanes_above, lanes_below
from regionops.runtime.cpu.jit import helper, inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, load, on_stack, zeros

QUEUE_LENGTH = 128
LANES = 16

_FIELDS = len(RotatedBox._fields)
_PAIRS_PER_VECTOR = 8
_ROW_LENGTH = 8  # so that a box is one cache line
# Vector loops work on the stack, where the compiler can see that no arrays overlap. A box is a column there.
_STAGING_SIZE = (_FIELDS + 4) * QUEUE_LENGTH


class BoxTable(NamedTuple):
    """Boxes, numbered in row-major order."""

    boxes: HostArray  # (n, _ROW_LENGTH): the fields of `RotatedBox`
    bounds: HostArray  # (4, n + LANES): x1, y1, x2, y2. The last columns are only there to be loaded


def empty_table(count: int, bounds_type: DTypeLike) -> BoxTable:
    return BoxTable(np.empty((count, _ROW_LENGTH)), np.empty((4, count + LANES), bounds_type))


def tabulate(boxes: HostArray, unit: AngleUnit) -> BoxTable:
    """Of `(..., 5)` boxes, with bounds in their type."""
    rows = np.ascontiguousarray(boxes).reshape(-1, 5)
    table = empty_table(len(rows), rows.dtype)
    _tabulate_kernel(rows, unit, table)
    return table


@kernel
def _tabulate_kernel(rows: HostArray, unit: AngleUnit, table: BoxTable) -> None:
    fill_table(rows, unit, table)


@helper
def fill_table(rows: HostArray, unit: AngleUnit, table: BoxTable) -> None:
    """From contiguous `(n, 5)` rows."""
    epsilon = 2.0**-23 if table.bounds.itemsize == 4 else 2.0**-52
    boxes = on_stack(address(table.boxes), _STAGING_SIZE)
    bounds = advance(boxes, _FIELDS * QUEUE_LENGTH)
    for start in range(0, len(rows), QUEUE_LENGTH):
        count = min(len(rows) - start, QUEUE_LENGTH)
        for index in range(count):
            box, column = make_box(advance(address(rows), 5 * (start + index)), unit), advance(bounds, index)
            _store_box(advance(boxes, index), QUEUE_LENGTH, box)
            x1, y1, x2, y2 = upright_bounds(box, epsilon)
            column[0], column[QUEUE_LENGTH], column[2 * QUEUE_LENGTH], column[3 * QUEUE_LENGTH] = x1, y1, x2, y2
        for index in range(count):
            row = advance(address(table.boxes), (start + index) * _ROW_LENGTH)
            _store_box(row, 1, _load_box(advance(boxes, index), QUEUE_LENGTH))
        for side in range(4):
            for index in range(count):
                address(table.bounds)[side * (len(rows) + LANES) + start + index] = bounds[side * QUEUE_LENGTH + index]


@inlined
def box_at(table: BoxTable, index: int) -> RotatedBox:
    return _load_box(advance(address(table.boxes), index * _ROW_LENGTH), 1)


@inlined
def lanes_near(table: BoxTable, index: int, others: BoxTable, first: int, count: int) -> int:
    """A bitmask of up to `LANES` other boxes: those whose bounds meet this one's, or for which one is not finite."""
    own, step = advance(address(table.bounds), index), table.bounds.shape[1]
    at, stride = advance(address(others.bounds), first), others.bounds.shape[1]
    like = zeros(at, LANES)
    apart = lanes_above(load(at, 0, like), own[2 * step]) | lanes_above(load(at, stride, like), own[3 * step])
    apart |= lanes_below(load(at, 2 * stride, like), own[0]) | lanes_below(load(at, 3 * stride, like), own[step])
    return int(~apart & ((1 << min(count, LANES)) - 1))


@helper
def queued_overlaps(
    tables: tuple[BoxTable, BoxTable], queue: tuple[Pointer, Pointer], count: int, is_iof: bool, results: Pointer
) -> None:
    """The queue has the pairs' indices into each table. It and `results` have room for `QUEUE_LENGTH` pairs."""
    firsts, seconds = (
        on_stack(address(tables[0].boxes), _STAGING_SIZE),
        on_stack(address(tables[1].boxes), _STAGING_SIZE),
    )
    padded = (count + _PAIRS_PER_VECTOR - 1) & -_PAIRS_PER_VECTOR  # a scalar remainder would take longer
    for pair in range(padded):
        _store_box(advance(firsts, pair), QUEUE_LENGTH, box_at(tables[0], queue[0][min(pair, count - 1)]))
        _store_box(advance(seconds, pair), QUEUE_LENGTH, box_at(tables[1], queue[1][min(pair, count - 1)]))
    like: Real = results[0]
    for pair in range(padded):
        first, second = _load_box(advance(firsts, pair), QUEUE_LENGTH), _load_box(advance(seconds, pair), QUEUE_LENGTH)
        results[pair] = overlap(first, second, is_iof, like)


@inlined
def _load_box(at: Pointer, step: int) -> RotatedBox:
    return RotatedBox(at[0], at[step], at[2 * step], at[3 * step], at[4 * step], at[5 * step], at[6 * step])


@inlined
def _store_box(at: Pointer, step: int, box: RotatedBox) -> None:
    at[0], at[step], at[2 * step], at[3 * step], at[4 * step], at[5 * step], at[6 * step] = box
