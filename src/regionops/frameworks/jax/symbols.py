"""The symbolic sizes of `jax.export`, about which JAX can prove only so much."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.export

from regionops.core.check import Check
from regionops.core.sizes import UnknownSize
from regionops.frameworks.jax.versions import InconclusiveDimensionOperation

_INT32_MAX = 2**31 - 1


class SymbolicCheck(Check):
    """JAX can decide some conditions on symbolic sizes, and asking it ties nothing down."""

    def defer(self, holds: UnknownSize, rule: str, got: Any, wanted: Sequence[Any]) -> None:
        with contextlib.suppress(InconclusiveDimensionOperation):
            self.require(bool(holds.compute()), rule, got)


def provably_positive(size: Any) -> Any:
    """The same size, written so that JAX can tell that its products with other sizes are positive.

    A strided convolution leaves sides such as `(h - 3) // 2 + 1`. JAX multiplies those out, loses track of the sign,
    and then refuses to flatten the map. It does not look inside a remainder or a maximum.
    """
    if not jax.export.is_symbolic_dim(size):
        return size
    with contextlib.suppress(InconclusiveDimensionOperation):
        if size * size >= 1:
            return size
    return jax.core.max_dim(size % _INT32_MAX, 1)
