"""Deformable attention as a `GridSample` for each level. The discrete mode takes the portable path's `Gather`.

On one core, ONNX Runtime 1.32 runs an encoder's 2 × 20,197 queries in 0.9 s this way, and in 2.1 s with gathers.
"""

import math

from regionops.core.namespace import Array, Graph
from regionops.ops.ms_deform_attn import portable
from regionops.ops.ms_deform_attn.shapes import Inputs, Options, Outputs, points_of


def forward(options: Options, graph: Graph, x: Inputs[Array]) -> Outputs[Array]:
    points = points_of(options, x.sampling_locations.shape)
    if options.mode == "discrete" or not any(points):
        return portable.forward(options, graph, x)
    (images, pixels, heads, channels), queries = graph.shape(x.value), graph.shape(x.sampling_locations)[1]
    levels, batch_heads = portable.read_levels(graph, x.spatial_shapes, len(points), pixels), images * heads

    # Each head is an image of its own, whose grid has a row for each point and a column for each query.
    def by_head(array: Array, *last: int) -> Array:
        array = graph.reshape(graph.astype(array, "float32"), (images, queries, heads, sum(points), *last))
        return graph.reshape(graph.transpose(array, (0, 2, 3, 1, 4)), (batch_heads, sum(points), queries, *last))

    grid, weights = 2 * by_head(x.sampling_locations, 2) - 1, by_head(x.attention_weights, 1)[:, None, :, :, 0]
    is_nan = graph.isnan(grid[..., 0]) | graph.isnan(grid[..., 1])
    grid = graph.where(graph.abs(grid) < 3, grid, 3)  # NaN and all far off the map, for runtimes to read zeros
    value = graph.transpose(graph.astype(x.value, "float32"), (0, 2, 3, 1))
    value = graph.reshape(value, (batch_heads, channels, pixels))

    output, stop = 0, 0
    for number, count in enumerate(points):
        start, stop = stop, stop + count
        if count:
            inputs = _maps(graph, value, levels, number), grid[:, start:stop]
            samples = graph.node("GridSample", inputs, (batch_heads, channels, count, queries), "float32")
            output = output + graph.sum(samples * weights[:, :, start:stop], 2)
    output = graph.where(graph.any(is_nan, 1)[:, None] | ~levels.add_up, math.nan, output)
    output = graph.transpose(graph.reshape(output, (images, heads * channels, queries)), (0, 2, 1))
    return Outputs(graph.astype(output, graph.dtype(x.value)))


def _maps(graph: Graph, value: Array, levels: portable.Levels, number: int) -> Array:
    """One level of a `(N * M, D, S)` value, as `(N * M, D, H, W)`. Its sizes depend on the data."""
    height, width, start = (graph.astype(each[number : number + 1], "int64") for each in levels[:3])
    axis, as_they_are = graph.full((1,), 2, "int64", value), graph.full((2,), 0, "int64", value)
    level = graph.node("Slice", [value, start, start + height * width, axis], (*value.shape[:2], None), "float32")
    shape = graph.concatenate([as_they_are, height, width], 0)
    return graph.node("Reshape", [level, shape], (*value.shape[:2], None, None), "float32")
