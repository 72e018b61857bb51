"""Sizes that are unknown while a graph is traced: `None`, TensorFlow's scalars, and PyTorch's and JAX's symbols."""

import operator
from collections.abc import Callable
from typing import Any

from regionops.runtime.spec import Spec


def _deferred(function: Callable[[Any, Any], Any]) -> Callable[["UnknownSize", Any], Any]:
    def method(self: "UnknownSize", other: Any) -> "UnknownSize":
        def compute() -> Any:
            left, right = self.compute(), value_of(other)
            return None if left is None or right is None else function(left, right)

        return UnknownSize(compute)

    return method


class UnknownSize:
    """Such a size, or a number or condition that follows from one.

    Shape functions compute with it as with an int, but nothing is evaluated until `compute` is called. So a condition
    that nobody can check ties no compiled graph to its answer.
    """

    def __init__(self, compute: Callable[[], Any], name: str = "None") -> None:
        self.compute, self._name = compute, name

    __add__ = __radd__ = _deferred(operator.add)
    __mul__ = __rmul__ = _deferred(operator.mul)
    __sub__ = _deferred(operator.sub)
    __floordiv__ = _deferred(operator.floordiv)
    __mod__ = _deferred(operator.mod)
    __rmod__ = _deferred(lambda size, other: other % size)
    __lt__, __le__, __gt__, __ge__ = map(_deferred, (operator.lt, operator.le, operator.gt, operator.ge))
    # `==` compares identities in TensorFlow's version 1 graphs.
    __eq__ = _deferred(lambda size, other: (size <= other) & (size >= other))

    def __and__(self, other: Any) -> Any:
        return (other and self) if isinstance(other, bool) else _deferred(operator.and_)(self, other)

    def __or__(self, other: Any) -> Any:
        return (other or self) if isinstance(other, bool) else _deferred(operator.or_)(self, other)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("an unknown size is neither true nor false; give the condition to `Check.require`")

    def __repr__(self) -> str:
        return self._name


def as_size(value: Any) -> Any:
    """An int stays as it is, and anything else becomes an `UnknownSize`."""
    if isinstance(value, (int, UnknownSize)):
        return value
    return UnknownSize(lambda: value, "None" if hasattr(value, "shape") else str(value))  # errors show a symbol's name


def value_of(size: Any) -> Any:
    """The reverse of `as_size`."""
    return size.compute() if isinstance(size, UnknownSize) else size


def map_shape(function: Callable[[Any], Any], spec: Spec) -> Spec:
    return Spec(tuple([function(size) for size in spec.shape]), spec.dtype, spec.channels_last)


def known(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def differs(size: Any, wanted: Any) -> bool:
    """Whether two sizes are known to differ."""
    return isinstance(size, int) and isinstance(wanted, int) and size != wanted
