"""Proposals as a plain loop, with the geometry in the type that the operator promises."""

import numpy as np

from tests.ops.nms.reference import by_falling_score, nms, widened


@np.errstate(all="ignore")
def proposal(
    scores,
    deltas,
    anchors,
    image_size,
    pre_nms_top_n=6000,
    post_nms_top_n=300,
    iou_threshold=0.7,
    min_size=0.0,
    score_threshold=None,
    max_log_scale=4.135166556742356,
    pixel_offset=0,
):
    """For one image: lists with the `(A, H, W)`, `(4A, H, W)` and `(H, W, A, 4)` arrays of each level."""
    rows, dtype = [], widened(deltas[0]).dtype
    last = np.array(image_size[::-1], dtype) - pixel_offset
    for level, maps in enumerate(zip(scores, deltas, strict=True)):
        level_scores, level_deltas = (widened(each).transpose(1, 2, 0).ravel() for each in maps)
        for index in by_falling_score(level_scores)[:pre_nms_top_n]:
            anchor, delta = anchors[level].reshape(-1, 4)[index].astype(dtype), level_deltas[4 * index :][:4]
            extent = anchor[2:] - anchor[:2] + pixel_offset
            centre = delta[:2] * extent + (anchor[:2] + (extent - pixel_offset) / 2)
            half = (np.exp(np.minimum(delta[2:], dtype.type(max_log_scale))) * extent - pixel_offset) / 2
            start, end = np.clip(centre - half, 0, last), np.clip(centre + half, 0, last)
            score = level_scores[index]
            if all(end - start + pixel_offset >= min_size) and (score_threshold is None or score >= score_threshold):
                rows.append((*start, *end, score, level))
    table = np.array(rows, np.float64).reshape(-1, 6)
    boxes = table[:, :4].astype(dtype)
    kept = nms(boxes, table[:, 4], iou_threshold, table[:, 5], post_nms_top_n, pixel_offset=pixel_offset)
    return boxes[kept], table[kept, 4]
