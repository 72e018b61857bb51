"""NMS as plain loops, with the geometry in the type that the operators promise."""

import math

import numpy as np


def widened(array):
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32)


def by_falling_score(scores):
    values = scores.astype(np.float64).tolist()
    return sorted(range(len(values)), key=lambda i: (1, 0) if math.isnan(values[i]) else (0, -values[i]))


@np.errstate(all="ignore")
def overlaps(box, others, offset):
    def area(boxes):
        product = (boxes[..., 2] - boxes[..., 0] + offset) * (boxes[..., 3] - boxes[..., 1] + offset)
        return np.where(np.isfinite(product), product, np.nan)

    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + offset, 0)
    shared = sides[:, 0] * sides[:, 1]
    return shared / (area(box) + area(others) - shared)


def nms(boxes, scores, iou_threshold, idxs=None, max_output=None, score_threshold=None, pixel_offset=0):
    boxes, kept = widened(boxes), []
    idxs = np.zeros(len(boxes)) if idxs is None else idxs
    takes_part = np.ones(len(boxes), bool) if score_threshold is None else widened(scores) > score_threshold
    for index in by_falling_score(scores):
        if takes_part[index]:
            kept.append(index)
            close = overlaps(boxes[index], boxes, pixel_offset) > boxes.dtype.type(iou_threshold)
            takes_part &= ~(close & (idxs == idxs[index]))
    return kept[:max_output]


@np.errstate(all="ignore")
def soft_nms(
    boxes, scores, iou_threshold=0.3, method="linear", sigma=0.5, score_threshold=0.001, max_output=None, pixel_offset=0
):
    def high_enough(indices):
        return [index for index in indices if score_threshold is None or not scores[index] < score_threshold]

    boxes, scores, picks = widened(boxes), widened(scores), []
    left = high_enough(range(len(boxes)))
    while left and len(picks) != max_output:
        pick = left.pop(by_falling_score(scores[left])[0])
        picks.append(pick)
        iou = overlaps(boxes[pick], boxes[left], pixel_offset)
        if method == "linear":
            scores[left] *= np.where(iou >= boxes.dtype.type(iou_threshold), 1 - iou, 1).astype(scores.dtype)
        else:
            scores[left] *= np.where(np.isnan(iou), 1, np.exp(-(iou**2) / sigma)).astype(scores.dtype)
        left = high_enough(left)
    return picks, scores[picks]
