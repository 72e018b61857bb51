"""The IoU functions of `regionops.compat.torchvision`, and which of torchvision's calls `patch` gives them."""

import contextlib
import inspect
import io
import pickle
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torchvision import ops, tv_tensors
from torchvision.models.detection._utils import Matcher, SSDMatcher

from regionops.compat import _devices
from regionops.compat import torchvision as stand_ins
from tests.compat.detectors import detector, kernels, patched, photographs, targets
from tests.compat.torchvision_calls import IOU_FUNCTIONS, assert_same, outcome, random_boxes

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")

UPRIGHT_FORMATS, ROTATED_FORMATS = ["xywh", "cxcywh"], ["cxcywhr", "xywhr", "xyxyxyxy"]
HAS_FORMATS = "fmt" in inspect.signature(ops.box_iou).parameters
HAS_ROTATED = "cxcywhr" in ops.box_iou.__doc__
HAS_BATCHES = "..., N" in ops.box_iou.__doc__

each_function = pytest.mark.parametrize("name", IOU_FUNCTIONS)
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
with_formats = pytest.mark.skipif(not HAS_FORMATS, reason="this torchvision's box_iou has no formats")
with_rotated = pytest.mark.skipif(not HAS_ROTATED, reason="this torchvision has no rotated IoU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def two_sets(device="cpu", dtype=torch.float32, reach=40):
    return [random_boxes(count, reach, device).to(dtype) for count in (7, 11)]


def variables(arrays):
    return [each.clone().requires_grad_() for each in arrays]


def on_a_grid(count, device):
    """Many of these touch, share a side or are equal."""
    corners = torch.randint(4, (count, 2), device=device)
    return torch.cat([corners, corners + torch.randint(1, 4, (count, 2), device=device)], 1)


def in_format(fmt, device, dtype=torch.float32):
    if fmt in UPRIGHT_FORMATS:
        return [ops.box_convert(boxes, "xyxy", fmt) for boxes in two_sets(device, dtype)]
    turned = [torch.cat([each, torch.rand_like(each[:, :1]) * 720 - 360], 1) for each in two_sets(device, dtype)]
    return [ops.box_convert(boxes, "cxcywhr", fmt) for boxes in turned]


def assert_identical(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def touching_boxes_get_a_gradient():
    box = torch.tensor([[0.0, 0, 1, 1]], requires_grad=True)
    return bool(outcome(ops.box_iou, box, torch.tensor([[1.0, 0, 2, 1]]))[1].any())


@each_function
def test_signatures(name):
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(getattr(space, name)).parameters.values()]
        for space in (stand_ins, ops)
    )
    assert ours[: None if HAS_FORMATS or name != "box_iou" else 2] == theirs
    assert pickle.loads(pickle.dumps(getattr(stand_ins, name))) is getattr(stand_ins, name)


