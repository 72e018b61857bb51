"""Every array of every operator, upstream gradients included, in every order of strides and both layouts.

The property tests draw strides at random, and so meet any one order, layout and array only now and then.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import regionops
from regionops.compat import mxnet
from tests.support import drawing
from tests.support.drawing import DENSE, PORTABLE, Strides
from tests.support.engines import NUMBA, TRITON, name_of
from tests.support.tolerances import TOLERANCES

pytestmark = pytest.mark.usefixtures("both_ways")

ORDERS = list(itertools.permutations(range(4)))
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def boxes_of(*shape):
    corners = RANDOM.uniform(0, 2, (*shape, 2))
    return np.concatenate([corners, corners + RANDOM.uniform(1, 3, corners.shape)], -1).astype(np.float32)


MAPS, ROIS = normal(2, 36, 5, 7), np.column_stack([np.float32([1, 0, 1]), boxes_of(3)])
BOXES, SCORES, CLASSES = boxes_of(2, 9), abs(normal(2, 9)), RANDOM.integers(0, 2, (2, 9))


class Case(NamedTuple):
    """`function(*arrays, layout=..., backend=...)`. `maps` lists the arrays whose axes follow the layout."""

    name: str
    function: object
    arrays: tuple
    maps: tuple = ()
    has_gradient: bool = True


def pooling(function, **options):
    return Case(
        function.__name__, lambda *arrays, **rest: function(*arrays, (2, 3), **options, **rest), (MAPS, ROIS), (0,)
    )


def selection(function, *arrays):
    return Case(
        function.__name__, lambda *given, layout, backend: function(*given, 0.3, backend=backend), arrays, (), False
    )


def _pyramid(fine, coarse, rois, **options):
    return regionops.multiscale_roi_align([fine, coarse], rois, (2, 3), (1, 0.5), canonical_scale=16, **options)


def _deformed(maps, rois, offset, **options):
    return regionops.deform_ps_roi_pool(maps, rois, offset, (2, 3), group_size=(2, 3), sample_per_part=2, **options)


def _convolution(maps, offset, weight, mask, **options):
    return regionops.deform_conv2d(maps, offset, weight, None, 1, 0, 1, mask, **options)


def _padded(boxes, scores, idxs, layout, backend):
    return regionops.padded_nms(boxes, scores, 0.3, 5, idxs=idxs, backend=backend)


def _proposal(*arrays, **options):
    return regionops.proposal(*arrays, post_nms_top_n=9, **options)


def _mxnet_proposal(*arrays, layout, backend):
    return mxnet.MultiProposal(*arrays, 30, 9, 0.7, 1, scales=[2], feature_stride=4)


CONVOLVED = normal(2, 8, 5, 7), normal(2, 12, 4, 5), normal(3, 8, 2, 3), normal(2, 6, 4, 5)
PROPOSED = normal(2, 3, 5, 7), 0.2 * normal(2, 12, 5, 7), 4 * boxes_of(5, 7, 3), np.float32([[20, 28], [18, 25]])
CASES = [
    pooling(regionops.roi_pool),
    pooling(regionops.roi_align, box_grad=True),
    pooling(regionops.prroi_pool),
    pooling(regionops.ps_roi_pool),
    pooling(regionops.ps_roi_align),
    Case("multiscale_roi_align", _pyramid, (MAPS, normal(2, 36, 3, 4), ROIS), (0, 1)),
    Case("deform_ps_roi_pool", _deformed, (MAPS, ROIS, normal(3, 4, 2, 3)), (0, 2)),
    Case("deform_conv2d", _convolution, CONVOLVED, (0, 1, 3)),
    Case("proposal", _proposal, PROPOSED, (0, 1), False),
    Case("MultiProposal", _mxnet_proposal, (normal(2, 6, 5, 7), PROPOSED[1], np.float32([[20, 28, 1]] * 2)), (), False),
    Case("padded_nms", _padded, (BOXES, SCORES, CLASSES), (), False),
    selection(regionops.nms, BOXES[0], SCORES[0]),
    selection(regionops.batched_nms, BOXES[0], SCORES[0], CLASSES[0]),
    selection(regionops.soft_nms, BOXES[0], SCORES[0]),
]


def arrangements(arrays):
    """Each order for all arrays at once, and then for each array alone."""
    yield from ([Strides(order)] * len(arrays) for order in ORDERS)
    for place, array in enumerate(arrays):
        for order in itertools.permutations(range(array.ndim)):
            yield [Strides(order) if other == place else DENSE for other in range(len(arrays))]


def in_layout(case, layout):
    """The function, its arrays, and the upstream gradient if there is one."""

    def function(*arrays, backend):
        results = case.function(*arrays, layout=layout, backend=backend)
        return results if isinstance(results, tuple) else (results,)

    is_moved = [layout == "NHWC" and place in case.maps for place in range(len(case.arrays))]
    arrays = [
        np.moveaxis(each, 1, 3).copy() if moves else each for each, moves in zip(case.arrays, is_moved, strict=True)
    ]
    gradient = np.cos(function(*arrays, backend="portable")[0]) if case.has_gradient else None
    return function, arrays, gradient


def assert_close(results, expected):
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=TOLERANCES["float32"] * abs(wanted).max(), strict=True)


each_case = pytest.mark.parametrize(
    ("case", "layout"),
    [(case, layout) for case in CASES for layout in ("NCHW", "NHWC")[: 1 + bool(case.maps)]],
    ids=lambda value: getattr(value, "name", value),
)


@each_case
@pytest.mark.parametrize("engine", [NUMBA, TRITON, PORTABLE], ids=name_of)
@pytest.mark.only("triton-interpreter", "torch-portable", case=[])
def test_every_order_of_strides(engine, case, layout):
    function, arrays, gradient = in_layout(case, layout)
    expected = drawing.run(PORTABLE, lambda *given: function(*given, backend="portable"), arrays, gradient)
    for strides in arrangements([*arrays, *([gradient] if case.has_gradient else [])]):
        found = drawing.run(engine, lambda *given: function(*given, backend=engine.backend), arrays, gradient, strides)
        assert_close(found, expected)


@each_case
def test_every_order_of_strides_in_numpy(case, layout):
    def arranged(array, strides):
        order = [axis for axis in strides.order if axis < array.ndim]
        return array.transpose(order).copy().transpose(np.argsort(order))

    function, arrays, _ = in_layout(case, layout)
    expected = function(*arrays, backend="portable")
    for strides in arrangements(arrays):
        assert_close(function(*map(arranged, arrays, strides), backend="kernel"), expected)


@each_case
def test_a_masked_array_is_refused_in_every_place(case, layout):
    function, arrays, _ = in_layout(case, layout)
    for place, array in enumerate(arrays):
        with pytest.raises(TypeError, match=rf"^{case.name}: \S+ must not be a masked array"):
            function(*arrays[:place], np.ma.masked_less(array, 0), *arrays[place + 1 :], backend=None)
