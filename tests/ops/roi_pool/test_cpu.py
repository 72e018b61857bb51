"""What only the Numba kernels of `roi_pool` have."""

import numpy as np
import pytest

import regionops


@pytest.mark.parametrize("channels", [1, 5, 37])
def test_the_first_of_equal_values_wins_even_if_they_are_infinite(channels):
    maps = np.full((1, channels, 4, 6), -np.inf, np.float32)
    maps[..., 1, 4] = maps[..., 2, 3] = 0
    indices = regionops.roi_pool(maps, np.float32([[0, 0, 1, 5, 3]]), (1, 2), return_indices=True).indices
    assert (indices == [6, 10]).all()
