"""`roi_pooling.so`, for a checkout's own Python to load."""

import tensorflow as tf

from regionops.compat import _registered_gradients
from regionops.compat.roi_pooling_layer import roi_pooling_op
from regionops.compat.roi_pooling_layer.roi_pooling_op import RoiPool, roi_pool_grad
from regionops.core.namespace import Array

__all__ = ["roi_pool", "roi_pool_grad"]


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def roi_pool(
    bottom_data: Array,
    bottom_rois: Array,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    name: str | None = None,
) -> RoiPool:
    def forward(maps: Array, rois: Array) -> Array:
        return roi_pooling_op.roi_pool(maps, rois, pooled_height, pooled_width, spatial_scale, name)

    attributes = {"pooled_height": pooled_height, "pooled_width": pooled_width, "spatial_scale": spatial_scale}
    return RoiPool(*_registered_gradients.call("RoiPool", forward, (bottom_data, bottom_rois), attributes))
