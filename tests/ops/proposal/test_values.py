"""`proposal`, `anchor_grid` and `to_rois` against the reference and against torchvision."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RegionProposalNetwork

import regionops
from tests.ops.nms.running import each_implementation, run
from tests.ops.proposal import reference
from tests.ops.proposal.cases import rpn_outputs
from tests.ops.proposal.running import propose
from tests.support.engines import ENGINES, each_engine, name_of
from tests.support.marks import only


def assert_as_reference(results, inputs, **options):
    boxes, scores, counts = results
    assert boxes.shape == (len(inputs[3]), options["post_nms_top_n"], 4) and scores.dtype == inputs[0][0].dtype
    for image, count in enumerate(counts):
        maps = [[level[image] for level in each] for each in inputs[:2]]
        expected_boxes, expected_scores = reference.proposal(*maps, inputs[2], inputs[3][image], **options)
        np.testing.assert_array_equal(scores[image, :count].astype(np.float64), expected_scores)
        assert boxes.dtype == expected_boxes.dtype
        np.testing.assert_allclose(boxes[image, :count], expected_boxes, atol=200 * np.finfo(boxes.dtype).eps)
        assert not boxes[image, count:].any() and not scores[image, count:].any()


@each_engine
@only("tensorflow-portable")
def test_a_pyramid(engine):
    inputs = rpn_outputs(0, 2, [(8, 10), (4, 5), (1, 2)])
    options = {"pre_nms_top_n": 30, "post_nms_top_n": 60, "iou_threshold": 0.5, "min_size": 9, "score_threshold": -0.5}
    results = propose(engine, *inputs, **options)
    assert_as_reference(results, inputs, **options)
    assert all(10 < count < 60 for count in results[2])


@each_implementation
@pytest.mark.parametrize(
    "options",
    [
        {"pre_nms_top_n": None, "post_nms_top_n": 10, "pixel_offset": 1, "min_size": 12},
        {"pre_nms_top_n": 40, "post_nms_top_n": 50, "max_log_scale": 0.1},
        {"pre_nms_top_n": 0, "post_nms_top_n": 4},
        {"post_nms_top_n": 0},
        {"post_nms_top_n": 4, "min_size": 1000},
    ],
    ids=str,
)
def test_one_level(engine, options):
    inputs = rpn_outputs(1, 2, [(5, 6)])
    assert_as_reference(propose(engine, *inputs, **options), inputs, **options)


@each_implementation
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_other_types_in_the_other_layout(engine, dtype):
    if np.dtype(dtype).name not in engine.dtypes:
        pytest.skip("the interpreter has no bfloat16")
    inputs = rpn_outputs(2, 1, [(5, 6), (0, 3)], dtype)
    scores, deltas = ([np.ascontiguousarray(level.transpose(0, 2, 3, 1)) for level in each] for each in inputs[:2])
    results = propose(engine, scores, deltas, *inputs[2:], post_nms_top_n=20, layout="NHWC")
    assert_as_reference(results, inputs, post_nms_top_n=20)


@each_implementation
def test_nan_and_infinite_scores_and_deltas(engine):
    inputs = rpn_outputs(3, 1, [(5, 6), (2, 3)])
    random = np.random.default_rng(0)
    for array in *inputs[0], *inputs[1]:
        chosen = random.random(array.shape) < 0.1
        array[chosen] = random.choice([np.nan, np.inf, -np.inf, 1e30, -1e30], chosen.sum())
    results = propose(engine, *inputs, post_nms_top_n=110)
    assert_as_reference(results, inputs, post_nms_top_n=110)
    assert np.isfinite(results[0]).all() and np.isnan(results[1]).any()


def test_the_forms_of_image_sizes_and_levels(device):
    scores, deltas, anchors, _ = rpn_outputs(4, 2, [(5, 6)])
    arrays = [torch.from_numpy(each[0]).to(device) for each in (scores, deltas, anchors)]
    expected = regionops.proposal(*([array] for array in arrays), torch.tensor([[30, 41]] * 2, device=device))
    for sizes in (30, 41), [torch.Size((30, 41))] * 2, np.array([[30, 41]] * 2), torch.tensor([30, 41], device=device):
        assert all(map(torch.equal, regionops.proposal(*arrays, sizes), expected))
    assert regionops.proposal(arrays[0][:0], arrays[1][:0], arrays[2], []).boxes.shape == (0, 300, 4)


def test_it_reproduces_the_rpn_of_torchvision(device):
    sides, sizes, image_sizes = [(50, 76), (25, 38), (13, 19)], (32, 64, 125), [(400, 608), (333, 500)]
    generator = torch.Generator().manual_seed(0)
    # torchvision ranks by the logits' sigmoid, which must not make ties.
    counts = [2 * 3 * height * width for height, width in sides]
    logits = torch.linspace(-4, 2, sum(counts))[torch.randperm(sum(counts), generator=generator)].split(counts)
    logits = [each.view(2, 3, *side) for each, side in zip(logits, sides, strict=True)]
    deltas = [0.4 * torch.randn(2, 12, *side, generator=generator) for side in sides]
    anchor_generator = AnchorGenerator([(size,) for size in sizes], [(0.5, 1, 2)] * 3)
    top_n = {"training": 1000, "testing": 1000}
    network = RegionProposalNetwork(anchor_generator, lambda _: (logits, deltas), 0.7, 0.3, 256, 0.5, top_n, top_n, 0.7)
    images = ImageList(torch.empty(2, 3, 400, 608), image_sizes)
    expected, _ = network.eval()(images, dict(enumerate(logits)))

    scores, deltas = ([level.to(device) for level in each] for each in (logits, deltas))
    anchors = [
        regionops.anchor_grid(side, (400 // side[0], 608 // side[1]), size, like=scores[0])
        for side, size in zip(sides, sizes, strict=True)
    ]
    assert torch.equal(torch.cat([each.flatten(0, 2) for each in anchors]).cpu(), anchor_generator(images, logits)[0])
    found = regionops.proposal(
        scores, deltas, anchors, image_sizes, pre_nms_top_n=1000, post_nms_top_n=1000, min_size=1e-3
    )
    for image, boxes in enumerate(expected):
        torch.testing.assert_close(found.boxes[image, : found.counts[image]].cpu(), boxes, atol=1e-3, rtol=0)


@pytest.mark.parametrize("engine", [engine for engine in ENGINES if engine.backend != "portable"], ids=name_of)
def test_anchors_and_rois_in_every_kind_of_array(engine):
    def function(boxes, counts, backend):
        anchors = regionops.anchor_grid((1, 2), (8, 4), [8, 16], [0.25], like=boxes)
        return anchors, regionops.to_rois(boxes, counts), regionops.to_rois(boxes)

    boxes = np.arange(16, dtype=np.float16).reshape(2, 2, 4)
    anchors, rois, all_rois = run(engine, function, boxes, np.array([1, 5], np.int32))
    assert anchors.tolist() == [[[[-8, -2, 8, 2], [-16, -4, 16, 4]], [[-4, -2, 12, 2], [-12, -4, 20, 4]]]]
    assert rois.tolist() == [[0, 0, 1, 2, 3], [-1, 4, 5, 6, 7], [1, 8, 9, 10, 11], [1, 12, 13, 14, 15]]
    assert all_rois[:, 0].tolist() == [0, 0, 1, 1] and anchors.dtype == rois.dtype == np.float32


def test_proposals_feed_the_pooling_operators():
    scores, deltas, anchors, sizes = rpn_outputs(5, 2, [(5, 6)])
    found = regionops.proposal(scores, deltas, anchors, sizes, post_nms_top_n=80)
    pooled = regionops.roi_align(
        np.ones((2, 1, 6, 7), np.float32), regionops.to_rois(found.boxes, found.counts), 1, 1 / 8
    )
    assert np.array_equal(pooled.reshape(2, 80) > 0, np.arange(80) < found.counts[:, None]) and found.counts.max() < 80
