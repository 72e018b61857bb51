"""What `roi_pool` demands of sizes that are unknown while tracing."""

from collections.abc import Iterator

from regionops.frameworks.demands import Demand, Shape
from regionops.ops.regions.sizes import pooling
from regionops.ops.roi_pool.api import PoolOptions


def forward(options: PoolOptions, input: Shape, boxes: Shape) -> Iterator[Demand]:
    return pooling(options.layout, input, boxes)


forward_with_winners = forward
