"""`roi_pool`: signature, checks, result shapes and gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

from regionops.frameworks.contract import Array, Kernel, Operator, Run
from regionops.frameworks.settings import resolve_backend
from regionops.ops import checks
from regionops.ops.regions import arguments
from regionops.ops.regions.arguments import Boxes, OutputSize
from regionops.runtime.spec import Spec, Specs

Map = TypeVar("Map")

_NAME = "roi_pool"


class PoolOptions(NamedTuple):
    pooled_height: int
    pooled_width: int
    spatial_scale: float
    layout: str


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
    """Round each box to whole cells, divide it into bins, and take the largest value in each bin.

    From "Fast R-CNN" (Girshick, 2015), with the arguments and numbers of `torchvision.ops.roi_pool`. Halves round
    away from zero, and both ends belong to the box. Of equal values the first in row-major order wins, and gets
    the bin's whole gradient. A NaN beats every number. A bin that lies off the map gives zero.

    Args:
        input: The maps, `(N, C, H, W)`: float32, float64, float16 or bfloat16, with any strides.
        boxes: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`, or a list with one `(K_i, 4)` array for each
            image. Image index -1 marks padding and gives zeros. A NaN or infinite coordinate gives NaN.
        output_size: The number of bins, as an int or as `(height, width)`.
        spatial_scale: Cells of the map for each unit of the boxes' coordinates.
        return_indices: Whether to return each bin's winning cell too, as `y * W + x`, or -1 if it has none.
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
    options = PoolOptions(*arguments.pooling_options(_NAME, output_size, spatial_scale, layout))
    backend = resolve_backend(_NAME, backend)
    framework, boxes = arguments.map_and_boxes(_NAME, input, boxes)
    if not checks.flag(_NAME, "return_indices", return_indices):
        return framework.apply(ROI_POOL, options, backend, input, boxes)[0]
    output, winners = framework.apply(ROI_POOL_WITH_WINNERS, options, backend, input, boxes)
    if layout == "NCHW":
        winners = framework.namespace.transpose(winners, (0, 3, 1, 2))
    return Pooled(output, framework.namespace.astype(winners, "int64"))


def _pooled(options: PoolOptions, input: Spec, boxes: Spec) -> tuple[Spec]:
    return (arguments.pooled_spec(_NAME, options, input, boxes),)


def _pooled_and_winners(options: PoolOptions, input: Spec, boxes: Spec) -> tuple[Spec, Spec]:
    """Winners are int32 and have their channels last in either layout: that is how kernels make and use them."""
    pooled = arguments.pooled_spec(_NAME, options, input, boxes)
    count, channels, height, width = checks.map_sizes(pooled.shape, options.layout)
    return pooled, Spec((count, height, width, channels), "int32")


def _like_map(options: PoolOptions, gradient: Spec, boxes: Spec, winners: Spec, like: Spec) -> tuple[Spec]:
    expected = _pooled_and_winners(options, like, boxes)
    checks.check_matches(_NAME, "gradient", gradient, expected[0])
    checks.check_matches(_NAME, "winners", winners, expected[1])
    return (checks.like_maps(like, options.layout),)


_kernel = partial(
    Kernel, operator=_NAME, package="regionops.ops.roi_pool", options=PoolOptions, arrays=("input", "boxes")
)
_FORWARD = _kernel("roi_pool", function="forward", results=_pooled)
_WITH_WINNERS = _kernel(
    "roi_pool_with_winners", function="forward_with_winners", results=_pooled_and_winners, result_count=2
)
_TO_MAP = _kernel(
    "_roi_pool_map_gradient",
    function="map_gradient",
    arrays=("gradient", "boxes", "winners"),
    results=_like_map,
    takes_like=True,
)


def _differentiable(options: PoolOptions) -> tuple[bool, bool]:
    return True, False


def _keep(wanted: Sequence[bool], arrays: Sequence[Array], results: Sequence[Array]) -> dict[str, Array]:
    return {"boxes": arrays[1], "winners": results[1]}


def _backward(
    run: Run, options: PoolOptions, wanted: Sequence[bool], specs: Specs, gradient: Array, boxes: Array, winners: Array
) -> tuple[Array, None]:
    return run(_TO_MAP, options, gradient, boxes, winners, like=specs[:1])[0], None


ROI_POOL = Operator(_FORWARD, _WITH_WINNERS, (_TO_MAP,), _differentiable, _keep, _backward)
ROI_POOL_WITH_WINNERS = Operator(_WITH_WINNERS, _WITH_WINNERS, (_TO_MAP,), _differentiable, _keep, _backward)
