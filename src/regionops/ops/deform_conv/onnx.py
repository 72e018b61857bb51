"""Deformable convolution as ONNX's `DeformConv`, or as `GridSample` and `Conv` in operator sets that lack it."""

import math
from typing import Any

from regionops.core.namespace import Array, Graph
from regionops.ops.common.arguments import is_absent
from regionops.ops.common.onnx import channels_first, in_layout
from regionops.ops.deform_conv.shapes import ConvOptions

_FIRST_OPSET_WITH_DEFORM_CONV = 19


def forward(
    options: ConvOptions, graph: Graph, input: Array, offset: Array, weight: Array, bias: Array, mask: Array
) -> tuple[Array]:
    maps, offset = (channels_first(graph, array, options.layout) for array in (input, offset))
    weight, bias = graph.astype(weight, "float32"), None if is_absent(bias.shape) else graph.astype(bias, "float32")
    mask = 1.0 if is_absent(mask.shape) else channels_first(graph, mask, options.layout)
    # Runtimes read zero at a NaN offset, which would hide it.
    mask = graph.where(graph.isnan(offset[:, 0::2]) | graph.isnan(offset[:, 1::2]), math.nan, mask)

    outputs, group_channels, kernel_height, kernel_width = map(int, graph.shape(weight))
    images, shifts, rows, columns = graph.shape(offset)
    shape, groups = (images, outputs, rows, columns), int(graph.shape(maps)[1]) // group_channels
    offset_groups = int(shifts) // (2 * kernel_height * kernel_width)
    if graph.opset < _FIRST_OPSET_WITH_DEFORM_CONV:
        samples = _sample(options, graph, maps, offset, mask, (offset_groups, kernel_height, kernel_width))
        pointwise = graph.reshape(weight, (outputs, -1, 1, 1))
        result = graph.node("Conv", [samples, pointwise, bias], shape, "float32", group=groups)
    else:
        result = graph.node(
            "DeformConv",
            [maps, weight, offset, bias, mask],
            shape,
            "float32",
            strides=(options.stride_height, options.stride_width),
            pads=(options.padding_height, options.padding_width) * 2,
            dilations=(options.dilation_height, options.dilation_width),
            group=groups,
            offset_group=offset_groups,
        )
    return (in_layout(graph, result, options.layout, graph.dtype(input)),)


def _sample(
    options: ConvOptions, graph: Graph, maps: Array, offset: Array, mask: Array, taps: tuple[int, int, int]
) -> Array:
    """What each tap reads, times its mask, as `(N, C * kh * kw, H', W')`. `taps` is `(offset groups, kh, kw)`."""
    (images, channels, height, width), (_, _, rows, columns) = graph.shape(maps), graph.shape(offset)
    offset_groups, kernel_height, kernel_width = taps
    planes, depth, tap_count = images * offset_groups, channels // offset_groups, kernel_height * kernel_width

    # Each offset group is an image of its own, and the taps' grids lie one below the other.
    offset = graph.reshape(offset, (planes, kernel_height, kernel_width, 2, rows, columns))
    tops = _places(graph, kernel_height, options.dilation_height, rows, options.stride_height, maps)
    lefts = _places(graph, kernel_width, options.dilation_width, columns, options.stride_width, maps)
    y = (tops - options.padding_height)[:, None, :, None] + offset[:, :, :, 0]
    x = (lefts - options.padding_width)[:, None] + offset[:, :, :, 1]
    grid = graph.concatenate([_normalised(graph, x, width)[..., None], _normalised(graph, y, height)[..., None]], 5)

    inputs = graph.reshape(maps, (planes, depth, height, width)), graph.reshape(grid, (planes, -1, columns, 2))
    samples = graph.node("GridSample", inputs, (planes, depth, tap_count * rows, columns), "float32")
    samples = samples * graph.reshape(mask, (planes, 1, tap_count * rows, columns))
    return graph.reshape(samples, (images, channels * tap_count, rows, columns))


def _places(graph: Graph, taps: int, dilation: int, positions: Any, stride: int, like: Array) -> Array:
    """`(taps, positions)`: where an ordinary convolution reads on one axis of its padded input."""
    return graph.arange(taps, like)[:, None] * dilation + graph.arange(positions, like) * stride


def _normalised(graph: Graph, places: Array, length: Any) -> Array:
    """`GridSample` has a map's outer edges at -1 and 1. Places far off it, and NaN, become one that reads zeros too."""
    places = (2 * places + 1) / length - 1
    return graph.where(graph.abs(places) < 3, places, 3)
