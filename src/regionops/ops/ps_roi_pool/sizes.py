"""What position-sensitive pooling demands of sizes that are unknown while tracing."""

from collections.abc import Iterator

from regionops.frameworks.demands import Demand, Shape, shaped
from regionops.ops.checks import map_sizes
from regionops.ops.ps_pool.options import DeformOptions, PositionSensitive
from regionops.ops.regions.sizes import pooling


def forward(options: PositionSensitive, input: Shape, boxes: Shape) -> Iterator[Demand]:
    yield from pooling(options.layout, input, boxes)
    channels, positions = map_sizes(input, options.layout)[1], _positions(options)
    yield Demand(f"input must have a multiple of {positions} channels", input, [channels % positions < 1])


def deformed_forward(options: DeformOptions, input: Shape, boxes: Shape, offset: Shape) -> Iterator[Demand]:
    yield from forward(options, input, boxes)
    yield shaped("offset must have a row for each box", offset, boxes[0], "any", "any", "any")
    outputs = map_sizes(input, options.layout)[1] // _positions(options)
    shifts = map_sizes(offset, options.layout)[1]
    yield Demand("offset must have two channels for each class", offset, [shifts > 0, shifts % 2 < 1])
    yield Demand("offset must have classes that share the output channels evenly", offset, [2 * outputs % shifts < 1])


def _positions(options: PositionSensitive) -> int:
    rule = options.rule()
    return rule.group_rows * rule.group_columns
