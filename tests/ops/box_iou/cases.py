"""The entries of `box_iou` and `box_iou_rotated` in the tests of every operator."""

import functools

import torch

import regionops
from tests.support.case import Case, Limit, LongCall, WrongSizes


def _upright(make):
    return {"boxes1": make.boxes(make.images, make.count), "boxes2": make.boxes(make.images, make.count + 1)}


def _rotated(make):
    first, second = (make.rotated_boxes(make.images, make.count + more) for more in (0, 1))
    return {"boxes1": first, "boxes2": second}


def _case(name, function, inputs):
    return Case(name, function, inputs, variables=("boxes1", "boxes2"))


def _row_by_row(operator, **options):
    return lambda boxes1, boxes2: operator(boxes1, boxes2[:, 1:], aligned=True, **options)


CASES = [
    _case("box_iou", lambda boxes1, boxes2: regionops.box_iou(boxes1, boxes2, mode="giou"), _upright),
    _case("box_iou-aligned", _row_by_row(regionops.box_iou, mode="diou", pixel_offset=1), _upright),
    _case("box_iou-broadcast", lambda boxes1, boxes2: regionops.box_iou(boxes1, boxes2[0], mode="iof"), _upright),
    _case("box_iou_rotated", lambda boxes1, boxes2: regionops.box_iou_rotated(boxes1, boxes2), _rotated),
    _case("box_iou_rotated-aligned", _row_by_row(regionops.box_iou_rotated, mode="iof", clockwise=False), _rotated),
]

_OPERATORS = (regionops.box_iou, 4), (regionops.box_iou_rotated, 5)
LIMITS = [
    Limit(operator, shapes, f"at most 1073741824 boxes in {argument}")
    for operator, columns in _OPERATORS
    for argument, shapes in (
        ("boxes1", [(2**30 + 1, columns), (1, columns)]),
        ("boxes2", [(2, 1, columns), (2, 2**29 + 1, columns)]),
    )
]


def _huge_result(operator, columns, ones):
    return operator(ones(2**15, columns), ones(2**15, columns))


HUGE_RESULTS = [functools.partial(_huge_result, *each) for each in _OPERATORS]
HUGE_SCRATCH = [lambda ones: regionops.box_iou_rotated(ones(2**24, 5), ones(1, 5))]

LONG_CALLS = [
    LongCall(
        ("box_iou_rotated_backward",),
        lambda: regionops.box_iou_rotated(torch.ones(16_000, 5, requires_grad=True), torch.ones(16_000, 5)),
    )
]

WRONG_SIZES = [
    WrongSizes(
        "box_iou",
        lambda boxes1, boxes2: regionops.box_iou(boxes1, boxes2, aligned=True),
        [(2, 3, 4), (2, 3, 4)],
        [({0: (2, 3, 5)}, "boxes1 must have shape (None, N, 4)"), ({1: (2, 1, 4)}, "one for each of boxes1")],
    ),
    WrongSizes(
        "box_iou_rotated",
        lambda boxes1, boxes2: regionops.box_iou_rotated(boxes1, boxes2),
        [(3, 5), (2, 5)],
        [({1: (2, 6)}, "boxes2 must have shape (M, 5), with rows of (cx, cy, w, h, angle)")],
    ),
]

MODEL_CALLS = [
    ("box_iou", lambda model: regionops.box_iou(model.corners, model.corners[:3])),
    ("box_iou", lambda model: regionops.box_iou(model.rois[:, 1:], model.corners, mode="giou", aligned=True)),
    ("box_iou_rotated", lambda model: regionops.box_iou_rotated(model.rotated, model.rotated[:3])),
    ("box_iou_rotated", lambda model: regionops.box_iou_rotated(model.rotated, model.rotated, aligned=True)),
]
