"""RoI pool on the CPU."""

from regionops.ops.roi_pool.cpu import backward, forward

__all__ = ["backward", "forward"]
