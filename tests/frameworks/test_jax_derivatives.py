"""Forward mode and higher derivatives in JAX, against PyTorch's."""

import functools

import numpy as np
import pytest
import torch

import regionops
from regionops.ops.roi_pool import op, shapes
from regionops.runtime.spec import Spec
from tests.support import every_operator
from tests.support.marks import only
from tests.support.tolerances import assert_close
from tests.support.versions import enable_x64

pytestmark = pytest.mark.jax

# A machine without JAX must still be able to collect the tests.
jax, jnp = pytest.importorskip("jax"), pytest.importorskip("jax.numpy")
from regionops.frameworks.jax import JAX  # noqa: E402

NAMES = [name for name in every_operator.DIFFERENTIABLE if every_operator.CASES[name].has_kernel]
MAPS = np.random.default_rng(0).normal(size=(1, 2, 4, 5)).astype(np.float32)
ROIS = np.float32([[0, 0.3, 0.6, 3.4, 2.8], [0, 1.2, 0.1, 3.9, 2.3]])


def problem(name):
    """A function of a case's float arrays, those arrays, and a tangent. Constants get a tangent too."""
    case = every_operator.CASES[name]
    given = every_operator.arrays(0, [case])[name]
    random = np.random.default_rng(1)
    floats = every_operator.floats({name: given})[name]
    point = [array.astype(np.float64) for array in floats.values()]
    tangent = [random.normal(size=array.shape) for array in point]
    return (lambda arrays: case(given | dict(zip(floats, arrays, strict=True)), "NHWC")[0]), point, tangent


def in_pytorch(arrays):
    return [*map(torch.tensor, arrays)]


def cubed(function):
    return lambda *arrays: (function(*arrays) ** 3).sum()


def dot(arrays, others):
    return sum((one * other).sum() for one, other in zip(arrays, others, strict=True))


def assert_same(found, expected):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_close([np.asarray(one)], [np.asarray(other)])


@pytest.fixture
def float64():
    with enable_x64(True):
        yield


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", NAMES)
@only(name=["roi_pool", "prroi_pool", "ps_roi_pool", "deform_conv2d"])
def test_forward_mode(name):
    function, point, tangent = problem(name)
    expected = torch.func.jvp(function, (in_pytorch(point),), (in_pytorch(tangent),))
    point, tangent = jax.device_put((point, tangent))
    assert_same(jax.jvp(function, (point,), (tangent,)), expected)
    output, linear = jax.linearize(function, point)
    assert_same((output, linear(tangent)), expected)


HESSIAN_PRODUCTS = {
    "forward-over-reverse": lambda loss, x, v: jax.jvp(jax.grad(loss), (x,), (v,))[1],
    "reverse-over-reverse": lambda loss, x, v: jax.grad(lambda x: dot(jax.grad(loss)(x), v))(x),
    "reverse-over-forward": lambda loss, x, v: jax.grad(lambda x: jax.jvp(loss, (x,), (v,))[1])(x),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("order", HESSIAN_PRODUCTS)
@pytest.mark.parametrize("name", NAMES)
@only(order=["reverse-over-reverse"], is_compiled=[False], name=["roi_pool", "multiscale_roi_align"])
@only(order=["forward-over-reverse"], is_compiled=[True], name=["deform_ps_roi_pool"])
@only(order=["reverse-over-forward"], is_compiled=[True], name=["prroi_pool"])
def test_second_derivatives(name, order, is_compiled):
    function, point, tangent = problem(name)
    tensors = [tensor.requires_grad_() for tensor in in_pytorch(point)]
    gradients = torch.autograd.grad(cubed(function)(tensors), tensors, create_graph=True, materialize_grads=True)
    expected = torch.autograd.grad(dot(gradients, in_pytorch(tangent)), tensors, materialize_grads=True)
    product = functools.partial(HESSIAN_PRODUCTS[order], cubed(function))
    found = (jax.jit(product) if is_compiled else product)(*jax.device_put((point, tangent)))
    assert_same(found, [each.detach() for each in expected])


def pool(maps, rois, backend=None):
    return regionops.prroi_pool(maps, rois, (1, 2), backend=backend)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "modes", ["jacfwd", "jacfwd jacrev", "jacrev jacrev", "jacrev jacfwd", "jacfwd jacfwd", "jacrev jacrev jacrev"]
)
@only(modes=["jacfwd jacrev"])
def test_whole_jacobians_and_hessians(modes):
    def derivative(transforms):
        function = cubed(pool)
        for mode in reversed(modes.split()):
            function = getattr(transforms, mode)(function, (0, 1))
        return function

    arrays = [MAPS[:, :1].astype(np.float64), ROIS.astype(np.float64)]
    assert_same(jax.jit(derivative(jax))(*arrays), derivative(torch.func)(*in_pytorch(arrays)))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("inner", "outer"), [(0, 1), (1, 0)])
