"""RoI align and precise RoI pooling on the CPU."""

from regionops.ops.roi_align.cpu import backward_boxes, backward_input, forward

__all__ = ["backward_boxes", "backward_input", "forward"]
