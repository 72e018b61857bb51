"""GPU work written down as allocations and launches, for a framework to carry out on its own memory and stream.

A launch's arguments say what its kernel is compiled for. Plain ints are never specialised on, so a new box count
or image size never compiles anything. It does write a new recipe, which a detector may need at every call: so
the classes here are not frozen, which would double the cost of making them, but nothing ever changes one.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from regionops.runtime.spec import ITEM_SIZES, Spec, ceil_divide

POINTER_ALIGNMENT = 16
ALLOCATION_ALIGNMENT = 256

Fields = TypeVar("Fields", bound=tuple[Any, ...])
Arguments = ParamSpec("Arguments")

StridedSpec = tuple[Spec, tuple[int, ...], bool]
"""An array's spec, its strides, and whether its address is a multiple of `POINTER_ALIGNMENT`."""


def dense(spec: Spec) -> StridedSpec:
    return spec, spec.strides(), True


@dataclass(slots=True)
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
        return Buffer(self.slot, shape, self.strides, self.dtype, aligned, self.start + first * step)

    def as_batch(self) -> "Buffer":
        """`self[None]`."""
        return Buffer(self.slot, (1, *self.shape), (0, *self.strides), self.dtype, self.aligned, self.start)

    def permute(self, *axes: int) -> "Buffer":
        pick = itemgetter(*axes)
        return Buffer(self.slot, pick(self.shape), pick(self.strides), self.dtype, self.aligned, self.start)


@dataclass(slots=True)
class Constant:
    """An argument that is compiled into the kernel."""

    value: int | float | bool


@dataclass(slots=True)
class Scalar:
    """A number of a given type. An integer may come with a promise that it is a multiple of something."""

    value: int | float
    dtype: str
    multiple_of: int = 1


@dataclass(slots=True)
class RowCount:
    """An int32 argument that each call gives for itself, after the buffers' addresses. See `Recipe.actual`."""

    slot: int = -1
    start: int = 0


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
    num_warps: int
    arguments: tuple[Any, ...]
    """Buffers, constants, scalars, row counts, ints for int32 scalars, and tuples of these."""
    forms: tuple[Any, ...]
    """What is compiled in of each of these, in a flat list: a constant's value, or a type and a known divisor."""
    parameters: Sequence[Buffer | Scalar | RowCount | int]
    """Those that are not constants."""
    enable_fp_fusion: bool
    """Whether products may be fused with sums. That would move bin edges away from the CPU's."""
    max_registers: int
    """The most that a thread may use, so that more programs run at once; or 0, to leave that to the compiler."""


