"""What operators demand of sizes that a TensorFlow graph learns only as it runs.

A kernel checks its arrays again when it is called. Stock operations would broadcast or reshape a wrong size away, so
each family states its demands in `sizes.py`: `function(options, *shapes)` for each forward kernel's `function`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = Sequence[Any]
"""Each size is an int, or a scalar array where it is unknown until run time."""


class Demand(NamedTuple):
    rule: str
    """The error's words, between the operator's name and `shape`."""
    shape: Shape
    conditions: Sequence[Any]
    """Bools, and scalar arrays of them, that must all hold."""


def shaped(rule: str, shape: Shape, *wanted: Any) -> Demand:
    """A wanted size that is a string stands for any."""
    # `==` compares identities in TensorFlow's version 1 graphs.
    pairs = zip(shape, wanted, strict=True)
    return Demand(rule, shape, [abs(size - other) < 1 for size, other in pairs if not isinstance(other, str)])
