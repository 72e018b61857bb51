"""The stand-ins for Faster R-CNN's and CenterNet's Cython modules, against plain loops."""

import math

import numpy as np
import pytest

from regionops.compat import centernet, cython_nms
from regionops.compat.cython_bbox import bbox_overlaps

HARD = [cython_nms.nms, cython_nms.cpu_nms, cython_nms.gpu_nms, cython_nms.nms_new]


ONE = np.float32(1)  # NumPy 1 would widen a float32 scalar beside a plain 1


def detections(seed, count=60, columns=5, *, whole=True):
    """With whole corners every area is exact, and many overlaps and scores are equal."""
    random = np.random.default_rng(seed)
    rows = random.uniform(0.1, 1, (count, columns))
    rows[:, :2] = random.uniform(-3, 12, (count, 2))
    rows[:, 2:4] = rows[:, :2] + random.uniform(0, 9, (count, 2))
    rows[:, 4] **= 3
    if whole:
        rows[:, :4], rows[:, 4] = rows[:, :4].round(), rows[:, 4].round(1)
    return rows.astype(np.float32)


def area(box):
    return (box[2] - box[0] + ONE) * (box[3] - box[1] + ONE)


def intersection(box, other):
    width, height = (min(box[k + 2], other[k + 2]) - max(box[k], other[k]) + ONE for k in (0, 1))
    return width * height if width > 0 and height > 0 else 0


def iou(box, other):
    common = intersection(box, other)
    return common and common / (area(box) + area(other) - common)


def suppresses(function, box, other, threshold):
    if function is cython_nms.gpu_nms:
        return iou(box, other) > np.float32(threshold)
    is_inside = float(intersection(box, other) / min(area(box), area(other))) > 0.95
    return float(iou(box, other)) >= threshold or (function is cython_nms.nms_new and is_inside)


def soft_reference(rows, method, threshold, *, keypoints=False, exponent=None):
    """One slot at a time, in place."""
    first, end, moved = 0, len(rows), 39 if keypoints else 5
    while first < end:
        best = max(range(first, end), key=lambda slot: rows[slot, 4])
        rows[[first, best], :moved] = rows[[best, first], :moved]
        slot, merged = first + 1, [(rows[first].copy(), 1)]
        while slot < end:
            overlap = iou(rows[first], rows[slot])
            if overlap:
                hard, linear = (0, ONE - overlap) if overlap > np.float32(0.3) else (1, 1)
                weight = np.float32({1: linear, 2: math.exp(-overlap * overlap * 2)}.get(method, hard))
                merged.append((rows[slot].copy(), (1 - weight) ** (exponent or 1)))
                rows[slot, 4] *= weight
            if overlap and rows[slot, 4] < np.float32(threshold):
                end -= 1
                rows[slot, :5] = rows[end, :5]
                rows[[slot, end], 5:moved] = rows[[end, slot], 5:moved]
            else:
                slot += 1
        for side in range(4 if exponent else 0):
            weights = [row[5 + side // 2] * share for row, share in merged]
            rows[first, side] = np.average([row[side] for row, _ in merged], weights=np.float64(weights))
        first += 1
    return list(range(end))


@pytest.mark.parametrize("whole", [True, False])
def test_overlaps(whole):
    boxes, queries = (detections(seed, count, whole=whole).astype(np.float64) for seed, count in [(0, 30), (1, 20)])
    boxes[:3, 2], queries[:3, 2] = boxes[:3, 0] - 1, queries[:3, 0] - 1  # no area
    boxes[3:6, :4] = boxes[3:6, [2, 3, 0, 1]]
    found = bbox_overlaps(boxes[::-1], np.asfortranarray(queries))
    assert found.dtype == np.float64
    np.testing.assert_array_equal(found, [[iou(box, query) for query in queries] for box in boxes[::-1]])


def test_overlaps_of_no_boxes_and_of_boxes_that_are_not_finite():
    box = np.array([[0.0, 0, 5, 5]])
    assert bbox_overlaps(np.zeros((0, 4)), box).shape == (0, 1)
    assert bbox_overlaps(box, np.zeros((0, 0))).shape == (1, 0)
    assert bbox_overlaps(np.array([[0, 0, np.nan, 5], [0, 0, np.inf, 5]]), box).tolist() == [[0], [0]]


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.25, 0.3, 0.5, 0.7, 1.0])
@pytest.mark.parametrize("function", HARD)
def test_suppression(function, threshold):
    for dets in detections(0), detections(1, whole=False), detections(2, 1), detections(3, 0):
        expected, before = [], dets.copy()
        for index in dets[:, 4].argsort()[::-1]:
            if not any(suppresses(function, dets[kept], dets[index], threshold) for kept in expected):
                expected.append(index)
        assert function(dets, threshold) == expected
        np.testing.assert_array_equal(dets, before)


