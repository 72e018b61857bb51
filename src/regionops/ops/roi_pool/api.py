"""`roi_pool`."""

from typing import Any, Generic, Literal, TypeVar, overload

from typing_extensions import NamedTuple

from regionops.core.namespace import Array
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments, pooling
from regionops.ops.common.pooling import Boxes, OutputSize
from regionops.ops.roi_pool.op import ROI_POOL, ROI_POOL_WITH_ARGMAX
from regionops.ops.roi_pool.shapes import Inputs, PoolOptions

Map = TypeVar("Map")

_NAME = "roi_pool"


class Pooled(NamedTuple, Generic[Map]):
    output: Map
    indices: Map


@overload
def roi_pool(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = ...,
    *,
    return_indices: Literal[False] = ...,
    layout: str = ...,
    backend: str | None = ...,
) -> Map: ...
@overload
def roi_pool(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = ...,
    *,
    return_indices: Literal[True],
    layout: str = ...,
    backend: str | None = ...,
) -> Pooled[Map]: ...
def roi_pool(
    input: Array,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    *,
    return_indices: bool = False,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Any:
    """Round each box to whole pixels, divide it into bins, and take the largest value in each bin.

    From "Fast R-CNN" (Girshick, 2015), with the arguments and numbers of `torchvision.ops.roi_pool`. Halves round
    away from zero, and both ends belong to the box. Of equal values the first in row-major order wins, and gets
    the bin's whole gradient. A NaN beats every number. A bin that lies off the map gives zero.

    Args:
        input: The maps, `(N, C, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        return_indices: Whether to return each bin's argmax too, as `y * W + x`, or -1 if it has none.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input` and of the results.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)`, contiguous, in the framework, type and device of `input`. With `return_indices`,
        the named tuple `(output, indices)`; indices are int64, or int32 in JAX without its 64-bit mode.

    Example:
        >>> import numpy as np
        >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        >>> roi_pool(ramp, np.array([[0, 0, 0, 3, 3]]), 2)[0, 0]
        array([[ 5.,  7.],
               [13., 15.]], dtype=float32)
    """
    options = PoolOptions(*pooling.pooling_options(_NAME, output_size, spatial_scale, layout))
    backend = resolve_backend(_NAME, backend)
    framework, boxes = pooling.map_and_boxes(_NAME, input, boxes)
    if not arguments.flag(_NAME, "return_indices", return_indices):
        return framework.apply(ROI_POOL, options, backend, Inputs(input, boxes)).output
    output, argmax = framework.apply(ROI_POOL_WITH_ARGMAX, options, backend, Inputs(input, boxes))
    if layout == "NCHW":
        argmax = framework.namespace.transpose(argmax, (0, 3, 1, 2))
    return Pooled(output, framework.namespace.astype(argmax, "int64"))
