"""What holds for NMS and proposals, on random sizes, strides, types, options and special values."""

import math

import drawing
import numpy as np
import pytest
import selection_cases
import selection_reference as reference
from drawing import DENSE, SCATTERED, any_strides, assert_same, compiles_triton, seeds
from engines import ENGINES, NUMBA, TRITON, Torch, name_of
from hypothesis import strategies as st

import regionops

only = pytest.mark.only
TRACED = [engine.name for engine in ENGINES if not isinstance(engine, Torch)]

each_engine = pytest.mark.parametrize("engine", ENGINES, ids=name_of)
each_kernel = pytest.mark.parametrize("engine", [NUMBA, TRITON], ids=name_of)
each_type = pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
pytestmark = [only("torch", "torch-portable", "triton-interpreter", dtype=["float32"]), only(*TRACED, dtype=[])]


def one_of(*values):
    return st.sampled_from(values)


thresholds = one_of(0.5, 0.3, 0.7, 0.25, 1 / 3, 0.0, 1.0, 0.05, -0.5)


def counts(engine, most):
    return st.integers(0, 70) if drawing.cost_of(engine) > 3 else st.integers(0, 70) | st.integers(0, most)


def run(draw, engine, function, *arrays, traced=True):
    """With drawn strides, where the engine has any. On a real GPU each new mix of them would be compiled."""
    if not isinstance(engine, Torch):
        return selection_cases.run(engine, function, *arrays, traced=traced)
    strides = (
        [draw(one_of(DENSE, SCATTERED))] * len(arrays)
        if compiles_triton(engine)
        else [draw(any_strides) for _ in arrays]
    )
    with drawing.on_threads(draw(one_of(1, 3))):
        return drawing.run(engine, lambda *tensors: function(*tensors, backend=engine.backend), arrays, None, strides)


@np.errstate(all="ignore")
def boxes_and_scores(draw, count, dtype):
    """Stretched and moved, so that boxes fall on all levels of the CPU's grid and coordinates lose digits."""
    make = draw(one_of(selection_cases.clustered, selection_cases.awkward, selection_cases.spoilt))
    boxes, scores = make(draw(seeds), count, np.float64)
    stretch = np.tile([draw(one_of(1, 1, 1e-3, 0.1, 37, 1e6)) for _ in "xy"], 2)
    return (boxes * stretch + draw(one_of(0, 0, -500, 1e6))).astype(dtype), scores.astype(dtype)


def classes(draw, *shape):
    labels = draw(st.lists(one_of(0, 1, 2, 80, -1, 2**31 - 1, -(2**31)), min_size=1, max_size=4))
    return np.random.default_rng(draw(seeds)).choice(labels, shape).astype(np.int32)


def nms_options(draw):
    return {"score_threshold": draw(one_of(None, None, 0.25, 0.0, -math.inf)), "pixel_offset": draw(one_of(0, 1))}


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
        boxes, scores = selection_cases.clustered(draw(seeds), draw(counts(engine, 100)), dtype)
        strangers = selection_cases.spoilt(draw(seeds), draw(st.integers(1, 40)), np.float32)
        with np.errstate(over="ignore"):
            apart = np.minimum(strangers[0] - 2000, -1000).astype(dtype), strangers[1].astype(dtype)
        options = {"method": "gaussian", "sigma": draw(one_of(0.5, 0.1, 3)), "score_threshold": None}

        def function(*arrays, backend):
            return regionops.soft_nms(*arrays, **options, backend=backend)

        picks, decayed = run(draw, engine, function, *map(np.concatenate, zip((boxes, scores), apart, strict=True)))
        own = picks < len(boxes)
        assert_same([picks[own], decayed[own]], run(draw, engine, function, boxes, scores))


def draw_proposal(draw, engine, dtype):
    """The lists of scores, deltas and anchors and the image sizes, and the options."""
    side = st.integers(0, 4 if drawing.cost_of(engine) > 3 else 14)
    levels = 2 if compiles_triton(engine) else draw(one_of(2, 1, 3))
    sides = [(3, 4) if draw(st.booleans()) else draw(st.tuples(side, side)) for _ in range(levels)]
    *lists, sizes = selection_cases.rpn_outputs(draw(seeds), draw(one_of(2, 1, 3)), sides, dtype, draw(one_of(2, 0)))
    random, share = np.random.default_rng(draw(seeds)), draw(one_of(0, 0.02, 0.2))
    for array in *lists[0], *lists[1]:
        places = random.random(array.shape) < share
        array[places] = random.choice([np.nan, np.inf, -np.inf, 6e4, -6e4], places.sum())
    options = nms_options(draw) | {
        "pre_nms_top_n": draw(st.none() | st.integers(0, 200)),
        "post_nms_top_n": draw(one_of(30, 300, 1, 0)),
        "iou_threshold": draw(thresholds),
        "min_size": draw(one_of(0, 1, 12)),
    }
    return *lists, sizes + np.int32(draw(one_of(9, 200))), options


def propose(draw, engine, scores, deltas, anchors, sizes, options, layout):
    levels = len(scores)
    maps = [array.transpose(0, 2, 3, 1) if layout == "NHWC" else array for array in (*scores, *deltas)]

    def function(sizes, *arrays, backend):
        lists = arrays[:levels], arrays[levels : 2 * levels], arrays[2 * levels :]
        return regionops.proposal(*lists, sizes, **options, layout=layout, backend=backend)

    return run(draw, engine, function, sizes, *maps, *anchors)


@each_engine
@each_type
def test_proposals_are_those_of_the_reference(for_all, engine, dtype):
    """Every exponential gives 0 or 1 here. Otherwise its last bit could put a box on either side of a threshold."""

    @for_all
    def check(draw):
        scores, deltas, anchors, sizes, options = draw_proposal(draw, engine, dtype)
        for level in deltas:
            level[:, 2::4], level[:, 3::4] = (
                np.where(abs(part) < 9, abs(part), part) for part in (level[:, 2::4], level[:, 3::4])
            )
        options["max_log_scale"] = 0.0
        boxes, best, found = propose(
            draw, engine, scores, deltas, anchors, sizes, options, draw(one_of("NCHW", "NHWC"))
        )
        for image, count in enumerate(found):
            maps = [[level[image] for level in each] for each in (scores, deltas)]
            assert_same(
                [boxes[image, :count], best[image, :count]], reference.proposal(*maps, anchors, sizes[image], **options)
            )
            assert not boxes[image, count:].any() and not best[image, count:].any()


@each_kernel
@each_type
@only("triton-interpreter", dtype=[])
def test_an_images_proposals_depend_on_neither_device_nor_layout_nor_the_other_images(for_all, engine, dtype):
    @for_all
    def check(draw):
        scores, deltas, anchors, sizes, options = draw_proposal(draw, engine, dtype)
        together = propose(draw, engine, scores, deltas, anchors, sizes, options, "NCHW")
        own = [draw(st.integers(0, len(sizes) - 1))]
        maps = ([level[own] for level in each] for each in (scores, deltas))
        assert_same(
            [result[own] for result in together], propose(draw, NUMBA, *maps, anchors, sizes[own], options, "NHWC")
        )
