"""What holds for NMS on random sizes, strides, types, options and special values."""

import numpy as np
from hypothesis import strategies as st

import regionops
from tests.ops.nms import reference
from tests.ops.nms.cases import awkward, clustered, spoilt
from tests.ops.nms.drawn import TRACED, each_type, nms_options, one_of, run, thresholds
from tests.support import drawing
from tests.support.drawing import assert_same, seeds
from tests.support.engines import each_engine, each_kernel
from tests.support.marks import only

pytestmark = [only("torch", "torch-portable", "triton-interpreter", dtype=["float32"]), only(*TRACED, dtype=[])]


def counts(engine, most):
    return st.integers(0, 70) if drawing.cost_of(engine) > 3 else st.integers(0, 70) | st.integers(0, most)


@np.errstate(all="ignore")
def boxes_and_scores(draw, count, dtype):
    """Stretched and moved, so that boxes fall on all levels of the CPU's grid and coordinates lose digits."""
    make = draw(one_of(clustered, awkward, spoilt))
    boxes, scores = make(draw(seeds), count, np.float64)
    stretch = np.tile([draw(one_of(1, 1, 1e-3, 0.1, 37, 1e6)) for _ in "xy"], 2)
    return (boxes * stretch + draw(one_of(0, 0, -500, 1e6))).astype(dtype), scores.astype(dtype)


def classes(draw, *shape):
    labels = draw(st.lists(one_of(0, 1, 2, 80, -1, 2**31 - 1, -(2**31)), min_size=1, max_size=4))
    return np.random.default_rng(draw(seeds)).choice(labels, shape).astype(np.int32)


@each_engine
@each_type
def test_nms_is_that_of_the_reference(for_all, engine, dtype):
    @for_all
    def check(draw):
        arrays = [*boxes_and_scores(draw, draw(counts(engine, 700)), dtype)]
        arrays += [classes(draw, len(arrays[0]))] * draw(one_of(0, 1))
        threshold, options = draw(thresholds), nms_options(draw) | {"max_output": draw(st.none() | st.integers(0, 40))}
        operator = regionops.nms if len(arrays) == 2 else regionops.batched_nms
        (kept,) = run(
            draw,
            engine,
            lambda *a, backend: [operator(*a, threshold, **options, backend=backend)],
            *arrays,
            traced=False,
        )
        assert kept.tolist() == reference.nms(*arrays[:2], threshold, *arrays[2:], **options)


@each_engine
@each_type
def test_each_image_of_padded_nms_is_that_of_the_reference(for_all, engine, dtype):
    @for_all
    def check(draw):
        images, count, width = draw(one_of(2, 1, 4)), draw(counts(engine, 300)), draw(st.integers(0, 80))
        boxes, scores = map(np.stack, zip(*(boxes_and_scores(draw, count, dtype) for _ in range(images)), strict=True))
        idxs, given = classes(draw, images, count), np.int32([count - draw(st.integers(-1, count + 1)) for _ in boxes])
        threshold, options = draw(thresholds), nms_options(draw)

        def function(boxes, scores, idxs, counts, backend):
            return regionops.padded_nms(
                boxes, scores, threshold, width, idxs=idxs, counts=counts, backend=backend, **options
            )

        indices, found = run(draw, engine, function, boxes, scores, idxs, given)
        for image, real in enumerate(given.clip(0)):
            kept = reference.nms(
                boxes[image, :real], scores[image, :real], threshold, idxs[image, :real], width, **options
            )
            assert (indices[image].tolist(), found[image]) == (kept + [-1] * (width - len(kept)), len(kept))


@each_engine
@each_type
def test_linear_soft_nms_is_that_of_the_reference(for_all, engine, dtype):
    """The reference rounds as the kernels do, so that even scores one bit apart are picked in the same order."""

    @for_all
    def check(draw):
        boxes, scores = boxes_and_scores(draw, draw(counts(engine, 200)), dtype)
        most = st.integers(0, 8) if drawing.cost_of(engine) > 3 else st.none() | st.integers(0, 40)
        options = nms_options(draw) | {"iou_threshold": draw(thresholds), "max_output": draw(most)}
        results = run(
            draw,
            engine,
            lambda *a, backend: regionops.soft_nms(*a, **options, backend=backend),
            boxes,
            scores,
            traced=False,
        )
        picks, decayed = reference.soft_nms(boxes, scores, **options)
        with np.errstate(over="ignore"):
            assert_same(results, [np.array(picks), decayed.astype(dtype)])


@each_kernel
@each_type
@only("triton-interpreter", dtype=[])
def test_boxes_that_overlap_no_other_change_no_gaussian_decay(for_all, engine, dtype):
    @for_all
    def check(draw):
        boxes, scores = clustered(draw(seeds), draw(counts(engine, 100)), dtype)
        strangers = spoilt(draw(seeds), draw(st.integers(1, 40)), np.float32)
        with np.errstate(over="ignore"):
            apart = np.minimum(strangers[0] - 2000, -1000).astype(dtype), strangers[1].astype(dtype)
        options = {"method": "gaussian", "sigma": draw(one_of(0.5, 0.1, 3)), "score_threshold": None}

        def function(*arrays, backend):
            return regionops.soft_nms(*arrays, **options, backend=backend)

        picks, decayed = run(draw, engine, function, *map(np.concatenate, zip((boxes, scores), apart, strict=True)))
        own = picks < len(boxes)
        assert_same([picks[own], decayed[own]], run(draw, engine, function, boxes, scores))
