"""The stock operations that portable code is written in. Each framework's adapter implements them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Array = Any
"""An array of any framework."""

State = TypeVar("State", bound=tuple[Array, ...])


class Namespace(ABC):
    """What portable code may use beside Python's operators and slicing.

    Types are named by strings. A size is an int, or a scalar array where it is unknown until run time.
    """

    abs: Callable[[Array], Array]
    floor: Callable[[Array], Array]
    ceil: Callable[[Array], Array]
    exp: Callable[[Array], Array]
    isfinite: Callable[[Array], Array]
    isnan: Callable[[Array], Array]
    atan2: Callable[[Array, Array], Array]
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

    def detach(self, array: Array) -> Array:
        """The same values, as a constant to the framework's own derivatives."""
        return array

    def derivative_order(self, array: Array, in_backward: bool) -> float:
        """How often, at most, the framework itself differentiates a forward or a backward pass by this array.

        It is infinite where a graph is recorded, which cannot know what will be asked of it.
        """
        return 0

    def expand_dims(self, array: Array, axis: int) -> Array:
        """Use this for an index of `None` where two sizes may be unknown, which TFLite's converter cannot take."""
        return array[(slice(None),) * axis + (None,)]

    def with_length_of(self, array: Array, other: Array) -> Array:
        """The array itself, known to have as many rows as `other`. Between long formulas, it saves compile time."""
        return array

    def multiply(self, array: Array, factor: Array) -> Array:
        """Use this for `*` with a constant that may be all zeros, such as an option or the index of a single bin."""
        return array * factor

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

    def first_columns(self, array: Array, limit: int | None) -> Array:
        return array[:, :limit]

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
