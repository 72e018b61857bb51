"""RoI pooling as ONNX's `MaxRoiPool`."""

from typing import NoReturn

from regionops.core.namespace import Array, Graph
from regionops.ops.common import onnx as common
from regionops.ops.common.portable.pooling import read_boxes, round_half_away
from regionops.ops.roi_pool.shapes import Inputs, Outputs, PoolOptions

_MAX_COORDINATE = 2.0**29  # runtimes hold a box's extent in an int32


def forward(options: PoolOptions, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    bins = options.pooled_height, options.pooled_width
    rois = read_boxes(graph, x.boxes, options.spatial_scale, graph.shape(x.input), options.layout)
    # The corners are rounded here, since ONNX does not say which way halves go.
    corners = graph.clip(round_half_away(graph, common.corners(graph, rois)), -_MAX_COORDINATE, _MAX_COORDINATE)
    boxes = graph.concatenate([graph.astype(rois.image, "float32"), corners], 1)
    maps = common.channels_first(graph, x.input, options.layout)
    shape = graph.shape(x.boxes)[0], rois.sizes[1], *bins
    output = graph.node("MaxRoiPool", [maps, boxes], shape, "float32", pooled_shape=bins)
    output = common.mask_output(graph, rois.valid, output, rois)
    return Outputs(common.in_layout(graph, output, options.layout, graph.dtype(x.input)))


def forward_with_argmax(options: PoolOptions, graph: Graph, x: Inputs[Array]) -> NoReturn:
    raise graph.refusal("return_indices must be False, since MaxRoiPool has no indices")
