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
    """Round each box to whole pixels, divide it into bins, and average each bin over channels of its own.

    From "R-FCN" (Dai et al., 2016), with the arguments and numbers of `torchvision.ops.ps_roi_pool`. Output channel
    `c` of bin `(i, j)` reads input channel `(c * height + i) * width + j`. Halves round away from zero, the box's
    far end is left out, and so are the map's last row and column. A bin with no pixels gives zero.

    Args:
        input: The maps, `(N, C * height * width, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input` and of the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)`, contiguous, in the framework, type and device of `input`.

    Example:
        >>> import numpy as np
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
    """Divide each box into bins, and average bilinear samples in each bin over channels of its own.

    From "Light-Head R-CNN" (Li et al., 2017), with the arguments and numbers of `torchvision.ops.ps_roi_align`.
    The samples are those of `roi_align` with `aligned=True`, and the channels those of `ps_roi_pool`. A bin with
    no samples gives zero. Coordinates and sums are float64 for a float64 map, and otherwise float32.

    Args:
        input: The maps, `(N, C * height * width, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        sampling_ratio: Samples for each bin and axis. If not positive, the bin's size in pixels, rounded up.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input` and of the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)`, contiguous, in the framework, type and device of `input`.

    Example:
        >>> import numpy as np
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
    """Divide each box into bins, shift each bin by a learnt offset, and average bilinear samples in it.

    From "Deformable Convolutional Networks" (Dai et al., 2017), with the numbers of MXNet's
    `DeformablePSROIPooling` and of DCNv2. Corners are rounded before they are scaled, and both ends belong to the
    box. Samples over half a pixel beyond the outermost pixels are left out of the mean, and a bin with none gives
    zero. Coordinates, offsets and sums are float64 for a float64 map, and otherwise float32. The maps and the
    offsets get gradients.

    Args:
        input: The maps, `(N, C * positions, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        offset: `(K, 2 * classes, *part_size)` in any real type, or `None` for no shift. The output channels are
            divided evenly among the classes, and each class has an x shift and then a y shift. A NaN gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        group_size: The grid of positions, each of which has channels of its own. With 1, all bins read the same.
        part_size: The grid of offsets, if it is not that of the bins.
        sample_per_part: Samples for each bin and axis.
        trans_std: How far an offset of 1 shifts a bin, as a fraction of the box's width or height.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input`, of `offset` and of the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)`, contiguous, in the framework, type and device of `input`.

    Example:
        >>> import numpy as np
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
