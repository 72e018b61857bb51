"""Axis weights: the form to which every kind of average pooling is reduced.

Bilinear samples, integrals and plain means are all separable. So a bin has a short list of weighted rows and one of
weighted columns, and with `i` over the entries of the first and `j` over those of the second, its output is

    sum(values[i] * sum(values[j] * input[indices[i], indices[j]]))
"""

from typing import NamedTuple

import numpy as np

from regionops.ops.common.cpu.boxes import Real
from regionops.runtime.cpu.jit import inlined
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance

USUAL_ENTRIES = 6
"""The room first allocated for each bin and axis. If that is too little, the weights are computed twice."""


class AxisWeights(NamedTuple):
    """A sparse matrix in CSR form. For each box it has a row for each row of bins, then one for each column of bins."""

    indptr: HostArray  # (K * (bin_rows + bin_columns) + 1,)
    indices: HostArray  # (entries,): rows or columns of the map, rising within a bin
    values: HostArray  # (entries,)

    @classmethod
    def empty(cls, slots: int, capacity: int, map_shape: tuple[int, ...], dtype: type) -> "AxisWeights":
        """A matrix of `slots` rows. After `capacity` entries it has spare room for those of any one bin."""
        size = capacity + max_entries_per_bin(map_shape)
        return cls(np.empty(slots + 1, np.int64), np.empty(size, np.int32), np.empty(size, dtype))


class BinWeights(NamedTuple):
    """One bin's entries along one axis, or room for them."""

    indices: Pointer
    values: Pointer
    derivatives: Pointer  # of the values, for `grad_boxes` or `grad_offset`. Their layout is the family's


class Plan(NamedTuple):
    """What a call reads of one map."""

    images: HostArray  # (K,): each box's image, or PADDING or BROKEN
    weights: AxisWeights
    grid: tuple[int, int]  # the positions of position-sensitive pooling, each with channels of its own; else (1, 1)
    reads: float  # the number of pixels that the bins of one output channel read
    copies: float  # the number of pixels that its forward pass would copy into packed buffers


def max_entries_per_bin(map_shape: tuple[int, ...]) -> int:
    """On either axis, with two more that `merge_sample` may write but that do not count."""
    return max(map_shape[2], map_shape[3]) + 2


@inlined
def indptr_of(weights: AxisWeights, box: int, bin_rows: int, bin_columns: int) -> tuple[Pointer, Pointer]:
    """The parts of `indptr` for a box's rows of bins and for its columns of bins."""
    row_indptr = advance(address(weights.indptr), box * (bin_rows + bin_columns))
    return row_indptr, advance(row_indptr, bin_rows)


@inlined
def merge_sample(coordinate: Real, inv_count: Real, length: int, out: BinWeights, count: int) -> tuple[int, Real]:
    """Add a linearly interpolated sample to the `count` entries of `out`. Samples must come in rising order.

    Returns the first of the sample's two entries, and its fraction. If that is zero, the second gets no weight.
    """
    coordinate = min(max(coordinate, np.float32(0)), np.float32(length - 1))
    below = np.floor(coordinate)
    pixel, fraction = int(below), coordinate - below
    # Up to two of the sample's pixels are at the end of the list already.
    listed = min(max(out.indices[count - 1] + 1 - pixel, 0), 2) if count else 0
    entry = count - listed
    # Zeroing the two entries after the last costs less than a branch on whether they are needed.
    out.values[count] = out.values[count + 1] = 0
    out.indices[entry], out.indices[entry + 1] = pixel, pixel + 1
    out.values[entry] += (np.float32(1) - fraction) * inv_count
    out.values[entry + 1] += fraction * inv_count
    return entry, fraction
