"""What is particular to each framework in deformable convolution, and its errors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from convolution_cases import ARRAYS, BARE, PLAIN, Layer, assert_close, problem
from engines import from_torch, to_torch

from regionops.ops.deform_conv.api import deform_conv2d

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


def test_offsets_and_masks_of_any_real_type():
    case = replace(CASE, offset=CASE.offset.round(), mask=(CASE.mask > 0.5).astype(np.float32))
    for offset_type, mask_type in (np.int64, bool), (np.float64, np.float16):
        arrays = case.arrays() | {"offset": case.offset.astype(offset_type), "mask": case.mask.astype(mask_type)}
        np.testing.assert_array_equal(case.call(**arrays), case.call(**case.arrays()))


def test_sizes_as_int_list_or_numpy_integer():
    case = problem(BARE, stride=(2, 2))
    arrays = case.input, case.offset, case.weight, None
    for stride, padding in (2, 1), ([2, 2], np.array([1, 1])), (np.int32(2), (np.int64(1), 1)):
        np.testing.assert_array_equal(deform_conv2d(*arrays, stride, padding), case.call(*arrays))


def test_jax_multiplies_at_full_precision_unless_asked_not_to():
    import jax

    def program():
        return str(jax.make_jaxpr(lambda arrays: CASE.call(**arrays, backend="portable"))(CASE.arrays()))

    assert "Precision.HIGHEST" in program()
    with jax.default_matmul_precision("bfloat16"):
        assert "Precision.HIGHEST" not in program()


def test_jax_under_vmap():
    import jax

    pair = CASE.map(lambda array: array[:, None], ("input", "offset", "mask"))
    output = jax.vmap(CASE.call, (0, 0, None, None, 0))(*map(jax.numpy.asarray, pair.arrays().values()))
    assert_close({"output": output[:, 0]}, CASE.expected())


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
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


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stride": 0}, ValueError, r"stride must be between 1 and \d+ on both axes, got \(0, 0\)"),
        ({"padding": (1, -1)}, ValueError, r"padding must be between 0 and \d+ on both axes, got \(1, -1\)"),
        ({"dilation": 0}, ValueError, "dilation must be between 1"),
        ({"stride": (1, 1, 1)}, ValueError, r"stride must be an integer or \(height, width\)"),
        ({"stride": 1.0}, TypeError, "stride must be an integer, got 1.0"),
        ({"padding": "same"}, TypeError, "padding must be an integer, got 'same'"),
        ({"layout": "CHWN"}, ValueError, "layout must be 'NCHW' or 'NHWC'"),
        ({"backend": "fast"}, ValueError, "backend must be 'kernel' or 'portable'"),
        ({"input": zeros(6, 5, 6)}, ValueError, r"input must have shape \(N, C, H, W\), got \(6, 5, 6\)"),
        ({"dilation": 9}, ValueError, "input must .* cover the dilated 2×3 kernel"),
        ({"weight": zeros(10, 4, 2, 3)}, ValueError, r"weight .* groups divides both 6 and O, got \(10, 4, 2, 3\)"),
        ({"weight": zeros(10, 2, 2, 3)}, ValueError, "weight .* groups divides both 6 and O"),
        ({"weight": zeros(10, 6, 6)}, ValueError, "weight must have shape"),
        ({"bias": zeros(9)}, ValueError, r"bias must have shape \(10,\), got \(9,\)"),
        ({"bias": zeros(0)}, ValueError, "bias must be None if there is none"),
        ({"offset": zeros(2, 24, 5, 6)}, ValueError, r"offset must have shape \(2, 12 × offset groups, 6, 6\)"),
        ({"offset": zeros(1, 24, 6, 6)}, ValueError, r"offset must have shape \(2, 12 × offset groups, 6, 6\)"),
        ({"offset": zeros(2, 25, 6, 6)}, ValueError, r"offset must have shape .* got \(2, 25, 6, 6\)"),
        ({"offset": zeros(2, 48, 6, 6)}, ValueError, "offset .* offset groups divide the 6 channels"),
        ({"mask": zeros(2, 6, 6, 6)}, ValueError, r"mask must have shape \(2, 12, 6, 6\), got \(2, 6, 6, 6\)"),
        ({"input": zeros(2, 6, 5, 6, dtype="int32")}, TypeError, "input must be float32, .* got int32"),
        ({"weight": zeros(10, 6, 2, 3, dtype="float64")}, TypeError, "weight must be float32 like input, got float64"),
        ({"bias": zeros(10, dtype="float16")}, TypeError, "bias must be float32 like input, got float16"),
        ({"offset": zeros(2, 24, 6, 6, dtype="complex64")}, TypeError, "offset must hold real numbers"),
        ({"mask": [1.0]}, TypeError, "mask must be a .* array like input, got builtins.list"),
    ],
)
def test_errors(convert, change, error, message):
    arguments = CASE.arrays() | {"padding": 1} | change
    arguments = {name: convert(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    with pytest.raises(error, match=f"^deform_conv2d: {message}"):
        deform_conv2d(**arguments)


def test_tensors_on_different_devices():
    tensors = CASE.map(to_torch).map(lambda tensor: tensor.to("meta"), ["weight"])
    with pytest.raises(ValueError, match="weight must be on the device of input, cpu, got meta"):
        CASE.call(**tensors.arrays())
