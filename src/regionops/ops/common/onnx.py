"""The steps before and after ONNX's pooling operators, which take only NCHW maps and only valid boxes."""

import math

from regionops.core.namespace import Array, Graph
from regionops.ops.common.portable.pooling import ScaledBoxes, per_row


def channels_first(graph: Graph, maps: Array, layout: str) -> Array:
    """NCHW in float32. ONNX's operators have one type for all inputs, and boxes and offsets must not be rounded."""
    return graph.astype(maps if layout == "NCHW" else graph.transpose(maps, (0, 3, 1, 2)), "float32")


def in_layout(graph: Graph, maps: Array, layout: str, dtype: str) -> Array:
    """The reverse of `channels_first`."""
    return graph.astype(maps if layout == "NCHW" else graph.transpose(maps, (0, 2, 3, 1)), dtype)


def corners(graph: Graph, rois: ScaledBoxes) -> Array:
    """`(K, 4)` rows of `(x1, y1, x2, y2)`."""
    (top, bottom), (left, right) = rois.ends
    return graph.concatenate([left, top, right, bottom], 1)


def mask_output(graph: Graph, keep: Array, output: Array, rois: ScaledBoxes) -> Array:
    """Where `keep`, `(K, 1)`, is false, replace a box's output with zeros, or with NaN if the box is broken."""
    fill = graph.where(rois.broken, math.nan, graph.full((), 0, "float32", output))
    return graph.where(per_row(keep), output, per_row(fill))
