"""What `patch` does to `torchvision.ops`, and what it leaves alone."""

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

from regionops.compat import _devices
from regionops.compat import torchvision as stand_ins
from regionops.compat.torchvision import _replacements, _warmup
from regionops.frameworks import settings
from regionops.runtime.cuda import compiler
from tests.compat.detectors import kernels, patched
from tests.compat.torchvision_calls import FUNCTIONS, IOU_FUNCTIONS, MODULES, arguments_of, assert_same, outcome
from tests.support.marks import on_linux
from tests.support.recording import recording, variants, variants_of

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    functions = [*(getattr(ops, name) for name in FUNCTIONS + IOU_FUNCTIONS), ops.poolers._multiscale_roi_align]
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

    monkeypatch.setattr(_devices, "unavailable_reason", lambda index: unavailable_reason)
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
