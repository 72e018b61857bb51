"""The kernels inside TensorFlow's XLA programs, on the CPU."""

import itertools
import re
import signal

import numpy as np
import pytest
import torch

import regionops
from regionops.core.primitive import Primitive
from regionops.frameworks import settings
from tests.ops.common.pooling import problem
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.marks import on_posix, only
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.tensorflow

MAPS, BOXES, GRADIENT = problem(0, (2, 3, 6, 7), (3, 5), 1.0)
EXPECTED = MAXIMUM.expected(MAPS, BOXES, GRADIENT, 1.0)
CORNERS = np.float32([[0, 0, 4, 4], [0, 0, 4, 3], [5, 1, 6, 5], [1, 4, 3, 5], [2, 2, 6, 3]])
SCORES = np.float32([0.9, 0.8, 0.7, -1, 0.5])


@pytest.fixture(autouse=True)
def on_the_cpu(tf):
    with tf.device("CPU:0"):
        yield


def pool(maps, boxes=BOXES, **keywords):
    return MAXIMUM(maps, boxes, (3, 5), **keywords)


def align(maps, boxes):
    return regionops.roi_align(maps, boxes, 2, sampling_ratio=2)


def with_gradient(tf, function, maps, *others):
    maps = tf.convert_to_tensor(maps)
    with tf.GradientTape() as tape:
        tape.watch(maps)
        output = function(maps, *others)
    return output, tape.gradient(output, maps)


@pytest.mark.parametrize("backend", [None, "kernel"])
def test_a_tape_outside_the_program_gets_the_backward_kernel(tf, kernels_run, backend):
    signature = tf.TensorSpec([None, 3, None, None]), tf.TensorSpec([None, 5])
    compiled = tf.function(lambda *arrays: pool(*arrays, backend=backend), signature, jit_compile=True)
    for count in len(BOXES), 2:
        expected = MAXIMUM.expected(MAPS, BOXES[:count], np.ones_like(GRADIENT[:count]), 1.0)
        assert_close([each.numpy() for each in with_gradient(tf, compiled, MAPS, BOXES[:count])], expected)
    assert kernels_run == ["roi_pool"] * 4


@pytest.mark.parametrize("count", [3, 0])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@only(dtype=["bfloat16"])
def test_the_bits_are_pytorchs(tf, dtype, count):
    step = tf.function(lambda *arrays: with_gradient(tf, align, *arrays), jit_compile=True)
    maps = torch.tensor(MAPS).to(getattr(torch, dtype)).requires_grad_()
    found = step(tf.cast(maps.detach().double().numpy(), dtype), BOXES[:count])
    output = align(maps, torch.tensor(BOXES[:count]))
    for tensor, wanted in zip(found, [output, *torch.autograd.grad(output.sum(), maps)], strict=True):
        np.testing.assert_array_equal(tf.cast(tensor, tf.float64), wanted.detach().double())


def test_the_program_is_little_but_the_custom_call(tf):
    compiled = tf.function(lambda maps: pool(maps), [tf.TensorSpec([None] * 4)], jit_compile=True)
    program = compiled.experimental_get_compiler_ir(tf.constant(MAPS))("optimized_hlo")
    assert program.count('custom_call_target="regionops"') == 1 and not re.search(r" (while|conditional)\(", program)


def test_nms_is_compiled_once_for_all_values(tf, kernels_run):
    compiled = tf.function(lambda *arrays: regionops.nms(*arrays, 0.5), jit_compile=True)
    assert compiled(CORNERS, SCORES).numpy().tolist() == [0, 2, 4, 3] and kernels_run == ["nms"]
    program = compiled.experimental_get_compiler_ir(tf.constant(CORNERS), tf.constant(SCORES))("hlo")
    assert re.search(r"ENTRY.*f32\[5,4\].*f32\[5\]", program)  # they are parameters, and not constants


@pytest.mark.parametrize("backend", ["kernel", "portable"])
@only(backend=["kernel"])
def test_a_result_can_be_cut_to_its_count(tf, backend):
    def kept(boxes, scores):
        indices, counts = regionops.padded_nms(boxes[None], scores[None], 0.5, 5, backend=backend)
        return indices[0, : counts[0]]

    assert tf.function(kept, jit_compile=True)(CORNERS, SCORES).numpy().tolist() == [0, 2, 4, 3]


@pytest.mark.parametrize("place", ["top", "branch", "loop"])
@only(place=["top"])
def test_the_padding_of_a_box_count_that_depends_on_the_data_has_no_effect(tf, place):
    def step(maps, boxes, scores):
        boxes = tf.boolean_mask(boxes, scores > 0)
        if place == "loop":
            return tf.foldl(lambda total, gain: total + gain * tf.reduce_sum(align(maps, boxes)), scores, 0.0)[None]
        if place == "branch":
            return [tf.cond(scores[0] > 0, lambda: align(maps, boxes), lambda: -align(maps, boxes))]
        return with_gradient(tf, align, maps, boxes)

    arrays = [*map(tf.constant, (MAPS, np.pad(CORNERS, [(0, 0), (1, 0)]), SCORES))]
    found, expected = tf.function(step, jit_compile=True)(*arrays), step(*arrays)
    assert_close([each.numpy() for each in found], [each.numpy() for each in expected])


