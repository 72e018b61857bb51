"""RoI align as ONNX's `RoiAlign`."""

from typing import Any

from regionops.frameworks.base import Graph
from regionops.frameworks.contract import Array
from regionops.ops.regions import onnx as common
from regionops.ops.regions.portable import read_boxes
from regionops.ops.roi_average.options import AlignOptions, Averaging


def forward(options: Averaging, graph: Graph, input: Array, boxes: Array) -> tuple[Array]:
    if not isinstance(options, AlignOptions):
        raise graph.refusal()
    regions = read_boxes(graph, boxes, options.spatial_scale, graph.shape(input), options.layout)
    corners, pools = _sampled(options, graph, common.corners(graph, regions), regions.live)
    pooled = _align(options, graph, input, corners, regions.image[:, 0], graph.shape(boxes)[0])
    pooled = common.blank_unless(graph, pools, pooled, regions)
    return (common.in_layout(graph, pooled, options.layout, graph.dtype(input)),)


def _sampled(options: AlignOptions, graph: Graph, corners: Array, live: Array) -> tuple[Array, Array]:
    """Corners that are safe to pool, and which boxes have samples.

    An aligned box that is reversed would ask for a negative number of adaptive samples.
    """
    if not options.aligned or options.sampling_ratio > 0:
        return corners, live
    is_upright = corners[:, 2:] > corners[:, :2]
    has_samples = live & is_upright[:, :1] & is_upright[:, 1:]
    return graph.where(has_samples, corners, 0), has_samples


def _align(options: AlignOptions, graph: Graph, input: Array, corners: Array, images: Array, count: Any) -> Array:
    dtype = graph.dtype(corners)
    maps = common.channels_first(graph, input, options.layout, dtype)
    return graph.node(
        "RoiAlign",
        [maps, corners, graph.astype(images, "int64")],
        (count, graph.shape(maps)[1], options.pooled_height, options.pooled_width),
        dtype,
        coordinate_transformation_mode="half_pixel" if options.aligned else "output_half_pixel",
        output_height=options.pooled_height,
        output_width=options.pooled_width,
        sampling_ratio=max(options.sampling_ratio, 0),
    )
