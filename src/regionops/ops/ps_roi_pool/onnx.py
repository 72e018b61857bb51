"""Position-sensitive RoI align as ONNX's `RoiAlign` of all channels, of which each bin keeps its own."""

from regionops.core.namespace import Array, Graph
from regionops.ops.common.onnx import channels_first, in_layout
from regionops.ops.ps_roi_pool.shapes import AlignOptions, AnyOptions
from regionops.ops.roi_align import onnx as averaging
from regionops.ops.roi_align.shapes import AlignOptions as AveragingOptions


def forward(options: AnyOptions, graph: Graph, input: Array, boxes: Array) -> tuple[Array]:
    if not isinstance(options, AlignOptions):
        raise graph.refusal()
    dtype, sides = graph.dtype(input), (options.pooled_height, options.pooled_width)
    (pooled,) = averaging.forward(AveragingOptions(*options, aligned=True, box_grad=False), graph, input, boxes)
    pooled = channels_first(graph, pooled, options.layout)
    (count, channels, _, _), bins = graph.shape(pooled), sides[0] * sides[1]
    diagonal = graph.reshape(pooled, (count, channels // bins, bins * bins))[:, :, :: bins + 1]
    return (in_layout(graph, graph.reshape(diagonal, (count, channels // bins, *sides)), options.layout, dtype),)
