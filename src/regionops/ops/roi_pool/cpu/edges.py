"""Turning boxes into the edges of their bins, which are whole pixels."""

import numpy as np

from regionops.ops.common.cpu.boxes import Real, Rois, image_of, round_half_away, scaled_ends
from regionops.ops.roi_pool.shapes import PoolOptions
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import Window
from regionops.runtime.cpu.simd import Pointer, address, advance


def find_edges(options: PoolOptions, boxes: HostArray, map_shape: tuple[int, ...]) -> tuple[Rois, HostArray, float]:
    """Returns the RoIs, the edges, and the number of pixels that the bins of one channel read.

    The edges are `(K, bin_rows + bin_columns, 2)`: for each row of bins and then each column of bins, its first pixel
    and the one after its last.
    """
    bins = options.pooled_height, options.pooled_width
    rois, edges = Rois.empty(len(boxes)), np.zeros((len(boxes), sum(bins), 2), np.int32)
    reads = _fill_edges(boxes, boxes.dtype.type(options.spatial_scale), bins, map_shape, rois, edges)
    return rois, edges, reads


@kernel
def _fill_edges(
    boxes: HostArray, scale: Real, bins: tuple[int, int], shape: tuple[int, ...], rois: Rois, edges: HostArray
) -> float:
    """One call fills `rois` and `edges` for all `(K, 5)` boxes. Those without an image keep their empty bins."""
    real, reads = boxes.dtype.type, 0.0
    for box in range(len(boxes)):
        rois.images[box] = image_of(boxes, box, shape[0])
        box_reads = 1.0
        for axis in range(2 if rois.images[box] >= 0 else 0):
            start, end = scaled_ends(boxes, box, axis, scale)
            start, end = round_half_away(start), round_half_away(end)
            bin_size = max(end - start + real(1), real(1)) / real(bins[axis])
            first, length = axis * bins[0], shape[2 + axis]
            for bin in range(bins[axis]):
                edges[box, first + bin, 0] = min(max(np.floor(real(bin) * bin_size) + start, 0), length)
                edges[box, first + bin, 1] = min(max(np.ceil(real(bin + 1) * bin_size) + start, 0), length)
            rois.support[box, axis, 0] = edges[box, first, 0]
            rois.support[box, axis, 1] = edges[box, first + bins[axis] - 1, 1]
            box_reads *= rois.support[box, axis, 1] - rois.support[box, axis, 0] + bins[axis]
        reads += box_reads
    return reads


@inlined
def edges_of(edges: HostArray, box: int, bin_rows: int) -> tuple[Pointer, Pointer]:
    """The edges of a box's rows of bins, and those of its columns of bins."""
    row_edges = advance(address(edges), box * edges.shape[1] * 2)
    return row_edges, advance(row_edges, bin_rows * 2)


@inlined
def bin_window(row_edges: Pointer, column_edges: Pointer, bin_row: int, bin_column: int) -> Window:
    top, left = int(np.int64(row_edges[2 * bin_row])), int(np.int64(column_edges[2 * bin_column]))
    return Window(top, left, row_edges[2 * bin_row + 1] - top, column_edges[2 * bin_column + 1] - left)
