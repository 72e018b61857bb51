"""Deformable convolutions to test, the way to run one on any engine, and the way its results are compared."""

import functools
from dataclasses import dataclass, replace

import convolution_reference
import engines
import numpy as np
import pytest
import torch
from cases import TOLERANCES
from engines import from_torch, to_torch

from regionops.ops.deform_conv.api import conv_options, convolve, deform_conv2d

ARRAYS = ("input", "offset", "weight", "bias", "mask")
NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


@dataclass(frozen=True)
class Layer:
    """What a GPU kernel is compiled for, beside type and memory format. Each new one costs seconds there."""

    name: str
    channels: int
    outputs: int
    kernel: tuple[int, int] = (3, 3)
    groups: int = 1
    offset_groups: int = 1
    has_mask: bool = True
    has_bias: bool = True


PLAIN = Layer("plain", 6, 10, (2, 3), offset_groups=2)
BARE = Layer("bare", 5, 3, has_mask=False, has_bias=False)
DEPTHWISE = Layer("depthwise", 12, 12, (2, 2), groups=12, offset_groups=2)
NARROW = Layer("narrow-groups", 16, 8, (1, 2), groups=4)
STRADDLING = Layer("straddling-groups", 12, 9, (2, 1), groups=3, offset_groups=2)
WIDE = Layer("wide", 72, 40, (1, 2))
LAYERS = [PLAIN, BARE, DEPTHWISE, NARROW, STRADDLING, WIDE]


@dataclass(frozen=True)
class Convolution:
    """The operator with its options. Equal ones share their compiled programs, which take seconds to make."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    slope_at_border: bool
    layout: str
    backend: str | None

    def __call__(self, input, offset, weight, bias=None, mask=None):
        geometry = self.stride, self.padding, self.dilation
        if self.slope_at_border:
            return deform_conv2d(input, offset, weight, bias, *geometry, mask, layout=self.layout, backend=self.backend)
        options = conv_options("deform_conv2d", *geometry, self.layout, slope_at_border=False)
        return convolve(options, input, offset, weight, bias, mask, self.backend)


@dataclass
class Problem:
    """The arrays are NCHW. Tests may write to them."""

    input: np.ndarray
    offset: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    mask: np.ndarray | None
    gradient: np.ndarray
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    slope_at_border: bool = True

    def arrays(self):
        return {name: getattr(self, name) for name in ARRAYS if getattr(self, name) is not None}

    def map(self, function, names=(*ARRAYS, "gradient")):
        given = [name for name in names if getattr(self, name) is not None]
        return replace(self, **{name: function(getattr(self, name)) for name in given})

    def function(self, layout="NCHW", backend=None):
        return Convolution(self.stride, self.padding, self.dilation, self.slope_at_border, layout, backend)

    def call(self, input, offset, weight, bias=None, mask=None, *, backend=None):
        return self.function(backend=backend)(input, offset, weight, bias, mask)

    def expected(self):
        """The result as `"output"`, and each array's gradient under that array's name."""
        results = convolution_reference.deform_conv2d(**vars(self))
        return {name: result for name, result in zip(("output", *ARRAYS), results, strict=True) if result is not None}


def problem(layer, size=(2, 5, 6), dtype="float32", *, stride=(1, 1), padding=(1, 1), dilation=(1, 1), seed=0):
    """Random arrays for `size`, which is `(N, H, W)`. On a small map, many samples hang off it."""
    random = np.random.default_rng(seed)
    images, *sides = size
    geometry = zip(sides, layer.kernel, stride, padding, dilation, strict=True)
    positions = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in geometry]
    samples = layer.offset_groups * layer.kernel[0] * layer.kernel[1]
    return Problem(
        random.normal(size=(images, layer.channels, *sides)),
        random.normal(scale=1.5, size=(images, 2 * samples, *positions)),
        random.normal(size=(layer.outputs, layer.channels // layer.groups, *layer.kernel)),
        random.normal(size=layer.outputs) if layer.has_bias else None,
        random.uniform(-0.5, 1.5, (images, samples, *positions)) if layer.has_mask else None,
        random.normal(size=(images, layer.outputs, *positions)),
        stride,
        padding,
        dilation,
    ).map(lambda array: array.astype(dtype))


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

    with jax.enable_x64(gradient.dtype == np.float64):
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
