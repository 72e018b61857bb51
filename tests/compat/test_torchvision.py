"""`regionops.compat.torchvision` beside `torchvision.ops`, and what `patch` does to the latter."""

import copy
import functools
import inspect
import io
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torchvision
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torchvision import ops
from torchvision.models.detection import rpn
from torchvision.ops import nms as nms_imported_early

from regionops.compat import torchvision as stand_ins
from regionops.compat.torchvision import _replacements, _warmup
from regionops.frameworks import settings
from regionops.runtime.cuda import compiler
from tests.compat.detectors import kernels, patched
from tests.support.marks import on_linux, only
from tests.support.recording import recording, variants, variants_of

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")

POOLING = ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"]
FUNCTIONS = [*POOLING, "nms", "batched_nms", "deform_conv2d"]
MODULES = {
    "RoIAlign": ((2, 3), 0.5, 2, True),
    "RoIPool": (2, 1),
    "PSRoIAlign": (2, 0.5, 2),
    "PSRoIPool": (2, 0.5),
    "DeformConv2d": (4, 6, (3, 2), 2, (1, 0), 1, 2),
    "MultiScaleRoIAlign": (["a", "b", "c"], 3, 2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_boxes(count, reach, device):
    corners = torch.rand(count, 2, device=device) * reach / 2
    return torch.cat([corners, corners + 1 + torch.rand(count, 2, device=device) ** 2 * reach / 2], 1)


def arguments_of(name, device="cpu"):
    def variable(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    if "nms" in name:
        classes = [torch.randint(3, (60,), device=device)] if name == "batched_nms" else []
        return random_boxes(60, 40, device), torch.rand(60, device=device), *classes, 0.3
    if name == "deform_conv2d":
        arrays = variable(2, 4, 7, 8), variable(2, 12, 4, 4), variable(6, 2, 3, 2), variable(6)
        return *arrays, (2, 2), (1, 0), (1, 1), variable(2, 6, 4, 4)
    if name == "DeformConv2d":
        return variable(2, 4, 7, 8), variable(2, 12, 4, 4)
    if name == "MultiScaleRoIAlign":
        maps = {key: variable(2, 4, 160 >> level, 144 >> level) for level, key in enumerate("abcd")}
        return maps, [random_boxes(count, 560, device) for count in (30, 12)], [(640, 570), (600, 576)]
    # The boxes keep clear of the last row and column, where torchvision's `ps_roi_pool` has a wrong gradient.
    rois = torch.cat([torch.randint(2, (9, 1), device=device), random_boxes(9, 12, device)], 1)
    return variable(2, 8, 16, 17), rois, *([2, 0.5] if name in POOLING else [])


def outcome(function, *arguments):
    """The result, and its gradients."""
    result = function(*arguments)
    if not result.requires_grad:
        return [result]
    leaves = [each for each in torch.utils._pytree.tree_leaves(arguments) if getattr(each, "requires_grad", False)]
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, weights, materialize_grads=True)]


def assert_same(found, expected):
    assert_close(found, expected, rtol=1e-5, atol=5e-5)


def traced(function, count):
    names = ", ".join(f"argument_{place}" for place in range(count))
    return torch.fx.symbolic_trace(eval(f"lambda {names}: function({names})", {"function": function}))


@pytest.mark.parametrize("name", [*FUNCTIONS, *MODULES])
def test_signatures(name):
    def outline(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    ours, theirs = getattr(stand_ins, name), getattr(ops, name)
    assert outline(ours) == outline(theirs)
    assert name in FUNCTIONS or outline(ours.forward) == outline(theirs.forward)
    assert pickle.loads(pickle.dumps(ours)) is ours and ours.__module__ == stand_ins.__name__


@pytest.mark.parametrize("mode", ["eager", "script", "fx"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, mode, device):
    arguments, function = arguments_of(name, device), getattr(stand_ins, name)
    expected = outcome(getattr(ops, name), *arguments)
    if mode == "fx":
        function = traced(function, len(arguments))
        assert [node.target for node in function.graph.nodes if node.op == "call_function"] == [
            getattr(stand_ins, name)
        ]
    with kernels() as ran:
        assert_same(outcome(torch.jit.script(function) if mode == "script" else function, *arguments), expected)
    assert not ran.theirs


@pytest.mark.parametrize("name", MODULES)
def test_modules(name, device):
    def built(namespace):
        torch.manual_seed(1)
        return getattr(namespace, name)(*MODULES[name]).to(device)

    ours, theirs, arguments = built(stand_ins), built(ops), arguments_of(name, device)
    assert_close(ours.state_dict(), theirs.state_dict())
    public = {key: value for key, value in vars(theirs).items() if not key.startswith("_")}
    assert {key: getattr(ours, key) for key in public} == public
    assert repr(ours).startswith(name)

    expected, scripted = outcome(theirs, *arguments), torch.jit.script(built(stand_ins))
    assert_same(outcome(ours, *arguments), expected)
    for twin in scripted, torch.jit.script(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_same(outcome(twin, *arguments), expected)
    assert_same(outcome(torch.fx.symbolic_trace(built(stand_ins)), *arguments), expected)


@pytest.mark.parametrize("name", POOLING)
def test_a_list_of_boxes_may_stop_short(name, device):
    maps, boxes = torch.randn(3, 8, 16, 17, device=device), [random_boxes(count, 12, device) for count in (2, 3)]
    for function in getattr(stand_ins, name), torch.jit.script(getattr(stand_ins, name)):
        assert_same(function(maps, boxes, 2), getattr(ops, name)(maps, boxes, 2))
    with pytest.raises(ValueError, match="one array for each of the 3 images, got 4"):
        getattr(stand_ins, name)(maps, boxes * 2, 2)


@pytest.mark.parametrize("scripted", [False, True])
def test_batched_nms_of_an_empty_list_and_of_boolean_classes(scripted, device):
    function = torch.jit.script(stand_ins.batched_nms) if scripted else stand_ins.batched_nms
    boxes, scores, classes, threshold = arguments_of("batched_nms", device)
    for arrays in [torch.tensor([], device=device)] * 3, (boxes, scores, classes > 0):
        assert_close(function(*arrays, threshold), ops.batched_nms(*arrays, threshold))


@pytest.mark.parametrize("scripted", [False, True])
def test_a_convolution_of_channels_last_maps_can_be_viewed(scripted, device):
    function = torch.jit.script(stand_ins.deform_conv2d) if scripted else stand_ins.deform_conv2d
    maps, *others = arguments_of("deform_conv2d", device)
    maps = maps.contiguous(memory_format=torch.channels_last)
    assert_same(function(maps, *others).view(2, -1), ops.deform_conv2d(maps, *others).view(2, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_overlap_at_the_threshold(dtype):
    """In float32 some of these overlaps round up, and so exceed the threshold that they equal."""
    scores, classes, counts = torch.tensor([2, 1], dtype=dtype), torch.zeros(2), set()
    for tenths in range(11):
        boxes = torch.tensor([[0, 0, 10, 1], [0, 0, tenths, 1]], dtype=dtype)
        for threshold in tenths / 10, tenths / 10 - 1e-12, float(boxes[1, 2] / 10), -1e-60, 1e-60, float("inf"):
            expected = ops.nms(boxes, scores, threshold)
            for prepare in (lambda function: function), torch.jit.script:
                assert_close(prepare(stand_ins.nms)(boxes, scores, threshold), expected)
                assert_close(prepare(stand_ins.batched_nms)(boxes, scores, classes, threshold), expected)
        counts.add(len(ops.nms(boxes, scores, tenths / 10)))
    assert counts == ({1, 2} if dtype == torch.float32 else {2})


@pytest.mark.parametrize("name", FUNCTIONS)
@only(name=[*POOLING, "nms", "batched_nms"])
def test_autocast_keeps_torchvisions_result_type(name, device):
    arguments = arguments_of(name, device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = getattr(stand_ins, name)(*arguments), getattr(ops, name)(*arguments)
    assert found.dtype == expected.dtype
    # Convolution rounds its operands, as `conv2d` does.
    assert (found - expected).double().norm() <= (2**-7 if name == "deform_conv2d" else 1e-6) * expected.double().norm()


PYRAMIDS = {
    "one level": {"b": 8},
    "four levels": {"a": 4, "b": 8, "c": 16, "d": 32},
    "a gap": {"a": 4, "c": 16},
    "a stride twice": {"a": 32, "b": 32},
}


@pytest.mark.parametrize("strides", PYRAMIDS.values(), ids=PYRAMIDS)
def test_pyramids(strides, device):
    _, boxes, sizes = arguments_of("MultiScaleRoIAlign", device)
    shapes = {key: (2, 4, 640 // stride, 576 // stride) for key, stride in strides.items()}
    arguments = (
        {key: torch.randn(shape, device=device, requires_grad=True) for key, shape in shapes.items()},
        boxes,
        sizes,
    )
    options = {"output_size": (3, 2), "sampling_ratio": -1, "canonical_scale": 50, "canonical_level": 3}
    ours, theirs = (namespace.MultiScaleRoIAlign(list(strides), **options) for namespace in (stand_ins, ops))
    expected = outcome(theirs, *arguments)
    with patched(), kernels() as ran:
        for pooler in ours, theirs, torch.jit.script(theirs):
            assert_same(outcome(pooler, *arguments), expected)
    assert not ran.theirs
    assert ours.scales == theirs.scales and vars(ours.map_levels) == vars(theirs.map_levels)
    assert_close(ours.map_levels(boxes), theirs.map_levels(boxes))


@pytest.mark.parametrize("is_wide", [True, False])
@pytest.mark.parametrize(
    ("size", "padded", "box"), [((11, 120), 128, (90, 1, 118, 10)), ((32, 65), 96, (52, 2, 64, 14))]
)
def test_scales_come_from_the_less_padded_side(is_wide, size, padded, box):
    def oriented(height, width):
        return (height, width) if is_wide else (width, height)

    maps = {
        str(step): torch.full((1, 1, *oriented(32 // step, padded // step)), float(step)) for step in (4, 8, 16, 32)
    }
    arguments = maps, [torch.tensor([[*oriented(*box[:2]), *oriented(*box[2:])]]).float()], [oriented(*size)]
    with patched():
        for namespace in stand_ins, ops:
            pooler = namespace.MultiScaleRoIAlign(list(maps), 1, 2)
            assert torch.jit.script(pooler)(*arguments).item() == pooler(*arguments).item() == 4


def test_float_classes(device):
    boxes, scores = torch.tensor([[0.0, 0, 9, 9]] * 3, device=device), torch.tensor([3.0, 2, 1], device=device)
    for function in stand_ins.batched_nms, torch.jit.script(stand_ins.batched_nms):
        assert function(boxes, scores, scores.new_tensor([0.2, 0.7, 0.2]), 0.5).tolist() == [0, 1]


def test_a_pyramid_of_mixed_types(device):
    maps, boxes, sizes = arguments_of("MultiScaleRoIAlign", device)
    maps["b"] = maps["b"].half()
    ours, theirs = (namespace.MultiScaleRoIAlign(*MODULES["MultiScaleRoIAlign"]) for namespace in (stand_ins, ops))
    with torch.autocast(device, torch.float16):
        assert_close(ours(maps, boxes, sizes), theirs(maps, boxes, sizes), rtol=2**-10, atol=5e-5)


def test_a_level_mapper_of_the_users_is_asked():
    class Finest(ops.poolers.LevelMapper):
        def __call__(self, boxes):
            return super().__call__(boxes) * 0

    arguments = arguments_of("MultiScaleRoIAlign")
    for namespace in ops, stand_ins:
        pooler = namespace.MultiScaleRoIAlign(*MODULES["MultiScaleRoIAlign"])
        pooler(*arguments)
        pooler.map_levels = Finest(2, 4)
        with patched():
            found = pooler(*arguments)
        assert_same(found, ops.roi_align(arguments[0]["a"], arguments[1], 3, 1 / 4, 2))


def test_bad_input():
    maps, boxes, sizes = arguments_of("MultiScaleRoIAlign")
    with pytest.raises(ValueError, match=r"x must have one of \['z'\], got \['a', 'b', 'c', 'd'\]"):
        stand_ins.MultiScaleRoIAlign(["z"], 3, 2)(maps, boxes, sizes)
    with pytest.raises(ValueError, match="image_shapes must have a"):
        stand_ins.MultiScaleRoIAlign(["a"], 3, 2)(maps, boxes, [])
    with pytest.raises(TypeError, match="nms: boxes must be a PyTorch tensor, got list"):
        stand_ins.nms([[0, 0, 1, 1]], torch.ones(1), 0.5)
    with pytest.raises(TypeError, match="nms: iou_threshold must be a constant number"):
        stand_ins.nms(boxes[0], torch.ones(30), None)
    with pytest.raises(ValueError, match="nms: iou_threshold must not be NaN"):
        stand_ins.nms(boxes[0], torch.ones(30), float("nan"))


def test_without_torchvision(fresh_process):
    script = """
        import sys
        sys.modules["torchvision"] = None
        import torch
        from regionops.compat.torchvision import MultiScaleRoIAlign, patch, unpatch

        maps = {"fine": torch.zeros(1, 1, 64, 64), "coarse": torch.ones(1, 1, 32, 32)}
        boxes = [torch.tensor([[0.0, 0, 50, 50], [0, 0, 200, 200]])]
        print(MultiScaleRoIAlign(list(maps), 1, 2)(maps, boxes, [(256, 256)]).flatten().tolist())
        unpatch()
        try:
            patch()
        except ImportError as error:
            print(error)
    """
    assert fresh_process(script).startswith("[0.0, 1.0]\npatch: there is no torchvision to patch")


@pytest.mark.parametrize("name", [*FUNCTIONS, *MODULES])
def test_the_patch_reaches(name, device):
    function = getattr(ops, name) if name in FUNCTIONS else getattr(ops, name)(*MODULES[name]).to(device)
    arguments = arguments_of(name, device)
    with kernels() as before:
        expected = outcome(function, *arguments)
    with patched(), kernels() as during:
        assert_same(outcome(function, *arguments), expected)
    with kernels() as after:
        outcome(function, *arguments)
    assert before.theirs and not before.ours and during.ours and not during.theirs and after == before


def test_names_bound_before_the_patch():
    boxes, scores, threshold = arguments_of("nms")
    signature = inspect.signature(ops.nms)
    with patched(), kernels() as ran:
        nms_imported_early(iou_threshold=threshold, scores=scores, boxes=boxes)
        torch.jit.script(nms_imported_early)(boxes, scores, threshold)
        assert pickle.loads(pickle.dumps(nms_imported_early)) is ops.nms and inspect.signature(ops.nms) == signature
    assert ran.ours == {"nms"} and not ran.theirs


def state_of_torchvision():
    functions = [*(getattr(ops, name) for name in FUNCTIONS), ops.poolers._multiscale_roi_align]
    functions.append(ops.poolers._infer_scale)
    functions.append(rpn.RegionProposalNetwork.forward)
    return [(each.__code__, dict(vars(each)), set(each.__globals__)) for each in functions]


def test_one_unpatch_undoes_two_patches():
    before = state_of_torchvision()
    with patched():
        once = state_of_torchvision()
        stand_ins.patch()
        assert state_of_torchvision() == once != before
    assert state_of_torchvision() == before
    stand_ins.unpatch()
    assert state_of_torchvision() == before


def rewritten(function, source):
    """As if another release of torchvision had this source for it."""
    return eval(source, function.__globals__)


NETWORK = rpn.RegionProposalNetwork
UNKNOWN_LAYOUTS = {
    "is missing": (ops.poolers, "_multiscale_roi_align", None),
    "has been wrapped or replaced": (ops.boxes, "batched_nms", lambda boxes, scores, idxs, iou_threshold: None),
    r"takes \(boxes, scores\), not": (ops.boxes, "nms", rewritten(ops.nms, "lambda boxes, scores: None")),
    "differs in its use of .*rescore": (NETWORK, "filter_proposals", rewritten(NETWORK.forward, "lambda x: x.rescore")),
}


@pytest.mark.parametrize("flaw", UNKNOWN_LAYOUTS)
def test_an_unknown_layout_is_left_alone(flaw):
    before = state_of_torchvision()
    with mock.patch.object(*UNKNOWN_LAYOUTS[flaw]), pytest.raises(RuntimeError, match=flaw) as refusal:
        stand_ins.patch()
    assert torchvision.__version__ in str(refusal.value) and "nothing was patched" in str(refusal.value)
    assert state_of_torchvision() == before


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_torchvision_keeps_quantized_tensors():
    boxes, scores, threshold = arguments_of("nms")
    quantized = [torch.quantize_per_tensor(each, step, 0, torch.quint8) for each, step in ((boxes, 1), (scores, 0.01))]
    expected = ops.nms(*quantized, threshold)
    with patched():
        assert_close(ops.nms(*quantized, threshold), expected)


class Head(torch.nn.Module):
    def forward(self, maps, boxes, scores):
        kept = ops.batched_nms(boxes, scores, scores > 0.5, 0.3)
        return ops.roi_align(maps, [boxes[kept]], 2, 0.5, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.onnx
def test_torchvision_keeps_its_export_to_onnx():
    arguments = torch.randn(1, 2, 20, 20), *arguments_of("nms")[:2]
    file = io.BytesIO()
    with patched():
        torch.onnx.export(Head(), arguments, file, dynamo=False)
    assert b"RoiAlign" in file.getvalue() and b"NonMaxSuppression" in file.getvalue()


@pytest.mark.usefixtures("varying_lengths")
def test_compiling_before_and_under_the_patch():
    def pool_the_best(maps, boxes, scores, threshold):
        return ops.roi_align(maps, [boxes[ops.nms(boxes, scores, threshold)]], 2)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    graphs, arguments = [], (torch.randn(1, 2, 40, 40), *arguments_of("nms"))
    compiled = torch.compile(pool_the_best, backend=backend, fullgraph=True, dynamic=True)
    expected = compiled(*arguments)
    with patched():
        assert_same(compiled(*arguments), expected)
    assert "ops.torchvision" in graphs[0] and "ops.regionops" in graphs[-1] and "ops.torchvision" not in graphs[-1]


@pytest.mark.parametrize(("unavailable_reason", "library"), [(None, "regionops"), ("Triton is too old", "torchvision")])
def test_a_compiled_call_keeps_torchvisions_kernel_on_a_gpu_without_ours(monkeypatch, unavailable_reason, library):
    class Pool(torch.nn.Module):
        def forward(self, maps, rois):
            return ops.roi_pool(maps, rois, 2)

    monkeypatch.setattr(_replacements, "unavailable_reason", lambda index: unavailable_reason)
    monkeypatch.setattr(settings, "_reasons_given", set())
    torch.compiler.reset()
    with FakeTensorMode():
        arguments = torch.empty(1, 2, 8, 8, device="cuda:0"), torch.empty(3, 5, device="cuda:0")
    with patched(), mock.patch.object(settings, "warnings") as warnings:
        for _ in range(2):
            assert f"ops.{library}.roi_pool" in torch.export.export(Pool(), arguments, strict=True).graph_module.code
    expected = ["regionops leaves torchvision's GPU kernels in place: Triton is too old"] if unavailable_reason else []
    assert [call.args[0] for call in warnings.warn.call_args_list] == expected


def test_a_script_keeps_torchvisions_kernels_beside_a_gpu_without_ours(monkeypatch):
    monkeypatch.setattr(_replacements, "visible_capabilities", lambda: [70, 90])
    with patched(), kernels() as ran:
        torch.jit.script(ops.nms)(*arguments_of("nms"))
    assert ran.theirs == {"nms"} and not ran.ours


def calls_of_nms(device):
    """In the types, sizes and strides that callers bring. A detector's boxes and scores are columns of one tensor."""
    for dtype, count, first in itertools.product((torch.half, torch.float, torch.double), (1, 300, 21_000), (0, 1)):
        table = torch.rand(count, 7, device=device).to(dtype)[:, first:]
        yield functools.partial(ops.nms, table[:, :4], table[:, 4], 0.5)
        for class_type in torch.half, torch.float, torch.double, torch.int32, torch.int64, torch.uint8:
            yield functools.partial(ops.batched_nms, table[:, :4], table[:, 4], table[:, 5].to(class_type), 0.5)


@on_linux
def test_nms_is_ready_when_the_patch_takes_effect_and_a_child_can_still_use_the_gpu(fresh_process, device):
    script = f"""
        import os, torch
        from unittest import mock
        from {__name__} import calls_of_nms, stand_ins

        stand_ins.patch()
        torch.set_num_threads(1)
        if not os.fork():
            # A kernel that is not yet in memory is first looked for on disk.
            with mock.patch("regionops.runtime.cache.load", side_effect=AssertionError("a new kernel is needed")):
                print(all(len(call()) for call in calls_of_nms({device!r})), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert fresh_process(script, PYTORCH_NVML_BASED_CUDA_CHECK="1") == "True"


@pytest.mark.triton
def test_the_patch_compiles_every_gpu_kernel_of_nms(monkeypatch):
    def execute(*arguments):
        indices, _ = recording(lambda recipe: needed.update(variants_of(recipe)))(*arguments)
        return indices, torch.tensor(1)

    built, needed = set(), set()
    monkeypatch.setattr(_warmup, "visible_capabilities", lambda: [70, 90])
    monkeypatch.setattr(compiler, "build", lambda *arguments: built.update(variants(*arguments)))
    with patched(), mock.patch("regionops.frameworks.torch.execution.execute", execute):
        for call in calls_of_nms("cpu"):
            call()
    assert needed == built
