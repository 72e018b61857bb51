"""Rotated RoI align on NVIDIA GPUs."""

from regionops.ops.roi_align_rotated.cuda import backward, forward

__all__ = ["backward", "forward"]
