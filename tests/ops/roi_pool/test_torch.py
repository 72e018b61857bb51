"""What is particular to `roi_pool` in PyTorch."""

import pytest
import torch

import regionops


@pytest.mark.parametrize(
    ("rearranged", "box", "size", "total"),
    [
        (lambda: torch.randn(1, 40, 50, 256).contiguous(memory_format=torch.channels_last), 20, 7, 12544),
        (lambda: torch.randn(1, 3, 20, 20).transpose(1, 3), 1, 2, 12),
    ],
)
def test_roi_pool_of_nhwc_maps_whose_rows_lie_last_in_memory(device, rearranged, box, size, total):
    maps, boxes = rearranged().to(device).requires_grad_(), torch.tensor([[0.0, 0, 0, box, box]], device=device)
    regionops.roi_pool(maps, boxes, size, layout="NHWC").sum().backward()
    assert maps.grad.sum() == total
