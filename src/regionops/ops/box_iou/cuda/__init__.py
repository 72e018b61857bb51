"""Box overlap on NVIDIA GPUs."""

from regionops.ops.box_iou.cuda import backward, backward_rotated, forward, forward_rotated

__all__ = ["backward", "backward_rotated", "forward", "forward_rotated"]
