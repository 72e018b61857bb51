"""What is particular to JAX."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import regionops
from regionops.frameworks import settings
from regionops.ops.nms.op import UPRIGHT
from regionops.ops.nms.shapes import NmsOptions
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.spec import Spec
from tests.ops.common.cases import POOLINGS
from tests.ops.common.pooling import problem
from tests.ops.nms.cases import clustered
from tests.ops.roi_align.cases import ALIGN
from tests.support import every_operator
from tests.support.engines import jit, name_of
from tests.support.marks import only
from tests.support.tolerances import assert_close
from tests.support.versions import enable_x64, stop_listening_to_jax

pytestmark = pytest.mark.jax

# A machine without JAX must still be able to collect the tests.
jax, jnp = pytest.importorskip("jax"), pytest.importorskip("jax.numpy")
from regionops.frameworks.jax import JAX, gpu  # noqa: E402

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


def lowered(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def pool(maps, backend=None):
    return regionops.roi_pool(maps, BOXES, 2, backend=backend)


def test_a_device_without_kernels_takes_the_portable_path():
    assert "custom_call" not in lowered("tpu", jax.grad(lambda maps: pool(maps).sum()), MAPS)
    with pytest.raises(RuntimeError, match="backend 'kernel' cannot run: there are no kernels for tpu devices"):
        lowered("tpu", functools.partial(pool, backend="kernel"), MAPS)


def test_a_call_that_needs_a_program_runs_with_jit_disabled():
    maps = jnp.asarray(MAPS)
    with jax.disable_jit():
        np.testing.assert_array_equal(pool(maps, "portable"), pool(maps))


def test_debug_nans_finds_a_broken_box():
    boxes = jnp.array([[0, 0, 0, np.inf, 2]])
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="regionops"):
        jax.vmap(lambda maps: regionops.roi_pool(maps, boxes, 1))(jnp.asarray(MAPS)[None])


@pytest.mark.triton
def test_gpu_scratch_keeps_its_size_without_the_64_bit_mode(monkeypatch):
    monkeypatch.setattr(gpu, "_gpus", dict)
    given, results = (Spec((64, 4), "float32"), Spec((64,), "float32")), (Spec((64,), "int32"), Spec((), "int32"))
    allocations, _ = gpu.plan(UPRIGHT.plain, NmsOptions(0.5, None, None, 0), given, (), results)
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


def suppress(boxes, backend=None):
    return regionops.padded_nms(boxes, boxes[..., 0], 0.5, 9, backend=backend)


@pytest.fixture
def lowered_for_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr(gpu, "unavailable_reason", gpu.unavailable_reason.__wrapped__)
    monkeypatch.setattr(settings, "_reasons_given", set())
    return lambda backend: lowered("cuda", functools.partial(suppress, backend=backend), np.ones((1, 64, 4), "float32"))


@pytest.mark.triton
def test_kernels_are_loaded_into_every_gpu_before_xla_runs_them(two_gpus, lowered_for_gpus):
    two_gpus[5].capability = 100
    assert lowered_for_gpus("kernel").count("xla_buffer_python_gpu_callback") == 1
    planned = [call.args for call in gpu.launcher.Plan.call_args_list]
    assert [(recipe.has_tensor_memory, device.capability) for recipe, device in planned] == [(True, 90), (True, 100)]


@pytest.mark.triton
def test_a_kernel_that_cannot_be_loaded_gives_way_to_the_portable_path(lowered_for_gpus):
    gpu.launcher.Plan.side_effect = KernelError("it does not fit")
    with pytest.warns(UserWarning, match="portable path: it does not fit"):
        assert "callback" not in lowered_for_gpus(None)
    with pytest.raises(RuntimeError, match=r"^padded_nms: backend 'kernel' cannot run: it does not fit"):
        lowered_for_gpus("kernel")


@pytest.mark.triton
def test_without_numba_a_gpu_keeps_its_kernels_and_the_cpu_says_that_it_has_none(lowered_for_gpus, monkeypatch):
    monkeypatch.setattr(settings, "host_unavailable_reason", lambda: "NUMBA_DISABLE_JIT is set")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "xla_buffer_python_gpu_callback" in lowered_for_gpus("kernel")
    with pytest.raises(RuntimeError, match="backend 'kernel' cannot run: NUMBA_DISABLE_JIT is set"):
        lowered("cpu", functools.partial(pool, backend="kernel"), MAPS)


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


RAMP, WHOLE, MAXIMA = np.arange(64.0).reshape(1, 1, 8, 8), np.array([[0, 0, 0, 7, 7.0]]), [27, 31, 59, 63]


@pytest.mark.parametrize("backend", ["kernel", "portable"])
def test_settings_that_end_before_the_program_is_lowered(backend):
    import jax

    def pool(maps, boxes):
        with enable_x64(True), jax.numpy_rank_promotion("allow"):
            maps = maps.astype("float64")
            large = maps.max() ** 7  # beside it, float32 could not tell the pixels apart
            output, indices = regionops.roi_pool(maps + large, boxes, 2, return_indices=True, backend=backend)
            return (output - large).astype("float32"), indices.astype("int32")

    with jax.numpy_rank_promotion("raise"):
        assert [each.ravel().tolist() for each in jax.jit(pool)(RAMP, WHOLE)] == [MAXIMA] * 2


@pytest.mark.parametrize("backend", ["kernel", "portable"])
def test_float64_arrays_that_outlast_the_64_bit_mode(backend):
    import jax

    with enable_x64(True):
        maps, boxes = jax.numpy.asarray(RAMP), jax.numpy.asarray(WHOLE)
    pool = functools.partial(regionops.roi_pool, output_size=2, backend=backend)
    for function in pool, jax.jit(pool):
        assert np.asarray(function(maps, boxes)).ravel().tolist() == MAXIMA
