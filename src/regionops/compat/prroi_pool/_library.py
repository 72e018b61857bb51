"""TensorFlow's `libprecise_roi_pooling.so`, for a checkout's own Python to load. The names are TensorFlow's doing."""

import tensorflow as tf

from regionops.compat import _registered_gradients
from regionops.core.namespace import Array
from regionops.ops.roi_align.api import prroi_pool

__all__ = ["precise_ro_i_pooling", "precise_ro_i_pooling_grad"]


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def precise_ro_i_pooling(
    features: Array,
    rois: Array,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Array:
    def forward(features: Array, rois: Array) -> Array:
        return _pool(features, rois, pooled_height, pooled_width, spatial_scale, data_format)

    attributes = {"pooled_height": pooled_height, "pooled_width": pooled_width, "spatial_scale": spatial_scale}
    with tf.name_scope(name or "PreciseRoIPooling"):
        return _registered_gradients.call(
            "PreciseRoIPooling", forward, (features, rois), attributes | {"data_format": data_format}
        )


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def precise_ro_i_pooling_grad(
    features: Array,
    rois: Array,
    pooled_features: Array,
    pooled_features_diff: Array,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    data_format: str = "NCHW",
    name: str | None = None,
) -> list[Array]:
    """The gradients of features and rois."""
    with tf.name_scope(name or "PreciseRoIPoolingGrad"):
        features, rois = inputs = [tf.convert_to_tensor(features), tf.convert_to_tensor(rois)]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            pooled = _pool(features, rois, pooled_height, pooled_width, spatial_scale, data_format)
        return list(tape.gradient(pooled, inputs, tf.convert_to_tensor(pooled_features_diff)))


def _pool(features: Array, rois: Array, height: int, width: int, scale: float, data_format: str) -> Array:
    """The original truncates image indices."""
    features, rois = tf.convert_to_tensor(features), tf.convert_to_tensor(rois)
    if rois.dtype.is_floating:
        index = tf.stop_gradient(rois[:, :1])
        rois = tf.concat([tf.where(index < 0, tf.math.ceil(index), tf.floor(index)), rois[:, 1:]], 1)
    return prroi_pool(features, rois, (height, width), scale, layout=data_format)
