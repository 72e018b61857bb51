"""`ps_roi_pool`, `ps_roi_align` and `deform_ps_roi_pool`."""

from typing import TypeVar, cast

from regionops.core.namespace import Array
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments, pooling
from regionops.ops.common.maps import check_layout, in_layout
from regionops.ops.common.pooling import Boxes, OutputSize
from regionops.ops.ps_roi_pool.op import DEFORM_PS_ROI_POOL, PS_ROI_ALIGN, PS_ROI_POOL
from regionops.ops.ps_roi_pool.shapes import AlignOptions, DeformInputs, DeformOptions, Inputs, PoolOptions

Map = TypeVar("Map")


def ps_roi_pool(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    *,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """Position-sensitive RoI pooling: average the pixels of each bin, with separate input channels for each bin.

    From "R-FCN" (Dai et al., 2016). The arguments and results match `torchvision.ops.ps_roi_pool`. Output channel `c`
    of bin `(i, j)` reads input channel `(c * height + i) * width + j`.

    - Coordinates are rounded to whole pixels, half away from zero. The pixels at `x2` and `y2` lie outside the box.
    - The last row and the last column of `input` are never read.
    - A bin with no pixels gives zero.

    Args:
        input: The score maps, `(N, C * height * width, H, W)`, in float32, float64, float16 or bfloat16, with any
            strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each image.
            Image index -1 marks a padding box, whose output is zero. A NaN or infinite coordinate makes the box's
            output NaN.
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The pooled features, `(K, C, height, width)`. They are contiguous, and have the framework, dtype and device of
        `input`.

    Examples:
        >>> import numpy as np
        >>> from regionops import ps_roi_pool
        >>> numbered = np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1) * np.ones((5, 5), np.float32)
        >>> ps_roi_pool(numbered, np.array([[0, 0, 0, 4, 4]]), 2)[0, 0]
        array([[0., 1.],
               [2., 3.]], dtype=float32)
    """
    name = "ps_roi_pool"
    options = PoolOptions(*pooling.pooling_options(name, output_size, spatial_scale, layout))
    framework, boxes = pooling.map_and_boxes(name, input, boxes)
    return cast(Map, framework.apply(PS_ROI_POOL, options, resolve_backend(name, backend), Inputs(input, boxes)).output)


def ps_roi_align(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    *,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """Position-sensitive RoI align: average bilinear samples in each bin, with separate input channels for each bin.

    From "Light-Head R-CNN" (Li et al., 2017). The arguments and results match `torchvision.ops.ps_roi_align`.

    Samples are placed as in `roi_align` with `aligned=True`. Channels are assigned to bins as in `ps_roi_pool`. A bin
    with no samples gives zero. Coordinates and sums are computed in float64 if `input` is float64, and otherwise in
    float32.

    Args:
        input: The score maps, `(N, C * height * width, H, W)`, in float32, float64, float16 or bfloat16, with any
            strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each image.
            Image index -1 marks a padding box, whose output is zero. A NaN or infinite coordinate makes the box's
            output NaN.
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The pooled features, `(K, C, height, width)`. They are contiguous, and have the framework, dtype and device of
        `input`.

    Examples:
        >>> import numpy as np
        >>> from regionops import ps_roi_align
        >>> ramps = np.arange(64, dtype=np.float32).reshape(1, 4, 4, 4)
        >>> ps_roi_align(ramps, np.array([[0, 0, 0, 4, 4]]), 2)[0, 0]
        array([[ 2.5, 20.5],
               [42.5, 60.5]], dtype=float32)
    """
    name = "ps_roi_align"
    options = AlignOptions(
        *pooling.pooling_options(name, output_size, spatial_scale, layout),
        arguments.integer(name, "sampling_ratio", sampling_ratio),
    )
    framework, boxes = pooling.map_and_boxes(name, input, boxes)
    return cast(
        Map, framework.apply(PS_ROI_ALIGN, options, resolve_backend(name, backend), Inputs(input, boxes)).output
    )


def deform_ps_roi_pool(
    input: Map,
    boxes: Boxes,
    offset: Array | None,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    *,
    group_size: OutputSize = 1,
    part_size: OutputSize | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.1,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """Deformable RoI pooling: shift each bin of each box by a learnt offset, and average bilinear samples in the bin.

    From "Deformable Convolutional Networks" (Dai et al., 2017). The results match MXNet's `DeformablePSROIPooling` and
    DCNv2. Both `input` and `offset` get gradients.

    - Box corners are rounded before they are scaled. The pixels at `x2` and `y2` belong to the box.
    - A sample more than half a pixel beyond the outermost pixels is left out of the mean. A bin with no samples left
      gives zero.
    - Coordinates, offsets and sums are computed in float64 if `input` is float64, and otherwise in float32.

    Args:
        input: The feature maps, `(N, C * gh * gw, H, W)` for a `group_size` of `(gh, gw)`. They may be in float32,
            float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each image.
            Image index -1 marks a padding box, whose output is zero. A NaN or infinite coordinate makes the box's
            output NaN.
        offset: The shifts, `(K, 2 * classes, *part_size)` in any real dtype, or `None` for no shift. The output
            channels are divided evenly among the classes. Each class has two channels here: the x shift, then the y
            shift. A NaN offset gives NaN in the bins that use it.
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        group_size: The grid of positions in a box, as an int or as `(height, width)`. Each position has its own input
            channels. With 1, all bins read the same channels.
        part_size: The grid of offsets in a box, as an int or as `(height, width)`. `None` means `output_size`.
        sample_per_part: The number of samples in a bin along each axis.
        trans_std: How far an offset of 1 shifts a bin, as a fraction of the box's width or height.
        layout: The axis order of `input`, `offset` and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The pooled features, `(K, C, height, width)`. They are contiguous, and have the framework, dtype and device of
        `input`.

    Examples:
        >>> import numpy as np
        >>> from regionops import deform_ps_roi_pool
        >>> ramp = np.tile(np.arange(8, dtype=np.float32), (1, 1, 8, 1))
        >>> box, rightwards = np.array([[0, 1, 1, 4, 4]]), np.array([1.0, 0.0]).reshape(1, 2, 1, 1)
        >>> [deform_ps_roi_pool(ramp, box, offset, 1, trans_std=0.5).item() for offset in (None, rightwards)]
        [2.0, 4.0]
    """
    name = "deform_ps_roi_pool"
    options = DeformOptions(
        *pooling.pooling_options(name, output_size, spatial_scale, layout),
        *arguments.height_and_width(name, "group_size", group_size),
        arguments.integer(name, "sample_per_part", sample_per_part),
        arguments.number(name, "trans_std", trans_std),
    )
    parts = pooling.grid(name, "output_size", output_size)
    if part_size is not None:
        parts = pooling.grid(name, "part_size", part_size)
    framework, boxes = pooling.map_and_boxes(name, input, boxes)
    offset = _offset(name, framework, offset, boxes, parts, layout)
    inputs = DeformInputs(input, boxes, offset)
    return cast(Map, framework.apply(DEFORM_PS_ROI_POOL, options, resolve_backend(name, backend), inputs).output)


def _offset(name: str, framework: Framework, given: object, boxes: Array, parts: tuple[int, int], layout: str) -> Array:
    """The offsets in the type of the geometry. `None` becomes one shift of zero for each box."""
    xp = framework.namespace
    dtype = xp.dtype(boxes)
    if given is None:
        count = xp.shape(boxes)[0] if len(boxes.shape) else 0
        return xp.full((count, 2, 1, 1) if layout == "NCHW" else (count, 1, 1, 2), 0, dtype, boxes)
    offset = arguments.adopt(name, "offset", given, framework)
    if offset is None:
        raise TypeError(
            f"{name}: offset must be a {framework.name} array like input, or None, "
            f"got {type(given).__module__}.{type(given).__name__}"
        )
    check = framework.check(name)
    check_layout(check, layout)
    check.shape("offset", offset, *in_layout(layout, "K", "2 * classes", *parts), hint=f" for part_size {parts}")
    return check.guard(arguments.real(name, "offset", offset, framework, dtype))
