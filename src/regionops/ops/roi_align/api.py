"""`roi_align` and `prroi_pool`: signatures, checks, result shapes and gradients."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar, cast

from regionops.frameworks.contract import Array, Kernel, Operator, Run
from regionops.frameworks.settings import resolve_backend
from regionops.ops import checks
from regionops.ops.regions import arguments
from regionops.ops.regions.arguments import Boxes, OutputSize
from regionops.ops.roi_average.options import MAX_SAMPLING_RATIO, AlignOptions, PreciseOptions, SingleMap
from regionops.runtime.spec import Spec, Specs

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
    """Divide each box into bins, and average evenly spaced bilinear samples in each bin.

    From "Mask R-CNN" (He et al., 2017), with the arguments and numbers of `torchvision.ops.roi_align`. A sample
    up to one cell beyond the outermost cells reads the border; one further out counts as zero. Coordinates and
    sums are float64 for a float64 map, and otherwise float32.

    Args:
        input: The maps, `(N, C, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Cells of the map for each unit of the boxes' coordinates.
        sampling_ratio: Samples for each bin and axis. If not positive, the bin's size in cells, rounded up.
        aligned: Whether cell `k` lies at coordinate `k + 0.5`, as a pixel's centre does. If false, it lies at
            `k`, and boxes are made at least one cell high and wide.
        box_grad: Whether the boxes get a gradient too.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input` and of the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)`, contiguous, in the framework, type and device of `input`.

    Example:
        >>> import numpy as np
        >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        >>> roi_align(ramp, np.array([[0, 0, 0, 4, 4]]), 2, aligned=True)[0, 0]
        array([[ 2.5,  4.5],
               [10.5, 12.5]], dtype=float32)
    """
    name = "roi_align"
    options = AlignOptions(
        *arguments.pooling_options(name, output_size, spatial_scale, layout),
        checks.integer(name, "sampling_ratio", sampling_ratio),
        checks.flag(name, "aligned", aligned),
        checks.flag(name, "box_grad", box_grad),
    )
    framework, boxes = arguments.map_and_boxes(name, input, boxes)
    return cast(Map, framework.apply(ROI_ALIGN, options, resolve_backend(name, backend), input, boxes)[0])


def prroi_pool(
    input: Map,
    boxes: Boxes,
    output_size: OutputSize,
    spatial_scale: float = 1.0,
    *,
    layout: str = "NCHW",
    backend: str | None = None,
) -> Map:
    """Divide each box into bins, and take the exact mean of the bilinearly interpolated map over each bin.

    Precise RoI pooling, from "Acquisition of Localization Confidence for Accurate Object Detection" (Jiang et
    al., 2018). Nothing is rounded or sampled, so the result is smooth in the boxes, and they get a gradient as
    the map does. Cell `k` lies at coordinate `k`, and the map is zero beyond its border. A box with no area gives
    zeros. Coordinates and sums are float64 for a float64 map, and otherwise float32.

    Args:
        input: The maps, `(N, C, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Cells of the map for each unit of the boxes' coordinates.
        layout: `"NCHW"` or `"NHWC"`, the axis order of `input` and of the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)`, contiguous, in the framework, type and device of `input`.

    Example:
        >>> import numpy as np
        >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        >>> prroi_pool(ramp, np.array([[0, 0, 0, 2, 2]]), 2)[0, 0]
        array([[2.5, 3.5],
               [6.5, 7.5]], dtype=float32)
    """
    name = "prroi_pool"
    options = PreciseOptions(*arguments.pooling_options(name, output_size, spatial_scale, layout))
    framework, boxes = arguments.map_and_boxes(name, input, boxes)
    return cast(Map, framework.apply(PRROI_POOL, options, resolve_backend(name, backend), input, boxes)[0])


def pooled_spec(name: str, options: SingleMap, input: Spec, boxes: Spec, argument: str = "input") -> Spec:
    if isinstance(options, AlignOptions) and options.sampling_ratio > MAX_SAMPLING_RATIO:
        raise ValueError(f"{name}: sampling_ratio must be at most {MAX_SAMPLING_RATIO}, got {options.sampling_ratio}")
    return arguments.pooled_spec(name, options, input, boxes, argument)


def _operator(name: str, options_type: type[SingleMap]) -> Operator:
    def pooled(options: SingleMap, input: Spec, boxes: Spec) -> tuple[Spec]:
        return (pooled_spec(name, options, input, boxes),)

    def like_map(options: SingleMap, gradient: Spec, boxes: Spec, like: Spec) -> tuple[Spec]:
        checks.check_matches(name, "gradient", gradient, *pooled(options, like, boxes))
        return (checks.like_maps(like, options.layout),)

    def like_boxes(options: SingleMap, gradient: Spec, input: Spec, boxes: Spec) -> tuple[Spec]:
        checks.check_matches(name, "gradient", gradient, *pooled(options, input, boxes))
        return (Spec(boxes.shape, boxes.dtype),)

    kernel = partial(Kernel, operator=name, package="regionops.ops.roi_average", options=options_type)
    forward = kernel(name, function="forward", arrays=("input", "boxes"), results=pooled)
    to_map = kernel(
        f"_{name}_map_gradient",
        function="map_gradient",
        arrays=("gradient", "boxes"),
        results=like_map,
        takes_like=True,
    )
    to_boxes = kernel(
        f"_{name}_box_gradient", function="box_gradient", arrays=("gradient", "input", "boxes"), results=like_boxes
    )

    def differentiable(options: SingleMap) -> tuple[bool, bool]:
        return True, isinstance(options, PreciseOptions) or options.box_grad

    def keep(wanted: Sequence[bool], arrays: Sequence[Array], results: Sequence[Array]) -> dict[str, Array]:
        input, boxes = arrays
        return {"input": input, "boxes": boxes} if wanted[1] else {"boxes": boxes}

    def backward(
        run: Run,
        options: SingleMap,
        wanted: Sequence[bool],
        specs: Specs,
        gradient: Array,
        boxes: Array,
        input: Array = None,
    ) -> tuple[Array | None, Array | None]:
        return (
            run(to_map, options, gradient, boxes, like=specs[:1])[0] if wanted[0] else None,
            run(to_boxes, options, gradient, input, boxes)[0] if wanted[1] else None,
        )

    return Operator(forward, forward, (to_map, to_boxes), differentiable, keep, backward)


ROI_ALIGN = _operator("roi_align", AlignOptions)
PRROI_POOL = _operator("prroi_pool", PreciseOptions)
