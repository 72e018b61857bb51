"""Converting the arguments of NMS and calling its primitives, for upright and rotated boxes alike."""

from typing import Any

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments
from regionops.ops.common.rotated import angle_options
from regionops.ops.nms.op import Greedy
from regionops.ops.nms.shapes import (
    CLASS_TYPES,
    MAX_BOXES,
    BatchedInputs,
    GreedyOptions,
    Inputs,
    NmsOptions,
    Outputs,
    PaddedInputs,
    RotatedOptions,
    check_count,
)
from regionops.runtime.spec import FLOAT_TYPES, arithmetic_type


def run_plain(kind: Greedy, options: GreedyOptions, backend: str | None, boxes: Array, scores: Array) -> Array:
    name = kind.plain.operator
    framework, boxes, scores = boxes_and_scores(name, boxes, scores)
    return framework.call_trimmed(kind.plain, options, resolve_backend(name, backend), Inputs(boxes, scores))[0]


def run_batched(
    kind: Greedy, options: GreedyOptions, backend: str | None, boxes: Array, scores: Array, idxs: Array
) -> Array:
    name = kind.batched.operator
    framework, boxes, scores = boxes_and_scores(name, boxes, scores)
    inputs = BatchedInputs(
        boxes, scores, _classes(name, arguments.array(name, "idxs", idxs, framework, "boxes"), framework)
    )
    return framework.call_trimmed(kind.batched, options, resolve_backend(name, backend), inputs)[0]


def run_padded(
    kind: Greedy, options: GreedyOptions, backend: str | None, boxes: Array, scores: Array, idxs: Array, counts: Array
) -> Outputs[Array]:
    name = kind.padded.operator
    framework, boxes, scores = boxes_and_scores(name, boxes, scores)
    idxs = _classes(name, _optional(name, "idxs", idxs, framework, boxes), framework)
    counts = arguments.whole(name, "counts", _optional(name, "counts", counts, framework, boxes), framework)
    return framework.call(
        kind.padded, options, resolve_backend(name, backend), PaddedInputs(boxes, scores, idxs, counts)
    )


def upright_options(name: str, iou_threshold: Any, max_output: Any, score_threshold: Any, offset: Any) -> NmsOptions:
    limits = _limits(name, iou_threshold, max_output, score_threshold)
    return NmsOptions(*limits, arguments.integer(name, "pixel_offset", offset))


def rotated_options(
    name: str, iou_threshold: Any, max_output: Any, score_threshold: Any, degrees: Any, clockwise: Any
) -> RotatedOptions:
    limits = _limits(name, iou_threshold, max_output, score_threshold)
    return RotatedOptions(*limits, *angle_options(name, degrees, clockwise))


def output_width(operator: str, max_output: Any) -> int:
    width = arguments.integer(operator, "max_output", max_output)
    check_count(Check(operator), "max_output", width)
    return width


def _limits(
    name: str, iou_threshold: Any, max_output: Any, score_threshold: Any
) -> tuple[float, int | None, float | None]:
    return (
        arguments.number(name, "iou_threshold", iou_threshold),
        None if max_output is None else min(arguments.integer(name, "max_output", max_output), MAX_BOXES),
        None if score_threshold is None else arguments.number(name, "score_threshold", score_threshold),
    )


def boxes_and_scores(operator: str, boxes: Array, scores: Array) -> tuple[Framework, Array, Array]:
    """Each in the type of its own arithmetic. Integer scores become float64, where more of them stay distinct."""
    framework = framework_of(operator, "boxes", boxes)
    scores = arguments.array(operator, "scores", scores, framework, "boxes")
    box_type, score_type = framework.namespace.dtype(boxes), framework.namespace.dtype(scores)
    score_type = arithmetic_type(score_type) if score_type in FLOAT_TYPES else "float64"
    boxes = arguments.real(operator, "boxes", boxes, framework, arithmetic_type(box_type))
    return framework, boxes, arguments.real(operator, "scores", scores, framework, score_type)


def _optional(operator: str, argument: str, value: object, framework: Framework, boxes: Array) -> Array:
    if value is None:
        return framework.namespace.full(arguments.ABSENT, 0, "int32", boxes)
    array = arguments.array(operator, argument, value, framework, "boxes")
    if arguments.is_absent(array.shape) and not arguments.is_absent(boxes.shape[:1]):
        raise ValueError(f"{operator}: {argument} must be None if there are none, got an array of shape (0,)")
    return array


def _classes(operator: str, idxs: Array, framework: Framework) -> Array:
    """They often come as a column of a detector's float output."""
    dtype = framework.namespace.dtype(idxs)
    if dtype in CLASS_TYPES:
        return idxs
    return arguments.real(operator, "idxs", idxs, framework, "float32" if dtype in FLOAT_TYPES else "int64")
