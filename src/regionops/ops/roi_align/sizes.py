"""What RoI align and precise RoI pooling demand of sizes that are unknown while tracing."""

from collections.abc import Iterator

from regionops.frameworks.demands import Demand, Shape, shaped
from regionops.ops.checks import in_layout, map_sizes
from regionops.ops.regions.sizes import pooling
from regionops.ops.roi_average.options import Averaging, PyramidOptions


def forward(options: Averaging, *shapes: Shape) -> Iterator[Demand]:
    finest, *coarser, boxes = shapes
    yield from pooling(options.layout, finest, boxes, "inputs[0]" if isinstance(options, PyramidOptions) else "input")
    images, channels, _, _ = map_sizes(finest, options.layout)
    wanted = in_layout(options.layout, images, channels, "H", "W")
    for level, maps in enumerate(coarser, 1):
        yield shaped(f"inputs[{level}] must have the images and channels of inputs[0]", maps, *wanted)
        yield from pooling(options.layout, maps, boxes, f"inputs[{level}]")