class Recipe:
    """The allocations and launches that `write(recipe, *arrays, *outputs)` asks for.

    Buffers' slots number the arrays and then `allocations`: first the outputs, then one block for all scratch.

    With `has_spare_rows`, the recipe also serves calls whose arrays and outputs have fewer rows than their specs say.
    Its blocks must suit GPUs of all these compute `capabilities`.
    `forced` overrides choices of `either`, by name.
    """

    def __init__(
        self,
        write: Callable[..., None],
        arrays: Sequence[StridedSpec],
        outputs: Sequence[Spec],
        has_spare_rows: bool = False,
        capabilities: Collection[int] = (),
        forced: Mapping[str, bool] | None = None,
    ) -> None:
        self.launches: list[Launch] = []
        self.outputs, self.output_count = outputs, len(outputs)
        self._has_spare_rows = has_spare_rows
        self._capabilities = capabilities
        self._given = write, arrays, outputs, has_spare_rows, capabilities
        self.traits: tuple[int, ...] = ()
        self._forced = forced or {}
        self.choices: dict[str, bool] = {}
        given = [*arrays, *map(dense, outputs)]
        self._scratch_slot, self.scratch_bytes = len(given), 0
        buffers = [
            Buffer(slot, spec.shape, strides, spec.dtype, aligned)
            for slot, (spec, strides, aligned) in enumerate(given)
        ]
        if any(all(spec.shape) for spec in outputs):
            write(self, *buffers)
        self.allocations = [*outputs, *([Spec((self.scratch_bytes // 4,), "int32")] if self.scratch_bytes else [])]

    @property
    def has_tensor_cores(self) -> bool:
        """Triton does not use the T4's. Its products there are plain multiply-adds, which need small blocks."""
        return all(capability >= 80 for capability in self._capabilities)

    @property
    def has_tensor_memory(self) -> bool:
        """Blackwell's data-centre GPUs keep the accumulators of matrix products there, and not in registers."""
        return any(100 <= capability < 120 for capability in self._capabilities)

    def allocate(self, shape: tuple[int, ...], dtype: str, channels_last: bool = False) -> Buffer:
        start, size = self.scratch_bytes, max(math.prod(shape), 1) * ITEM_SIZES[dtype]
        self.scratch_bytes += ceil_divide(size, ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT
        return Buffer(self._scratch_slot, shape, Spec(shape, dtype, channels_last).strides(), dtype, True, start)

    def launch(
        self,
        kernel: Callable[Arguments, None],
        programs: int,
        num_warps: int = 4,
        enable_fp_fusion: bool = False,
        max_registers: int = 0,
    ) -> Callable[Arguments, None]:
        """Like Triton's `kernel[(programs,)]`. Call the result with the arguments, the last constants by keyword."""
        if programs >= 2**31:
            raise ValueError(f"regionops: this call needs {programs} GPU programs; split it to stay below 2^31")

        def record(*arguments: Any, **constants: Any) -> None:
            if not programs:
                return
            constant_names = cast(Any, kernel).arg_names[len(arguments) :]
            arguments += tuple([Constant(constants[name]) for name in constant_names])
            forms: list[Any] = []
            parameters: list[Any] = []
            _flatten(arguments, forms, parameters)
            settings = enable_fp_fusion, max_registers
            self.launches.append(Launch(kernel, programs, num_warps, arguments, tuple(forms), parameters, *settings))

        return record

    def actual(self, rows: int) -> int | RowCount:
        """The arrays' number of rows, as an argument for a kernel that must stop at the last one that exists."""
        return RowCount() if self._has_spare_rows else rows

    def has_row_count(self, allocation: int) -> bool:
        """Whether this is a vector of results whose length is each call's own number of rows."""
        return self._has_spare_rows and allocation < self.output_count and bool(self.allocations[allocation].shape)

    def either(self, name: str, choice: bool, *traits: int) -> bool:
        """Mark a choice of kernels that depends on sizes, so that both sides get compiled at the first call.

        The name says what `True` means. `traits` are whatever one side may be compiled for and the other not.
        """
        assert name not in self.choices, f"{name} names two choices"
        self.traits += traits
        self.choices[name] = self._forced.get(name, choice)
        return self.choices[name]

    def alternatives(self) -> Iterator["Recipe"]:
        """This recipe with its free choices made in every other way."""
        earlier = dict(self._forced)
        for name, choice in self.choices.items():
            if name not in self._forced:
                other = Recipe(*self._given, forced=earlier | {name: not choice})
                yield other
                yield from other.alternatives()
                earlier[name] = choice


def _flatten(arguments: tuple[Any, ...], forms: list[Any], parameters: list[Any]) -> None:
    for argument in arguments:
        kind = type(argument)
        if kind is Scalar:
            forms.append((argument.dtype, argument.multiple_of))
        elif kind is int or kind is RowCount:
            forms.append(("int32", 1))
        elif kind is Buffer:
            forms.append((argument.dtype, POINTER_ALIGNMENT if argument.aligned else 1))
        elif kind is Constant:
            forms.append(argument.value)
            continue
        else:
            _flatten(argument, forms, parameters)
            continue
        parameters.append(argument)
