"""Calls that `box_iou` and `box_iou_rotated` refuse."""

import re

import numpy as np
import pytest
import torch

from regionops import box_iou, box_iou_rotated


@pytest.mark.parametrize(
    ("operator", "shapes", "options", "message"),
    [
        (box_iou, [(3, 5), (2, 4)], {}, "boxes1 must have shape (N, 4), with rows of (x1, y1, x2, y2), got (3, 5)"),
        (box_iou, [(3, 3), (2, 3, 4)], {}, "boxes1 must have shape (N, 4), with rows of (x1, y1, x2, y2), got (3, 3)"),
        (box_iou, [(4,), (2, 4)], {}, "boxes1 must have shape (N, 4), with rows of (x1, y1, x2, y2), got (4,)"),
        (
            box_iou,
            [(3, 4), (1, 4)],
            {"aligned": True},
            "boxes2 must have shape (3, 4), with rows of (x1, y1, x2, y2), one",
        ),
        (box_iou, [(2, 3, 4), (3, 3, 4)], {}, "the leading axes of boxes1 and boxes2 must be equal or broadcast"),
        (
            box_iou,
            [(3, 4), (2, 4)],
            {"mode": "siou"},
            "mode must be 'iou', 'iof', 'giou', 'diou' or 'ciou', got 'siou'",
        ),
        (box_iou, [(3, 4), (2, 4)], {"pixel_offset": 2}, "pixel_offset must be 0 or 1, got 2"),
        (box_iou_rotated, [(3, 5), (2, 8)], {}, "boxes2 must have shape (M, 5), with rows of (cx, cy, w, h, angle)"),
        (box_iou_rotated, [(3, 5), (2, 5)], {"mode": "giou"}, "mode must be 'iou' or 'iof', got 'giou'"),
    ],
)
def test_wrong_values(operator, shapes, options, message):
    with pytest.raises(ValueError, match=re.escape(f"{operator.__name__}: {message}")):
        operator(*map(np.ones, shapes), **options)


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (torch.ones(2, 5), {}, "boxes2 must be a NumPy array like boxes1"),
        (np.ones((2, 5), bool), {}, "boxes2 must hold floats or integers, got bool"),
        (np.ones((2, 5)), {"mode": 0}, "mode must be a string such as 'iou', got 0"),
        (np.ones((2, 5)), {"clockwise": "no"}, "clockwise must be True or False, got 'no'"),
    ],
)
def test_wrong_types(second, options, message):
    with pytest.raises(TypeError, match=re.escape(f"box_iou_rotated: {message}")):
        box_iou_rotated(np.ones((3, 5)), second, **options)
