"""What stands around ONNX's pooling operators, which take only NCHW maps and know no padding or broken box."""

import math

from regionops.core.namespace import Array, Graph
from regionops.ops.common.portable import Regions, down


def channels_first(graph: Graph, maps: Array, layout: str) -> Array:
    """In float32: ONNX's operators have one type for all their arrays, and boxes and offsets must not be rounded."""
    return graph.astype(maps if layout == "NCHW" else graph.transpose(maps, (0, 3, 1, 2)), "float32")


def in_layout(graph: Graph, maps: Array, layout: str, dtype: str) -> Array:
    """The reverse of `channels_first`."""
    return graph.astype(maps if layout == "NCHW" else graph.transpose(maps, (0, 2, 3, 1)), dtype)


def corners(graph: Graph, regions: Regions) -> Array:
    """`(K, 4)` rows of `(x1, y1, x2, y2)`."""
    (top, bottom), (left, right) = regions.ends
    return graph.concatenate([left, top, right, bottom], 1)


def blank_unless(graph: Graph, pools: Array, pooled: Array, regions: Regions) -> Array:
    """Zeros for the boxes whose flag in `pools`, `(K, 1)`, is not set, or NaN if they are broken."""
    blanks = graph.where(regions.broken, math.nan, graph.full((), 0, "float32", pooled))
    return graph.where(down(pools), pooled, down(blanks))
