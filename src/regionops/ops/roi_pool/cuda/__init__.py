"""RoI pool on the GPU."""

from regionops.ops.roi_pool.cuda import backward, forward

__all__ = ["backward", "forward"]
