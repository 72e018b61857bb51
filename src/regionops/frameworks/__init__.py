"""One adapter for each framework. Private."""

import importlib
import sys

from regionops.frameworks.base import Framework, check_unmasked
from regionops.frameworks.numpy import NUMPY
from regionops.runtime.loading import compile_lock

_imported: set[str] = set()


def framework_of(operator: str, argument: str, array: object) -> Framework:
    """The adapter for an array. A framework that nobody has imported cannot have made it, and stays unloaded."""
    if "torch" in sys.modules and isinstance(array, _array_type("torch", "Tensor")):
        # torch.compile carries out an import statement while it traces, so the primitives get registered even when
        # a compiled call is the first in the process.
        _import_once("regionops.frameworks.torch")
        import regionops.frameworks.torch  # `from … import` would take a microsecond longer

        return regionops.frameworks.torch.TORCH
    if "jax" in sys.modules and isinstance(array, _array_type("jax", "Array")):
        _import_once("regionops.frameworks.jax")
        from regionops.frameworks.jax import JAX

        return JAX
    if "tensorflow" in sys.modules and isinstance(
        array, (_array_type("tensorflow", "Tensor"), _array_type("tensorflow", "Variable"))
    ):
        _import_once("regionops.frameworks.tensorflow")
        from regionops.frameworks.tensorflow import TENSORFLOW

        return TENSORFLOW

    check_unmasked(operator, argument, array)
    if NUMPY.adopt(array) is not None:
        return NUMPY
    kind = f"{type(array).__module__}.{type(array).__name__}"
    raise TypeError(f"{operator}: {argument} must be a NumPy, PyTorch, JAX or TensorFlow array, got {kind}")


def _array_type(module: str, name: str) -> type | tuple[()]:
    # A module that is blocked, or still being imported by another thread, lacks it.
    return getattr(sys.modules[module], name, ())


def _import_once(module: str) -> None:
    """A child that is forked during an import statement would wait for ever for the module's lock."""
    if module not in _imported:
        with compile_lock():
            importlib.import_module(module)
            _imported.add(module)


# As `torch.compiler.assume_constant_result` does: the compiler runs the function, and does not trace it.
_import_once._dynamo_marked_constant = True  # type: ignore[attr-defined]
