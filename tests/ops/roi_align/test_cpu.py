"""What only the Numba kernels of the averaging operators have."""

import numpy as np
import pytest

from tests.ops.common.pooling import problem
from tests.ops.roi_align.cases import ALIGN, PRECISE
from tests.support.engines import name_of
from tests.support.marks import only
from tests.support.tolerances import assert_close


@pytest.mark.parametrize("pooling", [ALIGN, PRECISE], ids=name_of)
@pytest.mark.parametrize(("channels", "dtype"), [(64, "float32"), (301, "float32"), (45, "float64")])
@only(dtype=["float32"])
def test_channels_last_maps_with_whole_vectors_in_a_pixel(pooling, channels, dtype):
    maps, boxes, gradient = problem(2, (2, channels, 9, 11), (3, 5), 1.0, dtype, awkward=True)
    expected = pooling.expected(maps, boxes, gradient, 1.0)[0]
    boxes[0, 0], boxes[1, 2], expected[0], expected[1] = -1, np.nan, 0, np.nan
    output = pooling(np.moveaxis(np.moveaxis(maps, 1, -1).copy(), -1, 1), boxes, (3, 5))
    assert_close([output], [expected])
    np.testing.assert_array_equal(output, pooling(maps, boxes, (3, 5)))
