"""The stand-in for `detectron2._C` and `torch.ops.detectron2`, called as detectron2 calls them."""

import copy
import io
import os
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from regionops.compat import detectron2
from tests.compat.checkouts import write
from tests.compat.test_basicsr import check_modulated, check_plain

DATA = Path(__file__).parents[1] / "data"
OPS = torch.ops.detectron2

# The 0.6 tag calls the module's functions, and later commits the operators.
each_entry = pytest.mark.parametrize("entry", [detectron2, OPS], ids=["_C", "torch.ops"])


def recorded(name, device, *keys):
    arrays = np.load(DATA / f"detectron2_{name}.npz")
    return [torch.tensor(arrays[key], device=device) for key in keys]


def test_plain_convolution(device):
    backward = detectron2.deform_conv_backward_input, detectron2.deform_conv_backward_filter
    check_plain(detectron2.deform_conv_forward, *backward, device)


@pytest.mark.parametrize("with_bias", [False, True])
def test_modulated_convolution(with_bias, device):
    check_modulated(detectron2, with_bias, device)


@pytest.mark.parametrize(
    ("wrong", "offset", "mask"), [("offset", (18, 6, 6), (9, 4, 4)), ("mask", (18, 4, 4), (18, 4, 4))]
)
def test_oversized_samples_are_refused(wrong, offset, mask):
    maps, weight, none = torch.ones(1, 2, 6, 6), torch.ones(2, 2, 3, 3), torch.empty(0)
    tensors = maps, weight, none, none, torch.ones(1, *offset), torch.ones(1, *mask), torch.empty(1, 2, 4, 4), none
    with pytest.raises(ValueError, match=f"modulated_deform_conv_forward: {wrong} must have shape"):
        detectron2.modulated_deform_conv_forward(*tensors, 3, 3, 1, 1, 0, 0, 1, 1, 1, 1, False)


@each_entry
def test_recorded_overlaps(entry, device):
    boxes1, boxes2, expected = recorded("iou_pairwise", device, "boxes1", "boxes2", "output")
    for dtype in torch.float32, torch.float64:
        overlaps = entry.box_iou_rotated(boxes1.to(dtype).requires_grad_(), boxes2.to(dtype))
        assert_close(overlaps, expected, rtol=0, atol=1e-5)
        assert not overlaps.requires_grad  # heads that predict IoU use it as their target


@each_entry
def test_recorded_suppression(entry, device):
    boxes, scores, classes, expected = recorded("nms_rotated_classes", device, "boxes", "scores", "idxs", "keep")
    boxes[:, :2] += 2000 * classes[:, None]  # detectron2's Python moves the classes apart
    assert_close(entry.nms_rotated(boxes, scores, 0.3), expected)


def test_an_overlap_that_equals_the_threshold_does_not_suppress(device):
    boxes = torch.tensor([[0.0, 0, 4, 2, 0], [0, 0, 2, 2, 0]], device=device)
    assert OPS.nms_rotated(boxes, boxes.new_tensor([1, 2]), 0.5).tolist() == [1, 0]


@each_entry
@pytest.mark.parametrize("fraction", [0, 0.75], ids=["whole indices", "truncated indices"])
def test_recorded_pooling(entry, fraction, device):
    keys = "input", "rois", "grad_output", "output", "grad_input"
    maps, rois, grad_output, *expected = recorded("align_rotated_basic", device, *keys)
    rois[:, 0] += fraction
    output = entry.roi_align_rotated_forward(maps, rois, 0.25, 7, 7, 0)
    gradient = entry.roi_align_rotated_backward(grad_output, rois, 0.25, 7, 7, *maps.shape, 0)
    assert_close([output, gradient], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_backward_function_is_the_forward_functions_gradient(dtype, device):
    maps, rois = recorded("align_rotated_basic", device, "input", "rois")
    maps = maps.to(dtype).requires_grad_()
    output = OPS.roi_align_rotated_forward(maps, rois, 0.5, 2, 3, 2)
    assert output.shape == (12, 3, 2, 3)
    gradient = OPS.roi_align_rotated_backward(output.detach(), rois, 0.5, 2, 3, *maps.shape, 2)
    assert torch.equal(gradient, torch.autograd.grad(output, maps, output)[0])


def test_no_boxes(device):
    maps, rois = torch.ones(2, 3, 4, 5, device=device), torch.ones(0, 6, device=device)
    output = OPS.roi_align_rotated_forward(maps, rois, 1.0, 7, 7, 0)
    assert output.shape == (0, 3, 7, 7)
    assert_close(OPS.roi_align_rotated_backward(output, rois, 1.0, 7, 7, *maps.shape, 0), 0 * maps)
    assert OPS.box_iou_rotated(rois[:, 1:], maps[0, 0]).shape == (0, 4)
    assert_close(OPS.nms_rotated(rois[:, 1:], rois[:, 0], 0.5), rois[:, 0].long())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("box_iou_rotated", [(2, 3, 5), (2, 3, 5)], "boxes1 must have shape"),
        ("nms_rotated", [(3, 4), (3,), 0.5], "dets must have shape"),
        ("roi_align_rotated_forward", [(1, 1, 4, 4), (3, 5), 1.0, 2, 2, 0], "rois must have shape"),
        ("roi_align_rotated_backward", [(3, 2, 2, 2), (3, 6), 1.0, 2, 2, 1, 1, 4, 4, 0], "grad_output must have shape"),
        ("roi_align_rotated_backward", [(3, 1, 2, 2), (3, 6), 1.0, 2, 2, 1, 1, -1, 4, 0], "the maps' sizes must not"),
    ],
)
def test_wrong_shapes_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        getattr(OPS, name)(*[torch.zeros(each) if isinstance(each, tuple) else each for each in arguments])


