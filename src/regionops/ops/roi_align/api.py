"""`roi_align`, `prroi_pool` and `multiscale_roi_align`."""

from collections.abc import Sequence
from typing import TypeVar, cast

from regionops.frameworks import framework_of
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments, pooling
from regionops.ops.common.pooling import Boxes, OutputSize
from regionops.ops.roi_align.op import MULTISCALE_ROI_ALIGN, PRROI_POOL, ROI_ALIGN
from regionops.ops.roi_align.shapes import (
    AlignOptions,
    Inputs,
    PreciseOptions,
    PyramidInputs,
    PyramidOptions,
    check_level_count,
)

Map = TypeVar("Map")


def roi_align(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    box_grad: bool = False,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """RoI align: divide each box into bins, and average evenly spaced bilinear samples in each bin.

    From "Mask R-CNN" (He et al., 2017). The arguments and results match `torchvision.ops.roi_align`.

    A sample up to one pixel beyond the outermost pixels takes the value at the border. A sample further out counts as
    zero. Coordinates and sums are computed in float64 if `input` is float64, and otherwise in float32.

    Args:
        input: The feature maps, `(N, C, H, W)`, in float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each image.
            Image index -1 marks a padding box, whose output is zero. A NaN or infinite coordinate makes the box's
            output NaN.
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scale: The factor from box coordinates to feature map pixels, such as `1 / 16` for a stride of 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        box_grad: Whether the boxes get a gradient too.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The pooled features, `(K, C, height, width)`. They are contiguous, and have the framework, dtype and device of
        `input`.

    Examples:
        >>> import numpy as np
        >>> from regionops import roi_align
        >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        >>> roi_align(ramp, np.array([[0, 0, 0, 4, 4]]), 2, aligned=True)[0, 0]
        array([[ 2.5,  4.5],
               [10.5, 12.5]], dtype=float32)
    """
    name = "roi_align"
    options = AlignOptions(
        *pooling.pooling_options(name, output_size, spatial_scale, layout),
        arguments.integer(name, "sampling_ratio", sampling_ratio),
        arguments.flag(name, "aligned", aligned),
        arguments.flag(name, "box_grad", box_grad),
    )
    framework, boxes = pooling.map_and_boxes(name, input, boxes)
    return cast(Map, framework.apply(ROI_ALIGN, options, resolve_backend(name, backend), Inputs(input, boxes)).output)


def prroi_pool(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    *,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """Precise RoI pooling: the exact mean of the bilinearly interpolated feature map over each bin of each box.

    From "Acquisition of Localization Confidence for Accurate Object Detection" (Jiang et al., 2018). Nothing is rounded
    or sampled, so the output is a smooth function of the box coordinates. Both `input` and `boxes` get gradients.

    Pixel `k` lies at coordinate `k`, and the feature map is zero beyond its border. A box with no area gives zeros.
    Coordinates and sums are computed in float64 if `input` is float64, and otherwise in float32.

    Args:
        input: The feature maps, `(N, C, H, W)`, in float32, float64, float16 or bfloat16, with any strides.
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
        >>> from regionops import prroi_pool
        >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        >>> prroi_pool(ramp, np.array([[0, 0, 0, 2, 2]]), 2)[0, 0]
        array([[2.5, 3.5],
               [6.5, 7.5]], dtype=float32)
    """
    name = "prroi_pool"
    options = PreciseOptions(*pooling.pooling_options(name, output_size, spatial_scale, layout))
    framework, boxes = pooling.map_and_boxes(name, input, boxes)
    return cast(Map, framework.apply(PRROI_POOL, options, resolve_backend(name, backend), Inputs(input, boxes)).output)


def multiscale_roi_align(
    inputs: Sequence[Map],
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """RoI align on a feature pyramid: pool each box from the level that suits its size.

    From "Feature Pyramid Networks for Object Detection" (Lin et al., 2017). The results match torchvision's
    `MultiScaleRoIAlign`.

    A box with the area `canonical_scale**2` belongs to level `canonical_level`. Doubling its sides moves a box to the
    next coarser level. If the pyramid lacks that level, the box is pooled from the nearest finer feature map. If there
    is no finer one either, the box is pooled from the finest.

    Args:
        inputs: A list of feature maps, finest first, each `(N, C, H_i, W_i)`. All have the same dtype: float32,
            float64, float16 or bfloat16. Each may have its own strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each image.
            Image index -1 marks a padding box, whose output is zero. A NaN or infinite coordinate makes the box's
            output NaN.
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scales: One factor for each feature map, from box coordinates to its pixels, such as `[1 / 4, 1 / 8]`.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        canonical_scale: The side of the smallest square box that belongs to `canonical_level`.
        canonical_level: The pyramid level of a box with the area `canonical_scale**2`. Level `k` has the scale `2**-k`.
        layout: The axis order of the input and the output, `"NCHW"` or `"NHWC"`.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The pooled features, `(K, C, height, width)`, in the order of the boxes. They are contiguous, and have the
        framework, dtype and device of the feature maps.

    Examples:
        >>> import numpy as np
        >>> from regionops import multiscale_roi_align
        >>> maps = [np.full((1, 1, 512 >> level, 512 >> level), level, np.float32) for level in (3, 4, 5)]
        >>> boxes = np.array([[0, 0, 0, side, side] for side in (20, 223, 224, 500)])
        >>> multiscale_roi_align(maps, boxes, 1, [1 / 8, 1 / 16, 1 / 32]).ravel()
        array([3., 3., 4., 5.], dtype=float32)
    """
    name = "multiscale_roi_align"
    options = pyramid_options(
        name, output_size, spatial_scales, sampling_ratio, aligned, canonical_scale, canonical_level, layout
    )
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"{name}: inputs must be a list of maps, got {type(inputs).__module__}.{type(inputs).__name__}")
    check_level_count(name, options, len(inputs))
    framework = framework_of(name, "inputs[0]", inputs[0])
    maps = [
        arguments.array(name, f"inputs[{level}]", each, framework, "inputs[0]") for level, each in enumerate(inputs)
    ]
    _, boxes = pooling.map_and_boxes(name, maps[0], boxes)
    backend = resolve_backend(name, backend)
    return cast(Map, framework.apply(MULTISCALE_ROI_ALIGN, options, backend, PyramidInputs(tuple(maps), boxes)).output)


def pyramid_options(
    operator: str,
    output_size: object,
    spatial_scales: object,
    sampling_ratio: object,
    aligned: object,
    canonical_scale: object,
    canonical_level: object,
    layout: object,
) -> PyramidOptions:
    """As plain Python values."""
    return PyramidOptions(
        *arguments.height_and_width(operator, "output_size", output_size),
        arguments.positive_numbers(operator, "spatial_scales", spatial_scales),
        arguments.layout_name(operator, layout),
        arguments.integer(operator, "sampling_ratio", sampling_ratio),
        arguments.flag(operator, "aligned", aligned),
        arguments.number(operator, "canonical_scale", canonical_scale),
        arguments.integer(operator, "canonical_level", canonical_level),
    )
