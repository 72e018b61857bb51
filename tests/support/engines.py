"""Every way to run an operator, behind one interface on NumPy arrays."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

from regionops.frameworks.torch import execution
from tests.support.versions import enable_x64

HAS_GPU = torch.cuda.is_available()


def to_torch(array, device="cpu"):
    if array.dtype == ml_dtypes.bfloat16:
        return to_torch(array.astype(np.float32), device).bfloat16()
    return torch.tensor(np.ascontiguousarray(array), device=device)


def from_torch(tensor):
    if tensor.dtype == torch.bfloat16:
        return from_torch(tensor.float()).astype(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


@dataclass
class Engine:
    """`run(function, maps, boxes, gradient, *others)` gives `function`'s results, then each array's gradient.

    There are gradients only if `gradient` is not `None`. `others` are arrays with a row for each box.
    """

    name: str
    backend: str | None
    sees_values: bool = False
    """Whether a wrong image index raises."""
    has_gradients = True
    markers = ()
    """Those that a test gets if this engine is one of its parameters."""
    dtypes = ("float32", "float64", "float16", "bfloat16")

    @property
    def is_slow(self):
        """These take seconds to compile each call, of code that NumPy and PyTorch run in every test."""
        return self.name in ("jax-portable", "tensorflow-portable", "tensorflow-xla")

    def __call__(self, operator, maps, boxes, *arguments, gradient=None, others=(), **keywords):
        def function(*arrays):
            results = operator(*arrays, *arguments, backend=self.backend, **keywords)
            return tuple(results) if isinstance(results, tuple) else (results,)

        return self.run(function, maps, boxes, gradient, *others)


class NumPy(Engine):
    has_gradients = False

    def run(self, function, maps, boxes, gradient, *others):
        return function(maps, boxes, *others)


@dataclass
class Torch(Engine):
    device: str = "cpu"

    @property
    def markers(self):
        return ["gpu"] * (self.device == "cuda") + ["triton"] * self.name.startswith("triton")

    def context(self):
        return contextlib.nullcontext()

    def run(self, function, maps, boxes, gradient, *others):
        with self.context():
            arrays = maps, boxes, *others
            tensors = [to_torch(array, self.device).requires_grad_(gradient is not None) for array in arrays]
            results = function(*tensors)
            if gradient is not None:
                grad_output = to_torch(gradient, self.device)
                results += torch.autograd.grad(results[0], tensors, grad_output, materialize_grads=True)
        return tuple(map(from_torch, results))


class Interpreter(Torch):
    dtypes = ("float32", "float64", "float16")  # it gets bfloat16 wrong

    def context(self):
        from tests.support import interpreter

        return mock.patch.object(execution, "execute", interpreter.execute)


def jit(function):
    """`jax.jit` at XLA's default level of optimisation. Only then are products and sums fused, which moves bits."""
    import jax

    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 3})


@dataclass
class Jax(Engine):
    platform: str = "cpu"

    @property
    def markers(self):
        return ["jax"] + ["gpu"] * (self.platform == "gpu") + ["triton"] * (self.name == "jax-gpu")

    def run(self, function, maps, boxes, gradient, *others):
        import jax

        def step(gradient, *arrays):
            if gradient is None:
                return function(*arrays)
            output, pull_back, rest = jax.vjp(lambda *a: (lambda r: (r[0], r[1:]))(function(*a)), *arrays, has_aux=True)
            return output, *rest, *pull_back(gradient)

        with enable_x64(maps.dtype == np.float64):
            arrays = jax.device_put((gradient, maps, boxes, *others), jax.devices(self.platform)[0])
            return tuple(map(np.asarray, jit(step)(*arrays)))


@dataclass
class TensorFlow(Engine):
    xla: bool = False

    markers = ("tensorflow",)

    def run(self, function, maps, boxes, gradient, *others):
        import tensorflow as tf

        def step(*arrays):
            with tf.GradientTape() as tape:
                tape.watch(arrays)
                results = function(*arrays)
            if gradient is None:
                return results
            return *results, *tape.gradient(results[0], arrays, tf.constant(gradient), "zero")

        by_box = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in (boxes, *others)]
        signature = tf.TensorSpec(maps.shape, maps.dtype), *by_box
        traced = tf.function(step, signature, jit_compile=self.xla)
        return tuple(result.numpy() for result in traced(maps, boxes, *others))


if HAS_GPU:
    TRITON = Torch("triton", "kernel", device="cuda")
    _ON_GPU = [
        Torch("torch-cuda-portable", "portable", device="cuda"),
        Jax("jax-gpu", "kernel", platform="gpu"),
        Jax("jax-gpu-portable", "portable", platform="gpu"),
    ]
else:
    TRITON, _ON_GPU = Interpreter("triton-interpreter", "kernel", sees_values=True), []

NUMBA = Torch("torch", "kernel", sees_values=True)
ENGINES = [
    NumPy("numpy", "kernel", sees_values=True),
    NumPy("numpy-portable", "portable", sees_values=True),
    NUMBA,
    Torch("torch-portable", "portable", sees_values=True),
    TRITON,
    Jax("jax", "kernel"),
    Jax("jax-portable", "portable"),
    # The default backend would trace the portable path too, and never run it. test_tensorflow.py covers that choice.
    TensorFlow("tensorflow", "kernel"),
    TensorFlow("tensorflow-portable", "portable", xla=True),
    TensorFlow("tensorflow-xla", "kernel", xla=True),
    *_ON_GPU,
]


def name_of(value):
    return value.name


@contextlib.contextmanager
def kernels_used():
    """Lists the kernels that PyTorch's calls use. With no plans at hand, each is checked before it first runs."""
    used, check = [], execution.output_specs

    def spy(kernel, *arguments):
        used.append(kernel)
        return check(kernel, *arguments)

    with mock.patch.multiple(execution, output_specs=spy, plans={}, _host_plans={}):
        yield used


each_kernel = pytest.mark.parametrize("engine", [NUMBA, TRITON], ids=name_of)


each_engine = pytest.mark.parametrize("engine", ENGINES, ids=name_of)
