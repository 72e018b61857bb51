"""NMS on the CPU."""

from regionops.ops.nms.cpu import forward, soft

__all__ = ["forward", "soft"]
