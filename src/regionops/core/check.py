"""The one check of shapes and types, for every framework."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from regionops.core.namespace import Array
from regionops.core.sizes import UnknownSize, as_size
from regionops.runtime.spec import Spec


class Check:
    """Raises where known sizes break a rule. Join conditions with `&` and `|`, since sizes may be `UnknownSize`.

    A rule about unknown sizes goes to `defer`, which skips it: the kernels check again when they get real arrays.
    A graph may hold stock operations instead, so TensorFlow's adapter turns such rules into assertions.
    """

    def __init__(self, operator: str) -> None:
        self.operator = operator
        """The public function or layer, which every error names first."""

    def require(self, holds: bool | UnknownSize, rule: str, got: Any, wanted: Sequence[Any] = ()) -> None:
        """`wanted` is the right shape, if the rule's words cannot give it while sizes are unknown."""
        if isinstance(holds, UnknownSize):
            self.defer(holds, rule, got, wanted)
        elif not holds:
            self.fail(rule, got)

    def fail(self, rule: str, got: Any) -> NoReturn:
        raise ValueError(f"{self.operator}: {rule}, got {got}")

    def shape(self, argument: str, array: Spec | Array, *wanted: Any, hint: str = "") -> None:
        """A wanted size that is a string stands for any size."""
        shape = self.shape_of(array)
        holds = has_shape(shape, wanted)
        if holds is True:
            return
        sizes = [size if isinstance(size, str) else as_size(size) for size in wanted]
        rule = f"{argument} must have shape ({', '.join(map(str, sizes))}{',' if len(sizes) == 1 else ''}){hint}"
        resolved = [size if isinstance(other, str) else other for size, other in zip(shape, wanted, strict=False)]
        self.require(holds, rule, tuple([as_size(size) for size in shape]), resolved)

    def dtype(self, argument: str, spec: Spec, *wanted: str, hint: str = "") -> None:
        if spec.dtype not in wanted:
            choices = " or ".join(filter(None, [", ".join(wanted[:-1]), wanted[-1]]))
            raise TypeError(f"{self.operator}: {argument} must be {choices}{hint}, got {spec.dtype}")

    def at_most(self, limit: int, subject: str, *factors: int) -> None:
        """Limit the product of some sizes."""
        total = math.prod(factors)
        if (total <= limit) is not True:
            self.require(total <= limit, f"there may be at most {limit} {subject}", total)

    def matches(self, argument: str, given: Spec, wanted: Spec) -> None:
        """For the arrays that a backward primitive gets from the forward pass."""
        if given.dtype != wanted.dtype or has_shape(given.shape, wanted.shape) is False:
            raise ValueError(
                f"{self.operator}: {argument} must be {wanted.dtype} of shape {wanted.shape}, "
                f"got {given.dtype} of shape {given.shape}"
            )

    def shape_of(self, array: Spec | Array) -> Sequence[Any]:
        return tuple(array.shape)

    def defer(self, holds: UnknownSize, rule: str, got: Any, wanted: Sequence[Any]) -> None:
        """Take note of a rule that only a running graph can check."""

    def guard(self, array: Array) -> Array:
        """The array, in a form that a graph cannot use unless the deferred rules hold."""
        return array


def has_shape(shape: Sequence[Any], wanted: Sequence[Any]) -> Any:
    """`True`, `False` or an `UnknownSize`. A wanted size that is a string stands for any size."""
    if len(shape) != len(wanted):
        return False
    holds: Any = True
    for size, other in zip(shape, wanted, strict=True):
        if type(size) is int and type(other) is int:
            if size != other:
                return False
        elif not isinstance(other, str) and size is not other:
            holds = holds & (as_size(size) == as_size(other))
    return holds
