"""What one equation of ours in a jaxpr computes, whichever device and backend come to compute it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from regionops.core.namespace import Array
from regionops.core.op import Run
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.jax.arrays import output_specs, spec_of
from regionops.runtime.spec import Spec, Specs


class BatchAxis(NamedTuple):
    """An axis that `vmap` has added."""

    size: int
    mesh_axes: Any
    """Its entry in a `PartitionSpec`, on an explicit mesh."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Call(ABC):
    """The one parameter of such an equation."""

    primitive: AnyPrimitive
    options: Any
    backend: str
    specs: Specs = ()
    """The arrays that are needed for their shape alone."""
    batch: tuple[BatchAxis, ...] = ()
    """The leading axes of all operands and results. An operand that is not mapped over one has the size 1 there."""
    precision: str | None = field(default_factory=lambda: jax.default_matmul_precision.value)
    x64: bool = field(default_factory=lambda: jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    """These two are the settings at the time of the call, which may have changed when the program is lowered."""

    @abstractmethod
    def result_specs(self, given: Specs) -> Sequence[Spec]:
        """Check the operands, and describe the results. Neither have their batch axes here."""

    @abstractmethod
    def evaluate(self, run: Run, operands: Sequence[Array]) -> Sequence[Array]:
        """The results for one element of the batch."""

    @property
    def has_kernels(self) -> bool:
        """If not, `evaluate` differentiates what it runs, which must therefore be the portable path."""
        return True

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """The results and their tangents. Tangents may be symbolic zeros."""
        raise NotImplementedError(f"{self.primitive.operator}: {self} has no derivative")

    def transpose(self, cotangents: Sequence[Array], operands: Sequence[Array]) -> Sequence[Array | None]:
        """The cotangents of the operands that are undefined, in which the call must be linear."""
        raise NotImplementedError(f"{self.primitive.operator}: {self} cannot be transposed; use jax.vjp")

    def operand_specs(self, operands: Sequence[Array]) -> Specs:
        return tuple([spec_of(each, len(self.batch)) for each in operands])

    def __repr__(self) -> str:
        return self.primitive.name


@dataclass(frozen=True, kw_only=True, repr=False)
class PrimitiveCall(Call):
    """One primitive, with no derivative."""

    def result_specs(self, given: Specs) -> Sequence[Spec]:
        return output_specs(self.primitive, self.options, (*given, *self.specs))

    def evaluate(self, run: Run, operands: Sequence[Array]) -> Sequence[Array]:
        return run(self.primitive, self.options, operands, self.specs)
