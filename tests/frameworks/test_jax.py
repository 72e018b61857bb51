"""What is particular to JAX."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import regionops
from regionops.ops.nms.op import NMS
from regionops.ops.nms.shapes import NmsOptions
from regionops.runtime.spec import Spec
from tests.ops.common.cases import POOLINGS
from tests.ops.common.pooling import problem
from tests.ops.nms.cases import clustered
from tests.ops.roi_align.cases import ALIGN
from tests.support import every_operator
from tests.support.engines import jit, name_of
from tests.support.marks import only
from tests.support.tolerances import assert_close
from tests.support.versions import stop_listening_to_jax

pytestmark = pytest.mark.jax

# A machine without JAX must still be able to collect the tests.
jax, jnp = pytest.importorskip("jax"), pytest.importorskip("jax.numpy")
from regionops.frameworks.jax import JAX, gpu  # noqa: E402
from regionops.frameworks.jax import callbacks as adapter  # noqa: E402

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


def gradients_and_results(arrays, results=every_operator.results, transform=lambda function: function):
    def loss(variables):
        outputs = results({name: own | variables[name] for name, own in arrays.items()})
        return every_operator.loss(outputs, jnp.sum), outputs

    return jax.grad(transform(loss), has_aux=True)(every_operator.floats(arrays))


@pytest.mark.parametrize("mode", ["eager", "checkpoint", "vmap"])
@only(mode=["eager", "checkpoint"])
def test_every_operator(mode):
    arrays = jax.tree.map(jnp.asarray, every_operator.arrays(0))
    step = functools.partial(gradients_and_results, **({"transform": jax.checkpoint} if mode == "checkpoint" else {}))
    if mode == "vmap":
        both = jax.tree.map(lambda *pair: jnp.stack(pair), every_operator.arrays(1), arrays)
        gradients, outputs = jax.tree.map(lambda pair: pair[1], jax.jit(jax.vmap(step))(both))
    else:
        gradients, outputs = (step if mode == "eager" else jax.jit(step))(arrays)
    every_operator.assert_as_in_pytorch(outputs, gradients, every_operator.arrays(0))


def test_every_operator_takes_its_kernel_under_jit():
    expected = sum(case.has_kernel for case in every_operator.TRACEABLE)
    assert callbacks(every_operator.results, every_operator.arrays(0)) == expected


@pytest.mark.slow
def test_every_operator_has_a_branch_for_a_device_without_kernels(monkeypatch):
    """Only the branch for the arrays' own device would run, but both are traced, and their results must match."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    arrays = every_operator.arrays(0, height=5)  # of a size that no other test has traced
    program = jax.make_jaxpr(gradients_and_results)(arrays)
    assert "platform_index" in str(program)


