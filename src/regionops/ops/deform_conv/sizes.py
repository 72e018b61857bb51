"""What `deform_conv2d` demands of sizes that are unknown while tracing. Channels and weights are always known."""

from collections.abc import Iterator

from regionops.frameworks.demands import Demand, Shape, shaped
from regionops.ops.checks import MAX_MAP_SIDE, in_layout, is_absent, map_sizes
from regionops.ops.deform_conv.shapes import ConvOptions, result_sides


def forward(
    options: ConvOptions, input: Shape, offset: Shape, weight: Shape, bias: Shape, mask: Shape
) -> Iterator[Demand]:
    images, _, height, width = map_sizes(input, options.layout)
    rows, columns = result_sides(options, height, width, *weight[2:])
    fits = [size > 0 for size in (height, width, rows, columns)]
    yield Demand("input must have at least one cell and, once padded, cover the dilated kernel", input, fits)
    limits = height <= MAX_MAP_SIDE, width <= MAX_MAP_SIDE
    yield Demand(f"input may have at most {MAX_MAP_SIDE} rows and columns", input, limits)

    shifts = map_sizes(offset, options.layout)[1]
    wanted = in_layout(options.layout, images, shifts, rows, columns)
    yield shaped("offset must have the images, rows and columns of the result", offset, *wanted)
    if not is_absent(mask):
        wanted = in_layout(options.layout, images, shifts // 2, rows, columns)
        yield shaped("mask must have the shape of offset with half its channels", mask, *wanted)
    if not is_absent(bias):
        yield shaped(f"bias must have shape ({weight[0]},)", bias, weight[0])
