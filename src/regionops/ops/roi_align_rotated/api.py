"""`roi_align_rotated`."""

from typing import TypeVar, cast

from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments, pooling
from regionops.ops.common.pooling import Boxes, OutputSize
from regionops.ops.common.rotated import angle_options
from regionops.ops.roi_align_rotated.op import ROI_ALIGN_ROTATED
from regionops.ops.roi_align_rotated.shapes import NAME, Inputs, Options

Map = TypeVar("Map")


def roi_align_rotated(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    *,
    degrees: bool = False,
    clockwise: bool = True,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """`roi_align` of rotated boxes. The bins turn with the box, so the result's columns run along its width.

    With `clockwise=False` the numbers are mmcv's, and with `degrees=True` as well, detectron2's. At angle 0 it equals
    `roi_align` with the same `aligned`, except that a box which is made one pixel wide grows about its centre. Only
    `input` gets a gradient.

    Args:
        input: The maps, `(N, C, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 6)` rows of `(image index, cx, cy, w, h, angle)`, or a list with one `(K_i, 5)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite number gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Map pixels for each unit of the boxes' centres and sides.
        sampling_ratio: Samples for each bin and axis. If not positive, the bin's size in pixels, rounded up.
        aligned: Whether the centre of pixel `k` lies at coordinate `k + 0.5`. If false, it lies at
            `k`, and boxes are made at least one pixel high and wide.
        degrees: Whether angles are in degrees, and not in radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input` and of the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)`, contiguous, in the framework, type and device of `input`.

    Example:
        >>> import numpy as np
        >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        >>> roi_align_rotated(ramp, np.array([[0, 2, 2, 4, 4, 90]]), 2, degrees=True)[0, 0]
        array([[ 4.5, 12.5],
               [ 2.5, 10.5]], dtype=float32)
    """
    options = Options(
        *pooling.pooling_options(NAME, output_size, spatial_scale, layout),
        arguments.integer(NAME, "sampling_ratio", sampling_ratio),
        arguments.flag(NAME, "aligned", aligned),
        *angle_options(NAME, degrees, clockwise),
    )
    framework, boxes = pooling.map_and_boxes(NAME, input, boxes, pooling.ROTATED)
    outputs = framework.apply(ROI_ALIGN_ROTATED, options, resolve_backend(NAME, backend), Inputs(input, boxes))
    return cast(Map, outputs.output)
