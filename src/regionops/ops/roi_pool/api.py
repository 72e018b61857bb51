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
    """What `roi_pool` returns with `return_indices=True`.

    Attributes:
        output: The pooled features, `(K, C, height, width)`.
        indices: The position `y * W + x` of each maximum, or -1 for an empty bin. The shape is that of `output`.
    """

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
    """RoI max pooling: round each box to whole pixels, divide it into bins, and take the maximum of each bin.

    From "Fast R-CNN" (Girshick, 2015). The arguments and results match `torchvision.ops.roi_pool`.

    - Coordinates are rounded half away from zero. The pixels at `x2` and `y2` belong to the box.
    - If several pixels hold the maximum, the first in row-major order gets the bin's whole gradient.
    - NaN counts as larger than every number.
    - A bin outside the feature map gives zero.

    Args:
        input: The feature maps, `(N, C, H, W)`, in float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each image.
            Image index -1 marks a padding box, whose output is zero. A NaN or infinite coordinate makes the box's
            output NaN.
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        return_indices: Whether to return each bin's argmax too, as `y * W + x`, or -1 for an empty bin.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The pooled features, `(K, C, height, width)`. They are contiguous, and have the framework, dtype and device of
        `input`. With `return_indices=True`, the result is the named tuple `Pooled(output, indices)`. The indices are
        int64, or int32 in JAX without its 64-bit mode.

    Examples:
        >>> import numpy as np
        >>> from regionops import roi_pool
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