PREPARATIONS = {
    "eager": lambda function: function,
    "script": torch.jit.script,
    "fx": lambda function: torch.fx.symbolic_trace(lambda first, second: function(first, second)),
    "compile": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("mode", PREPARATIONS)
@each_function
def test_stand_ins(name, mode, device):
    boxes = variables(two_sets(device))
    with kernels() as ran:
        found = outcome(PREPARATIONS[mode](getattr(stand_ins, name)), *boxes)
    assert_same(found, outcome(getattr(ops, name), *boxes))
    assert "box_iou" in ran.ours


@pytest.mark.parametrize("mode", ["eager", "script"])
@pytest.mark.parametrize("name", ["distance_box_iou", "complete_box_iou"])
def test_stand_ins_with_another_epsilon(name, mode, device):
    boxes = variables(two_sets(device, torch.float64, reach=4))
    expected = outcome(getattr(ops, name), *boxes, 0.5)
    assert_close(outcome(PREPARATIONS[mode](getattr(stand_ins, name)), *boxes, 0.5), expected)
    assert (expected[0] - getattr(ops, name)(*boxes)).abs().max() > 1e-3


@pytest.mark.parametrize("mode", ["eager", "script"])
@each_function
def test_stand_ins_broadcast_and_promote(name, mode, device):
    ours, theirs = PREPARATIONS[mode](getattr(stand_ins, name)), getattr(ops, name)
    first, second = on_a_grid(6, device).view(2, 3, 4), on_a_grid(5, device)
    for types in (torch.int64,) * 2, (torch.float16,) * 2, (torch.int32, torch.float32), (torch.float32, torch.float64):
        batch, others = first.to(types[0]), second.to(types[1])
        assert_same(ours(batch, others), torch.stack([theirs(boxes, others) for boxes in batch]))
    assert ours(first[:, :0], second).shape == (2, 0, 5)


def test_a_stand_in_takes_a_subclass():
    boxes = [tv_tensors.BoundingBoxes(each, format="XYXY", canvas_size=(50, 50)) for each in two_sets()]
    found = stand_ins.box_iou(*boxes)
    assert type(found) is torch.Tensor and torch.equal(found, ops.box_iou(*boxes))


def test_bad_input():
    first, second = two_sets()
    with pytest.raises(ValueError, match=r"box_iou: fmt must be xyxy, .* got 'yxyx'"):
        stand_ins.box_iou(first, second, "yxyx")
    with pytest.raises(ValueError, match=r"box_iou: boxes1 must have shape \(\.\.\., N, 5\), got \[7, 4\]"):
        stand_ins.box_iou(first, second, "xywhr")
    with pytest.raises(TypeError, match="complete_box_iou: boxes2 must be a PyTorch tensor, got list"):
        stand_ins.complete_box_iou(first, second.tolist())


@each_type
@each_function
def test_patched_values(name, dtype, device):
    """From tiny to large, and with boxes that have no area or are inside out."""
    boxes = torch.cat([*(random_boxes(200, 40, device) * scale for scale in (1e-5, 1, 50)), on_a_grid(99, device)])
    boxes = torch.cat([boxes, torch.randint(3, (99, 4), device=device)]).to(dtype)
    expected = getattr(ops, name)(boxes[::3], boxes)
    with patched(), kernels() as ran:
        found = getattr(ops, name)(boxes[::3], boxes)
        assert getattr(ops, name)(boxes[:0], boxes).shape == (0, len(boxes))
    assert ran.ours == {"box_iou"} and expected.isnan().any()
    if name == "complete_box_iou":  # arctangents differ in the last bit
        assert_close(found, expected, equal_nan=True)
    else:
        assert_identical(found, expected)


@each_function
def test_patched_gradients(name, device):
    def derivatives():
        first = torch.autograd.grad(getattr(ops, name)(*boxes).exp().sum(), boxes, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), boxes)

    boxes = variables(torch.cat([on_a_grid(20, device), each]) for each in two_sets(device, torch.float64, reach=6))
    expected, is_left = derivatives(), touching_boxes_get_a_gradient()
    with patched(), kernels() as ran:
        assert_close(derivatives(), expected)
    assert ran.ours == (set() if is_left else {"box_iou"})


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_patch_takes_the_same_calls_wherever_it_is_applied(context):
    boxes, is_left = variables(two_sets()), touching_boxes_get_a_gradient()
    with contextlib.ExitStack() as stack:
        with context():
            stack.enter_context(patched())
        with kernels() as with_gradient:
            ops.box_iou(*boxes).mul_(2).sum().backward()
        with kernels() as without, torch.no_grad():
            ops.box_iou(*boxes)
    assert without.ours and bool(with_gradient.ours) != is_left


@pytest.mark.skipif(not HAS_BATCHES, reason="this torchvision's IoU takes no batches")
@each_function
def test_patched_batches(name, device):
    boxes = variables([random_boxes(12, 40, device).view(2, 1, 6, 4), random_boxes(15, 40, device).view(3, 5, 4)])
    expected = outcome(getattr(ops, name), *boxes)
    with patched():
        assert_same(outcome(getattr(ops, name), *boxes), expected)
        with kernels() as ran, torch.no_grad():
            assert_same(getattr(ops, name)(*boxes), expected[0])
    assert ran.ours == {"box_iou"}


@with_formats
@each_type
@pytest.mark.parametrize("fmt", UPRIGHT_FORMATS)
def test_upright_formats(fmt, dtype, device):
    boxes = variables(in_format(fmt, device, dtype))
    expected = outcome(ops.box_iou, *boxes, fmt)
    with patched():
        for function in ops.box_iou, stand_ins.box_iou, torch.jit.script(stand_ins.box_iou):
            assert_same(outcome(function, *boxes, fmt), expected)
        with kernels() as ran, torch.no_grad():
            assert_same(ops.box_iou(*boxes, fmt=fmt), expected[0])
    assert ran.ours == {"box_iou"}


