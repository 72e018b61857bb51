"""What stands around ONNX's pooling operators, which take only NCHW maps and know no padding or broken box."""

import math

from regionops.frameworks.base import Graph
from regionops.frameworks.contract import Array
from regionops.ops.regions.portable import Regions, down


def channels_first(graph: Graph, maps: Array, layout: str, dtype: str) -> Array:
    return graph.astype(maps if layout == "NCHW" else graph.transpose(maps, (0, 3, 1, 2)), dtype)


def in_layout(graph: Graph, maps: Array, layout: str, dtype: str) -> Array:
    """The reverse of `channels_first`."""
    return graph.astype(maps if layout == "NCHW" else graph.transpose(maps, (0, 2, 3, 1)), dtype)


def corners(graph: Graph, regions: Regions) -> Array:
    """`(K, 4)`, in cells."""
    (top, bottom), (left, right) = regions.ends
    return graph.concatenate([left, top, right, bottom], 1)


def blank_unless(graph: Graph, pools: Array, pooled: Array, regions: Regions) -> Array:
    """Zeros for the boxes whose flag in `pools`, `(K, 1)`, is not set, or NaN if they are broken."""
    blanks = graph.where(regions.broken, math.nan, graph.astype(pools, graph.dtype(pooled)))
    return graph.where(down(pools), pooled, down(blanks))
