"""The `RoiPool` and `RoiPoolGrad` operations, for TensorFlow: eagerly, in `tf.function` and in version 1 graphs."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import known
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.tensorflow import TENSORFLOW
from regionops.ops.common import arguments, pooling
from regionops.ops.common.maps import MAX_COUNT
from regionops.ops.roi_pool.op import FORWARD, ROI_POOL_WITH_ARGMAX
from regionops.ops.roi_pool.shapes import Inputs, PoolOptions
from regionops.runtime.spec import Spec, arithmetic_type

__all__ = ["roi_pool", "roi_pool_grad"]

_LOWEST = -3.4028234663852886e38  # of float32. The original's search starts from it in float64 too.


class RoiPool(NamedTuple):
    top_data: Array
    argmax: Array


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def roi_pool(
    bottom_data: Array,
    bottom_rois: Array,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    name: str | None = None,
) -> RoiPool:
    """`regionops.roi_pool` with channels last, and with the original's argmax.

    Args:
        bottom_data: The maps, `(N, H, W, C)`.
        bottom_rois: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`. The index is truncated to an integer.
        pooled_height: The number of rows of bins.
        pooled_width: The number of columns of bins.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        name: The name in a graph of the operation that gives the results.

    Returns:
        The named tuple `(top_data, argmax)`, both `(K, pooled_height, pooled_width, C)`. `argmax` is int32, and
        holds `(y * W + x) * C + c` for each bin's maximum, or -1 if it has none.
    """
    operator = "roi_pool"
    options = _options(operator, pooled_height, pooled_width, spatial_scale)
    with tf.name_scope(name or "RoiPool") as scope:
        maps, rois = _maps_and_rois(operator, bottom_data, bottom_rois)
        framework, rois = pooling.map_and_boxes(operator, maps, rois)
        top_data, pixels = framework.apply(
            ROI_POOL_WITH_ARGMAX, options, resolve_backend(operator, None), Inputs(maps, rois)
        )
        if top_data.dtype.size >= 4:
            has_no_maximum = (top_data <= _LOWEST) & tf.math.is_finite(top_data)
            top_data = tf.where(has_no_maximum, tf.constant(_LOWEST, top_data.dtype), top_data)
            pixels = tf.where(has_no_maximum, -1, pixels)
        channels = tf.shape(maps)[3]
        argmax = tf.maximum(pixels * channels + tf.range(channels), -1)  # pixel -1 is negative in every channel
        return RoiPool(*tf.identity_n([top_data, argmax], name=scope))


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def roi_pool_grad(
    bottom_data: Array,
    bottom_rois: Array,
    argmax: Array,
    grad: Array,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    name: str | None = None,
) -> Array:
    """Add each element of `grad` to the element of its box's image that `argmax` names.

    An `argmax` outside the image and a box that names no image add nothing. Only the shape and type of `bottom_data`
    and the image indices of `bottom_rois` matter. The other arguments are as in `roi_pool`.

    Returns:
        The gradient of `bottom_data`, `(N, H, W, C)`.
    """
    operator = "roi_pool_grad"
    options = _options(operator, pooled_height, pooled_width, spatial_scale)
    with tf.name_scope(name or "RoiPoolGrad") as scope:
        maps, rois = _maps_and_rois(operator, bottom_data, bottom_rois)
        (pooled,) = FORWARD.output_specs(options, [_spec(maps), _spec(rois)], Check(operator))
        argmax = arguments.whole(operator, "argmax", _tensor(operator, "argmax", argmax, *pooled.shape), TENSORFLOW)
        grad = _tensor(operator, "grad", grad, *pooled.shape)
        grad = arguments.real(operator, "grad", grad, TENSORFLOW, arithmetic_type(pooled.dtype))
        sizes = TENSORFLOW.namespace.shape(rois)[0], *pooled.shape[1:3], TENSORFLOW.namespace.shape(maps)[3]
        check = TENSORFLOW.check(operator)
        check.shape("argmax", argmax, *sizes)
        check.shape("grad", grad, *sizes)
        argmax, grad = check.guard(argmax), check.guard(grad)

        # The kernel looks for an argmax in its own box and channel alone, so it could not follow every argmax.
        shape = tf.shape(maps, tf.int64)
        image, element, elements = rois[:, :1, None, None], tf.cast(argmax, tf.int64), tf.reduce_prod(shape[1:])
        is_named = (image >= 0) & (image < tf.cast(shape[0], image.dtype)) & (element >= 0) & (element < elements)
        targets = tf.where(is_named, tf.cast(image, tf.int64) * elements + element, tf.constant(-1, tf.int64))
        sums = tf.math.unsorted_segment_sum(grad, targets, shape[0] * elements)  # drops negative targets
        gradient = tf.ensure_shape(tf.reshape(sums, shape), maps.shape)
        return tf.identity(tf.cast(gradient, maps.dtype), name=scope)


def _options(operator: str, height: object, width: object, scale: object) -> PoolOptions:
    bins = arguments.integer(operator, "pooled_height", height), arguments.integer(operator, "pooled_width", width)
    return PoolOptions(*bins, arguments.number(operator, "spatial_scale", scale), "NHWC")


def _maps_and_rois(operator: str, bottom_data: Array, bottom_rois: Array) -> tuple[Array, Array]:
    maps = _tensor(operator, "bottom_data", bottom_data, "N", "H", "W", "C")
    sizes = maps.shape.as_list()[1:]
    if known(*sizes) and math.prod(sizes) > MAX_COUNT:
        raise ValueError(
            f"{operator}: an int32 argmax can number {MAX_COUNT} elements in an image of bottom_data, "
            f"got {math.prod(sizes)}"
        )
    rois = _tensor(operator, "bottom_rois", bottom_rois, "K", 5)
    rois = arguments.real(operator, "bottom_rois", rois, TENSORFLOW, arithmetic_type(maps.dtype.name))
    index = tf.stop_gradient(rois[:, :1])
    return maps, tf.concat([tf.where(index < 0, tf.math.ceil(index), tf.floor(index)), rois[:, 1:]], 1)


def _tensor(operator: str, argument: str, value: object, *wanted: Any) -> Array:
    """A tensor of the wanted shape. Callers' boxes come from `tf.py_func`, whose results have not even a rank."""
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank is not None:
        Check(operator).shape(argument, _spec(tensor), *wanted)
    return tf.ensure_shape(tensor, [size if known(size) else None for size in wanted])


def _spec(tensor: Array) -> Spec:
    return Spec(tuple(tensor.shape.as_list()), tensor.dtype.base_dtype.name)
