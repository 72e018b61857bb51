"""Position-sensitive RoI align as ONNX's `RoiAlign` of all channels, of which each bin keeps its own."""

from regionops.core.namespace import Array, Graph
from regionops.ops.common.onnx import channels_first, in_layout
from regionops.ops.ps_roi_pool.shapes import AlignOptions, AnyOptions, Inputs, Outputs
from regionops.ops.roi_align import onnx as align_onnx
from regionops.ops.roi_align import shapes as align_shapes


def forward(options: AnyOptions, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    if not isinstance(options, AlignOptions):
        raise graph.refusal()
    align_options = align_shapes.AlignOptions(*options, aligned=True, box_grad=False)
    (pooled,) = align_onnx.forward(align_options, graph, align_shapes.Inputs(x.input, x.boxes))
    pooled = channels_first(graph, pooled, options.layout)
    count, channels, _, _ = graph.shape(pooled)
    bins = options.pooled_height * options.pooled_width
    # Each output channel has a matrix of positions by bins, and keeps its diagonal.
    diagonal = graph.reshape(pooled, (count, channels // bins, bins * bins))[:, :, :: bins + 1]
    output = graph.reshape(diagonal, (count, channels // bins, options.pooled_height, options.pooled_width))
    return Outputs(in_layout(graph, output, options.layout, graph.dtype(x.input)))
