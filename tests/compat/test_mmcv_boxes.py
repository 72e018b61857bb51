"""NMS and the overlaps of `mmcv._ext`, called as mmcv's Python calls them."""

import math

import pytest
import torch
from torch.testing import assert_close

from regionops.compat import mmcv as ext
from regionops.compat.mmcv import _nms
from regionops.compat.mmcv._diff_iou import diff_iou_rotated_2d
from tests.compat.mmcv_calls import assert_as_recorded, recorded, unwritten

# The first overlaps the second by exactly a half, and the third by a quarter.
HALVES = [[0.0, 0, 4, 4], [0, 0, 4, 2], [0, 0, 4, 1], [9, 9, 10, 10]]


def test_nms_as_recorded(device):
    data, options = recorded("mmcv_nms_offset", device)
    (candidates,) = (data["scores"] > options["score_threshold"]).nonzero(as_tuple=True)
    kept = ext.nms(data["boxes"][candidates], data["scores"][candidates], iou_threshold=0.5, offset=1)
    assert_close(candidates[kept[: options["max_num"]]], data["keep"])


@pytest.mark.parametrize("name", ["basic", "labels"])
def test_rotated_nms_as_recorded_ignores_labels(name, device):
    data, options = recorded(f"mmcv_nms_rotated_{name}", device)
    labels, scores = data.get("labels", torch.empty(0, dtype=torch.int32)), data["scores"]
    dets = torch.cat([data["dets"], labels[:, None]], 1) if len(labels) else data["dets"]
    order = scores.argsort(descending=True)
    tensors, settings = (dets, scores, order, dets[order]), (options["iou_threshold"], len(labels) > 0)
    assert_close(ext.nms_rotated(*tensors, labels, *settings), data["keep"])
    assert_close(ext.nms_rotated(*tensors, *settings), data["keep"])  # mmcv 1.7.0


def softnms(boxes, scores, method, min_score, iou_threshold=0.5):
    dets = boxes.new_full((len(boxes), 5), math.nan)
    options = {"iou_threshold": iou_threshold, "sigma": 0.5, "min_score": min_score, "method": method, "offset": 0}
    picks = ext.softnms(boxes, scores, dets, **options)
    return picks, dets[: len(picks)]


def test_soft_nms_as_recorded(device):
    data, options = recorded("mmcv_soft_nms_gaussian", device)
    picks, dets = softnms(data["boxes"], data["scores"], 2, options["min_score"])
    assert_close(picks, data["keep"])
    assert_as_recorded(dets, data["output"])


@pytest.mark.parametrize(
    ("method", "min_score", "picks", "scores"),
    [
        (0, 0.125, [0, 2, 3], [1, 0.25, 0.125]),  # both tests include their thresholds
        (0, 0.0, [0, 2, 3, 1], [1, 0.25, 0.125, 0]),
        (1, 0.125, [0, 1, 2, 3], [1, 0.375, 0.125, 0.125]),
        *[(method, 2.0, [0], [1]) for method in range(3)],  # the first pick is made whatever its score
    ],
)
def test_soft_nms_at_its_thresholds(method, min_score, picks, scores, device):
    boxes = torch.tensor(HALVES, device=device)
    got, dets = softnms(boxes, boxes.new_tensor([1, 0.75, 0.25, 0.125]), method, min_score)
    assert (got.tolist(), dets[:, 4].tolist()) == (picks, scores)
    assert_close(dets[:, :4], boxes[got])
    assert softnms(boxes[:0], boxes[:0, 0], method, min_score)[0].tolist() == []


def test_an_unknown_method_of_soft_nms_is_refused():
    with pytest.raises(ValueError, match=r"softnms: method must be 0 .* got 3"):
        softnms(torch.tensor(HALVES), torch.ones(4), 3, 0.1)


@pytest.mark.parametrize("pairs", [500, 2**22])
def test_nms_match_as_recorded(pairs, monkeypatch, device):
    monkeypatch.setattr(_nms, "_PAIRS_AT_ONCE", pairs)
    data, options = recorded("mmcv_nms_match_basic", device)
    wanted = [each.tolist() for each in data["members"].split(data["sizes"].tolist())]
    assert ext.nms_match(data["dets"], **options) == wanted


def test_nms_match_includes_its_threshold_and_leaves_flat_boxes_alone(device):
    boxes = torch.tensor([*HALVES, [1, 1, 1, 1], [1, 1, 1, 1]], device=device)
    dets = torch.cat([boxes, boxes.new_tensor([0.5, 0.3, 0.4, 0.9, 0.8, 0.8])[:, None]], 1)
    assert ext.nms_match(dets, iou_threshold=0.5) == [[3], [4], [5], [0, 1], [2]]
    assert ext.nms_match(dets[:0], iou_threshold=0.5) == []


@pytest.mark.parametrize("name", ["pairwise", "aligned_iof_anticlockwise"])
def test_rotated_iou_as_recorded(name, device):
    data, options = recorded(f"mmcv_iou_{name}", device)
    turn = torch.tensor([1, 1, 1, 1, 1 if options["clockwise"] else -1], device=device)
    first, second = (data[each] * turn for each in ("bboxes1", "bboxes2"))
    with_scores, ious = torch.cat([first, first[:, :1]], 1).requires_grad_(), unwritten(data["output"].flatten())
    ext.box_iou_rotated(with_scores, second, ious, mode_flag=int(options["mode"] == "iof"), aligned=options["aligned"])
    assert not ious.requires_grad
    assert_as_recorded(ious, data["output"].flatten(), atol=1e-5)


def test_differentiable_iou_as_recorded(device):
    data, _ = recorded("mmcv_diff_iou_basic", device)
    boxes = data["box1"].requires_grad_(), data["box2"].requires_grad_()
    output = diff_iou_rotated_2d(*boxes)
    assert_as_recorded(output, data["output"], atol=1e-5)
    assert_as_recorded(torch.autograd.grad(output, boxes, data["grad_output"]), (data["grad_box1"], data["grad_box2"]))


SQUARE = {0: (1, 1), 1: (-1, 1), 2: (-1, -1), 3: (1, -1)}
OCTAGON = {23 - 2 * step: (math.cos(step * 0.75 - 3), math.sin(step * 0.75 - 3)) for step in range(8)}


@pytest.mark.parametrize(
    ("valid", "wanted"),
    [
        (SQUARE, [2, 3, 0, 1, 2, 8, 8, 8, 8]),
        (SQUARE | {index + 4: point for index, point in SQUARE.items()}, [2, 3, 0, 1, 2, 8, 8, 8, 8]),
        ({8: (0, 1), 9: (-1, -1), 5: (1, -1)}, [9, 5, 8, 9, 10, 10, 10, 10, 10]),
        (OCTAGON, [*OCTAGON, 23]),
        (OCTAGON | {0: (math.cos(0.7501), math.sin(0.7501))}, [*OCTAGON, 23]),  # one split by rounding
        ({8: (0, 1), 9: (0, -1)}, [10] * 9),
        ({0: (0, 0), 1: (0, 0), 2: (0, 0)}, [8] * 9),
        ({}, [8] * 9),
    ],
)
def test_vertices_are_sorted_by_angle(valid, wanted, device):
    vertices = torch.tensor([[[valid.get(index, (math.nan, math.nan)) for index in range(24)]]], device=device)
    mask = ~vertices[..., 0].isnan()
    indices = ext.diff_iou_rotated_sort_vertices_forward(vertices, mask, mask.sum(2).int())
    assert_close(indices, torch.tensor([[wanted]], dtype=torch.int32, device=device))