@pytest.mark.slow
def test_a_batch_that_is_sharded_over_two_devices(fresh_process):
    script = f"""
        import os, regionops, jax, jax.numpy as jnp
        from jax.sharding import NamedSharding, PartitionSpec as P
        from tests.support import every_operator
        from tests.support.versions import set_mesh
        from {__name__} import gradients_and_results

        mesh = jax.sharding.Mesh(jax.devices(), "images")
        cases = [case for case in every_operator.TRACEABLE if case.has_kernel]
        given, longer = (every_operator.arrays(0, cases, images=images) for images in (2, 3))
        specs = every_operator.map_arrays(lambda a, b: P() if len(a) == len(b) else P("images"), given, longer)
        arrays = jax.device_put(given, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

        def on_one_device(arrays):
            assert regionops.anchor_grid(2, 4, 8, 1, like=arrays["proposal"]["scores"]).shape == (2, 2, 1, 4)
            for own in arrays.values():
                if "rois" in own:  # its one image has the index 0
                    own["rois"] = regionops.to_rois(own["rois"][None, :, 1:])
            return every_operator.results(arrays)

        for backend, by_hand in ("kernel", True), ("portable", True), ("kernel", False):
            os.environ["REGIONOPS_BACKEND"] = backend
            sharded = jax.shard_map(on_one_device, mesh=mesh, in_specs=(specs,), out_specs=P("images"))
            results = sharded if by_hand else every_operator.results
            gradients, outputs = jax.jit(lambda arrays: gradients_and_results(arrays, results))(arrays)
            every_operator.assert_as_in_pytorch(outputs, gradients, given)
            print(len(outputs["roi_pool"].sharding.device_set))

        def pool(maps):
            return regionops.roi_pool(maps, jnp.array([[0, 1, 1, 4, 4]]), 2, layout="NHWC")

        maps, sharded_maps = given["roi_pool"]["maps"], arrays["roi_pool"]["maps"]
        eagerly = jax.shard_map(pool, mesh=mesh, in_specs=P("images"), out_specs=P("images"))(sharded_maps)
        assert (eagerly[1:] == pool(maps[1:] + jnp.zeros(()))).all()
        with set_mesh(mesh):
            assert pool(jax.device_put(maps)).sharding.mesh == mesh
    """
    assert fresh_process(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split() == ["2", "2", "2"]


@pytest.mark.triton
def test_gpu_scratch_keeps_its_size_without_the_64_bit_mode(monkeypatch):
    monkeypatch.setattr(gpu, "_gpus", dict)
    given, results = (Spec((64, 4), "float32"), Spec((64,), "float32")), (Spec((64,), "int32"), Spec((), "int32"))
    allocations, _ = gpu.plan(NMS, NmsOptions(0.5, None, None, 0), given, (), results)
    assert [spec.dtype for spec in allocations] == ["int32"] * 3


@pytest.fixture
def two_gpus(monkeypatch):
    """JAX's, with ordinals 3 and 5. Each can be given a capability."""
    client = SimpleNamespace(platform_version="cuda 13")
    gpus = {ordinal: SimpleNamespace(capability=90) for ordinal in (3, 5)}
    devices = [SimpleNamespace(local_hardware_id=ordinal, client=client) for ordinal in gpus]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    monkeypatch.setattr(gpu, "launcher", mock.Mock(device=gpus.get))
    return gpus


@pytest.mark.triton
def test_every_gpu_is_checked(two_gpus):
    assert gpu.unavailable_reason.__wrapped__() is None
    two_gpus[5].capability = 70
    assert "this GPU has 7.0" in gpu.unavailable_reason.__wrapped__()


@pytest.mark.triton
def test_kernels_are_loaded_into_every_gpu_before_xla_runs_them(two_gpus):
    given, results = (Spec((64, 4), "float32"), Spec((64,), "float32")), (Spec((64,), "int32"), Spec((), "int32"))
    two_gpus[5].capability = 100
    adapter._on_gpu(NMS, NmsOptions(0.5, None, None, 0), given, (), results)
    planned = [call.args for call in gpu.launcher.Plan.call_args_list]
    assert [(recipe.has_tensor_memory, device.capability) for recipe, device in planned] == [(True, 90), (True, 100)]


@contextlib.contextmanager
def compiling_nothing():
    def listen(event, *_, **__):
        compiled.extend([event] if event.endswith("backend_compile_duration") else [])

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        stop_listening_to_jax(listen)
    assert not compiled


def test_eager_nms_compiles_nothing_for_a_new_box_count():
    """On the default device, so on a GPU if there is one."""

    def check(count):
        arrays = *clustered(count, count), np.arange(count, dtype=np.float32) % 3
        boxes, scores, classes = jax.device_put(arrays)
        found = regionops.nms(boxes, scores, 0.5), regionops.batched_nms(boxes, scores, classes, 0.5)
        expected = regionops.nms(*arrays[:2], 0.5), regionops.batched_nms(*arrays, 0.5)
        found, expected = (*found, *regionops.soft_nms(boxes, scores)), (*expected, *regionops.soft_nms(*arrays[:2]))
        assert all(each.device == boxes.device and not each.committed for each in found)
        assert [each.tolist() for each in found] == [each.tolist() for each in expected]

    for count in 0, 70, 90:
        check(count)
    with compiling_nothing():
        for count in range(71, 90, 3):
            check(count)


def test_eager_pooling_on_the_cpu_compiles_nothing_for_a_new_box_count():
    def deformed(maps, boxes, size):
        return regionops.deform_ps_roi_pool(maps, boxes, None, size)

    def check(count):
        maps, rois, gradient = problem(count, (2, 9, 6, 7), (3, 5), 1.0, count=count)
        per_image = [rois[:, 1:].astype(np.int32), rois[:2, 1:].astype(np.float16)]
        with jax.default_device(jax.devices("cpu")[0]):
            on_cpu = jax.device_put(maps)
            output, pull_back = jax.vjp(lambda maps: ALIGN(maps, rois, (3, 5)), on_cpu)
            found = jax.device_get([output, *pull_back(jax.device_put(gradient))])
            assert_close(found, ALIGN.expected(maps, rois, gradient, 1.0))
            for operator, size in (functools.partial(regionops.roi_pool, return_indices=True), 2), (deformed, 3):
                found = operator(on_cpu, jax.device_put(per_image), size)
                jax.tree.map(np.testing.assert_array_equal, found, operator(maps, per_image, size))

    check(3)
    with compiling_nothing():
        check(4)


@pytest.mark.parametrize("transform", [lambda function: function, jax.grad, jax.vmap], ids=["eager", "grad", "vmap"])
def test_ctrl_c_in_a_kernel_arrives_as_a_keyboard_interrupt(monkeypatch, transform):
    def pool(maps):
        return regionops.roi_pool(maps, BOXES, (1, 3)).sum()

    maps = jax.device_put(MAPS[None] if transform is jax.vmap else MAPS, jax.devices("cpu")[0])
    transform(pool)(maps)  # JAX reports an error in another way from the second call on
    monkeypatch.setattr("regionops.runtime.cpu.memory.fault_in", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        transform(pool)(maps)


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


@pytest.mark.gpu
@pytest.mark.triton
def test_jax_needs_no_pytorch_and_no_c_compiler(fresh_process, tmp_path):
    script = """
        import sys
        sys.modules["torch"] = None
        import jax, jax.numpy as jnp, regionops

        def loss(maps):
            return regionops.roi_align(maps, jnp.array([[0.0, 1, 1, 6, 6]]), 2, backend="kernel").sum()

        gradient = jax.jit(jax.grad(loss))(jnp.ones((1, 4, 8, 8)))
        print(gradient.device.platform, round(float(gradient.sum()), 3))
    """
    caches = {"REGIONOPS_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": "/dev/null/triton"}
    assert fresh_process(script, CC="/nonexistent", **caches) == "gpu 16.0"


def test_symbolic_sizes_are_checked_as_far_as_they_can_be():
    import jax.export

    def pooled_shape(channels):
        maps = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"2, {channels}, 9, 9"), "float32")
        pool = functools.partial(regionops.ps_roi_pool, output_size=2, backend="portable")
        return jax.eval_shape(pool, maps, jax.ShapeDtypeStruct((3, 5), "float32")).shape

    assert str(pooled_shape("4*c")) == "(3, c, 2, 2)"
    with pytest.raises(ValueError, match=r"C a multiple of 4 .*, got \(2, 4\*c \+ 1, 9, 9\)"):
        pooled_shape("4*c + 1")
