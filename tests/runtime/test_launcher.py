"""What the launcher hands to the CUDA driver, seen by a driver that only takes notes."""

import ctypes
import struct
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock, patch

import pytest
import torch

import regionops
from regionops.cli.precompile import OPERATORS
from regionops.frameworks.torch import execution
from regionops.ops.common.warmup import LAYOUTS, Setting
from regionops.ops.nms.op import UPRIGHT
from regionops.ops.nms.shapes import NmsOptions
from regionops.runtime.cuda import compiler, launcher
from regionops.runtime.cuda.lowering import Binary, _has_pdl_wait
from regionops.runtime.cuda.recipe import Constant, Recipe, Scalar
from regionops.runtime.spec import Spec
from tests.support.case import collect
from tests.support.model_inputs import ModelInputs
from tests.support.recording import wait_for_background

pytestmark = pytest.mark.triton

KERNEL = SimpleNamespace(__module__=__name__, __name__="noted", arg_names=["pair", "factors", "size", "BLOCK"])
DEVICE = SimpleNamespace(capability=90, supports_pdl=True, context=ctypes.c_void_p(), load=lambda binary: "function")
CONFIGURATION = "7IPPI"  # `CUlaunchConfig`, as cuda.h lays it out


class Pair(NamedTuple):
    first: object
    second: object


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    def lowering(launch, capability):
        launches.append(launch)
        return SimpleNamespace(finish=lambda: Binary("noted", b"", 32 * launch.num_warps, 48, True))

    launches = []
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_compilations", {})
    monkeypatch.setattr(launcher, "_searched", set())
    monkeypatch.setattr(compiler, "Lowering", lowering)
    yield launches
    wait_for_background()


def plan(size, block=8):
    def write(recipe, given, result):
        factors = Scalar(0.5, "float32"), Constant(3), Scalar(2**40, "int64")
        warps = 2 if recipe.either("small", size < 100) else 4
        recipe.launch(KERNEL, 5, num_warps=warps)(Pair(given.part(2, 1), result), factors, size, BLOCK=block)

    spec = Spec((9, 4), "float32")
    return launcher.Plan(Recipe(write, [(spec, (4, 1), True)], [spec]), DEVICE)


