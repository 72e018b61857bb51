"""RoI align and precise RoI pooling on the GPU."""

from regionops.ops.roi_average.cuda.averaging import forward
from regionops.ops.roi_average.cuda.slopes import box_gradient
from regionops.ops.roi_average.cuda.spreading import map_gradient

__all__ = ["box_gradient", "forward", "map_gradient"]
