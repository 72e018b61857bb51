"""Rotated RoI align on the CPU."""

from regionops.ops.roi_align_rotated.cpu import backward, forward, maximum

__all__ = ["backward", "forward", "maximum"]
