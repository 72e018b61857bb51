"""How an operator describes itself to the frameworks, which know none by name."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from regionops.frameworks.demands import Demand
from regionops.runtime.loading import loaded_once
from regionops.runtime.spec import Spec, Specs

Array = Any
"""An array of any framework."""

Options = Any
"""A named tuple of the ints, floats, bools and strings that are not arrays."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One computation from arrays to arrays, written three times in the modules of `package`:

        cpu.function(options, threads, *arrays, *results)         fills NumPy views, with Numba
        cuda.function(options, recipe, *arrays, *results)         records Triton launches that fill buffers
        portable.function(options, namespace, *arrays) -> results uses stock tensor operations

    `results(options, *specs)` gives the results' specs, and refuses whatever those three could not take.

    A kernel that computes an array's gradient may need that array's shape but not its values. It then sets
    `takes_like`, and `results` and the portable function get the array's spec as one more, last argument.

    A kernel on a pyramid takes the arrays `per_level` for one level after the other, and then its `arrays`. One that
    computes a pyramid's gradient has `result_count=None`: it takes a spec, and has a result, for each level.

    A kernel whose arrays have a row for each box, and whose results are scalars or have an entry for each, may set
    `row_step`. Its `cuda` function may then be told the next multiple of that, and passes on `Recipe.actual`.
    """

    name: str
    operator: str
    """The public function, which errors name."""
    package: str
    function: str
    arrays: tuple[str, ...]
    options: type
    results: Callable[..., tuple[Spec, ...]]
    result_count: int | None = 1
    takes_like: bool = False
    per_level: tuple[str, ...] = ()
    row_step: int = 0
    labels: tuple[str, ...] = ()
    """The arrays whose values are only compared with each other."""

    def names(self, count: int) -> tuple[str, ...]:
        """What errors call each of a call's `count` arrays."""
        if not self.per_level:
            return self.arrays
        levels = (count - len(self.arrays)) // len(self.per_level)
        if levels == 1:
            return (*self.per_level, *self.arrays)
        return (*(f"{name}[{level}]" for level in range(levels) for name in self.per_level), *self.arrays)

    @loaded_once
    def cpu(self) -> Callable[..., None]:
        return self._load("cpu")

    @loaded_once
    def cuda(self) -> Callable[..., None]:
        return self._load("cuda")

    @loaded_once
    def portable(self) -> Callable[..., tuple[Array, ...]]:
        return self._load("portable")

    @loaded_once
    def onnx(self) -> Callable[..., tuple[Array, ...]] | None:
        """`onnx.function(options, graph, *arrays) -> results`, if ONNX's standard operators can express the kernel."""
        module = f"{self.package}.onnx"
        if importlib.util.find_spec(module) is None:
            return None
        return getattr(importlib.import_module(module), self.function, None)

    @loaded_once
    def sizes(self) -> Callable[..., Iterable[Demand]]:
        """Only forward kernels have this. See `demands.py`."""
        return self._load("sizes")

    def _load(self, module: str) -> Callable[..., Any]:
        # Importing Numba or Triton takes longer than most calls, so each waits until it is needed.
        function: Callable[..., Any] = getattr(importlib.import_module(f"{self.package}.{module}"), self.function)
        return function


class Run(Protocol):
    """Runs a kernel on the device, and with the backend, of the forward pass."""

    def __call__(self, kernel: Kernel, options: Options, *arrays: Array, like: Specs = ()) -> Sequence[Array]: ...


@dataclass(frozen=True, eq=False)
class Operator:
    """A kernel whose first result has gradients.

    `keep` and `backward` only pass arrays on, so an adapter may give them stand-ins, to learn once what goes where.
    No backward kernel's result may go to another kernel. None of the kernels has a `row_step`.
    """

    forward: Kernel
    training: Kernel
    """Runs instead of `forward` when a gradient is wanted. It may add results, for the backward pass alone."""
    backward_kernels: tuple[Kernel, ...]
    differentiable: Callable[[Options], tuple[bool, ...]]
    """Which arrays have a gradient. The others are constants."""
    keep: Callable[[Sequence[bool], Sequence[Array], Sequence[Array]], Mapping[str, Array]]
    """`keep(wanted, arrays, results)` names what the backward pass needs for the wanted gradients."""
    backward: Callable[..., tuple[Array | None, ...]]
    """`backward(run, options, wanted, specs, gradient, **kept)` gives the gradients, `None` where unwanted."""
