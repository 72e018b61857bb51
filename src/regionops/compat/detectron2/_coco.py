"""The evaluator behind `COCOeval_opt`. It is a port of two steps of pycocotools, so those steps stand in for it."""

import copy
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

Annotation = dict[str, Any]
Evaluation = dict[str, Any] | None
"""The matches in one image, for one category and one range of areas. `None` if there is nothing to match."""


def InstanceAnnotation(id: int, score: float, area: float, is_crowd: bool, ignore: bool) -> Annotation:
    """A detection or a ground-truth object, in pycocotools' form."""
    return {"id": id, "score": score, "area": area, "iscrowd": is_crowd, "ignore": ignore}


def COCOevalEvaluateImages(
    area_ranges: Sequence[Sequence[float]],
    max_detections: int,
    iou_thresholds: Sequence[float],
    ious: Sequence[Sequence[Any]],
    ground_truth: Sequence[Sequence[list[Annotation]]],
    detections: Sequence[Sequence[list[Annotation]]],
) -> list[Evaluation]:
    """Match detections to objects, by category, then by range of areas, then by image.

    The last three arguments are indexed by image and category. The rows of each matrix of IoUs go by falling score.
    """
    images, categories = range(len(ground_truth)), range(len(ground_truth[0]) if ground_truth else 0)
    evaluator = _evaluator()
    evaluator.params.iouThrs = np.asarray(iou_thresholds)
    evaluations = []
    for category in categories:
        evaluator._gts = {(image, category): ground_truth[image][category] for image in images}
        evaluator._dts = {(image, category): detections[image][category] for image in images}
        evaluator.ious = {(image, category): np.asarray(ious[image][category]) for image in images}
        for areas in area_ranges:
            evaluations += [evaluator.evaluateImg(image, category, areas, max_detections) for image in images]
    return evaluations


def COCOevalAccumulate(params: Any, evaluations: list[Evaluation]) -> dict[str, Any]:
    """The curves of precision and recall, as in `COCOeval.eval`."""
    evaluator = _evaluator()
    evaluator.params = evaluator._paramsEval = copy.copy(params)  # pycocotools writes to them
    evaluator.evalImgs = evaluations
    evaluator.accumulate()
    return {**evaluator.eval, "params": params}


def _evaluator() -> Any:
    """detectron2 depends on pycocotools, and we do not. The type of IoU has no part in these steps."""
    return importlib.import_module("pycocotools.cocoeval").COCOeval(iouType="bbox")
