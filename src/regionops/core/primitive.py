"""A primitive: one computation from arrays to arrays, with its implementation on every backend."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from regionops.core.check import Check
from regionops.core.fields import Fields
from regionops.core.namespace import Array, Graph, Namespace
from regionops.core.sizes import as_size, map_shape, value_of
from regionops.runtime.cpu import memory
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cuda.recipe import Buffer, Recipe, StridedSpec
from regionops.runtime.loading import loaded_once
from regionops.runtime.spec import Spec, Specs

Options = TypeVar("Options", bound=tuple[Any, ...])
Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Outputs = TypeVar("Outputs", bound=tuple[Any, ...])

PRIMITIVES: list["AnyPrimitive"] = []
"""Each adds itself when it is made, and PyTorch's adapter registers them all."""


@dataclass(eq=False, kw_only=True)
class Primitive(Generic[Options, Inputs, Outputs]):
    """Each backend is given as a lambda that returns its function, so that Numba and Triton load at first use.

    The methods are for the adapters. They take the arrays as a flat list, and apart from them `specs`: the inputs
    that are needed for their shape alone.
    """

    schema: str
    """For `torch.ops.regionops`: the arrays, the options, the backend, and the shape and memory format of `specs`.

    Exported models store it, so it never changes. Its arguments go with the named tuples' fields by position.
    """
    operator: str
    """The public function, which errors name."""
    types: tuple[type[Options], type[Inputs], type[Outputs]]
    """Named tuples. Options are the plain Python values, and `Fields` describes the other two.

    A backward primitive is one whose first input is named `grad_output`.
    """
    infer: Callable[[Options, Check, Inputs], Outputs]
    """Checks the inputs' specs, refusing whatever a backend could not take, and gives the outputs' specs."""
    cpu: Callable[[], Callable[[Options, int, Inputs, Outputs], None]]
    """Fills NumPy views of the outputs, with Numba on the given number of threads."""
    cuda: Callable[[], Callable[[Options, Recipe, Inputs, Outputs], None]]
    """Records the Triton launches that fill the outputs' buffers."""
    portable: Callable[[], Callable[[Options, Namespace, Inputs], Outputs]]
    """Computes the outputs in a framework's stock operations."""
    onnx: Callable[[], Callable[[Options, Graph, Inputs], Outputs]] | None = None
    flops: Callable[[Options, Inputs], int] | None = None
    """Counts the multiplications and additions of its matrix products, from the inputs' specs."""
    row_step: int = 0
    """For inputs with a row for each box, and outputs that are scalars or have an entry for each box.

    One recipe then serves all box counts up to the next multiple of this, and its kernels get `Recipe.actual`.
    """
    labels: tuple[str, ...] = ()
    """The inputs whose values are only compared with each other."""

    def __post_init__(self) -> None:
        self.name = self.schema.partition("(")[0]
        self.inputs, self.outputs = Fields(self.types[1]), Fields(self.types[2])
        self.is_backward = self.inputs.names[0] == "grad_output"
        self._check = Check(self.operator)
        PRIMITIVES.append(self)

    def output_specs(self, options: Options, given: Sequence[Spec], check: Check | None = None) -> Sequence[Spec]:
        """Check a call from the specs of all its inputs, in which sizes may be unknown, and describe its outputs."""
        are_known = {type(size) for spec in given for size in spec.shape} <= {int}
        given = given if are_known else [map_shape(as_size, spec) for spec in given]
        outputs = self.outputs.flatten(self.infer(options, check or self._check, self.inputs.pack(given)))
        return outputs if are_known else [map_shape(value_of, spec) for spec in outputs]

    def run_cpu(
        self, options: Options, threads: int, arrays: Sequence[HostArray], specs: Specs, outputs: Sequence[HostArray]
    ) -> None:
        """Fill freshly allocated outputs."""
        has_work = False
        for output in outputs:
            memory.fault_in(output, threads)
            has_work |= output.size > 0
        if has_work:
            inputs = self.inputs.pack_eagerly([*map(memory.as_stored, arrays), *specs])
            self._cpu(options, threads, inputs, self.outputs.pack_eagerly([*map(memory.as_stored, outputs)]))

    def with_spare_rows(self, given: Specs) -> Specs:
        """The inputs of a call that has been checked, lengthened to the next multiple of `row_step`."""
        rows = given[0].shape[0]
        return tuple([Spec((rows + -rows % self.row_step, *spec.shape[1:]), spec.dtype) for spec in given])

    def record(
        self, options: Options, arrays: Sequence[StridedSpec], specs: Specs, outputs: Sequence[Spec], **settings: Any
    ) -> Recipe:
        """A call's GPU launches. The keywords are those of `Recipe`."""

        def write(recipe: Recipe, *buffers: Buffer) -> None:
            inputs = self.inputs.pack([*buffers[: len(arrays)], *specs])
            self._cuda(options, recipe, inputs, self.outputs.pack(buffers[len(arrays) :]))

        return Recipe(write, arrays, outputs, **settings)

    def run_portable(self, options: Options, xp: Namespace, arrays: Sequence[Array], specs: Specs) -> list[Array]:
        return list(self.outputs.flatten(self._portable(options, xp, self.inputs.pack([*arrays, *specs]))))

    def run_onnx(self, options: Options, graph: Graph, arrays: Sequence[Array]) -> Sequence[Array]:
        assert self.onnx is not None
        return self.outputs.flatten(self.onnx()(options, graph, self.inputs.pack(arrays)))

    @loaded_once
    def _cpu(self) -> Callable[..., None]:
        return self.cpu()

    @loaded_once
    def _cuda(self) -> Callable[..., None]:
        return self.cuda()

    @loaded_once
    def _portable(self) -> Callable[..., Any]:
        return self.portable()


AnyPrimitive = Primitive[Any, Any, Any]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


def lazy_backends(package: str) -> list[Any]:
    """A family's modules `cpu`, `cuda`, `onnx` and `portable`, each of which is imported at its first use."""
    return [_LazyModule(f"{package}.{name}") for name in ("cpu", "cuda", "onnx", "portable")]
