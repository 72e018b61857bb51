"""The Triton kernels on TensorFlow's tensors. Without a GPU, the CPU and Triton's interpreter stand in for one."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import regionops
from regionops.frameworks import settings
from regionops.runtime.cuda import launcher
from regionops.runtime.cuda.lowering import KernelError
from tests.frameworks.test_tensorflow import OTHER_SIZES, signature_of_all, with_gradients
from tests.ops.common.pooling import problem
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support import every_operator
from tests.support.marks import only
from tests.support.tolerances import assert_close

pytestmark = [pytest.mark.tensorflow, pytest.mark.triton]

MAPS, BOXES, GRADIENT = problem(0, (2, 3, 6, 7), (3, 5), 1.0)
EXPECTED = MAXIMUM.expected(MAPS, BOXES, GRADIENT, 1.0)

each_mode = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])


class InterpretedPlan:
    def __init__(self, recipe, device):
        self.recipe = recipe

    def launch(self, stream, addresses):
        from tests.support import interpreter

        *addresses, rows = addresses
        assert len(addresses) == len(self.recipe._given[1]) + len(self.recipe.allocations)
        # A kernel sees only where an array starts.
        slots = [
            torch.frombuffer((ctypes.c_char * 2**30).from_address(at or 64), dtype=torch.uint8) for at in addresses
        ]
        interpreter.launch_all(self.recipe, slots, rows)


def pretend_the_cpu_is_a_gpu(monkeypatch):
    from regionops.frameworks.tensorflow import callbacks, ffi, gpu, host, xla

    @contextlib.contextmanager
    def scratch(frame, size):
        yield (block := torch.full([size], 255, dtype=torch.uint8)).data_ptr()
        del block

    def device_index(*types, index=callbacks.device_index):
        return index("none", "CPU") if types == ("CPU", "GPU") else index(*types)

    monkeypatch.setattr(launcher, "ordinal_of", lambda address: 0)
    monkeypatch.setattr(launcher, "device", lambda _: SimpleNamespace(capability=90, synchronize=lambda stream: None))
    monkeypatch.setattr(launcher, "Plan", InterpretedPlan)
    monkeypatch.setattr(gpu, "are_visible", lambda: True)
    monkeypatch.setattr(gpu, "holds", lambda tensor: True)
    monkeypatch.setattr(host, "holds", lambda tensor: False)
    monkeypatch.setattr(callbacks, "device_index", device_index)
    monkeypatch.setattr(ffi.CallFrame, "stream", lambda frame: 0)
    monkeypatch.setattr(ffi.CallFrame, "scratch", scratch)
    monkeypatch.setattr(xla, "_TARGET", "as_on_a_gpu")
    monkeypatch.setattr(xla, "_register_handlers", register_the_gpus_handler_for_the_host)


@functools.cache
def register_the_gpus_handler_for_the_host():
    from regionops.frameworks.tensorflow import ffi, xla

    ffi.register(xla._TARGET, "Host", xla._run_on_gpu)


@pytest.fixture
def launched(tf, monkeypatch, kernels_run):
    """Lists the operators whose Triton kernels run."""
    from regionops.frameworks.tensorflow import gpu

    if not torch.cuda.is_available():
        pretend_the_cpu_is_a_gpu(monkeypatch)
    elif not gpu.are_visible():
        pytest.skip("needs TensorFlow's build for GPUs")
    operators, plan = [], gpu.plan
    monkeypatch.setattr(gpu, "plan", lambda *a: (plan(*a), operators.append(a[0].operator))[0])
    gpu._plan.cache_clear()
    yield operators
    assert kernels_run == []


def in_mode(tf, mode, function, signature=None):
    return function if mode == "eager" else tf.function(function, signature, jit_compile=mode == "xla")


def pooling_step(tf, maps, boxes, gradient):
    with tf.GradientTape() as tape:
        tape.watch(maps)
        output = MAXIMUM(maps, boxes, (3, 5))
    return output, tape.gradient(output, maps, gradient)


@each_mode
def test_both_passes_with_an_unknown_box_count(tf, launched, mode):
    signature = tf.TensorSpec(MAPS.shape), tf.TensorSpec([None, 5]), tf.TensorSpec([None, 3, 3, 5])
    step = in_mode(tf, mode, functools.partial(pooling_step, tf), signature)
    assert_close([each.numpy() for each in step(*map(tf.constant, (MAPS, BOXES, GRADIENT)))], EXPECTED)
    assert launched == ["roi_pool"] * 2
    output, gradient = step(*map(tf.constant, (MAPS, BOXES[:0], GRADIENT[:0])))
    assert output.shape == (0, 3, 3, 5) and np.array_equal(gradient, np.zeros_like(MAPS))


@each_mode
def test_nms_with_int32_classes_and_one_plan_for_many_counts(tf, launched, mode):
    from regionops.frameworks.tensorflow import gpu

    boxes, scores = np.float32([[0, 0, 4, 4], [0, 0, 4, 3], [0, 0, 3, 4], [5, 1, 6, 5]]), np.float32([4, 3, 2, 1])
    signature = tf.TensorSpec([None, 4]), tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32)
    pick = in_mode(tf, mode, lambda *arrays: regionops.batched_nms(*arrays, 0.5), signature)
    for count, expected in (4, [0, 2, 3]), (3, [0, 2]):
        arrays = [tf.constant(array[:count]) for array in (boxes, scores, np.int32([-7, -7, 1, 1]))]
        assert pick(*arrays).numpy().tolist() == expected
    assert launched == ["batched_nms"] * 2 and gpu._plan.cache_info().currsize == 1


def test_a_version_1_session_with_the_stand_in_for_roi_pooling(tf, launched, request):
    from regionops.compat.roi_pooling_layer.roi_pooling_op import roi_pool

    nhwc, v1 = [array.transpose(0, 2, 3, 1) for array in (MAPS, GRADIENT, *EXPECTED[:2])], tf.compat.v1
    v1.disable_v2_tensorshape()
    request.addfinalizer(v1.enable_v2_tensorshape)
    with tf.Graph().as_default(), v1.Session() as session:
        maps, boxes = v1.placeholder(tf.float32, [None, None, None, 3]), v1.placeholder(tf.float32, [None, 5])
        output, _ = roi_pool(maps, boxes, 3, 5, 1.0)
        found = session.run([output, *tf.gradients(output, maps, nhwc[1])], {maps: nhwc[0], boxes: BOXES})
    assert_close(found, nhwc[2:])
    assert launched == ["roi_pool"] * 2


def test_a_backward_pass_keeps_the_device_of_its_forward_pass_but_may_reach_the_host(tf, launched):
    """`tf.gradients` colocates what it adds, and the question whether to call back would then be asked on the GPU."""
    with tf.Graph().as_default() as graph:
        maps = tf.compat.v1.placeholder(tf.float32, MAPS.shape)
        with tf.device("/GPU:1"):
            output = MAXIMUM(maps, BOXES, (3, 5))
        tf.gradients(output, maps)
    definition = graph.as_graph_def()
    calls = [node for node in definition.node if node.op == "PartitionedCall"]
    inside = [node for function in definition.library.function for node in function.node_def]
    assert [call.device for call in calls] == ["/device:GPU:1"] * 2
    assert not any("_class" in node.attr for node in [*calls, *inside])


def test_a_session_of_a_cluster_takes_the_portable_path_on_its_gpus(tf, launched, monkeypatch):
    monkeypatch.setattr(settings, "_reasons_given", set())
    with tf.Graph().as_default() as graph, tf.device("/job:worker"), pytest.warns(UserWarning, match="cluster"):
        MAXIMUM(tf.constant(MAPS), BOXES, (3, 5))
    assert b"EagerPyFunc" not in graph.as_graph_def().SerializeToString()


@pytest.mark.parametrize("mode", ["eager", "graph"])
@only(mode=["graph"])
def test_a_kernel_that_cannot_be_compiled_gives_way_to_the_portable_path(tf, launched, monkeypatch, mode):
    def refuse(*_):
        raise KernelError("no such kernel")

    monkeypatch.setattr(launcher, "Plan", refuse)
    monkeypatch.setattr(settings, "_reasons_given", set())
    with pytest.warns(UserWarning, match="portable path: no such kernel"):
        found = in_mode(tf, mode, functools.partial(pooling_step, tf))(*map(tf.constant, (MAPS, BOXES, GRADIENT)))
    assert_close([each.numpy() for each in found], EXPECTED)
    assert launched == []


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_failed_launch_is_an_error_of_tensorflows(tf, launched, monkeypatch, mode):
    monkeypatch.setattr(launcher.Plan, "launch", lambda *_: 1 / 0)
    with pytest.raises(tf.errors.UnknownError, match="ZeroDivisionError"):
        in_mode(tf, mode, lambda maps: MAXIMUM(maps, BOXES, (3, 5)))(tf.constant(MAPS)).numpy()


def test_a_saved_model_differentiates_on_stock_operations(tf, launched, tmp_path):
    module, maps = tf.Module(), tf.constant(MAPS)
    module.pool = tf.function(lambda maps: MAXIMUM(maps, BOXES, (3, 5))).get_concrete_function(maps)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    with tf.GradientTape() as tape:
        tape.watch(maps)
        output = loaded.pool(maps)
    assert_close([output.numpy(), tape.gradient(output, maps, tf.constant(GRADIENT)).numpy()], EXPECTED)
    assert launched == []


@pytest.mark.gpu
@each_mode
def test_every_operator_gives_pytorchs_bits(tf, launched, mode):
    step = in_mode(tf, mode, functools.partial(with_gradients, tf), signature_of_all(tf))
    for given in every_operator.arrays(0), every_operator.arrays(1, **OTHER_SIZES):
        outputs, gradients = step(tf.nest.map_structure(tf.constant, given))
        every_operator.assert_as_in_pytorch(outputs, gradients, given, "cuda", tolerance=0)
    assert set(launched) == {case.name for case in every_operator.TRACEABLE if case.has_kernel}


@pytest.mark.gpu
@each_mode
def test_the_kernels_keep_their_place_among_other_work(tf, launched, mode):
    """The maps are ready only after a long product. Another one follows, in memory that the kernels have just used."""

    def after_a_product(tensor):
        square = tf.fill([8192, 8192], tf.reduce_max(tensor) * 0)
        return tensor + tf.reduce_max(square @ square @ square)

    def step(maps, gradient):
        results = pooling_step(tf, after_a_product(maps), BOXES, after_a_product(gradient))
        return [*map(after_a_product, results)]

    step = in_mode(tf, mode, step)
    found = [step(tf.constant(MAPS * 2**power), tf.constant(GRADIENT * 2**power)) for power in range(8)]
    for power, results in enumerate(found):
        assert_close([each.numpy() / 2**power for each in results], EXPECTED)
    assert len(launched) == 16


@pytest.mark.gpu
@each_mode
def test_calls_leave_no_memory_behind(tf, launched, mode):
    step, in_use = in_mode(tf, mode, functools.partial(pooling_step, tf)), []
    for _ in range(5):
        step(*map(tf.constant, (MAPS, BOXES, GRADIENT)))
        tf.test.experimental.sync_devices()
        in_use.append(tf.config.experimental.get_memory_info("GPU:0")["current"])
    assert in_use[-1] <= in_use[1] and launched
