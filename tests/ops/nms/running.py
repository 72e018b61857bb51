"""A way to run an operator without gradients on any engine."""

import numpy as np
import pytest

import regionops
from tests.support.engines import ENGINES, NUMBA, TRITON, Jax, name_of
from tests.support.versions import enable_x64

VARYING_LENGTH = (
    regionops.nms,
    regionops.batched_nms,
    regionops.soft_nms,
    regionops.nms_rotated,
    regionops.batched_nms_rotated,
)
IMPLEMENTATIONS = [NUMBA, TRITON, next(engine for engine in ENGINES if engine.name == "numpy-portable")]

each_implementation = pytest.mark.parametrize("engine", IMPLEMENTATIONS, ids=name_of)


def run(engine, function, *arrays, traced=True):
    """The results of `function(*arrays, backend)`, as a tuple of NumPy arrays."""

    def on_engine(_, *arrays):
        results = function(*arrays, backend=engine.backend)
        return tuple(results) if isinstance(results, (tuple, list)) else (results,)

    is_wide = any(array.dtype == np.float64 for array in arrays)
    if isinstance(engine, Jax) and not traced:
        import jax

        with enable_x64(is_wide):
            return tuple(map(np.asarray, on_engine(None, *jax.device_put(arrays, jax.devices(engine.platform)[0]))))
    # Engines take maps first, and follow their type.
    return engine.run(on_engine, np.zeros(1, np.float64 if is_wide else np.float32), arrays[0], None, *arrays[1:])


def select(engine, operator, *arguments, **keywords):
    """Call an operator whose arrays come first."""
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]

    def function(*arrays, backend):
        return operator(*arrays, *arguments[len(arrays) :], backend=backend, **keywords)

    results = run(engine, function, *arrays, traced=operator not in VARYING_LENGTH)
    return results if len(results) > 1 else results[0]