@with_rotated
@each_type
@pytest.mark.parametrize("fmt", ROTATED_FORMATS)
def test_rotated_formats(fmt, dtype, device):
    boxes = in_format(fmt, device, dtype)
    if fmt == "xyxyxyxy":
        boxes = [each + torch.rand_like(each) for each in boxes]  # no longer rectangles
    expected = ops.box_iou(*boxes, fmt)
    with patched(), kernels() as ran:
        for function in ops.box_iou, stand_ins.box_iou, torch.jit.script(stand_ins.box_iou):
            assert_same(function(*boxes, fmt), expected)
    assert ran.ours == {"box_iou_rotated"} and not ran.theirs and (expected > 0.1).sum() > 10


@with_rotated
@pytest.mark.parametrize("fmt", ROTATED_FORMATS)
def test_rotated_boxes_with_shared_edges(fmt, device):
    boxes = torch.tensor([[0.0, 0, 4, 5, 61], [0, 0, 4, 5, 241], [0, 0, 2, 5, 61]], device=device)
    boxes = ops.box_convert(boxes, "cxcywhr", fmt)
    with patched():
        assert_same(ops.box_iou(boxes[:1], boxes, fmt), boxes.new_tensor([[1, 1, 0.5]]))


@pytest.mark.parametrize("name", ["faster", "retina"])
def test_matchers_pick_the_same_anchors(name, device):
    """Anchors of one size tie within a larger object, and the last objects overlap an anchor at a threshold."""
    model = detector(name, device)
    images, wanted = model.transform(photographs(device), targets(device))
    generator = model.rpn.anchor_generator if name == "faster" else model.anchor_generator
    anchors = generator(images, list(model.backbone(images.tensors).values()))[0]
    objects = [wanted[0]["boxes"], random_boxes(30, 190, device)]
    for threshold in 0.3, 0.4, 0.5, 0.7:
        x1, y1, x2, y2 = anchors[torch.randint(len(anchors), (10,))].unbind(1)
        objects.append(torch.stack([x1, y1, x1 + threshold * (x2 - x1), y2], 1))
    matchers = Matcher(0.7, 0.3, True), Matcher(0.5, 0.4, True), Matcher(0.5, 0.5), SSDMatcher(0.5)

    def matches():
        return [matcher(ops.box_iou(torch.cat(objects), anchors)) for matcher in matchers]

    expected = matches()
    with patched(), kernels() as ran:
        assert_identical(matches(), expected)
    assert ran.ours == {"box_iou"} and all((each >= 0).sum() > 50 for each in expected)


def test_a_network_assigns_the_same_targets(device):
    model = detector("faster", device)
    images, wanted = model.transform(photographs(device), targets(device))
    anchors = model.rpn.anchor_generator(images, list(model.backbone(images.tensors).values()))

    def assigned():
        boxes, labels = ([each[key] for each in wanted] for key in ("boxes", "labels"))
        by_heads = model.roi_heads.assign_targets_to_proposals(anchors, boxes, labels)
        return model.rpn.assign_targets_to_anchors(anchors, wanted), by_heads

    expected = assigned()
    with patched(), kernels() as ran:
        assert_identical(assigned(), expected)
    assert ran.ours == {"box_iou"}


def with_a_tangent(function, first, second):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(first, first.cos()), second)).tangent


def as_subclass(boxes):
    return tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(50, 50))


def both(change):
    return lambda function, first, second: function(change(first), change(second))


def prepared(mode):
    return lambda function, *boxes: PREPARATIONS[mode](function)(*boxes)


LEFT_TO_TORCHVISION = {
    "integers": both(lambda boxes: boxes.long() * 1001 + 2**25),
    "a half type": both(torch.Tensor.bfloat16),
    "mixed types": lambda function, first, second: function(first, second.double()),
    "a subclass": both(as_subclass),
    "meta tensors": both(lambda boxes: boxes.to("meta")),
    "script": prepared("script"),
    "compile": prepared("compile"),
    "trace": lambda function, *boxes: torch.jit.trace(lambda *each: function(*each), boxes, check_trace=False)(*boxes),
    "vmap": lambda function, first, second: torch.vmap(function, (0, None))(first[None], second),
    "grad": lambda function, first, second: torch.func.grad(lambda boxes: function(boxes, second).sum())(first),
    "forward mode": with_a_tangent,
}
# Whether torchvision takes these depends on the function and the release.
ODD_CALLS = {
    "a vector": lambda function, first, second: function(first[0], second),
    "an empty list": lambda function, first, second: function(torch.tensor([]), second),
    "extra columns": both(lambda boxes: torch.cat([boxes, boxes[:, :1]], 1)),
    "no tensor": both(torch.Tensor.tolist),
    "another option": lambda function, *boxes: function(*boxes, 0.5),
    "an unknown format": lambda function, *boxes: function(*boxes, "yxyx"),
    "fx": prepared("fx"),
}


