"""RoI align as ONNX's `RoiAlign`, with one for each level of a pyramid."""

from collections.abc import Sequence
from typing import Any

from regionops.core.namespace import Array, Graph
from regionops.ops.common import onnx as common
from regionops.ops.common.portable import read_boxes
from regionops.ops.roi_align.shapes import AlignOptions, AnyOptions, PreciseOptions, PyramidOptions


def forward(options: AnyOptions, graph: Graph, *arrays: Array) -> tuple[Array]:
    if isinstance(options, PreciseOptions):
        raise graph.refusal()
    *inputs, boxes = arrays
    regions = read_boxes(graph, boxes, 1.0, graph.shape(inputs[0]), options.layout)
    corners, images, pools = common.corners(graph, regions), graph.astype(regions.image[:, 0], "int64"), regions.live
    if options.aligned and options.sampling_ratio <= 0:
        # A reversed box would ask for a negative number of samples.
        is_upright = corners[:, 2:] > corners[:, :2]
        pools = pools & is_upright[:, :1] & is_upright[:, 1:]
        corners = graph.where(pools, corners, 0)

    maps = [common.channels_first(graph, input, options.layout) for input in inputs]
    if isinstance(options, AlignOptions):
        pooled = _align(options, graph, maps[0], corners, images, graph.shape(boxes)[0])
    else:
        pooled = _align_by_level(options, graph, maps, corners, images)
    pooled = common.blank_unless(graph, pools, pooled, regions)
    return (common.in_layout(graph, pooled, options.layout, graph.dtype(inputs[0])),)


def _align(options: AlignOptions, graph: Graph, maps: Array, corners: Array, images: Array, count: Any) -> Array:
    return graph.node(
        "RoiAlign",
        [maps, corners, images],
        (count, graph.shape(maps)[1], options.pooled_height, options.pooled_width),
        "float32",
        coordinate_transformation_mode="half_pixel" if options.aligned else "output_half_pixel",
        output_height=options.pooled_height,
        output_width=options.pooled_width,
        sampling_ratio=max(options.sampling_ratio, 0),
        spatial_scale=options.spatial_scale,
    )


def _align_by_level(
    options: PyramidOptions, graph: Graph, pyramid: Sequence[Array], corners: Array, images: Array
) -> Array:
    """Each level pools its own boxes, and the results are put back in the boxes' order."""
    sides = corners[:, 2:] - corners[:, :2]
    area, count = sides[:, 0] * sides[:, 1], graph.shape(corners)[0]
    levels = graph.full((count,), 0, "int64", corners)
    for number, level in enumerate(options.levels()[1:], 1):
        levels = graph.where(area >= level.least_area, number, levels)

    rows, parts, places = graph.arange(count, images), [], []
    for number, maps in enumerate(pyramid):
        own_corners, own_images, own_rows = (
            graph.node("Compress", [array, levels == number], (None, *array.shape[1:]), graph.dtype(array), axis=0)
            for array in (corners, images, rows)
        )
        parts.append(_align(options.of_level(number), graph, maps, own_corners, own_images, None))
        places.append(own_rows)
    pooled = graph.node("Concat", parts, (count, *graph.shape(parts[0])[1:]), "float32", axis=0)
    order = graph.node("Concat", places, (count,), "int64", axis=0)
    return graph.take(pooled, graph.node("ScatterElements", [rows, order, rows], (count,), "int64"))
