"""`nms`, `batched_nms`, `padded_nms` and `soft_nms`."""

from typing import Any, Generic, TypeVar, cast

from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments
from regionops.ops.nms.op import BATCHED_NMS, NMS, PADDED_NMS, SOFT_NMS
from regionops.ops.nms.shapes import (
    CLASS_TYPES,
    MAX_BOXES,
    BatchedInputs,
    Inputs,
    NmsOptions,
    PaddedInputs,
    SoftOptions,
    check_count,
)
from regionops.runtime.spec import FLOAT_TYPES, arithmetic_type

Values = TypeVar("Values")


class Kept(NamedTuple, Generic[Values]):
    indices: Values
    counts: Values


class Rescored(NamedTuple, Generic[Values]):
    indices: Values
    scores: Values


def nms(
    boxes: Values,
    scores: Array,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    score_threshold: float | None = None,
    pixel_offset: int = 0,
    backend: str | None = None,
) -> Values:
    """Visit boxes by falling score, and keep each unless one that is kept already overlaps it too much.

    With the arguments and results of `torchvision.ops.nms`. Of equal scores the lower index comes first, and NaN
    scores come last. A box with a NaN or infinite coordinate is kept and suppresses nothing. The result is the same
    on every device. Its length depends on the data, so this call waits for the GPU; `padded_nms` does not.

    Args:
        boxes: `(n, 4)` rows of `(x1, y1, x2, y2)`. Overlaps are computed in float64 if these are, else in float32.
        scores: `(n,)`, of any real type.
        iou_threshold: A box is suppressed by an intersection over union strictly above this, once it is rounded to
            the overlaps' type.
        max_output: Stop when this many are kept.
        score_threshold: Only boxes that score strictly more take part.
        pixel_offset: 1 to count both ends of a box as inside it, as the original Faster R-CNN does.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        The indices of the kept boxes, by falling score: int64, or int32 in JAX without its 64-bit mode.

    Example:
        >>> import numpy as np
        >>> boxes = np.array([[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])
        >>> nms(boxes, np.array([0.8, 0.9, 0.7]), 0.5)
        array([1, 2])
    """
    name = "nms"
    options = _options(name, iou_threshold, max_output, score_threshold, pixel_offset)
    framework, boxes, scores = _boxes_and_scores(name, boxes, scores)
    (indices,) = framework.call_trimmed(NMS, options, resolve_backend(name, backend), Inputs(boxes, scores))
    return cast(Values, indices)


def batched_nms(
    boxes: Values,
    scores: Array,
    idxs: Array,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    score_threshold: float | None = None,
    pixel_offset: int = 0,
    backend: str | None = None,
) -> Values:
    """`nms`, in which only boxes of the same class suppress each other.

    Args:
        idxs: `(n,)`, each box's class: integers or floats, which are compared by value. NaN equals no class.

    The other arguments are those of `nms`. `max_output` counts all classes together.

    Returns:
        The indices of the kept boxes of all classes, by falling score.

    Example:
        >>> import numpy as np
        >>> boxes = np.array([[0, 0, 10, 10], [1, 1, 11, 11], [0, 0, 10, 10]])
        >>> batched_nms(boxes, np.array([0.8, 0.9, 0.7]), np.array([0, 0, 1]), 0.5)
        array([1, 2])
    """
    name = "batched_nms"
    options = _options(name, iou_threshold, max_output, score_threshold, pixel_offset)
    framework, boxes, scores = _boxes_and_scores(name, boxes, scores)
    idxs = _classes(name, arguments.array(name, "idxs", idxs, framework, "boxes"), framework)
    inputs = BatchedInputs(boxes, scores, idxs)
    (indices,) = framework.call_trimmed(BATCHED_NMS, options, resolve_backend(name, backend), inputs)
    return cast(Values, indices)


def padded_nms(
    boxes: Values,
    scores: Array,
    iou_threshold: float,
    max_output: int,
    *,
    idxs: Array | None = None,
    counts: Array | None = None,
    score_threshold: float | None = None,
    pixel_offset: int = 0,
    backend: str | None = None,
) -> Kept[Values]:
    """`nms` for each image of a batch, with a result of fixed shape.

    It never waits for the GPU, and so suits `jax.jit`, XLA and CUDA graphs.

    Args:
        boxes: `(B, n, 4)`.
        scores: `(B, n)`.
        max_output: The width of the result, and the most boxes that an image keeps.
        idxs: `(B, n)` classes, as in `batched_nms`.
        counts: `(B,)` integers: only the first so many boxes of each image take part.

    The other arguments are those of `nms`.

    Returns:
        The named tuple `(indices, counts)`: `(B, max_output)` indices padded with -1, and `(B,)` numbers of kept boxes.

    Example:
        >>> import numpy as np
        >>> boxes = np.array([[[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]]])
        >>> padded_nms(boxes, np.array([[0.8, 0.9, 0.7]]), 0.5, 4)
        Kept(indices=array([[ 1,  2, -1, -1]]), counts=array([2]))
    """
    name = "padded_nms"
    check_count(Check(name), "max_output", arguments.integer(name, "max_output", max_output))
    options = _options(name, iou_threshold, max_output, score_threshold, pixel_offset)
    framework, boxes, scores = _boxes_and_scores(name, boxes, scores)
    idxs = _classes(name, _optional(name, "idxs", idxs, framework, boxes), framework)
    counts = arguments.whole(name, "counts", _optional(name, "counts", counts, framework, boxes), framework)
    inputs = PaddedInputs(boxes, scores, idxs, counts)
    return Kept(*framework.call(PADDED_NMS, options, resolve_backend(name, backend), inputs))


