"""Box overlap on the CPU."""

from regionops.ops.box_iou.cpu import backward, backward_rotated, forward, forward_rotated

__all__ = ["backward", "backward_rotated", "forward", "forward_rotated"]
