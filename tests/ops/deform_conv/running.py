"""The way to run a deformable convolution on any engine, and the way its results are compared."""

import functools

import numpy as np
import pytest
import torch
import torchvision

from tests.ops.deform_conv.cases import ARRAYS, problem
from tests.support import engines
from tests.support.engines import from_torch, to_torch
from tests.support.tolerances import TOLERANCES
from tests.support.versions import enable_x64

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def run(engine, problem, wanted=ARRAYS, layout="NCHW"):
    """What `Problem.expected` gives, from an engine, with those of the wanted gradients that it has."""
    if layout == "NHWC":
        problem = problem.map(lambda array: array.transpose(NHWC).copy(), ("input", "offset", "mask", "gradient"))
    arrays = problem.arrays()
    wanted = tuple(name for name in wanted if name in arrays and engine.has_gradients)
    function = problem.function(layout, engine.backend)
    runner = next(runner for kind, runner in _RUNNERS.items() if isinstance(engine, kind))
    results = dict(zip(("output", *wanted), runner(engine, function, arrays, wanted, problem.gradient), strict=True))
    if layout == "NHWC":
        results |= {name: results[name].transpose(NCHW) for name in results.keys() - {"weight", "bias"}}
    return results


def run_tensors(engine, problem):
    """The same for a problem that holds tensors, which are used as they lie. The results are tensors too."""
    tensors = {name: tensor.requires_grad_() for name, tensor in problem.arrays().items()}
    with engine.context():
        output = problem.call(**tensors, backend=engine.backend)
        gradients = torch.autograd.grad(output, [*tensors.values()], problem.gradient)
    return dict(zip(("output", *tensors), (output, *gradients), strict=True))


def _in_numpy(engine, function, arrays, wanted, gradient):
    return [function(**arrays)]


def _in_torch(engine, function, arrays, wanted, gradient):
    tensors = {name: to_torch(array, engine.device).requires_grad_(name in wanted) for name, array in arrays.items()}
    with engine.context():
        results = [function(**tensors)]
        if wanted:
            results += torch.autograd.grad(results[0], [*map(tensors.get, wanted)], to_torch(gradient, engine.device))
    return map(from_torch, results)


def _in_jax(engine, function, arrays, wanted, gradient):
    import jax

    with enable_x64(gradient.dtype == np.float64):
        placed = jax.device_put((arrays, gradient), jax.devices(engine.platform)[0])
        return [*map(np.asarray, _jax_step(function, wanted)(*placed))]


@functools.cache
def _jax_step(function, wanted):
    import jax

    def step(arrays, gradient):
        variables = {name: arrays[name] for name in wanted}
        output, pull_back = jax.vjp(lambda variables: function(**arrays | variables), variables)
        return output, *map(pull_back(gradient)[0].get, wanted)

    return engines.jit(step)


def _in_tensorflow(engine, function, arrays, wanted, gradient):
    import tensorflow as tf

    tensors = tf.nest.map_structure(tf.constant, (arrays, gradient))
    return [result.numpy() for result in _tensorflow_step(function, wanted, engine.xla)(*tensors)]


@functools.cache
def _tensorflow_step(function, wanted, xla):
    import tensorflow as tf

    def step(arrays, gradient):
        variables = [*map(arrays.get, wanted)]
        with tf.GradientTape() as tape:
            tape.watch(variables)
            output = function(**arrays)
        return output, *(tape.gradient(output, variables, gradient) if wanted else ())

    return tf.function(step, jit_compile=xla)


_RUNNERS = {
    engines.NumPy: _in_numpy,
    engines.Torch: _in_torch,
    engines.Jax: _in_jax,
    engines.TensorFlow: _in_tensorflow,
}


def skip_in_the_interpreter(engine):
    if "interpreter" in engine.name:
        pytest.skip("left to a real GPU, since each call takes the interpreter seconds")


def runs_triton(engine):
    return engine.name in (engines.TRITON.name, "jax-gpu")


def assert_close(results, expected, engine=None):
    """Each result against its namesake, with NaN in the same places.

    With half-precision maps, the Triton kernels round the samples and their gradients before multiplying them.
    These errors have random signs, as the terms do, so together they stay within one rounding of the largest sum.
    """
    results = {name: from_torch(got) if torch.is_tensor(got) else np.asarray(got) for name, got in results.items()}
    maps = results["output"].dtype
    rounds_factors = maps.itemsize == 2 and engine is not None and runs_triton(engine)
    for name, got in results.items():
        wanted = np.asarray(expected[name], np.float64)
        assert got.shape == wanted.shape, name
        tolerance = TOLERANCES[got.dtype.name] + (TOLERANCES[maps.name] if rounds_factors else 0)
        tolerance *= abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=tolerance, err_msg=name)


def assert_agrees_with_torchvision(engine, case):
    """It runs in float64. Offsets are made multiples of 1/256, so that float32 finds the very same positions."""
    case.offset[:] = np.round(case.offset * 256) / 256
    tensors = {name: to_torch(array).double().requires_grad_() for name, array in case.arrays().items()}
    output = torchvision.ops.deform_conv2d(**tensors, stride=case.stride, padding=case.padding, dilation=case.dilation)
    gradients = torch.autograd.grad(output, [*tensors.values()], to_torch(case.gradient).double())
    assert_close(run(engine, case), {"output": output.detach(), **dict(zip(tensors, gradients, strict=True))})


def random_problem(random, layer):
    stride, padding, dilation = (tuple(random.integers(low, low + 3, 2).tolist()) for low in (1, 0, 1))
    sides = [gap * (taps - 1) + random.integers(1, 8) for gap, taps in zip(dilation, layer.kernel, strict=True)]
    size = random.integers(1, 4), *sides
    return problem(layer, size, stride=stride, padding=padding, dilation=dilation, seed=random)
