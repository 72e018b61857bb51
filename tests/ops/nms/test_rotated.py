"""NMS of rotated boxes. Its picks are those of a plain loop over all of `box_iou_rotated`."""

import math
import re

import numpy as np
import pytest

import regionops
from tests.ops.nms.cases import NMS_ROTATED
from tests.ops.nms.reference import by_falling_score
from tests.ops.nms.running import each_implementation, run, select
from tests.support.engines import HAS_GPU, TRITON, each_engine, each_kernel, name_of
from tests.support.exporting import assert_refused
from tests.support.marks import only
from tests.support.paths import DATA
from tests.support.rotated_boxes import clusters, hard_pairs, scattered, shifted


def expected(boxes, scores, threshold, idxs=None, **angle):
    overlaps = regionops.box_iou_rotated(boxes, boxes, **angle) > boxes.dtype.type(threshold)
    overlaps &= True if idxs is None else idxs[:, None] == idxs
    kept, is_suppressed = [], np.zeros(len(boxes), bool)
    for index in by_falling_score(scores):
        if not is_suppressed[index]:
            kept.append(index)
            is_suppressed |= overlaps[index]
    return kept


def how_many(engine, count):
    return count if engine is not TRITON or HAS_GPU else 70


def needles(random, count):
    """Long, thin and tilted. Each has copies that slide along it, with other lengths."""
    boxes = scattered(random, count // 8, 3000, (5, 40), 1)[random.integers(count // 8, size=count)]
    boxes[:, 2:4] *= 40, 1 / 40
    boxes = shifted(boxes, random.uniform(-0.6, 0.6, count), 0.1 * random.normal(size=count))
    boxes[:, 2] *= np.exp(random.normal(size=count) / 2)
    return boxes.astype(np.float32)


def corners(random, count):
    """Diamonds, with small boxes at their tips and at the corners of their bounds."""
    boxes = scattered(random, count // 8, 3000, (50, 60), 1.1)[random.integers(count // 8, size=count)]
    boxes[:, 4] = math.pi / 4
    boxes = shifted(boxes, *random.choice([-0.5, -0.3, 0, 0.3, 0.5], (2, count)))
    boxes[:, 2:4] *= random.choice([1, 0.7, 0.3], (count, 2))
    boxes[:, 4] += random.choice([0, math.pi / 4], count)
    return boxes.astype(np.float32)


def spoilt(random, count):
    boxes = np.vstack(hard_pairs(random, count // 2))
    chosen = random.random(boxes.shape) < 0.02
    boxes[chosen] = random.choice([math.nan, math.inf, 0, -3, 1e30, 1e-30, 1e17], chosen.sum())
    return boxes


@each_kernel
@pytest.mark.parametrize("make", [clusters, needles, corners, spoilt])
@pytest.mark.parametrize("threshold", [0.5, 0.1, 0.3, 0.75, 0.0, 0.9999, 1.0, -0.5])
@only("triton-interpreter", threshold=[0.3])
def test_no_shortcut_loses_a_pair(engine, make, threshold):
    random = np.random.default_rng(0)
    boxes = make(random, how_many(engine, 5000 if engine is TRITON else 1200))
    scores = random.integers(0, 300, len(boxes)).astype(np.float32)
    assert select(engine, regionops.nms_rotated, boxes, scores, threshold).tolist() == expected(
        boxes, scores, threshold
    )


@pytest.mark.triton
@pytest.mark.usefixtures("short_chunks_and_runs", "launches")
@pytest.mark.parametrize("make", [clusters, needles, corners])
@pytest.mark.parametrize("threshold", [0.37, 0.5, 0.9])
@pytest.mark.parametrize("engine", [TRITON], ids=name_of)
@only("triton-interpreter", make=[corners], threshold=[0.37])
def test_the_gpus_grid_loses_no_pair(engine, make, threshold, forced):
    forced.update(kept_grid=True)
    boxes = make(np.random.default_rng(0), 5000 if HAS_GPU else 200)
    scores = -np.arange(len(boxes), dtype=np.float32)
    kept = select(engine, regionops.nms_rotated, boxes, scores, threshold)
    assert kept.tolist() == expected(boxes, scores, threshold)


@each_kernel
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@only("triton-interpreter", dtype=["float32"])
def test_a_threshold_that_equals_an_overlap_to_the_last_bit(engine, dtype, request):
    if engine is TRITON:
        request.getfixturevalue("short_chunks_and_runs")
    random = np.random.default_rng(1)
    boxes, scores = clusters(random, 260, dtype), -np.arange(260, dtype=dtype)
    overlaps = regionops.box_iou_rotated(boxes[:1], boxes[1:])[0]
    for overlap in np.sort(overlaps)[-6 if engine is not TRITON or HAS_GPU else -1 :]:
        for threshold in float(overlap), float(np.nextafter(overlap, overlap.dtype.type(0))):
            assert select(engine, regionops.nms_rotated, boxes, scores, threshold).tolist() == expected(
                boxes, scores, threshold
            )


@each_implementation
def test_only_an_overlap_above_the_threshold_suppresses(engine):
    boxes = np.float32([[0, 0, 4, 2, 0], [0, 0, 2, 2, 0], [0, 0, 4, 2, math.nan], [0, 0, -4, -2, 0], [0, 0, 3, 2, 0]])
    scores = np.float32([5, 4, 6, 3, 2])
    assert select(engine, regionops.nms_rotated, boxes, scores, 0.5).tolist() == [2, 0, 1, 3]
    assert select(engine, regionops.nms_rotated, boxes, scores, -1).tolist() == [2, 0]
    assert select(engine, regionops.nms_rotated, boxes[:0], scores[:0], 0.5).tolist() == []


@each_engine
def test_padded_with_classes_counts_and_limits(engine):
    random, angle = np.random.default_rng(2), {"degrees": True, "clockwise": False}
    boxes, scores = clusters(random, 120).reshape(3, 40, 5), random.random((3, 40), np.float32)
    boxes[..., 4] *= 57
    idxs, counts = random.integers(0, 2, (3, 40), np.int32), np.int32([40, 9, 0])

    def function(boxes, scores, idxs, counts, backend):
        options = {"idxs": idxs, "counts": counts, "score_threshold": 0.1, "backend": backend}
        return regionops.padded_nms_rotated(boxes, scores, 0.3, 11, **options, **angle)

    indices, kept_counts = run(engine, function, boxes, scores, idxs, counts)
    for image, count in enumerate(counts):
        kept = expected(boxes[image, :count], scores[image, :count], 0.3, idxs[image, :count], **angle)
        kept = [index for index in kept if scores[image, index] > 0.1][:11]
        assert indices[image].tolist() == kept + [-1] * (11 - len(kept)) and kept_counts[image] == len(kept)


def test_many_boxes_are_partitioned_by_class():
    random = np.random.default_rng(3)
    boxes, scores, idxs = clusters(random, 24_000), random.permutation(24_000), random.integers(0, 30, 24_000)
    members = [np.flatnonzero(idxs == each) for each in range(30)]
    kept = np.concatenate([own[expected(boxes[own], scores[own], 0.3)] for own in members])
    np.testing.assert_array_equal(
        regionops.batched_nms_rotated(boxes, scores, idxs, 0.3), kept[np.argsort(-scores[kept])]
    )


@each_implementation
@only("triton-interpreter", engine=[])
def test_recorded_picks(engine):
    mmcv, detectron2 = (
        np.load(DATA / "mmcv_nms_rotated_basic.npz"),
        np.load(DATA / "detectron2_nms_rotated_classes.npz"),
    )
    np.testing.assert_array_equal(
        select(engine, regionops.nms_rotated, mmcv["dets"], mmcv["scores"], 0.1), mmcv["keep"]
    )
    arrays = detectron2["boxes"], detectron2["scores"], detectron2["idxs"]
    kept = select(engine, regionops.batched_nms_rotated, *arrays, 0.3, degrees=True, clockwise=False)
    np.testing.assert_array_equal(kept, detectron2["keep"])


def test_upright_boxes_are_refused():
    message = "nms_rotated: boxes must have shape (n, 5), with rows of (cx, cy, w, h, angle), got (3, 4)"
    with pytest.raises(ValueError, match=re.escape(message)):
        regionops.nms_rotated(np.ones((3, 4)), np.ones(3), 0.5)


@pytest.mark.onnx
def test_onnx_has_no_rotated_nms():
    assert_refused(NMS_ROTATED, "it has no standard operator for this")
