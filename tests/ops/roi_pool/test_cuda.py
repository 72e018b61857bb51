"""What only the Triton kernels of `roi_pool` have."""

import itertools

import pytest

import regionops
from tests.ops.common.pooling import problem
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.engines import NUMBA, TRITON
from tests.support.tolerances import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("no_plans")]


def test_roi_pool_selects_the_same_bits_on_both_devices():
    count = 12 if "interpreter" in TRITON.name else 5000
    maps, boxes, _ = problem(4, (2, 9, 60, 70), (7, 7), 0.3, count=count)
    arguments = regionops.roi_pool, maps.round(), boxes.round(), 7, 0.3
    on_cpu, on_gpu = (engine(*arguments, return_indices=True) for engine in (NUMBA, TRITON))
    assert [result.tobytes() for result in on_cpu] == [result.tobytes() for result in on_gpu]


@pytest.mark.parametrize(
    ("channels", "is_sparse", "is_large"),
    [*itertools.product([1, 3, 8, 10, 40], [False, True], [False]), (40, False, True)],
)
def test_each_tiling_of_the_gradient_of_maxima(channels, is_sparse, is_large, choose):
    choose(is_sparse, is_large)
    maps, boxes, gradient = problem(5, (1, channels, 10, 18), (3, 5), 1.0, count=4)
    assert_close(
        TRITON(MAXIMUM, maps, boxes, (3, 5), gradient=gradient)[:2], MAXIMUM.expected(maps, boxes, gradient, 1.0)
    )
