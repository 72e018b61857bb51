"""The sort that Triton kernels share."""

import pytest
import torch

pytestmark = pytest.mark.triton


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs in the interpreter")
@pytest.mark.parametrize("length", [0, 1, 2, 3, 64, 65, 129, 200])
def test_the_sort_within_a_program(length):
    from regionops.runtime.cuda.sorting import sort_in_place

    values = torch.randperm(256, dtype=torch.int32) // 2
    expected = torch.cat([values[:length].sort().values, values[length:]])
    sort_in_place[(1,)](values, length)
    assert torch.equal(values, expected)
