"""Keeping TensorFlow's AutoGraph out of this package, without importing TensorFlow."""

from collections.abc import Iterable
from types import FunctionType


def leave_unconverted(members: Iterable[object]) -> None:
    """Mark the functions among these as ones that AutoGraph runs as they are, with all that they call.

    Our code never branches on a tensor's value, so AutoGraph has nothing to add. It warns at syntax that it lacks.
    """
    for member in members:
        if isinstance(member, FunctionType):
            vars(member)["autograph_info__"] = None
