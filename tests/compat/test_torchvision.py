"""`regionops.compat.torchvision` beside `torchvision.ops`."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close
from torchvision import ops

from regionops.compat import torchvision as stand_ins
from tests.compat.detectors import kernels, patched
from tests.compat.torchvision_calls import FUNCTIONS, MODULES, POOLING, arguments_of, assert_same, outcome, random_boxes
from tests.support.marks import only

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
