"""RoI align as ONNX's `RoiAlign`, with one node for each level of a pyramid, and precise pooling as two `MatMul`s."""

import math
from collections.abc import Sequence
from typing import Any

from regionops.core.namespace import Array, Graph
from regionops.ops.common import onnx as common
from regionops.ops.common.portable.pooling import ScaledBoxes, channels_last, in_layout, per_row, read_boxes
from regionops.ops.roi_align import shapes
from regionops.ops.roi_align.portable import tent_mean
from regionops.ops.roi_align.shapes import AlignOptions, AnyOptions, Outputs, PreciseOptions, PyramidOptions


def forward(options: AnyOptions, graph: Graph, x: shapes.Inputs[Array] | shapes.PyramidInputs[Array]) -> Outputs[Array]:
    if isinstance(options, PreciseOptions):
        return Outputs(_precise_pool(options, graph, x.inputs[0], x.boxes))
    rois = read_boxes(graph, x.boxes, 1.0, graph.shape(x.inputs[0]), options.layout)
    corners, images, keep = common.corners(graph, rois), graph.astype(rois.image[:, 0], "int64"), rois.valid
    if options.aligned and options.sampling_ratio <= 0:
        # A reversed box would ask for a negative number of samples.
        has_extent = corners[:, 2:] > corners[:, :2]
        keep = keep & has_extent[:, :1] & has_extent[:, 1:]
        corners = graph.where(keep, corners, 0)

    pyramid = [common.channels_first(graph, input, options.layout) for input in x.inputs]
    if isinstance(options, AlignOptions):
        output = _align(options, graph, pyramid[0], corners, images, graph.shape(x.boxes)[0])
    else:
        output = _align_by_level(options, graph, pyramid, corners, images)
    output = common.mask_output(graph, keep, output, rois)
    return Outputs(common.in_layout(graph, output, options.layout, graph.dtype(x.inputs[0])))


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
    """Each level pools its own boxes, and the outputs are put back in the boxes' order."""
    sides = corners[:, 2:] - corners[:, :2]
    area, count = sides[:, 0] * sides[:, 1], graph.shape(corners)[0]
    levels = graph.full((count,), 0, "int64", corners)
    for index, level in enumerate(options.levels()[1:], 1):
        levels = graph.where(area >= level.min_area, index, levels)

    rows, parts, part_rows = graph.arange(count, images), [], []
    for index, maps in enumerate(pyramid):
        own_corners, own_images, own_rows = (
            graph.node("Compress", [array, levels == index], (None, *array.shape[1:]), graph.dtype(array), axis=0)
            for array in (corners, images, rows)
        )
        parts.append(_align(options.of_level(index), graph, maps, own_corners, own_images, None))
        part_rows.append(own_rows)
    output = graph.node("Concat", parts, (count, *graph.shape(parts[0])[1:]), "float32", axis=0)
    order = graph.node("Concat", part_rows, (count,), "int64", axis=0)
    return graph.take(output, graph.node("ScatterElements", [rows, order, rows], (count,), "int64"))


def _precise_pool(options: PreciseOptions, graph: Graph, input: Array, boxes: Array) -> Array:
    """`Wy · X · Wxᵀ`. `X` has the rows of all images, so that no box needs a copy of its own map."""
    rois = read_boxes(graph, boxes, options.spatial_scale, graph.shape(input), options.layout)
    images, channels, height, width = rois.sizes
    count, bin_rows, bin_columns = graph.shape(boxes)[0], options.pooled_height, options.pooled_width

    # Zero times NaN would carry one bad pixel to every box. So such pixels are zeroed, and an extra channel marks them.
    maps = channels_last(graph, input, options.layout, "float32")
    is_finite = graph.isfinite(maps)
    marks = graph.sum(graph.astype(~is_finite, "float32"), 3)[..., None]
    maps = graph.concatenate([graph.where(is_finite, maps, 0), marks], 3)

    is_own_image = graph.equal(rois.image, graph.arange(images, rois.image))[:, None, :, None]
    row_weights = graph.where(is_own_image, _precise_weights(graph, rois, 0, bin_rows)[:, :, None], 0)
    row_weights = graph.reshape(row_weights, (count * bin_rows, images * height))
    map_rows = graph.reshape(maps, (images * height, width * (channels + 1)))
    sums = graph.node("MatMul", [row_weights, map_rows], (count * bin_rows, width * (channels + 1)), "float32")
    sums = graph.reshape(sums, (count, bin_rows, width, channels + 1))
    column_weights = _precise_weights(graph, rois, 1, bin_columns)[:, None]
    sums = graph.node("MatMul", [column_weights, sums], (count, bin_rows, bin_columns, channels + 1), "float32")

    output = graph.where(per_row(rois.broken) | (sums[..., -1:] > 0), math.nan, sums[..., :-1])
    return in_layout(graph, output, options.layout, graph.dtype(input))


def _precise_weights(graph: Graph, rois: ScaledBoxes, axis: int, bins: int) -> Array:
    """`Wy` or `Wx`, as `(K, bins, pixels)`. They are zero for a box with no extent, which an invalid one has become."""
    start, end = (side[:, :, None] for side in rois.ends[axis])
    size = (end - start) / bins
    starts = start + graph.arange(bins, start)[:, None] * size
    weights, _, _ = tent_mean(graph, starts - graph.arange(rois.lengths[axis], start), size)
    return graph.where(size > 0, weights, 0)
