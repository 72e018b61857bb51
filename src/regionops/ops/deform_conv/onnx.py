"""Deformable convolution as ONNX's `DeformConv`, or as `GridSample` and `Conv` in operator sets that lack it."""

import math
from typing import Any

from regionops.core.namespace import Array, Graph
from regionops.ops.common.arguments import is_absent
from regionops.ops.common.onnx import channels_first, in_layout
from regionops.ops.deform_conv.shapes import ConvOptions, Inputs, Outputs

_FIRST_OPSET_WITH_DEFORM_CONV = 19


def forward(options: ConvOptions, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    input, offset = (channels_first(graph, array, options.layout) for array in (x.input, x.offset))
    weight = graph.astype(x.weight, "float32")
    bias = None if is_absent(x.bias.shape) else graph.astype(x.bias, "float32")
    mask = 1.0 if is_absent(x.mask.shape) else channels_first(graph, x.mask, options.layout)
    # Runtimes read zero at a NaN offset, which would hide it.
    mask = graph.where(graph.isnan(offset[:, 0::2]) | graph.isnan(offset[:, 1::2]), math.nan, mask)

    out_channels, in_per_group, kernel_height, kernel_width = map(int, graph.shape(weight))
    images, offset_depth, rows, columns = graph.shape(offset)
    shape, groups = (images, out_channels, rows, columns), int(graph.shape(input)[1]) // in_per_group
    offset_groups = int(offset_depth) // (2 * kernel_height * kernel_width)
    if graph.opset < _FIRST_OPSET_WITH_DEFORM_CONV:
        samples = _samples(options, graph, input, offset, mask, (offset_groups, kernel_height, kernel_width))
        pointwise = graph.reshape(weight, (out_channels, -1, 1, 1))
        output = graph.node("Conv", [samples, pointwise, bias], shape, "float32", group=groups)
    else:
        output = graph.node(
            "DeformConv",
            [input, weight, offset, bias, mask],
            shape,
            "float32",
            strides=(options.stride_height, options.stride_width),
            pads=(options.padding_height, options.padding_width) * 2,
            dilations=(options.dilation_height, options.dilation_width),
            group=groups,
            offset_group=offset_groups,
        )
    return Outputs(in_layout(graph, output, options.layout, graph.dtype(x.input)))


def _samples(
    options: ConvOptions, graph: Graph, input: Array, offset: Array, mask: Array, taps: tuple[int, int, int]
) -> Array:
    """The im2col matrix, mask included, as `(N, C * kh * kw, H', W')`. `taps` is `(offset groups, kh, kw)`."""
    (images, channels, height, width), (_, _, rows, columns) = graph.shape(input), graph.shape(offset)
    offset_groups, kernel_height, kernel_width = taps
    planes, depth, tap_count = images * offset_groups, channels // offset_groups, kernel_height * kernel_width

    # Each offset group is an image of its own, and the taps' grids lie one below the other.
    offset = graph.reshape(offset, (planes, kernel_height, kernel_width, 2, rows, columns))
    tops = _undeformed(graph, kernel_height, options.dilation_height, rows, options.stride_height, input)
    lefts = _undeformed(graph, kernel_width, options.dilation_width, columns, options.stride_width, input)
    y = (tops - options.padding_height)[:, None, :, None] + offset[:, :, :, 0]
    x = (lefts - options.padding_width)[:, None] + offset[:, :, :, 1]
    grid = graph.concatenate([_normalised(graph, x, width)[..., None], _normalised(graph, y, height)[..., None]], 5)

    inputs = graph.reshape(input, (planes, depth, height, width)), graph.reshape(grid, (planes, -1, columns, 2))
    samples = graph.node("GridSample", inputs, (planes, depth, tap_count * rows, columns), "float32")
    samples = samples * graph.reshape(mask, (planes, 1, tap_count * rows, columns))
    return graph.reshape(samples, (images, channels * tap_count, rows, columns))


def _undeformed(graph: Graph, taps: int, dilation: int, positions: Any, stride: int, like: Array) -> Array:
    """`(taps, positions)`: where an ordinary convolution reads on one axis of its padded input."""
    return graph.arange(taps, like)[:, None] * dilation + graph.arange(positions, like) * stride


def _normalised(graph: Graph, coordinates: Array, length: Any) -> Array:
    """`GridSample` has a map's outer edges at -1 and 1. NaN and all far off the map become 3, which reads zeros too."""
    coordinates = (2 * coordinates + 1) / length - 1
    return graph.where(graph.abs(coordinates) < 3, coordinates, 3)
