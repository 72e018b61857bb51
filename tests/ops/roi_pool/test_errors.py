"""What `roi_pool` refuses, beyond what all pooling does."""

import numpy as np
import pytest

import regionops


def test_options_of_one_operator():
    maps, boxes = np.ones((2, 4, 8, 8), np.float32), np.array([[0, 1, 1, 6, 6]], np.float32)
    with pytest.raises((TypeError, ValueError), match="roi_pool: return_indices must be"):
        regionops.roi_pool(maps, boxes, 2, return_indices="yes")
