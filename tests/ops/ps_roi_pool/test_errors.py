"""What position-sensitive pooling refuses, beyond what all pooling does."""

import numpy as np
import pytest
import torch

import regionops
import regionops.torch
from tests.support.engines import to_torch

MAPS, BOXES, OFFSET = np.zeros((1, 12, 4, 4), "f4"), np.zeros((3, 5), "f4"), np.zeros((3, 2, 2, 2), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group_size": 3}, ValueError, r"input must have shape \(N, C, H, W\) with C a multiple of 9 for group_size"),
        ({"group_size": 0}, ValueError, "group_size must be between 1 and 4096"),
        ({"group_size": 1.5}, TypeError, "group_size must be an integer"),
        ({"part_size": 3}, ValueError, r"offset must have shape \(K, 2 \* classes, 3, 3\) .* got \(3, 2, 2, 2\)"),
        ({"part_size": 3, "layout": "NHWC"}, ValueError, r"offset must have shape \(K, 3, 3, 2 \* classes\)"),
        ({"part_size": 0, "offset": OFFSET[:, :, :0, :0]}, ValueError, "part_size must be between 1 and 4096"),
        ({"offset": OFFSET[0]}, ValueError, r"offset must have shape \(K, 2 \* classes, 2, 2\)"),
        ({"offset": OFFSET[:2]}, ValueError, r"offset must have shape \(3, 2 \* classes, 2, 2\), got \(2, 2, 2, 2\)"),
        ({"offset": OFFSET[:, :1]}, ValueError, r"offset must have shape \(3, 2 \* classes, 2, 2\)"),
        ({"offset": OFFSET[:, :0]}, ValueError, r"offset must have shape \(3, 2 \* classes, 2, 2\)"),
        (
            {"offset": OFFSET.repeat(5, 1)},
            ValueError,
            "offset must .* share the 12 output channels evenly, got .3, 10,",
        ),
        ({"offset": OFFSET.astype(complex)}, TypeError, "offset must hold floats or integers, got complex"),
        ({"part_size": -5, "offset": None}, ValueError, "part_size must be between 1 and 4096"),
        ({"output_size": 0}, ValueError, "output_size must be between 1 and 4096"),
        ({"offset": torch.zeros(3, 2, 2, 2)}, TypeError, "offset must be a NumPy array like input, or None"),
        ({"offset": None, "boxes": BOXES[0, 0, ...]}, ValueError, r"boxes must have shape \(K, 5\)"),
        ({"sample_per_part": 0}, ValueError, "sample_per_part must be between 1 and 1024, got 0"),
        ({"trans_std": np.nan}, ValueError, "trans_std must be finite, got nan"),
        ({"layout": "CHW"}, ValueError, "layout must be 'NCHW' or 'NHWC'"),
    ],
)
def test_what_deformable_pooling_refuses(changes, error, message):
    with pytest.raises(error, match=f"^deform_ps_roi_pool: {message}"):
        regionops.deform_ps_roi_pool(**{"input": MAPS, "boxes": BOXES, "offset": OFFSET, "output_size": 2} | changes)


def test_other_errors():
    for operator in regionops.ps_roi_pool, regionops.ps_roi_align:
        with pytest.raises(ValueError, match=rf"{operator.__name__}: .* multiple of 9 for output_size \(3, 3\), got"):
            operator(MAPS, BOXES, 3)
    with pytest.raises(ValueError, match="ps_roi_align: sampling_ratio must be at most 1024, got 1025"):
        regionops.ps_roi_align(MAPS, BOXES, 2, 1.0, 1025)
    with pytest.raises(ValueError, match="deform_ps_roi_pool: offset must be on the device of input"):
        regionops.deform_ps_roi_pool(to_torch(MAPS), to_torch(BOXES), to_torch(OFFSET, "meta"), 2)
    maps, boxes, offset = (
        torch.empty(shape, device="meta") for shape in ((1, 4096, 1, 1), (2**20, 5), (2**20, 8192, 1, 1))
    )
    with pytest.raises(ValueError, match="at most 2147483647 bins in all boxes and classes together"):
        regionops.deform_ps_roi_pool(maps, boxes, offset, 1)
