"""The usual calls, for `regionops warmup` to compile."""

import functools
import itertools

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.warmup import BOXES, IMAGES, SCORE_THRESHOLDS, Calls, Setting
from regionops.ops.nms import op, shapes
from regionops.runtime.spec import Spec


def _nms(kind: op.Greedy, setting: Setting) -> Calls:
    for options in _options(kind, None) + _options(kind, BOXES):
        yield kind.plain, options, _inputs(kind, setting)


def _batched_nms(kind: op.Greedy, setting: Setting) -> Calls:
    for options in _options(kind, None) + _options(kind, BOXES):
        yield kind.batched, options, shapes.BatchedInputs(*_inputs(kind, setting), Spec((BOXES,), "int64"))


def _padded_nms(kind: op.Greedy, setting: Setting) -> Calls:
    absent = Spec(ABSENT, "int32")
    classes, counts = [absent, Spec((IMAGES, BOXES), "int64")], [absent, Spec((IMAGES,), "int64")]
    for options, idxs, count in itertools.product(_options(kind, BOXES), classes, counts):
        yield kind.padded, options, shapes.PaddedInputs(*_inputs(kind, setting, IMAGES), idxs, count)


def _soft_nms(setting: Setting) -> Calls:
    for method in shapes.METHODS:
        yield op.SOFT_NMS, shapes.SoftOptions(0.3, None, 0.001, 0, method, 0.5), _inputs(op.UPRIGHT, setting)


def _options(kind: op.Greedy, max_output: int | None) -> list[shapes.GreedyOptions]:
    if kind is op.ROTATED:
        return [shapes.RotatedOptions(0.5, max_output, threshold, False, True) for threshold in SCORE_THRESHOLDS]
    return [shapes.NmsOptions(0.5, max_output, threshold, 0) for threshold in SCORE_THRESHOLDS]


def _inputs(kind: op.Greedy, setting: Setting, *batch: int) -> shapes.Inputs[Spec]:
    columns = 5 if kind is op.ROTATED else 4
    return shapes.Inputs(setting.geometry(*batch, BOXES, columns), setting.geometry(*batch, BOXES))


CALLS = {
    f"{form}{suffix}": functools.partial(calls, kind)
    for suffix, kind in (("", op.UPRIGHT), ("_rotated", op.ROTATED))
    for form, calls in (("nms", _nms), ("batched_nms", _batched_nms), ("padded_nms", _padded_nms))
} | {"soft_nms": _soft_nms}
