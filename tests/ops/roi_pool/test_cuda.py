"""What only the Triton kernels of `roi_pool` have."""

import itertools

import pytest

import regionops
from regionops.runtime.spec import smallest_fitting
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
def test_each_config_of_the_backward_pass(channels, is_sparse, is_large, forced, launches):
    from regionops.ops.roi_pool.cuda import backward

    forced.update(sparse=is_sparse)
    expected = smallest_fitting(backward._SPARSE_CONFIGS if is_sparse else backward._DENSE_CONFIGS, channels)
    if is_large:
        forced.update(large_map=True)
        expected = backward._WIDE_LARGE_CONFIG
    maps, boxes, gradient = problem(5, (1, channels, 10, 18), (3, 5), 1.0, count=4)
    results = TRITON(MAXIMUM, maps, boxes, (3, 5), gradient=gradient)
    assert_close(results[:2], MAXIMUM.expected(maps, boxes, gradient, 1.0))
    assert launches.argument("roi_pool_grad_input_kernel", "config") == expected
