"""What is particular to JAX."""

from unittest import mock

import every_operator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALIGN, POOLINGS, assert_close, problem
from engines import jit, name_of

import regionops
from regionops.frameworks.jax import JAX

MAPS, BOXES, GRADIENT = problem(0, (2, 9, 6, 7), (3, 5), 1.0)


def callbacks(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text().count('custom_call_target="xla_buffer_python')


def test_kernels_run_under_jit_and_only_for_the_gradients_asked_for():
    def loss(maps, boxes, backend=None):
        return (regionops.prroi_pool(maps, boxes, (3, 5), backend=backend) ** 2).sum()

    assert callbacks(loss, MAPS, BOXES) == 1
    assert callbacks(jax.grad(loss, 0), MAPS, BOXES) == callbacks(jax.grad(loss, 1), MAPS, BOXES) == 2
    assert callbacks(jax.grad(loss, (0, 1)), MAPS, BOXES) == 3
    assert callbacks(lambda *arguments: loss(*arguments, "portable"), MAPS, BOXES) == 0


@pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)
def test_eager_vmap_and_checkpoint(pooling):
    def loss(maps):
        return (pooling(maps, BOXES, (3, 5)) * GRADIENT).sum()

    expected = pooling.expected(MAPS, BOXES, GRADIENT, 1.0)[1]
    gradients = jax.vmap(jax.grad(jax.checkpoint(loss)))(jnp.stack([MAPS, 2 * MAPS]))
    assert_close(np.asarray(gradients), [expected, expected])


def all_results(arrays):
    outputs = every_operator.results(arrays, jnp.reshape)
    return every_operator.loss(outputs, jnp.sum), outputs


@pytest.mark.parametrize("mode", ["eager", "checkpoint", "vmap"])
def test_every_operator(mode):
    arrays = jax.tree.map(jnp.asarray, every_operator.arrays(0))
    step = jax.grad(jax.checkpoint(all_results) if mode == "checkpoint" else all_results, has_aux=True)
    if mode == "vmap":
        both = jax.tree.map(lambda *pair: jnp.stack(pair), every_operator.arrays(1), arrays)
        gradients, outputs = jax.tree.map(lambda pair: pair[1], jax.jit(jax.vmap(step))(both))
    else:
        gradients, outputs = (step if mode == "eager" else jax.jit(step))(arrays)
    every_operator.assert_as_in_pytorch(outputs, gradients, 0)


def test_every_operator_takes_its_kernel_under_jit():
    arrays = every_operator.arrays(0)
    assert callbacks(all_results, arrays) == len(all_results(jax.tree.map(jnp.asarray, arrays))[1])


def test_a_batch_that_is_sharded_over_two_devices(fresh_process):
    script = """
        import os, every_operator, jax, jax.numpy as jnp
        from jax.sharding import NamedSharding, PartitionSpec as P

        mesh = jax.sharding.Mesh(jax.devices(), "images")
        specs = every_operator.Arrays(*[P("images")] * 5, P())
        arrays = jax.device_put(every_operator.arrays(0), jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

        def results(arrays):
            return every_operator.results(arrays, jnp.reshape)

        for backend, by_hand in ("kernel", True), ("portable", True), ("kernel", False):
            os.environ["REGIONOPS_BACKEND"] = backend
            sharded = jax.shard_map(results, mesh=mesh, in_specs=(specs,), out_specs=P("images"))

            def loss(arrays):
                outputs = (sharded if by_hand else results)(arrays)
                return every_operator.loss(outputs, jnp.sum), outputs

            gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(arrays)
            every_operator.assert_as_in_pytorch(outputs, gradients, 0)
            print(len(outputs["roi_pool"].sharding.device_set))
    """
    assert fresh_process(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split() == ["2", "2", "2"]


def test_gpu_scratch_keeps_its_size_without_the_64_bit_mode(monkeypatch):
    from regionops.frameworks import jax as adapter
    from regionops.ops.nms.kernels import NMS, NmsOptions
    from regionops.runtime.spec import Spec

    asked = []
    monkeypatch.setattr(adapter, "launcher", mock.MagicMock())
    monkeypatch.setattr(adapter, "_call_back", lambda callback, specs, arrays: asked.extend(specs) or asked)
    results = Spec((64,), "int32"), Spec((), "int32")
    adapter._on_gpu(NMS, NmsOptions(0.5, None, None, 0), results, jnp.ones((64, 4)), jnp.ones(64))
    assert [spec.dtype for spec in asked] == ["int32"] * 3


def test_errors_are_readable_under_jit():
    with pytest.raises(ValueError, match=r"^roi_align: boxes must have shape \(K, 5\), got \(3, 4\)"):
        jax.jit(jax.grad(lambda maps: ALIGN(maps, jnp.ones((3, 4)), 2).sum()))(MAPS)
    with pytest.raises(TypeError, match=r"^roi_align: spatial_scale must be a constant number"):
        jax.jit(lambda maps, scale: regionops.roi_align(maps, BOXES, 2, scale))(MAPS, 0.5)


def test_derivatives_that_do_not_exist_raise():
    def loss(maps):
        return (ALIGN(maps, jnp.asarray(BOXES), (3, 5)) ** 2).sum()

    maps = jnp.asarray(MAPS)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(loss, (maps,), (maps,))
    with pytest.raises(ValueError, match=r"do not support JVP"):
        jax.grad(lambda maps: jax.grad(loss)(maps).sum())(maps)


def test_the_portable_path_divides_as_numpy_does():
    """On the default device, so on a GPU if there is one. IoUs of whole-numbered boxes often lie on a threshold."""
    dividends = np.arange(400, dtype=np.float32)[:, None]
    divisors = np.float32([*range(3000), 1e-20, 1e20, np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = dividends / divisors
    found = jit(JAX.namespace.divide)(*np.broadcast_arrays(dividends, divisors))
    is_normal = ~(expected < np.finfo(np.float32).tiny)  # XLA flushes the others to zero
    np.testing.assert_array_equal(np.asarray(found)[is_normal], expected[is_normal])