def test_the_driver_gets_every_argument_but_the_constants(compiled, monkeypatch):
    calls = []
    driver = SimpleNamespace(cuCtxGetCurrent=lambda _: 0, cuLaunchKernelEx=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(launcher, "_driver", lambda: driver)
    kept = plan(7)  # it owns the scalars
    kept.launch(99, [1024, 4096])
    ((configuration, function, places, _),) = calls
    *shape, stream, attribute, attribute_count = struct.unpack_from(CONFIGURATION, configuration._obj)
    assert (function, shape, stream, attribute_count) == ("function", [5, 1, 1, 64, 1, 1, 48], 99, 1)
    assert struct.unpack("i4xi", ctypes.string_at(attribute, 12)) == (6, 1)  # programmatic stream serialization, on
    kinds = *[ctypes.c_uint64] * 2, ctypes.c_float, ctypes.c_int64, ctypes.c_int32, *[ctypes.c_uint64] * 2
    table = (ctypes.c_void_p * len(kinds)).from_address(places.value)
    values = [kind.from_address(place).value for kind, place in zip(kinds, table, strict=True)]
    assert values == [1024 + 32, 4096, 0.5, 2**40, 7, 0, 0]


@pytest.mark.parametrize(("awaits", "supports_pdl"), [(False, True), (True, False)])
def test_a_kernel_starts_early_only_if_it_waits_and_the_driver_is_new(gpu, awaits, supports_pdl, monkeypatch):
    monkeypatch.setattr(compiler, "build", lambda *_: [Binary("noted", b"", 32, 0, awaits)])
    monkeypatch.setattr(DEVICE, "supports_pdl", supports_pdl)
    plan(7).launch(99, [1024, 4096])
    ((configuration, *_),) = gpu.launches
    assert struct.unpack_from(CONFIGURATION, configuration._obj)[-1] == 0


@pytest.mark.parametrize(
    ("body", "awaits"),
    [
        ("ld.param.b64 %rd1, [maps]; griddepcontrol.wait; ld.global.b32 %r1, [%rd1];", True),
        ("ld.global.b32 %r1, [%rd1]; griddepcontrol.wait;", False),
        ("@%p1 bra $L__BB0_2; griddepcontrol.wait;", False),
        ("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%r1], 512; griddepcontrol.wait;", False),
        ("ret;", False),
    ],
)
def test_only_a_wait_that_comes_first_counts(body, awaits):
    assert _has_pdl_wait(f".entry kernel(.param .u64 .ptr .global maps) {{ {body} }}") == awaits


@pytest.mark.parametrize(("version", "supports_pdl"), [(12020, False), (12030, True)])
def test_a_device_has_the_capability_and_context_of_its_own_gpu(version, supports_pdl, monkeypatch):
    def answer(place, value):
        place._obj.value = value

    major, minor, shared = 75, 76, 97  # the attributes' numbers in cuda.h
    attributes = {10: {major: 8, minor: 6, shared: 99 << 10}, 11: {major: 9, minor: 0, shared: 227 << 10}}
    driver = SimpleNamespace(
        cuInit=lambda _: 0,
        cuDriverGetVersion=lambda place: answer(place, version),
        cuDeviceGet=lambda place, ordinal: answer(place, 10 + ordinal),
        cuDeviceGetAttribute=lambda place, attribute, handle: answer(place, attributes[handle.value][attribute]),
        cuDevicePrimaryCtxRetain=lambda place, handle: answer(place, 100 * handle.value),
    )
    monkeypatch.setattr(launcher, "_driver", lambda: driver)
    assert [(each.capability, each.context.value) for each in map(launcher.Device, (0, 1))] == [(86, 1000), (90, 1100)]
    assert launcher.Device(1).supports_pdl == supports_pdl


@pytest.fixture
def gpu(compiled, monkeypatch):
    """Makes PyTorch's calls go to a driver that notes their launches."""
    launches = []
    driver = SimpleNamespace(
        cuCtxGetCurrent=lambda _: 0, cuLaunchKernelEx=lambda *arguments: launches.append(arguments)
    )
    device = Mock(return_value=DEVICE)
    monkeypatch.setattr(launcher, "_driver", lambda: driver)
    monkeypatch.setattr(launcher, "device", device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 99, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    monkeypatch.setattr(execution, "plans", {})
    monkeypatch.setattr(execution, "unavailable_reason", lambda _: None)
    in_use = partial(patch.object, torch.Tensor, "is_cuda", True)
    return SimpleNamespace(in_use=in_use, launches=launches, device=device)


def test_pytorch_plans_a_call_once_and_launches_it_each_time(gpu):
    counts = []
    for _ in range(2):
        with gpu.in_use():
            assert regionops.roi_align(torch.ones(1, 4, 8, 8), torch.zeros(3, 5), 2).shape == (3, 4, 2, 2)
        counts.append(len(gpu.launches))
    assert 0 < 2 * counts[0] == counts[1] and gpu.device.call_count == 1


@pytest.mark.parametrize(("current", "is_taken"), [(torch.ones(1).get_device(), True), (1, False)])
def test_the_shortcut_to_memory_is_for_the_current_gpu_alone(gpu, current, is_taken, monkeypatch):
    shortcut = Mock(wraps=torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(execution, "_empty_on_current_gpu", shortcut)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current)
    with gpu.in_use():
        assert regionops.roi_align(torch.ones(1, 4, 8, 8), torch.zeros(3, 5), 2).shape == (3, 4, 2, 2)
    assert shortcut.called == is_taken


def test_calls_on_the_cpu_push_out_no_plan_of_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(execution, "_MAX_PLANS", 2)
    for _ in range(2):
        with gpu.in_use():
            regionops.roi_align(torch.ones(1, 4, 8, 8), torch.zeros(3, 5), 2)
        for count in range(4, 8):
            regionops.roi_align(torch.ones(1, 4, 8, 8), torch.zeros(count, 5), 2)
    assert gpu.device.call_count == 1


@pytest.fixture
def handed_over(gpu, monkeypatch):
    """Notes each kernel that is carried out, with its tensors' addresses and its results."""
    notes, make, run = [], execution.Plan.__init__, execution.Plan.run

    def noting_make(plan, kernel, *rest, **keywords):
        plan.name = kernel.name
        make(plan, kernel, *rest, **keywords)

    def noting_run(plan, addresses, *rest):
        notes.append(SimpleNamespace(name=plan.name, given=[*addresses], results=run(plan, addresses, *rest)))
        return notes[-1].results

    monkeypatch.setattr(execution.Plan, "__init__", noting_make)
    monkeypatch.setattr(execution.Plan, "run", noting_run)
    with gpu.in_use():
        yield notes


def addresses_of(*tensors):
    return [tensor.data_ptr() for tensor in tensors]


def test_a_planned_backward_pass_gets_each_calls_own_tensors(gpu, handed_over):
    calls = [(torch.ones(1, 4, 8, 8, requires_grad=True), torch.zeros(3, 5, requires_grad=True)) for _ in range(2)]
    for (maps, boxes), output in [(call, regionops.prroi_pool(*call, 2)) for call in calls]:
        gradient = torch.ones_like(output)
        found = torch.autograd.grad(output, (maps, boxes), gradient)
        to_maps, to_boxes = sorted(handed_over[-2:], key=lambda note: "box" in note.name)
        assert to_maps.given == addresses_of(gradient, boxes)
        assert sorted(to_boxes.given) == sorted(addresses_of(gradient, maps, boxes))
        assert addresses_of(*found) == addresses_of(*to_maps.results, *to_boxes.results)
    assert gpu.device.call_count == 3


@pytest.mark.parametrize("name", [name for name in OPERATORS if "nms" not in name and name != "proposal"])
@pytest.mark.parametrize("memory", LAYOUTS)
def test_a_first_forward_pass_starts_every_kernel_of_its_backward_pass(gpu, monkeypatch, name, memory):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(launcher, "_launches_of_other_sizes", lambda recipe: [])
    inputs = ModelInputs(Setting("float32", memory, 16, 2), "cpu", 6, 5, 3)
    with gpu.in_use():
        output = dict(collect("MODEL_CALLS"))[name](inputs)
        started, launched = set(compiler._compilations), len(gpu.launches)
        output.backward(torch.zeros_like(output))
    assert len(gpu.launches) > launched and set(compiler._compilations) == started


def test_the_plan_follows_which_gradients_are_wanted(handed_over):
    maps, boxes = torch.ones(1, 4, 8, 8), torch.zeros(3, 5, requires_grad=True)
    assert not regionops.roi_pool(maps, boxes, 2).requires_grad
    output = regionops.roi_pool(maps.requires_grad_(), boxes, 2)
    with torch.no_grad():
        assert not regionops.roi_pool(maps, boxes, 2).requires_grad
    assert [len(note.results) for note in handed_over] == [1, 2, 1]  # the argmax is saved only for a gradient
    output.sum().backward()
    assert maps.grad is not None and boxes.grad is None


def test_a_backward_pass_is_planned_again_for_tensors_of_another_form(gpu, handed_over):
    def as_columns(tensor):
        return tensor.T.contiguous().T

    maps, boxes = torch.ones(1, 4, 8, 8, requires_grad=True), torch.zeros(3, 5)
    whole, expanded = torch.ones(3, 4, 2, 2), torch.ones(()).expand(3, 4, 2, 2)
    counts = []
    for unpack, gradient in (torch.clone, whole), (torch.clone, whole), (torch.clone, expanded), (as_columns, whole):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
            regionops.roi_align(maps, boxes, 2).backward(gradient)
        counts.append(gpu.device.call_count)
    assert counts == [2, 2, 3, 4]


def test_a_planned_call_still_has_second_derivatives(handed_over):
    maps, boxes = torch.ones(1, 1, 4, 4, requires_grad=True), torch.tensor([[0.0, 0, 0, 3, 3]])
    gradient = torch.ones(1, 1, 2, 2, requires_grad=True)
    (first,) = torch.autograd.grad(regionops.roi_align(maps, boxes, 2), maps, gradient, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), gradient)[0], torch.ones(1, 1, 2, 2))


