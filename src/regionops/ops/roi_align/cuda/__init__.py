"""RoI align and precise RoI pooling on the GPU."""

from regionops.ops.roi_align.cuda.backward_boxes import box_gradient
from regionops.ops.roi_align.cuda.backward_input import map_gradient
from regionops.ops.roi_align.cuda.forward import forward

__all__ = ["box_gradient", "forward", "map_gradient"]
