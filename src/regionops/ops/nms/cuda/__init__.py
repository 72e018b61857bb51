"""NMS on the GPU."""

from regionops.ops.nms.cuda import forward, soft

__all__ = ["forward", "soft"]
