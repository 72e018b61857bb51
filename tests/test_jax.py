"""What is particular to JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ALIGN, POOLINGS, assert_close, problem
from engines import name_of

import regionops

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


def test_gradients_under_shard_map(fresh_process):
    script = """
        import jax, numpy as np, regionops
        from jax.sharding import PartitionSpec as P

        random = np.random.default_rng(0)
        maps, boxes = random.normal(size=(2, 3, 8, 8)).astype("f4"), np.float32([[1, 1, 6, 5]])
        mesh = jax.sharding.Mesh(jax.devices(), "images")
        for backend in "kernel", "portable":

            def loss(weight, maps, boxes):
                return (weight * regionops.prroi_pool(maps, [boxes] * len(maps), 2, backend=backend)).sum()

            sharded = jax.shard_map(
                lambda *a: jax.lax.psum(loss(*a), "images"), mesh=mesh, in_specs=(P(), P("images"), P()), out_specs=P()
            )
            got, wanted = (jax.jit(jax.grad(each, (0, 1, 2)))(1.5, maps, boxes) for each in (sharded, loss))
            print(all(np.allclose(*pair, atol=1e-5) for pair in zip(got, wanted)))
    """
    assert fresh_process(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split() == ["True", "True"]


def test_derivatives_that_do_not_exist_raise():
    def loss(maps):
        return (ALIGN(maps, jnp.asarray(BOXES), (3, 5)) ** 2).sum()

    maps = jnp.asarray(MAPS)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(loss, (maps,), (maps,))
    with pytest.raises(ValueError, match=r"do not support JVP"):
        jax.grad(lambda maps: jax.grad(loss)(maps).sum())(maps)
