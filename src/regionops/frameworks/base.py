"""What an adapter gives the operators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.core.check import Check
from regionops.core.namespace import Array, Namespace
from regionops.core.op import AnyOp, Op
from regionops.core.primitive import AnyPrimitive, Inputs, Options, Outputs, Primitive
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.spec import Specs


class Framework(ABC):
    """Runs primitives on one framework's arrays and attaches their gradients.

    A `backend` is `"auto"`, `"kernel"` or `"portable"`.
    """

    name: str
    namespace: Namespace

    def apply(self, op: Op[Options, Inputs, Outputs], options: Options, backend: str, inputs: Inputs) -> Outputs:
        """Run an op, with gradients."""
        forward = op.forward
        return forward.outputs.pack(self._apply(op, options, backend, forward.inputs.flatten(inputs)))

    def call(
        self, primitive: Primitive[Options, Inputs, Outputs], options: Options, backend: str, inputs: Inputs
    ) -> Outputs:
        """Run any primitive. The inputs of a forward primitive count as constants."""
        return primitive.outputs.pack(self._call(primitive, options, backend, *primitive.inputs.split(inputs)))

    def call_trimmed(
        self, primitive: Primitive[Options, Inputs, Any], options: Options, backend: str, inputs: Inputs
    ) -> Sequence[Array]:
        """`call`, for a primitive whose last output is the length to cut the others to. This waits for the device."""
        *padded, length = self._call(primitive, options, backend, primitive.inputs.flatten(inputs), ())
        return self._trim(primitive.operator, padded, length)

    def check(self, operator: str) -> Check:
        """For arrays that meet in stock operations, outside any primitive. Pass one of them through its `guard`."""
        return Check(operator)

    @abstractmethod
    def adopt(self, value: object) -> Array | None:
        """The value as one of this framework's arrays, if the framework's own functions would take it as one."""

    def device(self, array: Array) -> object:
        """Where the array is, if the framework refuses to mix devices."""
        return None

    def as_factor(self, array: Array) -> Array:
        """The array in the type that the framework's automatic mixed precision gives the factors of a product."""
        return array

    @abstractmethod
    def peek(self, array: Array) -> HostArray | None:
        """The array's values if they are concrete, and either in host memory or `checks_on_device()`."""

    def peek_list(self, array: Array) -> Any:
        """`peek` as Python's numbers in nested lists, for a small array of this framework's or of NumPy's."""
        seen = array if isinstance(array, np.ndarray) else self.peek(array)
        return None if seen is None else seen.tolist()

    def from_host(self, array: Array, like: Array) -> Array:
        """An array that `peek_list` could not read. If it is in host memory, it goes to the device of `like`."""
        return array

    def table(self, rows: tuple[tuple[int, ...], ...], like: Array) -> Array:
        """A few integers for the device of `like`, with no wait. Calls may share the array, so it is read-only."""
        return self.adopt(np.array(rows, np.int64))

    @abstractmethod
    def _apply(self, op: AnyOp, options: Any, backend: str, arrays: Sequence[Array]) -> Sequence[Array]: ...

    @abstractmethod
    def _call(
        self, primitive: AnyPrimitive, options: Any, backend: str, arrays: Sequence[Array], specs: Specs
    ) -> Sequence[Array]: ...

    def _trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        """The first `length` rows of each array."""
        stop = int(length)
        return [array[:stop] for array in arrays]


def check_unmasked(operator: str, argument: str, value: object) -> None:
    """No operator reads a mask. Asking whether a plain array has one would import `numpy.ma`."""
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{operator}: {argument} must not be a masked array; fill its masked entries, or drop their rows"
        )


def varying_length(operator: str, tools: str) -> TypeError:
    return TypeError(
        f"{operator}: the length of its result depends on the data, which {tools} cannot express; "
        f"padded_nms{'_rotated' if operator.endswith('_rotated') else ''} has a result of fixed shape"
    )
