"""Every backend and framework selects the boxes that the plain loop does."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torchvision

import regionops
from tests.ops.nms import reference
from tests.ops.nms.cases import awkward, chain, clustered, disjoint, spoilt
from tests.ops.nms.running import each_implementation, run, select
from tests.support.engines import NUMBA, TRITON, each_engine, name_of
from tests.support.marks import only, slow_in_the_interpreter


@each_engine
@only("jax-portable", "tensorflow-portable")
def test_nms_and_batched_nms(engine):
    boxes, scores = map(np.concatenate, zip(clustered(0, 80), spoilt(0, 70), strict=True))
    classes = np.random.default_rng(0).integers(-1, 2, 150, np.int32)
    kept = select(engine, regionops.nms, boxes, scores, 0.5)
    assert kept.tolist() == reference.nms(boxes, scores, 0.5)
    assert kept.dtype == (np.int32 if engine.name.startswith("jax") else np.int64)
    options = {"max_output": 40, "score_threshold": 0.25, "pixel_offset": 1}
    kept = select(engine, regionops.batched_nms, boxes, scores, classes, 0.25, **options)
    assert kept.tolist() == reference.nms(boxes, scores, 0.25, classes, **options)


@each_engine
def test_padded_nms(engine):
    boxes, scores = map(np.stack, zip(*(spoilt(seed, 45) for seed in range(4)), strict=True))
    classes, given = np.random.default_rng(0).integers(0, 2, (4, 45), np.int32), np.array([45, 0, 7, 99], np.int32)

    def function(boxes, scores, idxs, counts, backend):
        return regionops.padded_nms(boxes, scores, 0.2, 30, idxs=idxs, counts=counts, backend=backend)

    indices, counts = run(engine, function, boxes, scores, classes, given)
    for image, count in enumerate(given):
        expected = reference.nms(boxes[image, :count], scores[image, :count], 0.2, classes[image, :count], 30)
        assert counts[image] == len(expected)
        assert indices[image].tolist() == expected + [-1] * (30 - len(expected))


@each_engine
@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_soft_nms(engine, method):
    boxes, scores = clustered(1, 30)
    indices, decayed = select(engine, regionops.soft_nms, boxes, scores, method=method, score_threshold=0.05)
    expected = reference.soft_nms(boxes, scores, method=method, score_threshold=0.05)
    assert indices.tolist() == expected[0] and 3 < len(indices) < 30
    np.testing.assert_allclose(decayed, expected[1], rtol=2e-6)


@each_implementation
@pytest.mark.parametrize(
    "options",
    [
        {"iou_threshold": 0.5},
        {"score_threshold": None, "pixel_offset": 1},
        {"max_output": 5, "method": "gaussian", "sigma": 0.1},
        {"max_output": 0},
        {"score_threshold": np.inf},
    ],
    ids=str,
)
def test_soft_nms_on_ties_and_special_values(engine, options):
    boxes, scores = spoilt(2, 24)
    indices, decayed = select(engine, regionops.soft_nms, boxes, scores, **options)
    expected = reference.soft_nms(boxes, scores, **options)
    assert indices.tolist() == expected[0]
    np.testing.assert_allclose(decayed, expected[1], rtol=2e-6)


@each_implementation
@pytest.mark.parametrize("threshold", [-0.5, 0.0, 1e-30, 1 / 3, 0.999, 1.0, 1e300])
def test_any_threshold(engine, threshold):
    boxes, scores = spoilt(3, 60)
    with np.errstate(over="ignore"):
        expected = reference.nms(boxes, scores, threshold)
    assert select(engine, regionops.nms, boxes, scores, threshold).tolist() == expected


@each_implementation
@pytest.mark.parametrize("scale", [1e-23, 1e-19, 3e18])
def test_areas_that_underflow_or_overflow(engine, scale):
    boxes, scores = awkward(4, 60)
    boxes *= scale
    assert select(engine, regionops.nms, boxes, scores, 0.4).tolist() == reference.nms(boxes, scores, 0.4)


@each_implementation
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_iou_on_the_threshold_is_not_above_it(engine, dtype):
    boxes, scores = np.array([[0, 0, 10, 1], [0, 0, 3, 1]], dtype), np.array([1, 0.5], dtype)
    assert select(engine, regionops.nms, boxes, scores, 0.3).tolist() == [0, 1]
    assert select(engine, regionops.nms, boxes, scores, float(np.nextafter(dtype(0.3), dtype(0)))).tolist() == [0]


@each_implementation
def test_classes_are_compared_and_not_added_to_coordinates(engine):
    boxes, scores = np.array([[-100, -100, 10, 10]] * 2, np.float32), np.ones(2, np.float32)
    for classes, expected in ([0, 1], [0, 1]), ([5, 5 + 2**32], [0, 1]), ([2**62, 2**62], [0]):
        assert select(engine, regionops.batched_nms, boxes, scores, np.array(classes), 0.5).tolist() == expected


@each_engine
def test_float_classes_are_compared_by_value(engine):
    classes = np.float32([0.2, 0.7, 0.2, np.nan, np.nan, np.inf, 1e30, np.inf, 0, -0.0, 2e30, -np.inf])
    boxes, scores = np.float32([[0, 0, 10, 10]] * 12), np.ones(12, np.float32)
    assert select(engine, regionops.batched_nms, boxes, scores, classes, 0.5).tolist() == [0, 1, 3, 4, 5, 6, 8, 10, 11]


@each_implementation
@pytest.mark.parametrize(("dtype", "step"), [(np.float16, 0.25), (np.float64, 1e-12)])
def test_float_classes_keep_their_digits(engine, dtype, step):
    def function(boxes, scores, idxs, backend):
        return regionops.padded_nms(boxes, scores, 0.5, 3, idxs=idxs, backend=backend)

    boxes, classes = np.float32([[[0, 0, 10, 10]] * 3] * 2), np.array([[1, 1 + step, 1], [2, 2, 1]], dtype)
    indices, _ = run(engine, function, boxes, np.ones((2, 3), np.float32), classes)
    assert indices.tolist() == [[0, 1, -1], [0, 2, -1]]


def test_float_classes_of_so_many_boxes_that_threads_share_them():
    boxes, scores = clustered(0, 25_000)
    classes = np.random.default_rng(0).integers(0, 9, 25_000)
    expected = regionops.batched_nms(boxes, scores, classes, 0.5)
    np.testing.assert_array_equal(regionops.batched_nms(boxes, scores, classes / 10, 0.5), expected)


@each_engine
def test_soft_nms_returns_no_score_below_the_threshold(engine):
    boxes, scores = disjoint(3)[0], np.float32([0.08, 0.09, 0.07])
    assert [each.tolist() for each in select(engine, regionops.soft_nms, boxes, scores, score_threshold=0.5)] == [
        [],
        [],
    ]
    assert select(engine, regionops.soft_nms, boxes, scores, score_threshold=0.09)[0].tolist() == [1]


@each_implementation
@slow_in_the_interpreter
def test_equal_scores_keep_their_order_across_classes(engine):
    boxes, _ = disjoint(1001)
    kept = select(engine, regionops.batched_nms, boxes, np.ones(1001, np.float32), np.arange(1001) % 3, 0.5)
    assert kept.tolist() == list(range(1001))


@each_implementation
@pytest.mark.parametrize(
    ("box_type", "score_type"),
    [(np.float16, np.float32), (ml_dtypes.bfloat16, np.float64), (np.int32, np.float16), (np.float64, np.int64)],
)
@only(box_type=[np.float64, np.int32])
def test_boxes_and_scores_of_other_types(engine, box_type, score_type):
    boxes, scores = clustered(5, 40)
    boxes, scores = boxes.astype(box_type), (scores * 100).astype(score_type)
    assert select(engine, regionops.nms, boxes, scores, 0.7).tolist() == reference.nms(boxes, scores, 0.7)
    indices, decayed = select(engine, regionops.soft_nms, boxes, scores, max_output=6)
    assert indices.tolist() == reference.soft_nms(boxes, scores, max_output=6)[0]
    assert decayed.dtype == (np.float64 if score_type == np.int64 else score_type)


@each_implementation
def test_float64_scores_that_float32_cannot_tell_apart(engine):
    boxes, _ = disjoint(40)
    scores = np.random.default_rng(0).choice([1, 1 + 1e-12, 1e-60, 0, -0.0, -1e-60, 1e60, np.inf, np.nan], 40)
    assert select(engine, regionops.nms, boxes, scores, 0.5).tolist() == reference.by_falling_score(scores)


@each_engine
@only("tensorflow", engine=[])
def test_no_boxes(engine):
    boxes, scores = np.zeros((2, 0, 4), np.float32), np.zeros((2, 0), np.float32)
    indices, counts = select(engine, regionops.padded_nms, boxes, scores, 0.5, 3)
    assert indices.tolist() == [[-1] * 3] * 2 and counts.tolist() == [0, 0]
    assert select(engine, regionops.nms, boxes[0], scores[0], 0.5).shape == (0,)


@each_implementation
def test_no_images_no_picks_and_no_room(engine):
    boxes, scores = (array[None] for array in clustered(0, 5))
    assert [each.shape for each in select(engine, regionops.padded_nms, boxes[:0], scores[:0], 0.5, 3)] == [
        (0, 3),
        (0,),
    ]
    assert [each.tolist() for each in select(engine, regionops.padded_nms, boxes, scores, 0.5, 0)] == [[[]], [0]]
    assert [each.shape for each in select(engine, regionops.soft_nms, boxes[0, :0], scores[0, :0])] == [(0,), (0,)]
    assert select(engine, regionops.nms, boxes[0], scores[0], 0.5, score_threshold=2).shape == (0,)


@each_implementation
def test_the_best_box_of_each_image_when_one_has_none(engine):
    boxes, scores = np.stack([disjoint(9)[0]] * 2), np.stack([np.arange(9, dtype=np.float32), np.zeros(9, np.float32)])
    indices, counts = select(engine, regionops.padded_nms, boxes, scores, 0.5, 1, score_threshold=0.5)
    assert indices.tolist() == [[8], [-1]] and counts.tolist() == [1, 0]


def test_classes_may_be_a_column_of_floats():
    detections = np.array([[0, 0, 5, 5, 0.9, 1], [0, 0, 5, 5, 0.8, 2], [0, 0, 5, 5, 0.7, 1]], np.float32)
    assert regionops.batched_nms(detections[:, :4], detections[:, 4], detections[:, 5], 0.5).tolist() == [0, 1]


@each_implementation
def test_a_chain_keeps_every_other_box(engine):
    assert select(engine, regionops.nms, *chain(200), 0.7).tolist() == list(range(0, 200, 2))


@pytest.mark.parametrize("engine", [NUMBA, TRITON], ids=name_of)
def test_any_strides(engine):
    boxes, scores = map(np.stack, zip(awkward(0, 80), awkward(1, 80), strict=True))
    classes = np.arange(80)[None] % 3

    def function(boxes, scores, idxs, backend):
        boxes, scores = boxes.permute(2, 1, 0).contiguous().permute(2, 1, 0)[:, 1::2], scores[:, 1::2]
        kept = regionops.padded_nms(boxes, scores, 0.3, 40, idxs=idxs.expand(2, 80)[:, ::2], backend=backend)
        return *kept, regionops.soft_nms(boxes[1], scores[1], max_output=9, backend=backend).indices

    indices, counts, picks = run(engine, function, boxes, scores, classes)
    assert indices[1, : counts[1]].tolist() == reference.nms(boxes[1, 1::2], scores[1, 1::2], 0.3, classes[0, ::2])
    assert picks.tolist() == reference.soft_nms(boxes[1, 1::2], scores[1, 1::2], max_output=9)[0]


def test_reversed_and_read_only_arrays():
    boxes, scores = (array[::-1] for array in awkward(0, 50))
    boxes.flags.writeable = scores.flags.writeable = False
    assert regionops.nms(boxes, scores, 0.3).tolist() == reference.nms(boxes, scores, 0.3)
    assert regionops.soft_nms(boxes, scores).indices.tolist() == reference.soft_nms(boxes, scores)[0]


def test_thousands_of_cases_agree_with_torchvision(device):
    """The thresholds are exact in float32, since on the CPU torchvision compares with a float64 one."""
    for seed in range(3000):
        count = 1 + seed % 300 + (5000 if seed % 101 == 0 else 0)
        make, dtype = (clustered, awkward)[seed % 2], np.float64 if seed % 7 == 0 else np.float32
        boxes, scores = map(torch.from_numpy, make(seed, count, dtype))
        threshold = float(np.float32([0, 0.1, 0.25, 1 / 3, 0.5, 0.6, 0.7, 0.9, 1][seed % 9]))
        kept = regionops.nms(boxes.to(device), scores.to(device), threshold)
        assert torch.equal(kept.cpu(), torchvision.ops.nms(boxes, scores, threshold)), seed
