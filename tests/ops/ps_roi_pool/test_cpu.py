"""The Numba kernels of position-sensitive pooling."""

import numpy as np

from tests.ops.ps_roi_pool.cases import DEFORM
from tests.ops.ps_roi_pool.running import check
from tests.support.engines import NUMBA


def test_numpy_arrays_reversed_and_read_only():
    arrays, _ = DEFORM.problem(6)
    views = [np.broadcast_to(np.flip(np.flip(array).copy()), array.shape) for array in arrays]
    np.testing.assert_array_equal(DEFORM(*views), DEFORM(*arrays))


def test_the_offsets_gradient_for_a_few_boxes_on_a_large_map():
    check(NUMBA, DEFORM, *DEFORM.problem(17, sides=(150, 160), count=3))