def result_or_error(call, *arguments):
    try:
        return call(*arguments)
    except (TypeError, ValueError, IndexError, RuntimeError, AttributeError) as error:
        return repr(error)


@pytest.mark.parametrize("case", LEFT_TO_TORCHVISION | ODD_CALLS)
@pytest.mark.parametrize("name", ["box_iou", "generalized_box_iou"])
def test_calls_left_to_torchvision(name, case):
    arguments = (LEFT_TO_TORCHVISION | ODD_CALLS)[case], getattr(ops, name), *two_sets()
    expected = result_or_error(*arguments)
    with patched(), kernels() as ran:
        found = result_or_error(*arguments)
    assert not ran.ours
    if isinstance(expected, str):
        assert found == expected and case in ODD_CALLS
    else:
        assert_identical(found, expected)


@pytest.mark.parametrize("name", ["distance_box_iou", "complete_box_iou"])
def test_torchvisions_own_steps_keep_their_numbers(name, device):
    """They call `box_iou`, which may be ours."""

    def results():
        function, boxes = getattr(ops, name), (first, second)
        others = [LEFT_TO_TORCHVISION[case](function, *boxes) for case in ("integers", "a half type", "script")]
        return function(*boxes, 0.5), function(*boxes, eps=0), function(*boxes, torch.tensor(0.5)), *others

    first, second = two_sets(device)
    expected = results()
    with patched():
        assert_identical(results(), expected)


@with_rotated
def test_torchvision_keeps_rotated_boxes_that_ask_for_a_gradient():
    with patched(), kernels() as ran:
        ops.box_iou(*variables(in_format("cxcywhr", "cpu")), "cxcywhr")
    assert ran.theirs == {"box_iou_rotated"} and not ran.ours


@with_formats
def test_torchvision_keeps_xywh_against_one_box_on_the_cpu():
    first, second = in_format("xywh", "cpu")
    with patched(), kernels() as ran:
        ops.box_iou(first, second[:1], "xywh")
    assert not ran.ours


@pytest.mark.skipif(HAS_BATCHES, reason="this torchvision's IoU takes batches")
def test_the_patch_adds_nothing_to_an_older_release():
    first, second = two_sets()
    with patched():
        with pytest.raises(IndexError):
            ops.box_iou(first[None, :2], second[None])
        with pytest.raises((TypeError, ValueError)):
            ops.box_iou(torch.ones(1, 5), torch.ones(1, 5), "cxcywhr")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.onnx
def test_torchvision_keeps_its_export_to_onnx():
    class Overlaps(torch.nn.Module):
        def forward(self, first, second):
            return ops.generalized_box_iou(first, second)

    def operators():
        import onnx

        file = io.BytesIO()
        torch.onnx.export(Overlaps(), tuple(two_sets()), file, dynamo=False)
        return [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]

    expected = operators()
    with patched():
        assert operators() == expected and "Div" in expected


def test_torchvision_keeps_a_device_without_kernels(monkeypatch):
    monkeypatch.setattr(_devices, "host_unavailable_reason", lambda: "Numba is off")
    with patched(), kernels() as ran:
        ops.box_iou(*two_sets())
    assert not ran.ours


def test_an_iou_that_another_library_has_changed_stays():
    boxes, area = two_sets(), ops.boxes.box_area
    with mock.patch.object(ops.boxes, "box_area", lambda *arguments, **keywords: area(*arguments, **keywords) + 9):
        expected = ops.box_iou(*boxes)
        with patched(), kernels() as ran:
            assert_identical(ops.box_iou(*boxes), expected)
            ops.nms(boxes[0], boxes[0][:, 0], 0.5)
    assert ran.ours == {"nms"} and not torch.equal(ops.box_iou(*boxes), expected)
