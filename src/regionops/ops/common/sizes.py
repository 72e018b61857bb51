"""What every pooling operator demands of sizes that are unknown while tracing."""

from collections.abc import Iterator

from regionops.frameworks.demands import Demand, Shape, shaped
from regionops.ops.checks import MAX_MAP_SIDE, map_sizes
from regionops.ops.regions.arguments import MAX_IMAGES


def pooling(layout: str, input: Shape, boxes: Shape, argument: str = "input") -> Iterator[Demand]:
    images, _, height, width = map_sizes(input, layout)
    yield shaped("boxes must have shape (K, 5)", boxes, "K", 5)
    has_cells = height * width > 0
    if has_cells is not True:
        yield Demand(f"{argument} must have at least one cell to pool from", input, [has_cells | (boxes[0] < 1)])
    # Beyond these, float32 would round image indices and positions.
    limits = images <= MAX_IMAGES, height <= MAX_MAP_SIDE, width <= MAX_MAP_SIDE
    yield Demand(f"{argument} may have at most {MAX_IMAGES} images and {MAX_MAP_SIDE} rows and columns", input, limits)
