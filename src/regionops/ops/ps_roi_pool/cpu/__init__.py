"""Position-sensitive pooling on the CPU."""

from regionops.ops.ps_roi_pool.cpu import backward_input, backward_offset, forward

__all__ = ["backward_input", "backward_offset", "forward"]
