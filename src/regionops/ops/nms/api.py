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
    """What `padded_nms` and `padded_nms_rotated` return.

    Attributes:
        indices: The indices of each image's kept boxes, `(B, max_output)`, by descending score and padded with -1.
        counts: The number of kept boxes in each image, `(B,)`.
    """

    indices: Values
    counts: Values


class Rescored(NamedTuple, Generic[Values]):
    """What `soft_nms` returns.

    Attributes:
        indices: The indices of the picked boxes, in the order in which they were picked.
        scores: The decayed score that each box had when it was picked.
    """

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
    """Non-maximum suppression: go through the boxes by descending score, and drop those that overlap a kept box.

    The arguments and results match `torchvision.ops.nms`, and the result is the same on every device. The result's
    length depends on the data, so the call waits for the GPU. `padded_nms` does not wait.

    - Among equal scores, the lower index comes first. NaN scores come last.
    - A box with a NaN or infinite coordinate is kept, and suppresses nothing.
    - The IoU is computed in float64 if `boxes` is float64, and otherwise in float32. `iou_threshold` is rounded to the
      same dtype.

    Args:
        boxes: `(n, 4)` rows of `(x1, y1, x2, y2)`.
        scores: The boxes' scores, `(n,)`, in any real dtype.
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes to keep, or `None` for no limit.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The indices of the kept boxes, by descending score. They are int64, or int32 in JAX without its 64-bit mode.

    Examples:
        >>> import numpy as np
        >>> from regionops import nms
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
    """NMS for each class: only boxes of the same class suppress each other.

    All other rules are those of `nms`.

    Args:
        boxes: `(n, 4)` rows of `(x1, y1, x2, y2)`.
        scores: The boxes' scores, `(n,)`, in any real dtype.
        idxs: The boxes' classes, `(n,)`, as integers or floats. Classes are compared by value, and NaN equals no class.
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes to keep, in all classes together, or `None` for no limit.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The indices of the kept boxes of all classes, by descending score.

    Examples:
        >>> import numpy as np
        >>> from regionops import batched_nms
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
    """NMS for each image of a batch, with an output of fixed shape.

    The call never waits for the GPU, so it suits `jax.jit`, XLA and CUDA graphs. Boxes are selected as in `nms`, or as
    in `batched_nms` if `idxs` is given.

    Args:
        boxes: `(B, n, 4)` rows of `(x1, y1, x2, y2)`.
        scores: The boxes' scores, `(B, n)`.
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes that one image keeps. The output is padded to this length.
        idxs: The boxes' classes, `(B, n)`, or `None`. Only boxes of the same class suppress each other.
        counts: `(B,)` integers, or `None`. Only the first `counts[i]` boxes of image `i` take part.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The named tuple `Kept(indices, counts)`. `indices` is `(B, max_output)`, padded with -1. `counts` is `(B,)`, the
        number of kept boxes in each image.

    Examples:
        >>> import numpy as np
        >>> from regionops import padded_nms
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
    """NMS for rotated boxes, with the IoU of `box_iou_rotated`.

    All other rules are those of `nms`.

    Args:
        boxes: `(n, 5)` rows of `(cx, cy, w, h, angle)`.
        scores: The boxes' scores, `(n,)`, in any real dtype.
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes to keep, or `None` for no limit.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The indices of the kept boxes, by descending score. They are int64, or int32 in JAX without its 64-bit mode.

    Examples:
        >>> import numpy as np
        >>> from regionops import nms_rotated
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
    """NMS for rotated boxes, in which only boxes of the same class suppress each other.

    All other rules are those of `nms_rotated`.

    Args:
        boxes: `(n, 5)` rows of `(cx, cy, w, h, angle)`.
        scores: The boxes' scores, `(n,)`, in any real dtype.
        idxs: The boxes' classes, `(n,)`, as integers or floats. Classes are compared by value, and NaN equals no class.
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes to keep, in all classes together, or `None` for no limit.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The indices of the kept boxes of all classes, by descending score.

    Examples:
        >>> import numpy as np
        >>> from regionops import batched_nms_rotated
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
    """NMS for the rotated boxes of each image of a batch, with an output of fixed shape.

    This is `padded_nms` with the IoU of `box_iou_rotated`.

    Args:
        boxes: `(B, n, 5)` rows of `(cx, cy, w, h, angle)`.
        scores: The boxes' scores, `(B, n)`.
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes that one image keeps. The output is padded to this length.
        idxs: The boxes' classes, `(B, n)`, or `None`. Only boxes of the same class suppress each other.
        counts: `(B,)` integers, or `None`. Only the first `counts[i]` boxes of image `i` take part.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The named tuple `Kept(indices, counts)`. `indices` is `(B, max_output)`, padded with -1. `counts` is `(B,)`, the
        number of kept boxes in each image.

    Examples:
        >>> import numpy as np
        >>> from regionops import padded_nms_rotated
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
    """Soft-NMS: pick the box with the highest score, lower the scores of the boxes that overlap it, and repeat.

    From "Soft-NMS: Improving Object Detection With One Line of Code" (Bodla et al., 2017), with the formulas of
    `mmcv.ops.soft_nms`. Dtypes, equal scores and NaN are treated as in `nms`. The time grows with the number of boxes
    times the number of picks.

    Args:
        boxes: `(n, 4)` rows of `(x1, y1, x2, y2)`.
        scores: The boxes' scores, `(n,)`. Avoid negative scores: the decay moves a score towards zero, which would
            raise them.
        iou_threshold: With `method="linear"`, a score is lowered only if the IoU is at least this threshold.
        method: `"linear"` multiplies a score by `1 - IoU`. `"gaussian"` multiplies it by `exp(-IoU² / sigma)`.
        sigma: The width of the Gaussian.
        score_threshold: Boxes that score strictly below this threshold are dropped, at the start and after each pick.
        max_output: The most boxes to pick, or `None` for no limit.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The named tuple `Rescored(indices, scores)`. It holds the picked boxes in order, and the score that each had
        when it was picked.

    Examples:
        >>> import numpy as np
        >>> from regionops import soft_nms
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
