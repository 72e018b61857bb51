"""Box overlap in stock operations. These have no loop, so they are the ONNX form too."""

from regionops.ops.box_iou.portable import rotated, upright

__all__ = ["rotated", "upright"]