def head(maps: torch.Tensor, rois: torch.Tensor, scores: torch.Tensor):
    kept = rois[torch.ops.detectron2.nms_rotated(rois[:, 1:], scores, 0.1)]
    pooled = torch.ops.detectron2.roi_align_rotated_forward(maps, kept, 0.25, 2, 3, 0)
    return pooled, torch.ops.detectron2.box_iou_rotated(kept[:, 1:], rois[:, 1:])


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_holds_detectron2s_operators_and_takes_other_sizes(how, device):
    maps, rois = recorded("align_rotated_basic", device, "input", "rois")
    scores, file = torch.arange(12.0, device=device), io.BytesIO()
    program = torch.jit.script(head) if how == "script" else torch.jit.trace(head, (maps, rois[:2], scores[:2]))
    assert str(program.graph).count("detectron2::") == 3 and "regionops::" not in str(program.graph)
    torch.jit.save(program, file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(maps, rois, scores), head(maps, rois, scores))


def test_torch_compile_sees_through_the_operators(device):
    def pool(maps, rois):
        return OPS.roi_align_rotated_forward(maps, rois, 0.25, 7, 7, 0), OPS.box_iou_rotated(rois[:, 1:], rois[:, 1:])

    arguments = recorded("align_rotated_basic", device, "input", "rois")
    assert_close(torch.compile(pool, backend="aot_eager", fullgraph=True)(*arguments), pool(*arguments))


# As the 0.6 tag's does, this build defines one operator, with one kernel for all devices. It fails if that is defined.
BUILD = """
def load_library(file):
    global library
    assert file.startswith(sys.argv[1])
    library = torch.library.Library("detectron2", "DEF")
    library.define("nms_rotated(Tensor _0, Tensor _1, float _2) -> Tensor _0")
    library.impl("nms_rotated", lambda *_: 1 / 0, "CompositeImplicitAutograd")
torch.ops.load_library = load_library
"""
USE = """
from regionops.compat import detectron2
boxes = torch.ones(2, 5)
for mode in torch.enable_grad, torch.inference_mode:
    with mode():
        assert torch.ops.detectron2.nms_rotated(boxes, torch.ones(2), 0.5).tolist() == [0]
        assert torch.ops.detectron2.box_iou_rotated(boxes, boxes).shape == (2, 2)
print("COCOevalAccumulate" in detectron2.__all__)
"""


@pytest.mark.parametrize("loads", [True, False], ids=["a build that loads", "a build that does not"])
def test_a_build_defines_its_operators_first_and_keeps_its_evaluator(loads, tmp_path):
    write(tmp_path, {"detectron2/__init__.py": "", f"detectron2/_C{EXTENSION_SUFFIXES[0]}": "not a library"})
    script = f"import sys, torch\nsys.path.insert(0, sys.argv[1])\n{BUILD if loads else ''}{USE}"
    run = subprocess.run([sys.executable, "-c", script, os.fspath(tmp_path)], capture_output=True, text=True)
    assert run.stdout.strip() == str(not loads), run.stderr


def test_collect_env_finds_no_binary_to_inspect():
    assert "regionops" in detectron2.get_compiler_version() and "regionops" in detectron2.get_cuda_version()
    assert detectron2.has_cuda() is False


@pytest.mark.parametrize("by_category", [1, 0])
def test_the_evaluator_gives_pycocotools_curves(by_category):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    rng, truth = np.random.default_rng(0), coco.COCO()
    boxes, labels = rng.uniform(10, 120, (30, 4)), rng.integers(1, [5, 3], (30, 2)).tolist()
    objects = [
        {"id": n + 1, "image_id": image, "category_id": label, "bbox": [*box], "area": box[2] * box[3]}
        | {"iscrowd": int(n % 7 == 0)}
        for n, (box, (image, label)) in enumerate(zip(boxes, labels, strict=True))
    ]
    ids = [{"id": n} for n in range(1, 6)]  # some images and categories have nothing
    truth.dataset = {"info": {}, "images": ids, "categories": ids, "annotations": objects}
    truth.createIndex()
    found = [each | {"bbox": [*each["bbox"] + rng.normal(0, 3, 4)], "score": rng.random()} for each in 3 * objects]
    expected = cocoeval.COCOeval(truth, truth.loadRes(found), "bbox")
    expected.params.useCats = by_category
    expected.evaluate()
    params = copy.deepcopy(expected.params)
    expected.accumulate()

    def table(annotations):
        def convert(each):
            fields = each["id"], each.get("score", 0.0), each["area"], bool(each["iscrowd"]), bool(each.get("ignore"))
            return detectron2.InstanceAnnotation(*fields)

        rows = [[[*map(convert, annotations[image, label])] for label in params.catIds] for image in params.imgIds]
        return rows if by_category else [[[each for cell in row for each in cell]] for row in rows]

    categories = params.catIds if by_category else [-1]
    ious = [[expected.ious[image, label] for label in categories] for image in params.imgIds]
    tables = ious, table(expected._gts), table(expected._dts)
    matches = detectron2.COCOevalEvaluateImages(params.areaRng, params.maxDets[-1], params.iouThrs, *tables)
    curves = detectron2.COCOevalAccumulate(params, matches)
    assert params.catIds == [1, 2, 3, 4, 5] and (expected.eval["precision"] > 0).any()
    for key in "counts", "precision", "recall", "scores":
        np.testing.assert_array_equal(curves[key], expected.eval[key])
