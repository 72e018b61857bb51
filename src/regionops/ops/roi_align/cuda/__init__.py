"""RoI align and precise RoI pooling on the GPU."""

from regionops.ops.roi_align.cuda import backward_boxes, backward_input, forward

__all__ = ["backward_boxes", "backward_input", "forward"]
