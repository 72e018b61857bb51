"""What only the Numba kernels of NMS have: the grid, the partition by class, and pauses."""

import numpy as np
import pytest

import regionops
from tests.ops.nms import reference
from tests.ops.nms.cases import barely_overlapping, clustered, of_all_sizes, spoilt
from tests.ops.nms.running import select
from tests.support.engines import NUMBA


@pytest.mark.parametrize("threshold", [-1, 0, 1e-9, 0.05, 0.3, 0.5, 0.7, 0.98, 1])
def test_the_grid_misses_no_overlap(threshold, monkeypatch):
    from regionops.ops.nms.cpu import greedy

    for seed in range(24):
        make, dtype = (of_all_sizes, clustered, spoilt)[seed % 3], (np.float32, np.float64)[seed // 3 % 2]
        boxes, scores = make(seed, 3000, dtype)
        offset, classes = seed // 6 % 2, np.arange(3000) % (1 + 2 * (seed // 12))
        boxes[:, 2:] -= offset
        found = []
        for fewest in 0, 10**9:
            monkeypatch.setattr(greedy, "_MIN_BOXES_FOR_GRID", fewest)
            found.append(regionops.batched_nms(boxes, scores, classes, threshold, pixel_offset=offset))
        assert np.array_equal(*found), seed


def test_the_grid_takes_classes_that_differ_only_in_their_upper_bits():
    boxes, scores = clustered(0, 3000)
    classes = np.arange(3000) % 3
    wide = np.array([2**63 - 1, -(2**63), 2**63 - 2**32 - 1])[classes]
    assert np.array_equal(*(regionops.batched_nms(boxes, scores, each, 0.5) for each in (classes, wide)))


@pytest.mark.parametrize("make", [clustered, spoilt])
@pytest.mark.parametrize("bar", [None, 0.4, np.inf])
def test_sharing_out_by_class_changes_nothing(make, bar, thread_count, monkeypatch):
    monkeypatch.setattr("regionops.ops.nms.cpu.partitions._BOXES_PER_PARTITION", 300)
    boxes, scores = make(0, 3000)
    thread_count(3)
    for classes in np.arange(3000) % 7 - 3, np.arange(3000, dtype=np.int32) % 2 * 256:
        found = []
        for fewest in 0, 10**9:
            monkeypatch.setattr("regionops.ops.nms.cpu.forward._MIN_BOXES_TO_PARTITION", fewest)
            found.append(select(NUMBA, regionops.batched_nms, boxes, scores, classes, 0.5, score_threshold=bar))
        assert np.array_equal(*found)


def test_fetching_ahead_changes_nothing():
    """It starts at more boxes than the plain loop can take, so these are scenes side by side."""
    boxes, scores = clustered(0, 2000, np.float64)
    boxes, scenes = boxes.round(), np.arange(20)
    tiled = (boxes + 10_000.0 * scenes[:, None, None]).reshape(-1, 4)
    kept = regionops.nms(tiled, np.tile(scores, len(scenes)), 0.5)
    assert sorted(kept) == sorted((reference.nms(boxes, scores, 0.5) + 2000 * scenes[:, None]).ravel())


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.7, 0.9])
def test_the_grid_reaches_the_farthest_and_the_most_unequal_pairs(threshold):
    for boxes in barely_overlapping(2000, threshold):
        assert regionops.nms(boxes, -np.arange(4000.0), threshold).tolist() == list(range(2000))


def test_soft_nms_goes_on_where_it_paused(monkeypatch):
    from regionops.ops.nms.cpu import soft

    monkeypatch.setattr(soft, "_PAIRS_PER_CALL", 1000)
    boxes, scores = clustered(0, 400)
    assert regionops.soft_nms(boxes, scores).indices.tolist() == reference.soft_nms(boxes, scores)[0]


@pytest.mark.parametrize("threshold", [0.0, 0.001, 0.02, 0.24, 0.26])
def test_the_grid_finds_boxes_far_smaller_than_the_typical_one(threshold):
    boxes, scores = clustered(0, 600)
    shrinkage = np.geomspace(0.003, 0.6, 200, dtype=boxes.dtype)[:, None]
    boxes[::3, 2:] = boxes[::3, :2] + shrinkage * (boxes[::3, 2:] - boxes[::3, :2])
    assert regionops.nms(boxes, scores, threshold).tolist() == list(reference.nms(boxes, scores, threshold))