def test_kernels_that_were_asked_for_by_name_refuse_such_a_box_count(tf):
    def pooled(maps, boxes):
        return pool(maps, tf.boolean_mask(boxes, boxes[:, 0] > 0), backend="kernel")

    with pytest.raises(tf.errors.InvalidArgumentError, match="backend_kernel_cannot_run"):
        tf.function(pooled, jit_compile=True)(MAPS, BOXES)


def test_a_trace_for_xla_serves_outside_it_too(tf, kernels_run):
    inner, maps = tf.function(pool), tf.constant(MAPS)
    results = tf.function(lambda maps: inner(maps), jit_compile=True)(maps), inner(maps)
    assert_close([result.numpy() for result in results], [EXPECTED[0]] * 2)
    assert inner.experimental_get_tracing_count() == 1 and kernels_run == ["roi_pool"] * 2


def test_a_saved_model_names_no_handler(tf, kernels_run, tmp_path):
    concrete = tf.function(lambda maps: pool(maps), jit_compile=True).get_concrete_function(tf.TensorSpec(MAPS.shape))
    tf.saved_model.save(tf.Module(), tmp_path, signatures=concrete)
    assert not re.search(b"XlaCallModule|PyFunc", (tmp_path / "saved_model.pb").read_bytes())
    (output,) = tf.saved_model.load(tmp_path).signatures["serving_default"](tf.constant(MAPS)).values()
    assert_close([output.numpy()], EXPECTED)
    assert kernels_run == []


def test_an_exception_in_the_handler_becomes_an_error_of_tensorflows(tf, monkeypatch):
    def failing(*_):
        raise kind("on purpose \udc80")

    compiled = tf.function(pool, [tf.TensorSpec(MAPS.shape), tf.TensorSpec([None, None])], jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="roi_pool_boxes_must_have_shape_K_5_"):
        compiled(MAPS, CORNERS)
    with monkeypatch.context() as patch:
        patch.setattr(Primitive, "run_cpu", failing)
        for kind, error in (MemoryError, tf.errors.ResourceExhaustedError), (OSError, tf.errors.UnknownError):
            with pytest.raises(error, match=f"{kind.__name__}: on purpose"):
                compiled(MAPS, BOXES)
    assert_close([compiled(MAPS, BOXES).numpy()], EXPECTED)


def test_an_unknown_interface_means_one_warning_and_the_portable_path(tf, monkeypatch, kernels_run):
    from regionops.frameworks.tensorflow import ffi

    monkeypatch.setattr(ffi, "_version", lambda: (0, 99))
    monkeypatch.setattr(ffi, "unavailable_reason", ffi.unavailable_reason.__wrapped__)
    monkeypatch.setattr(settings, "_reasons_given", set())
    with pytest.warns(UserWarning, match="unknown version 0.99 of XLA's interface") as warned:
        output = tf.function(lambda maps: (pool(maps) + pool(maps)) / 2, jit_compile=True)(tf.constant(MAPS))
    assert_close([output.numpy()], EXPECTED)
    assert sum("0.99" in str(warning.message) for warning in warned) == 1 and kernels_run == []
    with pytest.raises(RuntimeError, match="roi_pool: backend 'kernel' cannot run: TensorFlow"):
        tf.function(pool, jit_compile=True)(tf.constant(MAPS), backend="kernel")


@pytest.mark.usefixtures("heeding_ctrl_c")
def test_ctrl_c_spoils_no_call_and_arrives_when_the_program_is_done(tf, monkeypatch):
    def pressing(*arguments):
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        run(*arguments)

    def add_up():
        for step in tf.range(4.0):
            total.assign_add(pool(MAPS * 2**step))

    calls, run, total = itertools.count(), Primitive.run_cpu, tf.Variable(np.zeros_like(GRADIENT))
    monkeypatch.setattr(Primitive, "run_cpu", pressing)
    with pytest.raises(KeyboardInterrupt):
        tf.function(add_up, jit_compile=True)()
    assert_close([total.numpy() / 15], EXPECTED)


@on_posix
@pytest.mark.slow
def test_a_program_ends_while_a_dataset_still_calls_the_handler(fresh_process):
    printed = fresh_process("""
        import atexit, signal
        atexit.register(lambda: print("at exit", int(total(maps))))
        import tensorflow as tf, regionops

        signal.alarm(180)  # ends an exit that hangs
        maps, boxes = tf.ones([1, 2, 9, 9]), tf.constant([[0.0, 0, 0, 8, 8]])
        total = tf.function(lambda maps: tf.reduce_sum(regionops.roi_pool(maps, boxes, 1)), jit_compile=True)
        dataset = tf.data.Dataset.range(10**9).map(lambda step: total(maps * tf.cast(step, tf.float32)), 2)
        iterator = iter(dataset.ignore_errors().prefetch(10**6))
        print([int(next(iterator)) for _ in range(2)])
    """)
    assert printed.splitlines() == ["[0, 2]", "at exit 2"]
