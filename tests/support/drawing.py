"""What the property tests share: seeded runs of Hypothesis, arrays at any strides, and poisoned scratch memory."""

import contextlib
import sys
import zlib
from typing import NamedTuple
from unittest import mock

import hypothesis
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from regionops.runtime.cpu import threads
from tests.support.engines import ENGINES, NUMBA, TRITON, Torch, from_torch, to_torch

# Both halves are NaN in either half type, the whole is NaN in float32 and twice over in float64, and it is no index.
POISON = np.array([0xFFF8FFF8], np.uint32).view(np.int32)

PORTABLE = next(engine for engine in ENGINES if engine.name == "torch-portable")
DIRECT = [NUMBA, TRITON, PORTABLE]

seeds = st.integers(0, 2**16)


def compiles_triton(engine):
    return engine.name in ("triton", "jax-gpu")


def cost_of(engine):
    """About how many of the Numba kernels' examples take as long as one of this engine's."""
    if engine.name in ("numpy", "torch", "triton"):
        return 1
    return 3 if engine.name.startswith(("numpy", "torch")) else 25


def run_examples(check, examples, name):
    """Call `check(draw)` on examples that follow from `name` alone, and return how many there were."""
    count = 0

    @hypothesis.seed(zlib.crc32(name.encode()))
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        nonlocal count
        check(data.draw)
        count += 1

    # Hypothesis would mix in the literals of whichever modules earlier tests have imported.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants), poisoned_scratch():
        run()
    return count


@contextlib.contextmanager
def poisoned_scratch():
    """What regionops allocates for its kernels, on the CPU and through PyTorch on the GPU, starts as NaN."""

    def poisoning(allocate, poison):
        def poisoned(*arguments, **keywords):
            array = allocate(*arguments, **keywords)
            if sys._getframe(1).f_globals["__name__"].startswith("regionops."):
                poison(array)
            return array

        return poisoned

    def on_host(array):
        array.reshape(-1).view(np.uint8)[:] = np.tile(POISON, array.nbytes // 4 + 1).view(np.uint8)[: array.nbytes]

    def on_device(tensor):
        tensor.fill_(torch.nan if tensor.is_floating_point() else POISON.item())

    import numba.np.arrayobj  # noqa: F401  (Numba must register its overloads on the real function)

    with (
        mock.patch.object(np, "empty", poisoning(np.empty, on_host)),
        mock.patch.object(torch, "empty_strided", poisoning(torch.empty_strided, on_device)),
    ):
        yield


@contextlib.contextmanager
def on_threads(count):
    """However little work there is."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.object(threads, "useful_count", lambda available, elements: available):
            yield
    finally:
        torch.set_num_threads(before)


class Strides(NamedTuple):
    """How an array lies in a larger one that is otherwise NaN. Arrays of lower rank ignore the later axes.

    In arrays of higher rank, the axes that `order` lacks are the innermost, and `steps` repeats.
    """

    order: tuple = (0, 1, 2, 3)
    """The axes, from outermost to innermost."""
    steps: tuple = (1, 1, 1, 1)
    start: int = 0

    def axes(self, rank):
        return [*(axis for axis in self.order if axis < rank), *range(len(self.order), rank)]

    def of(self, array):
        """The larger array, and the first element and the strides in it. A broadcast axis stays one."""
        strides, size = [0] * array.ndim, 1
        for axis in reversed(self.axes(array.ndim)):
            if array.strides[axis] or array.shape[axis] < 2 or not array.size:
                strides[axis] = size * self.steps[axis % len(self.steps)]
                size = strides[axis] * max(array.shape[axis], 1)
        memory = np.full(self.start + size, POISON.item() if array.dtype.kind == "i" else np.nan).astype(array.dtype)
        view = np.ndarray(
            array.shape,
            array.dtype,
            memory,
            self.start * array.itemsize,
            np.multiply(strides, array.itemsize).astype(int),
        )
        view[...] = array
        return memory, self.start, strides

    def tensor(self, array, device):
        memory, start, strides = self.of(array)
        return to_torch(memory, device).as_strided(array.shape, strides, start)


DENSE, CHANNELS_LAST = Strides(), Strides((0, 2, 3, 1))
SCATTERED = Strides((2, 0, 3, 1), (1, 2, 1, 2), 1)
any_strides = st.builds(
    Strides, st.permutations(range(4)).map(tuple), st.tuples(*[st.integers(1, 2)] * 4), st.integers(0, 1)
)


def run(engine, function, arrays, gradient=None, strides=None):
    """The results of `function(*arrays)`, then with an upstream gradient each array's gradient.

    PyTorch's engines lay the arrays and then the gradient out as `strides` says. NumPy's get them reversed.
    """
    if isinstance(engine, Torch):
        return _run_tensors(engine, function, arrays, gradient, strides or [DENSE] * (len(arrays) + 1))
    if not engine.has_gradients:
        return [*function(*(np.broadcast_to(np.flip(np.flip(array).copy()), array.shape) for array in arrays))]
    # Engines leave the first size of all arrays but the first unknown, and weights must have none such.
    results = engine.run(
        lambda first, *rest: function(first, *(each[0] for each in rest)),
        arrays[0],
        arrays[1][None],
        gradient,
        *(each[None] for each in arrays[2:]),
    )
    if gradient is None:
        return [*results]
    return [*results[: 1 - len(arrays)], *(each[0] for each in results[1 - len(arrays) :])]


def _run_tensors(engine, function, arrays, gradient, strides):
    given = [*arrays, *([] if gradient is None else [gradient])]
    tensors = [each.tensor(array, engine.device) for array, each in zip(given, strides, strict=False)]
    arguments = tensors[: len(arrays)]
    variables = [tensor.requires_grad_(gradient is not None) for tensor in arguments if tensor.is_floating_point()]
    with engine.context():
        results = [*function(*arguments)]
        if gradient is not None:
            results += torch.autograd.grad(results[0], variables, tensors[-1], materialize_grads=True)
    for tensor, array in zip(tensors, given, strict=True):
        assert_same([from_torch(tensor)], [array], "an argument was written to")
    return [*map(from_torch, results)]


def assert_same(results, expected, message=""):
    """Exactly, but for the sign of a zero and the payload of a NaN."""
    for got, wanted in zip(results, expected, strict=True):
        assert got.shape == np.shape(wanted), message
        np.testing.assert_array_equal(got.astype(np.float64), np.asarray(wanted, np.float64), message)
