"""The CPU's pooling kernels, where they change how they read, sum or write."""

import numpy as np
import pytest

from regionops.runtime.cpu import copies
from tests.ops.common.cases import POOLINGS, each_pooling
from tests.ops.common.pooling import problem
from tests.ops.roi_align.cases import ALIGN
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.engines import NUMBA, name_of
from tests.support.marks import only
from tests.support.tolerances import assert_close


@pytest.mark.parametrize("pooling", [ALIGN, MAXIMUM], ids=name_of)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@only(layout=["NHWC"])
def test_results_too_large_for_the_caches(pooling, layout):
    """A few boxes come again and again, on maps that are mostly empty, so that the oracle has little to do."""
    maps, boxes, gradient = problem(0, (1, 48, 20, 30), (7, 7), 1.0, count=8)
    boxes[:, 1:] = boxes[:, 1:].clip(0, 18)
    output, map_gradient = pooling.expected(maps, boxes, gradient, 1.0)[:2]
    repeats, margins = 225, [(0, 0), (0, 0), (0, 281), (0, 271)]
    maps, map_gradient = np.pad(maps, margins), np.pad(map_gradient, margins)
    boxes, output = np.tile(boxes, (repeats, 1)), np.tile(output, (repeats, 1, 1, 1))
    gradient = np.pad(gradient, [(0, len(boxes) - len(gradient)), (0, 0), (0, 0), (0, 0)])
    assert min(maps.nbytes, gradient.nbytes) >= copies.STREAMED_BYTES

    axes = (0, 1, 2, 3) if layout == "NCHW" else (0, 2, 3, 1)
    results = NUMBA(pooling, maps.transpose(axes), boxes, 7, gradient=gradient.transpose(axes), layout=layout)
    assert_close(results[:2], [output.transpose(axes), map_gradient.transpose(axes)])


@pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)
@pytest.mark.parametrize("output_size", [(1, 1), (2, 3), (5, 4), (3, 9)], ids=str)
def test_bins_of_every_size_beside_boxes_that_miss_one_axis(pooling, output_size):
    """Samples that lie far apart skip rows, and `roi_pool` rewards small and large bins differently."""
    maps, boxes, gradient = problem(1, (1, 37, 60, 40), output_size, 1.0, count=12)
    boxes[:4, 1:] = (-30, 1, -20, 58), (2, -30, 38, -20), (1, 20, 39, 45), (5.5, 25.5, 7, 27)
    for chosen in slice(4), slice(None):
        results = NUMBA(pooling, maps, boxes[chosen], output_size, gradient=gradient[chosen])
        assert_close(results, pooling.expected(maps, boxes[chosen], gradient[chosen], 1.0))


@each_pooling
def test_numpy_arrays_reversed_read_only_swapped_and_unaligned(pooling):
    maps, boxes, _ = problem(6, (2, 16, 6, 9), (3, 5), 1.0)

    def reversed_view(array):
        return np.broadcast_to(np.flip(np.flip(array).copy()), array.shape)

    def in_a_record(array):
        records = np.zeros(array.shape, [("flag", "u1"), ("value", "f4")])
        records["value"] = array
        return records["value"]

    for form in reversed_view, in_a_record, lambda array: array.astype(">f4"), np.asfortranarray:
        np.testing.assert_array_equal(pooling(form(maps), form(boxes), (3, 5)), pooling(maps, boxes, (3, 5)))
