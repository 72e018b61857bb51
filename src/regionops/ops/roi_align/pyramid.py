"""`multiscale_roi_align`: its signature, checks, result shapes and gradients."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar, cast

from regionops.frameworks import framework_of
from regionops.frameworks.contract import Array, Kernel, Operator, Run
from regionops.frameworks.settings import resolve_backend
from regionops.ops import checks
from regionops.ops.regions import arguments
from regionops.ops.regions.arguments import Boxes, OutputSize
from regionops.ops.roi_average.api import pooled_spec
from regionops.ops.roi_average.options import MAX_LEVELS, PyramidOptions
from regionops.runtime.spec import Spec, Specs

Map = TypeVar("Map")

NAME = "multiscale_roi_align"
_FARTHEST_LEVEL = 64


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
    """`roi_align` on a feature pyramid, each box from the level that suits its size.

    From "Feature Pyramid Networks for Object Detection" (Lin et al., 2017), with the numbers of torchvision's
    `MultiScaleRoIAlign`. Level `k` is the map of scale `2**-k`. A box of area `canonical_scale**2` belongs to level
    `canonical_level`, and each doubling of its sides moves it one level on. It is pooled from the coarsest map that
    is not beyond its level, or else from the finest.

    Args:
        inputs: The maps, finest first, each `(N, C, H_i, W_i)` and all of one type: float32, float64, float16 or
            bfloat16. Each may have its own strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scales: For each map, its cells for each unit of the boxes' coordinates.
        sampling_ratio: As in `roi_align`.
        aligned: As in `roi_align`.
        canonical_scale: The side of the smallest square box at `canonical_level`.
        canonical_level: See above.
        layout: `"NCHW"` or `"NHWC"`, the axis order of the maps and of the result.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        `(K, C, height, width)` in the order of the boxes, contiguous, in the framework, type and device of the maps.

    Example:
        >>> import numpy as np
        >>> maps = [np.full((1, 1, 512 >> level, 512 >> level), level, np.float32) for level in (3, 4, 5)]
        >>> boxes = np.array([[0, 0, 0, side, side] for side in (20, 223, 224, 500)])
        >>> multiscale_roi_align(maps, boxes, 1, [1 / 8, 1 / 16, 1 / 32]).ravel()
        array([3., 3., 4., 5.], dtype=float32)
    """
    options = pyramid_options(
        NAME, output_size, spatial_scales, sampling_ratio, aligned, canonical_scale, canonical_level, layout
    )
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"{NAME}: inputs must be a list of maps, got {type(inputs).__module__}.{type(inputs).__name__}")
    _check_level_count(options, len(inputs))
    framework = framework_of(NAME, "inputs[0]", inputs[0])
    maps = [checks.array(NAME, f"inputs[{level}]", each, framework, "inputs[0]") for level, each in enumerate(inputs)]
    _, boxes = arguments.map_and_boxes(NAME, maps[0], boxes)
    return cast(Map, framework.apply(MULTISCALE_ROI_ALIGN, options, resolve_backend(NAME, backend), *maps, boxes)[0])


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
        *checks.height_and_width(operator, "output_size", output_size),
        checks.positive_numbers(operator, "spatial_scales", spatial_scales),
        checks.layout_name(operator, layout),
        checks.integer(operator, "sampling_ratio", sampling_ratio),
        checks.flag(operator, "aligned", aligned),
        checks.number(operator, "canonical_scale", canonical_scale),
        checks.integer(operator, "canonical_level", canonical_level),
    )


def _check_level_count(options: PyramidOptions, count: int) -> None:
    if count != len(options.spatial_scales):
        raise ValueError(
            f"{NAME}: inputs must have a map for each of the {len(options.spatial_scales)} spatial_scales, got {count}"
        )
    if not 0 < count <= MAX_LEVELS:
        raise ValueError(f"{NAME}: there must be between 1 and {MAX_LEVELS} levels, got {count}")


def _pooled(options: PyramidOptions, *specs: Spec) -> tuple[Spec]:
    *maps, boxes = specs
    _check_level_count(options, len(maps))
    if not all(finer > coarser for finer, coarser in pairwise(options.spatial_scales)):
        raise ValueError(f"{NAME}: spatial_scales must fall from each level to the next, got {options.spatial_scales}")
    if not 0 < options.canonical_scale <= arguments.FARTHEST:
        raise ValueError(f"{NAME}: canonical_scale must be positive and finite, got {options.canonical_scale}")
    if abs(options.canonical_level) > _FARTHEST_LEVEL:
        raise ValueError(f"{NAME}: canonical_level must be within ±{_FARTHEST_LEVEL}, got {options.canonical_level}")

    results = []
    for level, spec in enumerate(maps):
        name = f"inputs[{level}]"
        checks.check_type(NAME, name, spec, maps[0].dtype)
        results.append(pooled_spec(NAME, options.of_level(level), spec, boxes, name))
        images, channels, _, _ = checks.map_sizes(maps[0].shape, options.layout)
        wanted = (images, channels, "H", "W") if options.layout == "NCHW" else (images, "H", "W", channels)
        checks.check_shape(NAME, name, spec, *wanted)
    return (results[0],)


def _like_maps(options: PyramidOptions, gradient: Spec, boxes: Spec, *like: Spec) -> Specs:
    checks.check_matches(NAME, "gradient", gradient, *_pooled(options, *like, boxes))
    return tuple(checks.like_maps(maps, options.layout) for maps in like)


def _keep(wanted: Sequence[bool], arrays: Sequence[Array], results: Sequence[Array]) -> dict[str, Array]:
    return {"boxes": arrays[-1]}


def _backward(
    run: Run, options: PyramidOptions, wanted: Sequence[bool], specs: Specs, gradient: Array, boxes: Array
) -> tuple[Array | None, ...]:
    gradients = *run(_TO_MAPS, options, gradient, boxes, like=specs[:-1]), None
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))


def _differentiable(options: PyramidOptions) -> tuple[bool, ...]:
    return (True,) * len(options.spatial_scales) + (False,)


_kernel = partial(Kernel, operator=NAME, package="regionops.ops.roi_average", options=PyramidOptions)
_FORWARD = _kernel(NAME, function="forward", per_level=("inputs",), arrays=("boxes",), results=_pooled)
_TO_MAPS = _kernel(
    f"_{NAME}_map_gradient",
    function="map_gradient",
    arrays=("gradient", "boxes"),
    results=_like_maps,
    result_count=None,
    takes_like=True,
)
MULTISCALE_ROI_ALIGN = Operator(_FORWARD, _FORWARD, (_TO_MAPS,), _differentiable, _keep, _backward)
