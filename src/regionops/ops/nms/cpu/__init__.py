"""NMS on the CPU."""

from regionops.ops.nms.cpu import forward, soft, soft_in_place

__all__ = ["forward", "soft", "soft_in_place"]
