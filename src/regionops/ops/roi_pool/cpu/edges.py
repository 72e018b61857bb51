"""Turning boxes into the edges of their bins."""

from typing import Any

import numpy as np

from regionops.ops.common.cpu.jobs import Regions, image_of, round_half_away, scaled_ends
from regionops.ops.roi_pool.shapes import PoolOptions
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, address, advance


def find_edges(options: PoolOptions, boxes: HostArray, map_shape: tuple[int, ...]) -> tuple[Regions, HostArray, float]:
    """The edges are, for each box's row bins and then its column bins, the first cell and the one after the last.

    The last result is the number of cells that all bins read.
    """
    bins = options.pooled_height, options.pooled_width
    regions, edges = Regions.empty(len(boxes)), np.zeros((len(boxes), sum(bins), 2), np.int32)
    reads = _fill_edges(boxes, boxes.dtype.type(options.spatial_scale), bins, map_shape, regions, edges)
    return regions, edges, reads


@kernel
def _fill_edges(
    boxes: HostArray, scale: Any, bins: tuple[int, int], shape: tuple[int, ...], regions: Regions, edges: HostArray
) -> float:
    real, reads = boxes.dtype.type, 0.0
    for box in range(len(boxes)):
        regions.images[box] = image_of(boxes, box, shape[0])
        read = 1.0
        for axis in range(2 if regions.images[box] >= 0 else 0):
            start, end = scaled_ends(boxes, box, axis, scale)
            start, end = round_half_away(start), round_half_away(end)
            bin_size = max(end - start + real(1), real(1)) / real(bins[axis])
            slot, length = axis * bins[0], shape[2 + axis]
            for bin in range(bins[axis]):
                edges[box, slot + bin, 0] = min(max(np.floor(real(bin) * bin_size) + start, 0), length)
                edges[box, slot + bin, 1] = min(max(np.ceil(real(bin + 1) * bin_size) + start, 0), length)
            regions.reach[box, axis, 0] = edges[box, slot, 0]
            regions.reach[box, axis, 1] = edges[box, slot + bins[axis] - 1, 1]
            read *= regions.reach[box, axis, 1] - regions.reach[box, axis, 0] + bins[axis]
        reads += read
    return reads


@inlined
def edges_of(edges: HostArray, box: int, bin_rows: int) -> tuple[Pointer, Pointer]:
    """Those of a box's rows of bins, and those of its columns."""
    rows = advance(address(edges), box * edges.shape[1] * 2)
    return rows, advance(rows, bin_rows * 2)


@inlined
def cells_of(rows: Pointer, columns: Pointer, bin_row: int, bin_column: int) -> Window:
    top, left = int(np.int64(rows[2 * bin_row])), int(np.int64(columns[2 * bin_column]))
    return Window(top, left, rows[2 * bin_row + 1] - top, columns[2 * bin_column + 1] - left)
