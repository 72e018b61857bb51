"""Position-sensitive pooling on the GPU."""

from regionops.ops.ps_roi_pool.cuda import backward_input, backward_offset, forward

__all__ = ["backward_input", "backward_offset", "forward"]
