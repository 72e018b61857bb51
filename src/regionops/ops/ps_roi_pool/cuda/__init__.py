"""Position-sensitive pooling on the GPU."""

from regionops.ops.ps_roi_pool.cuda.backward_input import deformed_map_gradient, map_gradient
from regionops.ops.ps_roi_pool.cuda.forward import deformed_forward, forward, offset_gradient

__all__ = ["deformed_forward", "deformed_map_gradient", "forward", "map_gradient", "offset_gradient"]
