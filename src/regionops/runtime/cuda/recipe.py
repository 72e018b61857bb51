"""GPU work written down as allocations and launches, for a framework to carry out on its own memory and stream.

A launch's arguments say what its kernel is compiled for. Plain ints are never specialised on, so a new box count
or image size never compiles anything.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from regionops.runtime.spec import ITEM_SIZES, Spec

POINTER_ALIGNMENT = 16

Fields = TypeVar("Fields", bound=tuple[Any, ...])


@dataclass(frozen=True)
class Buffer:
    """An array that will exist when the recipe runs. As a launch's argument, it is a pointer to its start."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    aligned: bool
    start: int = 0
    """In bytes from the start of the slot's array."""

    def part(self, first: int, count: int) -> "Buffer":
        """`self[first : first + count]`."""
        step = self.strides[0] * ITEM_SIZES[self.dtype]
        shape = min(count, self.shape[0] - first), *self.shape[1:]
        aligned = self.aligned and step % POINTER_ALIGNMENT == 0
        return replace(self, shape=shape, aligned=aligned, start=self.start + first * step)

    def as_batch(self) -> "Buffer":
        """`self[None]`."""
        return replace(self, shape=(1, *self.shape), strides=(0, *self.strides))

    def permute(self, *axes: int) -> "Buffer":
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


@dataclass(frozen=True)
class Constant:
    """An argument that is compiled into the kernel."""

    value: int | float | bool


@dataclass(frozen=True)
class Scalar:
    """A number of a given type. An integer may come with a promise that it is a multiple of something."""

    value: int | float
    dtype: str
    multiple_of: int = 1


def rebuilt(fields: Fields, values: Iterable[Any]) -> Fields:
    """A tuple of the same kind, named or not, with other values."""
    kind: Callable[..., Fields] = type(fields)
    return kind(*values) if hasattr(fields, "_fields") else kind(values)


def as_constants(fields: Fields) -> Fields:
    """A named tuple, to be compiled into the kernel."""
    return rebuilt(fields, map(Constant, fields))


class Launch(NamedTuple):
    kernel: Any
    programs: int
    warps: int
    arguments: tuple[Any, ...]
    """Buffers, constants, scalars, ints for int32 scalars, and tuples of these."""
    leaves: Sequence[Buffer | Constant | Scalar]
    """The same in one flat list."""
    fused: bool
    """Whether products may be fused with sums. That would move bin edges away from the CPU's."""
    registers: int
    """The most that a thread may use, so that more programs run at once; or 0, to leave that to the compiler."""


class Recipe:
    """What `write(recipe, *arrays, *results)` asks for. Each array is given as `(spec, strides, aligned)`.

    Buffers' slots number the arrays and then `allocations`: first the results, then any scratch.
    """

    def __init__(
        self,
        write: Callable[..., None],
        arrays: Sequence[tuple[Spec, tuple[int, ...], bool]],
        results: Sequence[Spec],
        *,
        contrary: bool = False,
    ) -> None:
        self.allocations: list[Spec] = []
        self.launches: list[Launch] = []
        self._given = write, arrays, results
        self._contrary = contrary
        self.slot_count, self.result_count = len(arrays), len(results)
        buffers = [
            Buffer(slot, spec.shape, strides, spec.dtype, aligned)
            for slot, (spec, strides, aligned) in enumerate(arrays)
        ]
        buffers += [self.allocate(*spec) for spec in results]
        if any(all(spec.shape) for spec in results):
            write(self, *buffers)

    def allocate(self, shape: tuple[int, ...], dtype: str, channels_last: bool = False) -> Buffer:
        spec = Spec(shape, dtype, channels_last)
        self.allocations.append(spec)
        self.slot_count += 1
        return Buffer(self.slot_count - 1, shape, spec.strides(), dtype, True)

    def launch(
        self,
        kernel: Any,
        programs: int,
        *arguments: Any,
        warps: int = 4,
        fused: bool = False,
        registers: int = 0,
        **constants: Any,
    ) -> None:
        """Run `programs` programs, numbered along one axis. Keywords give the kernel's last, constant arguments."""
        if programs >= 2**31:
            raise ValueError(f"regionops: this call needs {programs} GPU programs; split it to stay below 2^31")
        if programs:
            arguments += tuple(Constant(constants[name]) for name in kernel.arg_names[len(arguments) :])
            self.launches.append(Launch(kernel, programs, warps, arguments, _leaves(arguments), fused, registers))

    def either(self, choice: bool) -> bool:
        """Mark a choice of kernels that depends on sizes, so that both sides get compiled at the first call."""
        return choice != self._contrary

    def contrary(self) -> "Recipe":
        """This recipe with its choices made the other way."""
        return Recipe(*self._given, contrary=True)


def _leaves(arguments: tuple[Any, ...]) -> list[Buffer | Constant | Scalar]:
    leaves = []
    for argument in arguments:
        if isinstance(argument, tuple):
            leaves += _leaves(argument)
        else:
            leaves.append(Scalar(argument, "int32") if isinstance(argument, int) else argument)
    return leaves
