"""What is particular to each framework in deformable convolution."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.ops.deform_conv.cases import ARRAYS, PLAIN, Layer, problem
from tests.ops.deform_conv.running import assert_close
from tests.support.engines import from_torch, to_torch
from tests.support.marks import only

CASE = problem(PLAIN)
TINY = problem(Layer("tiny", 2, 2, (1, 2), offset_groups=2), (1, 2, 3), "float64", padding=(0, 0))


@pytest.mark.parametrize("slope_at_border", [True, False])
def test_torch_func_finds_the_same_gradients_at_kinks_and_far_away(slope_at_border):
    case = replace(problem(PLAIN), slope_at_border=slope_at_border)
    case.offset[0], case.offset[1, 3, 2], case.offset[1, 4, 1] = 0, np.inf, -1e30
    output, pull_back = torch.func.vjp(case.call, *map(to_torch, case.arrays().values()))
    gradients = dict(zip(ARRAYS, pull_back(to_torch(case.gradient)), strict=True))
    assert_close({"output": output, **gradients}, case.expected())


def test_torch_func_gives_each_image_its_own_weight_gradient():
    tensors = CASE.map(to_torch)

    def loss(weight, input, offset, mask, gradient):
        return (CASE.call(input[None], offset[None], weight, tensors.bias, mask[None]) * gradient).sum()

    by_image = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0, 0))
    gradients = by_image(tensors.weight, tensors.input, tensors.offset, tensors.mask, tensors.gradient)
    for image, gradient in enumerate(gradients):
        alone = CASE.map(lambda array, image=image: array[[image]], ("input", "offset", "mask", "gradient"))
        np.testing.assert_allclose(gradient, alone.expected()["weight"], atol=1e-5)


@pytest.mark.jax
def test_jax_multiplies_at_full_precision_unless_asked_not_to():
    import jax

    def program():
        return jax.jit(lambda arrays: CASE.call(**arrays, backend="portable")).trace(CASE.arrays())

    assert "HIGHEST" in program().lower().as_text()
    with jax.default_matmul_precision("bfloat16"):
        traced = program()
    assert "HIGHEST" not in traced.lower().as_text()


@pytest.mark.jax
def test_jax_under_vmap():
    import jax

    pair = CASE.map(lambda array: array[:, None], ("input", "offset", "mask"))
    output = jax.vmap(CASE.call, (0, 0, None, None, 0))(*map(jax.numpy.asarray, pair.arrays().values()))
    assert_close({"output": output[:, 0]}, CASE.expected())


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.tensorflow
@only(mode=["eager", "graph"])
def test_tensorflow_with_unknown_batch_and_image_size(mode):
    import tensorflow as tf

    def step(arrays, gradient):
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            output = CASE.call(**arrays)
        return {"output": output, **tape.gradient(output, arrays, gradient)}

    def loose(array):
        return tf.TensorSpec([None, array.shape[1], None, None])

    if mode != "eager":
        specs = CASE.map(loose, ("input", "offset", "mask", "gradient")).map(
            lambda array: tf.TensorSpec(array.shape), ("weight", "bias")
        )
        step = tf.function(step, [specs.arrays(), specs.gradient], jit_compile=mode == "xla")
    for case in CASE, problem(PLAIN, (1, 4, 9)):
        tensors = case.map(tf.constant)
        assert_close(step(tensors.arrays(), tensors.gradient), case.expected())


@pytest.mark.tensorflow
def test_tensorflow_second_derivatives_match_pytorch():
    import tensorflow as tf

    arrays = TINY.map(tf.constant).arrays()
    with tf.GradientTape() as outer:
        outer.watch(arrays)
        with tf.GradientTape() as inner:
            inner.watch(arrays)
            loss = tf.reduce_sum(TINY.call(**arrays) ** 2)
        penalty = sum(tf.reduce_sum(each**2) for each in inner.gradient(loss, arrays).values())
    found = outer.gradient(penalty, arrays)

    tensors = [to_torch(array).requires_grad_() for array in TINY.arrays().values()]
    gradients = torch.autograd.grad(TINY.call(*tensors).square().sum(), tensors, create_graph=True)
    expected = torch.autograd.grad(sum(each.square().sum() for each in gradients), tensors)
    for name, wanted in zip(ARRAYS, expected, strict=True):
        np.testing.assert_allclose(tf.convert_to_tensor(found[name]), from_torch(wanted), rtol=1e-10, err_msg=name)
