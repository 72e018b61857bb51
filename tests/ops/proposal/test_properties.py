"""What holds for proposals on random sizes, strides, types, options and special values."""

import numpy as np
from hypothesis import strategies as st

import regionops
from tests.ops.nms.drawn import TRACED, each_type, nms_options, one_of, run, thresholds
from tests.ops.proposal import reference
from tests.ops.proposal.cases import rpn_outputs
from tests.support import drawing
from tests.support.drawing import assert_same, compiles_triton, seeds
from tests.support.engines import NUMBA, each_engine, each_kernel
from tests.support.marks import only

pytestmark = [only("torch", "torch-portable", "triton-interpreter", dtype=["float32"]), only(*TRACED, dtype=[])]


def draw_proposal(draw, engine, dtype):
    """The lists of scores, deltas and anchors and the image sizes, and the options."""
    side = st.integers(0, 4 if drawing.cost_of(engine) > 3 else 14)
    levels = 2 if compiles_triton(engine) else draw(one_of(2, 1, 3))
    sides = [(3, 4) if draw(st.booleans()) else draw(st.tuples(side, side)) for _ in range(levels)]
    *lists, sizes = rpn_outputs(draw(seeds), draw(one_of(2, 1, 3)), sides, dtype, draw(one_of(2, 0)))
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
