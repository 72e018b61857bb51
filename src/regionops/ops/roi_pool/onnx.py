"""RoI pool as ONNX's `MaxRoiPool`."""

from typing import NoReturn

from regionops.core.namespace import Array, Graph
from regionops.ops.common import onnx as common
from regionops.ops.common.portable import read_boxes, round_half_away
from regionops.ops.roi_pool.shapes import Inputs, Outputs, PoolOptions

_FARTHEST_CELL = 2.0**29  # runtimes hold a box's extent in an int32


def forward(options: PoolOptions, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    input, boxes = x
    bins = options.pooled_height, options.pooled_width
    regions = read_boxes(graph, boxes, options.spatial_scale, graph.shape(input), options.layout)
    # ONNX does not say which way halves round.
    corners = graph.clip(round_half_away(graph, common.corners(graph, regions)), -_FARTHEST_CELL, _FARTHEST_CELL)
    rois = graph.concatenate([graph.astype(regions.image, "float32"), corners], 1)
    maps = common.channels_first(graph, input, options.layout)
    shape = graph.shape(boxes)[0], regions.sizes[1], *bins
    pooled = graph.node("MaxRoiPool", [maps, rois], shape, "float32", pooled_shape=bins)
    pooled = common.blank_unless(graph, regions.live, pooled, regions)
    return Outputs(common.in_layout(graph, pooled, options.layout, graph.dtype(input)))


def forward_with_argmax(options: PoolOptions, graph: Graph, x: Inputs[Array]) -> NoReturn:
    raise graph.refusal("return_indices must be False, since MaxRoiPool has no indices")
