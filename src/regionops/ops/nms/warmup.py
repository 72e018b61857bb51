"""The usual calls, for `regionops warmup` to compile."""

import itertools

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.warmup import BOXES, IMAGES, SCORE_THRESHOLDS, Calls, Setting
from regionops.ops.nms import op, shapes
from regionops.runtime.spec import Spec


def _nms(setting: Setting) -> Calls:
    for options in _options(None):
        yield op.NMS, options, _inputs(setting)


def _batched_nms(setting: Setting) -> Calls:
    for options in _options(None):
        yield op.BATCHED_NMS, options, shapes.BatchedInputs(*_inputs(setting), Spec((BOXES,), "int64"))


def _padded_nms(setting: Setting) -> Calls:
    absent = Spec(ABSENT, "int32")
    classes, counts = [absent, Spec((IMAGES, BOXES), "int64")], [absent, Spec((IMAGES,), "int64")]
    for options, idxs, count in itertools.product(_options(BOXES), classes, counts):
        yield op.PADDED_NMS, options, shapes.PaddedInputs(*_inputs(setting, IMAGES), idxs, count)


def _soft_nms(setting: Setting) -> Calls:
    for method in shapes.METHODS:
        yield op.SOFT_NMS, shapes.SoftOptions(0.3, None, 0.001, 0, method, 0.5), _inputs(setting)


def _options(max_output: int | None) -> list[shapes.NmsOptions]:
    return [shapes.NmsOptions(0.5, max_output, threshold, 0) for threshold in SCORE_THRESHOLDS]


def _inputs(setting: Setting, *batch: int) -> shapes.Inputs[Spec]:
    return shapes.Inputs(setting.geometry(*batch, BOXES, 4), setting.geometry(*batch, BOXES))


CALLS = {"nms": _nms, "batched_nms": _batched_nms, "padded_nms": _padded_nms, "soft_nms": _soft_nms}
