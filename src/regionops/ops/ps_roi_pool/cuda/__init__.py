"""Position-sensitive pooling on the GPU."""

from regionops.ops.ps_pool.cuda.gathering import deformed_forward, forward, offset_gradient
from regionops.ops.ps_pool.cuda.spreading import deformed_map_gradient, map_gradient

__all__ = ["deformed_forward", "deformed_map_gradient", "forward", "map_gradient", "offset_gradient"]
