"""Deformable convolution as ONNX's `DeformConv`."""

from regionops.frameworks.base import Graph
from regionops.frameworks.contract import Array
from regionops.ops.checks import is_absent
from regionops.ops.deform_conv.shapes import ConvOptions
from regionops.ops.regions.onnx import channels_first, in_layout


def forward(
    options: ConvOptions, graph: Graph, input: Array, offset: Array, weight: Array, bias: Array, mask: Array
) -> tuple[Array]:
    maps, offset = (channels_first(graph, array, options.layout) for array in (input, offset))
    bias = None if is_absent(bias.shape) else graph.astype(bias, "float32")
    mask = None if is_absent(mask.shape) else channels_first(graph, mask, options.layout)
    outputs, group_channels, kernel_height, kernel_width = graph.shape(weight)
    images, shifts, rows, columns = graph.shape(offset)
    result = graph.node(
        "DeformConv",
        [maps, graph.astype(weight, "float32"), offset, bias, mask],
        (images, outputs, rows, columns),
        "float32",
        strides=(options.stride_height, options.stride_width),
        pads=(options.padding_height, options.padding_width) * 2,
        dilations=(options.dilation_height, options.dilation_width),
        group=int(graph.shape(maps)[1] // group_channels),
        offset_group=int(shifts // (2 * kernel_height * kernel_width)),
    )
    return (in_layout(graph, result, options.layout, graph.dtype(input)),)