@pytest.mark.parametrize(("tenths", "is_suppressed"), [(3, True), (5, True), (7, False)])
def test_an_iou_at_the_threshold(tenths, is_suppressed):
    """In float32, 3/10 rounds up and 7/10 down."""
    dets = np.float32([[0, 0, 9, 9, 0.9], [0, 0, 9, tenths - 1, 0.8]])
    assert cython_nms.cpu_nms(dets, tenths / 10) == centernet.nms(dets, tenths / 10) == [0, 1][: 2 - is_suppressed]
    assert cython_nms.gpu_nms(dets, tenths / 10, device_id=3) == [0, 1]


@pytest.mark.parametrize("threshold", [0.001, 0.2])
@pytest.mark.parametrize("method", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("function", "columns", "variant"),
    [
        (centernet.soft_nms, 7, {}),
        (centernet.soft_nms_39, 40, {"keypoints": True}),
        (centernet.soft_nms_merge, 7, {"exponent": 6}),
    ],
)
def test_soft_nms_leaves_the_whole_array_as_the_original_does(function, columns, variant, method, threshold):
    for seed, count in enumerate([0, 1, 2, 9, 60, 60]):
        rows = detections(seed, count, columns, whole=seed % 2)
        expected = rows.copy()
        assert function(rows, method=method, threshold=threshold) == soft_reference(
            expected, method, threshold, **variant
        )
        np.testing.assert_allclose(rows[:, 4:], expected[:, 4:], rtol=1e-5)
        np.testing.assert_allclose(rows[:, :4], expected[:, :4], rtol=0, atol=1e-5 if "exponent" in variant else 0)


def test_soft_nms_drops_only_boxes_that_touch_a_pick_and_leaves_a_copy_behind():
    best, twin, faint = [0, 0, 9, 9, 0.9], [0, 0, 9, 9, 0.8], [50, 50, 59, 59, 1e-6]
    rows = np.float32([twin, best, faint])
    assert centernet.soft_nms(rows) == [0, 1]
    np.testing.assert_array_equal(rows, np.float32([best, faint, faint]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bbox_overlaps([[0.0, 0, 1, 1]], np.zeros((1, 4))), TypeError, "boxes must be a NumPy array"),
        (lambda: bbox_overlaps(np.zeros((1, 4)), detections(0)), ValueError, "query_boxes must be float64"),
        (lambda: cython_nms.nms(np.zeros((2, 5)), 0.5), ValueError, "dets must be float32"),
        (lambda: cython_nms.cpu_nms(detections(0)[:, :4], 0.5), ValueError, "5 or more"),
        (lambda: cython_nms.gpu_nms(detections(0, columns=6), 0.5), ValueError, r"shape \(N, 5\)"),
        (lambda: centernet.soft_nms(detections(0)[0]), ValueError, "5 or more"),
        (lambda: centernet.soft_nms(detections(0), method="linear"), TypeError, "method must be an integer"),
        (lambda: centernet.soft_nms(detections(0), method=-1), ValueError, "must not be negative"),
        (lambda: centernet.soft_nms(detections(0), sigma=0, method=2), ValueError, "sigma"),
        (lambda: centernet.soft_nms(np.broadcast_to(np.float32(1), (2, 5))), ValueError, "must be writable"),
        (lambda: centernet.soft_nms_39(detections(0)), ValueError, "39 or more"),
        (lambda: centernet.soft_nms_merge(np.zeros((1, 7), np.float32)), ZeroDivisionError, "sum to 0"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_framework_is_loaded(fresh_process):
    fresh_process("""
        import sys
        import numpy as np
        from regionops.compat import centernet, cython_bbox, cython_nms

        dets = np.ones((2, 5), np.float32)
        cython_bbox.bbox_overlaps(np.ones((1, 4)), np.ones((1, 4)))
        cython_nms.cpu_nms(dets, 0.5)
        centernet.soft_nms(dets)
        assert not {"torch", "jax", "tensorflow", "keras"} & set(sys.modules)
    """)
