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
    """RoI align for rotated boxes. The bins turn with the box, so the output's x axis runs along the box's width.

    The results match mmcv's with `clockwise=False`, and detectron2's with `clockwise=False, degrees=True`. Only `input`
    gets a gradient.

    At angle 0, the output equals that of `roi_align` with the same `aligned`. The exception is a box that
    `aligned=False` enlarges to one pixel: here, such a box grows about its centre.

    Args:
        input: The feature maps, `(N, C, H, W)`, in float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 6)` rows of `(image index, cx, cy, w, h, angle)`, or a list with one `(K_i, 5)` array for each
            image. Image index -1 marks a padding box, whose output is zero. A NaN or infinite number makes the box's
            output NaN.
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from the boxes' centres and sides to feature map pixels, such as `1 / 16`.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The pooled features, `(K, C, height, width)`. They are contiguous, and have the framework, dtype and device of
        `input`.

    Examples:
        >>> import numpy as np
        >>> from regionops import roi_align_rotated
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