def test_one_plan_of_nms_serves_many_box_counts_but_no_wrong_shape(gpu):
    options = NmsOptions(0.5, None, None, 0)

    def launch(boxes, scores):
        return execution._launch(UPRIGHT.plain, options, (torch.ones(boxes), torch.ones(scores)), ())

    assert [len(launch((count, 4), (count,))[0]) for count in (3, 500)] == [3, 500]
    assert gpu.device.call_count == 1
    for shapes in ((3, 4), (4,)), ((3, 5), (3,)), ((3, 4), ()), ((), (3,)), ((0, 4), (3,)):
        with pytest.raises(ValueError, match="must have shape"):
            launch(*shapes)


def test_only_a_new_constant_compiles_again(compiled):
    for size in 7, 8, 1000:
        plan(size)
    assert len(compiled) == 2
    plan(7, block=16)
    assert len(compiled) == 4


def test_every_way_through_the_choices_is_compiled_for_each_trait(compiled):
    def prepare(trait):
        def write(recipe, result):
            block = 1 if recipe.either("first", True, trait) else 10 * trait + recipe.either("second", False)
            recipe.launch(KERNEL, 1, num_warps=1 + recipe.either("last", False))(result, 0, 0, BLOCK=block)

        compiled.clear()
        launcher.prepare(Recipe(write, [], [Spec((1,), "float32")]), 90)
        return sorted((launch.forms[-1], launch.num_warps) for launch in compiled)

    assert prepare(2) == [(block, warps) for block in (1, 20, 21) for warps in (1, 2)]
    assert prepare(3) == [(block, warps) for block in (30, 31) for warps in (1, 2)]
    assert prepare(2) == []


def test_a_size_that_does_not_fit_is_refused(compiled):
    with pytest.raises(ValueError, match="too large for the GPU kernels, which count in int32"):
        plan(2**31)


def test_scratch_is_one_block_of_aligned_buffers_that_do_not_overlap():
    made = []

    def write(recipe, result):
        made.extend(
            [recipe.allocate((3, 43), "float16"), recipe.allocate((0,), "int32"), recipe.allocate((9,), "int64")]
        )

    recipe = Recipe(write, [], [Spec((1,), "float32")])
    assert [(buffer.slot, buffer.start) for buffer in made] == [(1, 0), (1, 512), (1, 768)]
    assert recipe.allocations[1:] == [Spec((1024 // 4,), "int32")]