@only(inner=[0])
def test_a_gradient_has_a_derivative_by_another_array(inner, outer):
    """For the maps' gradient, only the boxes are saved."""

    def mixed(grad):
        return grad(lambda *arrays: (grad(cubed(pool), inner)(*arrays) ** 2).sum(), outer)

    arrays = [MAPS.astype(np.float64), ROIS.astype(np.float64)]
    assert_same(jax.jit(mixed(jax.grad))(*arrays), mixed(torch.func.grad)(*in_pytorch(arrays)))


@pytest.mark.parametrize("backend", ["kernel", "portable"])
@only(backend=["kernel"])
def test_an_array_that_a_batch_shares_gets_the_sum_of_its_gradients(backend):
    maps, rois = jnp.stack([MAPS, 2 * MAPS, -MAPS]), jnp.stack([ROIS, ROIS / 2], 2)
    function = functools.partial(pool, backend=backend)
    mapped = jax.vmap(jax.vmap(function, (None, 2)), (0, None))

    def looped(maps, rois):
        return jnp.stack([jnp.stack([pool(each, rois[..., index]) for index in range(2)]) for each in maps])

    found, expected = (jax.value_and_grad(cubed(each), (0, 1))(maps, rois) for each in (mapped, looped))
    assert_same(found, expected)


@pytest.mark.slow
def test_derivatives_pass_through_loops_and_branches():
    offset, weight = jnp.full((1, 2, 4, 5), 0.3), jnp.float32([[1, 2], [-1, 0.5]])[..., None, None]

    def layer(maps):
        return regionops.deform_conv2d(maps, offset, weight)

    def looped(maps):
        return jax.lax.fori_loop(0, 2, lambda step, maps: jax.lax.cond(step < 2, layer, jnp.sin, maps), maps)

    def derivatives(function, maps):
        return jax.jvp(jax.grad(cubed(function)), (maps,), (maps,))

    maps = jnp.asarray(MAPS)
    assert_same(derivatives(looped, maps), derivatives(lambda maps: layer(layer(maps)), maps))


@pytest.mark.parametrize("operator", [regionops.roi_pool, regionops.prroi_pool], ids=["roi_pool", "prroi_pool"])
def test_padding_and_broken_boxes_have_no_tangent(operator):
    rois = jnp.array([[0, 0, 0, 3, 3], [-1, 0, 0, 3, 3], [0, np.nan, 0, 3, 3]])
    _, tangent = jax.jvp(lambda maps: operator(maps, rois, 1), (jnp.asarray(MAPS),), (jnp.ones(MAPS.shape),))
    assert_close([np.asarray(tangent[:, :, 0, 0])], [np.array([[1, 1], [0, 0], [0, 0]])])


def test_the_maps_are_not_kept_for_their_own_gradient():
    _, pull_back = jax.vjp(lambda maps: pool(maps, jnp.asarray(ROIS)), jnp.asarray(MAPS))
    assert [array.shape for array in jax.tree.leaves(pull_back)] == [ROIS.shape]


def test_named_kernels_refuse_forward_mode_and_allow_a_gradient_penalty():
    """As in PyTorch."""

    def loss(maps, backend="kernel"):
        return (regionops.roi_pool(maps, ROIS, 2, backend=backend) ** 3).sum()

    maps = jnp.asarray(MAPS)
    with pytest.raises(RuntimeError, match=r"^roi_pool: backend 'kernel' cannot run: forward-mode derivatives need"):
        jax.jvp(loss, (maps,), (maps,))
    penalty = jax.grad(cubed(jax.grad(loss)))
    assert_same(penalty(maps, "kernel"), penalty(maps, None))


def test_derivatives_that_do_not_exist_raise():
    def backward(grad_output):
        inputs = shapes.BackwardInputs(grad_output, ROIS[:1], np.int32([[[[2]]]]), Spec((1, 1, 2, 2), "float32"))
        return JAX.call(op.BACKWARD, shapes.PoolOptions(1, 1, 1.0, "NCHW"), "auto", inputs).grad_input.sum()

    with pytest.raises(NotImplementedError, match=r"^roi_pool: .* has no derivative"):
        jax.grad(backward)(jnp.ones((1, 1, 1, 1)))
    with pytest.raises(NotImplementedError, match=r"^prroi_pool: .* cannot be transposed; use jax.vjp"):
        jax.linear_transpose(lambda maps: pool(maps, ROIS), MAPS)(jnp.ones((2, 2, 1, 2)))
