"""`nms`, `batched_nms` and `padded_nms`, their forms for rotated boxes, and `soft_nms`."""

from typing import Generic, TypeVar, cast

from typing_extensions import NamedTuple

from regionops.core.namespace import Array
from regionops.frameworks.settings import resolve_backend
from regionops.ops.common import arguments
from regionops.ops.nms.calls import (
    boxes_and_scores,
    output_width,
    rotated_options,
    run_batched,
    run_padded,
    run_plain,
    upright_options,
)
from regionops.ops.nms.op import ROTATED, SOFT_NMS, UPRIGHT
from regionops.ops.nms.shapes import Inputs, SoftOptions
from regionops.runtime.spec import FLOAT_TYPES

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
    options = upright_options("nms", iou_threshold, max_output, score_threshold, pixel_offset)
    return cast(Values, run_plain(UPRIGHT, options, backend, boxes, scores))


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
    options = upright_options("batched_nms", iou_threshold, max_output, score_threshold, pixel_offset)
    return cast(Values, run_batched(UPRIGHT, options, backend, boxes, scores, idxs))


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
    width = output_width("padded_nms", max_output)
    options = upright_options("padded_nms", iou_threshold, width, score_threshold, pixel_offset)
    return Kept(*run_padded(UPRIGHT, options, backend, boxes, scores, idxs, counts))


def nms_rotated(
    boxes: Values,
    scores: Array,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    score_threshold: float | None = None,
    degrees: bool = False,
    clockwise: bool = True,
    backend: str | None = None,
) -> Values:
    """`nms` of rotated boxes, by the overlaps of `box_iou_rotated`.

    Args:
        boxes: `(n, 5)` rows of `(cx, cy, w, h, angle)`.
        degrees: Whether angles are in degrees, and not in radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.

    The other arguments, and the result, are those of `nms`.

    Example:
        >>> import numpy as np
        >>> boxes = np.array([[50, 50, 40, 10, 45], [51, 51, 40, 10, 47], [50, 50, 40, 10, -45]])
        >>> nms_rotated(boxes, np.array([0.8, 0.9, 0.7]), 0.5, degrees=True)
        array([1, 2])
    """
    options = rotated_options("nms_rotated", iou_threshold, max_output, score_threshold, degrees, clockwise)
    return cast(Values, run_plain(ROTATED, options, backend, boxes, scores))


def batched_nms_rotated(
    boxes: Values,
    scores: Array,
    idxs: Array,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    score_threshold: float | None = None,
    degrees: bool = False,
    clockwise: bool = True,
    backend: str | None = None,
) -> Values:
    """`batched_nms` of rotated boxes. The boxes, `degrees` and `clockwise` are as in `nms_rotated`.

    Example:
        >>> import numpy as np
        >>> boxes = np.array([[50, 50, 40, 10, 0.8], [51, 51, 40, 10, 0.8], [50, 50, 40, 10, 0.8]])
        >>> batched_nms_rotated(boxes, np.array([0.8, 0.9, 0.7]), np.array([0, 0, 1]), 0.5)
        array([1, 2])
    """
    options = rotated_options("batched_nms_rotated", iou_threshold, max_output, score_threshold, degrees, clockwise)
    return cast(Values, run_batched(ROTATED, options, backend, boxes, scores, idxs))


def padded_nms_rotated(
    boxes: Values,
    scores: Array,
    iou_threshold: float,
    max_output: int,
    *,
    idxs: Array | None = None,
    counts: Array | None = None,
    score_threshold: float | None = None,
    degrees: bool = False,
    clockwise: bool = True,
    backend: str | None = None,
) -> Kept[Values]:
    """`padded_nms` of `(B, n, 5)` rotated boxes. Their rows, `degrees` and `clockwise` are as in `nms_rotated`.

    Example:
        >>> import numpy as np
        >>> boxes = np.array([[[50, 50, 40, 10, 0.8], [51, 51, 40, 10, 0.8], [50, 50, 40, 10, -0.8]]])
        >>> padded_nms_rotated(boxes, np.array([[0.8, 0.9, 0.7]]), 0.5, 4)
        Kept(indices=array([[ 1,  2, -1, -1]]), counts=array([2]))
    """
    width = output_width("padded_nms_rotated", max_output)
    options = rotated_options("padded_nms_rotated", iou_threshold, width, score_threshold, degrees, clockwise)
    return Kept(*run_padded(ROTATED, options, backend, boxes, scores, idxs, counts))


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
    shared = upright_options(name, iou_threshold, max_output, score_threshold, pixel_offset)
    options = SoftOptions(*shared, method, arguments.number(name, "sigma", sigma))
    framework, boxes, wide = boxes_and_scores(name, boxes, scores)
    indices, decayed = framework.call_trimmed(SOFT_NMS, options, resolve_backend(name, backend), Inputs(boxes, wide))
    given = framework.namespace.dtype(framework.adopt(scores))
    return Rescored(indices, framework.namespace.astype(decayed, given) if given in FLOAT_TYPES else decayed)
