"""What an adapter gives the operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from regionops.frameworks.contract import Array, Kernel, Operator, Options
from regionops.frameworks.demands import Demand
from regionops.runtime.cpu import memory
from regionops.runtime.cpu.memory import HostArray

State = TypeVar("State", bound=tuple[Array, ...])


class Namespace(ABC):
    """The stock operations that portable code is written in, beside Python's operators and slicing.

    Types are named by strings. A size is an int, or a scalar array where it is unknown until run time.
    """

    abs: Callable[[Array], Array]
    floor: Callable[[Array], Array]
    ceil: Callable[[Array], Array]
    exp: Callable[[Array], Array]
    isfinite: Callable[[Array], Array]
    isnan: Callable[[Array], Array]
    minimum: Callable[[Array, Array], Array]
    maximum: Callable[[Array, Array], Array]
    where: Callable[[Array, Array, Array], Array]
    reshape: Callable[[Array, Sequence[Any]], Array]
    transpose: Callable[[Array, Sequence[int]], Array]
    concatenate: Callable[[Sequence[Array], int], Array]
    sum: Callable[[Array, int], Array]
    any: Callable[[Array, int], Array]
    argmax: Callable[[Array, int], Array]

    @abstractmethod
    def dtype(self, array: Array) -> str: ...

    def shape(self, array: Array) -> Sequence[Any]:
        return tuple(array.shape)

    def is_size(self, value: object) -> bool:
        """Whether this could be one of the sizes that `shape` gives."""
        return type(value) is int

    @abstractmethod
    def astype(self, array: Array, dtype: str) -> Array:
        """The array in that type and in row-major order; it may be the array itself.

        JAX without its 64-bit mode gives int32 for int64.
        """

    @abstractmethod
    def full(self, shape: Sequence[Any], value: float, dtype: str, like: Array) -> Array:
        """A constant array on the device of `like`."""

    @abstractmethod
    def constant(self, values: Sequence[Sequence[Any]], dtype: str, like: Array) -> Array:
        """A small table of numbers on the device of `like`, put there without waiting for that device."""

    @abstractmethod
    def arange(self, count: int, like: Array) -> Array:
        """`0, 1, …` in the type and on the device of `like`."""

    @abstractmethod
    def take(self, array: Array, indices: Array) -> Array:
        """`array[indices]`, for indices that are all in range."""

    @abstractmethod
    def take_along(self, array: Array, indices: Array) -> Array:
        """`array[row, indices[row]]` for each row, for indices that are all in range."""

    @abstractmethod
    def argsort(self, array: Array) -> Array:
        """The order of each row, rising and stable, for values that are not NaN."""

    @abstractmethod
    def scatter_add(self, array: Array, indices: Array, values: Array) -> Array:
        """`array` with `values` added at `indices` of axis 0, repeats included. It may reuse `array`."""

    def divide(self, dividend: Array, divisor: Array) -> Array:
        """The correctly rounded quotient, for one that a comparison follows."""
        return dividend / divisor

    def add_product(self, total: Array, left: Array, right: Array) -> Array:
        """`total + left * right`, in the shape of `total`. It may reuse `total`."""
        return total + left * right

    @abstractmethod
    def matmul(self, left: Array, right: Array) -> Array:
        """Products of stacked matrices, at their type's full accuracy unless the user has asked for less."""

    @abstractmethod
    def largest(self, counts: Array) -> Any:
        """The largest of some whole numbers, or 0 if there are none, as a count for `repeat`."""

    def repeat(self, count: Any, body: Callable[[Any, State], State], state: State) -> State:
        """`state = body(step, state)` for each step below `count`."""
        for step in range(count):
            state = body(step, state)
        return state

    def repeat_while(self, flags: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        """`state = body(state)` while any of `flags(state)` is set. A step too many must change nothing."""
        while self.largest(flags(state)):
            state = body(state)
        return state

    def number(self, value: Any, like: Array) -> Array:
        """A size or a step, ready for arithmetic with `like`."""
        return value

    def equal(self, left: Array, right: Array) -> Array:
        """Use this for `==` and `!=`, which compare identities in TensorFlow's version 1 graphs."""
        return left == right

    def clip(self, array: Array, lowest: Array = None, highest: Array = None) -> Array:
        if lowest is not None:
            array = self.where(array < lowest, lowest, array)
        return array if highest is None else self.where(array > highest, highest, array)


class Graph(Namespace):
    """The stock operations of a graph that is being exported to ONNX, and ONNX's own operators beside them."""

    operator: str
    """The public function that is being exported."""
    opset: int
    """The version of ONNX's standard operators that the model will have."""

    def refusal(self, reason: str = "it has no standard operator for this") -> NotImplementedError:
        return NotImplementedError(f"{self.operator}: cannot be exported to ONNX: {reason}")

    @abstractmethod
    def node(self, kind: str, inputs: Sequence[Array], shape: Sequence[Any], dtype: str, **attributes: Any) -> Array:
        """The first result of a standard operator, whose shape and type the caller must know.

        An input that is left out is `None`. So is a size that depends on the data, and only `node` may take an array
        that has one.
        """


class Framework(ABC):
    """Runs operators on one framework's arrays and attaches their gradients."""

    name: str
    namespace: Namespace
    has_unknown_sizes = False
    """Whether a traced array's size may be `None`, which no check can compare until the graph runs."""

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
    def apply(self, operator: Operator, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        """Run an operator. `backend` is `"auto"`, `"kernel"` or `"portable"`."""

    @abstractmethod
    def evaluate(self, kernel: Kernel, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        """Run a kernel for which all arrays are constants."""

    def evaluate_trimmed(self, kernel: Kernel, options: Options, backend: str, *arrays: Array) -> Sequence[Array]:
        """`evaluate`, for a kernel whose last result is the length to cut the others to. This waits for the device."""
        *padded, length = self.evaluate(kernel, options, backend, *arrays)
        return self.trim(kernel.operator, padded, length)

    def demand(self, operator: str, demands: Iterable[Demand], arrays: Sequence[Array]) -> Sequence[Array]:
        """The arrays, in a form that a graph cannot use unless its unknown sizes meet the demands."""
        return arrays

    def trim(self, operator: str, arrays: Sequence[Array], length: Array) -> Sequence[Array]:
        """The first `length` rows of each array. This waits for the device."""
        stop = int(length)
        return [array[:stop] for array in arrays]

    @abstractmethod
    def peek(self, array: Array) -> HostArray | None:
        """The array's values if they are concrete, and either in host memory or `checks_on_device()`."""


def run_on_host(
    kernel: Kernel, options: Options, threads: int, arrays: Sequence[HostArray], results: Sequence[HostArray]
) -> None:
    """Fill freshly allocated results with the Numba kernels."""
    has_work = False
    for result in results:
        memory.fault_in(result, threads)
        has_work |= result.size > 0
    if has_work:
        kernel.cpu(options, threads, *map(memory.as_stored, (*arrays, *results)))


def check_unmasked(operator: str, argument: str, value: object) -> None:
    """No operator reads a mask. Asking whether a plain array has one would import `numpy.ma`."""
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{operator}: {argument} must not be a masked array; fill its masked entries, or drop their rows"
        )


def varying_length(operator: str, tools: str) -> TypeError:
    return TypeError(
        f"{operator}: the length of its result depends on the data, which {tools} cannot express; "
        "padded_nms has a result of fixed shape"
    )
