"""One step of work in each framework's own way: from NumPy arrays to a call that can be timed."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.measure import Call


class Work(NamedTuple):
    function: Callable[..., Any]
    arrays: Sequence[np.ndarray]
    variables: int = 0
    """How many of the first arrays get a gradient."""
    gradient: np.ndarray | None = None


class Step(NamedTuple):
    call: Call
    wait: Callable[[Any], Any] = lambda results: results
    """Returns once the device has finished a call's results."""


def available(device: str) -> dict[str, Callable[[Work, str], Step]]:
    makers: dict[str, Callable[[Work, str], Step]] = {"PyTorch": _pytorch}
    if importlib.util.find_spec("jax"):
        makers["JAX, jit"] = _jax
    if importlib.util.find_spec("tensorflow") and (device == "cpu" or _tensorflow_sees_a_gpu()):
        makers["TensorFlow, eager"] = partial(_tensorflow, jit_compile=None)
        makers["TensorFlow, graph"] = partial(_tensorflow, jit_compile=False)
        makers["TensorFlow, XLA"] = partial(_tensorflow, jit_compile=True)
    return makers


def _tensorflow_sees_a_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def _pytorch(work: Work, device: str) -> Step:
    tensors = [torch.tensor(array, device=device) for array in work.arrays]
    variables = [tensor.requires_grad_() for tensor in tensors[: work.variables]]
    gradient = torch.tensor(work.gradient, device=device) if variables else None

    def call() -> Any:
        output = work.function(*tensors)
        return (output.detach(), *torch.autograd.grad(output, variables, gradient)) if variables else output

    return Step(call, lambda _: torch.cuda.synchronize()) if device == "cuda" else Step(call)


def _jax(work: Work, device: str) -> Step:
    import jax

    @jax.jit
    def step(gradient: Any, *arrays: Any) -> Any:
        variables, constants = arrays[: work.variables], arrays[work.variables :]
        if not variables:
            return work.function(*arrays)
        output, pull_back = jax.vjp(lambda *variables: work.function(*variables, *constants), *variables)
        return output, *pull_back(gradient)

    arrays = jax.device_put((work.gradient, *work.arrays), jax.devices(device)[0])
    return Step(lambda: step(*arrays), jax.block_until_ready)


def _tensorflow(work: Work, device: str, jit_compile: bool | None) -> Step:
    import tensorflow as tf

    if not tf.config.threading.get_intra_op_parallelism_threads():
        tf.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())

    def step(gradient: Any, *arrays: Any) -> Any:
        variables = arrays[: work.variables]
        with tf.GradientTape() as tape:
            tape.watch(variables)
            output = work.function(*arrays)
        return (output, *tape.gradient(output, variables, gradient)) if variables else output

    function = step if jit_compile is None else tf.function(step, jit_compile=jit_compile)
    place = "GPU:0" if device == "cuda" else "CPU:0"
    with tf.device(place):
        arrays = [None if array is None else tf.constant(array) for array in (work.gradient, *work.arrays)]

    def call() -> Any:
        with tf.device(place):
            return function(*arrays)

    return Step(call, lambda _: tf.test.experimental.sync_devices()) if device == "cuda" else Step(call)
