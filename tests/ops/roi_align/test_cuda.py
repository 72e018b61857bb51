"""What only the Triton kernels of the averaging operators have."""

import numpy as np
import pytest

from tests.ops.common.cases import POOLINGS
from tests.ops.common.pooling import problem
from tests.ops.roi_align import multiscale
from tests.support.engines import TRITON, name_of
from tests.support.tolerances import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("no_plans")]


@pytest.mark.parametrize("pooling", [POOLINGS[1], POOLINGS[2]], ids=name_of)
@pytest.mark.parametrize("has_large_bins", [False, True])
def test_each_way_of_averaging_a_few_channels(pooling, has_large_bins, forced, launches):
    forced.update(large_bins=has_large_bins)
    maps, boxes, gradient = problem(6, (2, 3, 9, 21), (3, 2), 1.0, count=3)
    assert_close(TRITON(pooling, maps, boxes, (3, 2)), pooling.expected(maps, boxes, gradient, 1.0)[:1])
    kernel = "roi_align_forward_large_bins_kernel" if has_large_bins else "roi_align_forward_table_kernel"
    assert [launch.kernel.__name__ for launch in launches] == ["roi_align_weights_kernel", kernel]


@pytest.mark.usefixtures("short_splits")
def test_a_pyramid_in_splits(launches):
    arrays = multiscale.problem(2, count=7)
    assert_close(multiscale.run(TRITON, *arrays), multiscale.expected(*arrays, sampling_ratio=2))
    assert len(launches.of("reduce_partials_kernel")) == len(arrays[0])


@pytest.mark.usefixtures("small_hot_tiles")
@pytest.mark.slow
def test_hot_tiles_of_a_pyramid(launches):
    pyramid, boxes, gradient = multiscale.problem(2, count=12)
    arrays = pyramid, np.tile(boxes[:4], (3, 1)), gradient
    assert_close(multiscale.run(TRITON, *arrays), multiscale.expected(*arrays, sampling_ratio=2))
    assert launches.argument("roi_align_grad_input_kernel", "index").hot.num_probes == 12
