"""The usual calls, for `regionops warmup` to compile."""

import itertools

from regionops.ops.box_iou import op, shapes
from regionops.ops.common.warmup import BOXES, Calls, Setting


def _box_iou(setting: Setting) -> Calls:
    boxes = setting.geometry(BOXES, 4)
    for mode, aligned in itertools.product(shapes.MODES, (False, True)):
        yield op.BOX_IOU, shapes.UprightOptions(mode, aligned, 0), shapes.Inputs(boxes, boxes)


def _box_iou_rotated(setting: Setting) -> Calls:
    boxes = setting.geometry(BOXES, 5)
    for aligned in False, True:
        yield op.BOX_IOU_ROTATED, shapes.RotatedOptions("iou", aligned, False, True), shapes.Inputs(boxes, boxes)


CALLS = {"box_iou": _box_iou, "box_iou_rotated": _box_iou_rotated}