def soft_nms(
    boxes: Values,
    scores: Array,
    iou_threshold: float = 0.3,
    *,
    method: str = "linear",
    sigma: float = 0.5,
    score_threshold: float | None = 0.001,
    max_output: int | None = None,
    pixel_offset: int = 0,
    backend: str | None = None,
) -> Rescored[Values]:
    """Pick the box with the highest score, lower the scores of those it overlaps, and repeat.

    From "Soft-NMS: Improving Object Detection With One Line of Code" (Bodla et al., 2017), with the formulas of
    `mmcv.ops.soft_nms`. Types, ties and NaN are as in `nms`. The time grows with boxes times picks.

    Args:
        boxes: `(n, 4)` rows of `(x1, y1, x2, y2)`.
        scores: `(n,)`. They should not be negative, since decay moves them towards zero.
        iou_threshold: For `"linear"`, the least intersection over union that lowers a score.
        method: `"linear"` multiplies a score by `1 - IoU`, and `"gaussian"` by `exp(-IoU² / sigma)`.
        sigma: The width of the Gaussian.
        score_threshold: Boxes that score strictly less are dropped, at the start and after each pick.
        max_output: Stop after this many picks.
        pixel_offset: 1 to count both ends of a box as inside it.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest that can run.

    Returns:
        The named tuple `(indices, scores)`: the picks in order, and the score that each had when it was picked.

    Example:
        >>> import numpy as np
        >>> soft_nms(np.array([[0, 0, 10, 10], [0, 0, 10, 5]]), np.array([1.0, 0.5]))
        Rescored(indices=array([0, 1]), scores=array([1.  , 0.25]))
    """
    name = "soft_nms"
    if not isinstance(method, str):
        raise TypeError(f"{name}: method must be 'linear' or 'gaussian', got {method!r}")
    shared = _options(name, iou_threshold, max_output, score_threshold, pixel_offset)
    options = SoftOptions(*shared, method, arguments.number(name, "sigma", sigma))
    framework, boxes, wide = _boxes_and_scores(name, boxes, scores)
    indices, decayed = framework.call_trimmed(SOFT_NMS, options, resolve_backend(name, backend), Inputs(boxes, wide))
    given = framework.namespace.dtype(framework.adopt(scores))
    return Rescored(indices, framework.namespace.astype(decayed, given) if given in FLOAT_TYPES else decayed)


def _options(operator: str, iou_threshold: Any, max_output: Any, score_threshold: Any, pixel_offset: Any) -> NmsOptions:
    return NmsOptions(
        arguments.number(operator, "iou_threshold", iou_threshold),
        None if max_output is None else min(arguments.integer(operator, "max_output", max_output), MAX_BOXES),
        None if score_threshold is None else arguments.number(operator, "score_threshold", score_threshold),
        arguments.integer(operator, "pixel_offset", pixel_offset),
    )


def _boxes_and_scores(operator: str, boxes: Array, scores: Array) -> tuple[Framework, Array, Array]:
    """Each in the type of its own arithmetic. Integer scores become float64, where more of them stay distinct."""
    framework = framework_of(operator, "boxes", boxes)
    scores = arguments.array(operator, "scores", scores, framework, "boxes")
    box_type, score_type = framework.namespace.dtype(boxes), framework.namespace.dtype(scores)
    score_type = arithmetic_type(score_type) if score_type in FLOAT_TYPES else "float64"
    boxes = arguments.real(operator, "boxes", boxes, framework, arithmetic_type(box_type))
    return framework, boxes, arguments.real(operator, "scores", scores, framework, score_type)


def _optional(operator: str, argument: str, value: object, framework: Framework, boxes: Array) -> Array:
    if value is None:
        return framework.namespace.full(arguments.ABSENT, 0, "int32", boxes)
    array = arguments.array(operator, argument, value, framework, "boxes")
    if arguments.is_absent(array.shape) and not arguments.is_absent(boxes.shape[:1]):
        raise ValueError(f"{operator}: {argument} must be None if there are none, got an array of shape (0,)")
    return array


def _classes(operator: str, idxs: Array, framework: Framework) -> Array:
    """They often come as a column of a detector's float output."""
    dtype = framework.namespace.dtype(idxs)
    if dtype in CLASS_TYPES:
        return idxs
    return arguments.real(operator, "idxs", idxs, framework, "float32" if dtype in FLOAT_TYPES else "int64")
