"""What each family's `warmup.py` describes its usual calls with. That module's `CALLS` has an entry for each operator.

Specs stand in for the arrays. Their sizes hardly matter, since no kernel is compiled for a box count or an image size.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.ops.common.maps import in_layout
from regionops.runtime.spec import Spec, arithmetic_type

LAYOUTS = ("NCHW", "NHWC", "channels-last")

IMAGES, SIDE, BOXES = 2, 16, 24
SAMPLING_RATIOS = (-1, 2)
SCORE_THRESHOLDS = (None, -math.inf)

Calls = Iterator[tuple[AnyOp | AnyPrimitive, Any, Any]]
"""What to call, with its options and its inputs."""


class Setting(NamedTuple):
    """What kernels are compiled for."""

    dtype: str
    memory: str
    """One of `LAYOUTS`."""
    channels: int
    output_size: int

    @property
    def layout(self) -> str:
        return "NHWC" if self.memory == "NHWC" else "NCHW"

    @property
    def pooling(self) -> tuple[int, int, float, str]:
        return self.output_size, self.output_size, 1.0, self.layout

    def maps(self, channels: int = 0) -> Spec:
        shape = in_layout(self.layout, IMAGES, channels or self.channels, SIDE, SIDE)
        return Spec(shape, self.dtype, self.memory == "channels-last")

    def geometry(self, *shape: int) -> Spec:
        return Spec(shape, arithmetic_type(self.dtype))

    def boxes(self) -> Spec:
        return self.geometry(BOXES, 5)
