"""`box_iou` and `box_iou_rotated`."""

from typing import Any, TypeVar, cast

from regionops.core.namespace import Array
from regionops.core.op import AnyOp
from regionops.core.sizes import differs
from regionops.frameworks import framework_of
from regionops.frameworks.base import Framework
from regionops.frameworks.settings import resolve_backend
from regionops.ops.box_iou.op import BOX_IOU, BOX_IOU_ROTATED
from regionops.ops.box_iou.shapes import Inputs, RotatedOptions, UprightOptions, columns_and_hint
from regionops.ops.common import arguments
from regionops.ops.common.rotated import angle_options

Values = TypeVar("Values")


def box_iou(
    boxes1: Values,
    boxes2: Array,
    *,
    mode: str = "iou",
    aligned: bool = False,
    pixel_offset: int = 0,
    backend: str | None = None,
) -> Values:
    """The IoU of axis-aligned boxes, or a variant of it, for all pairs of boxes or row by row.

    For a loss, use `1 - box_iou(..., aligned=True)`. The results and gradients match torchvision's `box_iou`,
    `generalized_box_iou`, `distance_box_iou` and `complete_box_iou`. As in torchvision, the gradient treats the weight
    of CIoU's aspect ratio term as a constant.

    A pair gives NaN, and passes no gradient, in these cases:

    - Neither box has an area, so that the IoU is 0 / 0.
    - The mode is `"iof"`, and the box from `boxes1` has no area.
    - The mode is `"ciou"`, and one box is a point, which has no aspect ratio.
    - The area of one box is not finite.

    Args:
        boxes1: `(..., N, 4)` rows of `(x1, y1, x2, y2)`. Any leading axes are batch axes, and broadcast.
        boxes2: `(..., M, 4)` rows of the same form.
        mode: One of `"iou"`, `"iof"` (the intersection over the area of `boxes1`), `"giou"` (Rezatofighi et al., 2019),
            `"diou"` and `"ciou"` (both Zheng et al., 2020).
        aligned: If true, row `i` of `boxes1` is compared only with row `i` of `boxes2`. `M` must then equal `N`.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The overlaps, `(..., N, M)`, or `(..., N)` with `aligned=True`. They are float64 if either argument is float64,
        and otherwise float32.

    Examples:
        >>> import numpy as np
        >>> from regionops import box_iou
        >>> box_iou(np.array([[0, 0, 4, 4]]), np.array([[0, 0, 4, 2], [2, 2, 4, 4], [5, 5, 6, 6]]))
        array([[0.5 , 0.25, 0.  ]], dtype=float32)
    """
    name = "box_iou"
    options = UprightOptions(*_pairing(name, mode, aligned), arguments.integer(name, "pixel_offset", pixel_offset))
    return cast(Values, _overlaps(name, BOX_IOU, options, backend, boxes1, boxes2))


def box_iou_rotated(
    boxes1: Values,
    boxes2: Array,
    *,
    mode: str = "iou",
    aligned: bool = False,
    degrees: bool = False,
    clockwise: bool = True,
    backend: str | None = None,
) -> Values:
    """The exact IoU of rotated boxes, for all pairs of boxes or row by row.

    The result lies in `[0, 1]`. In float32, it is within 1e-5 of the true value. Both arguments get gradients, except
    from these pairs:

    - Boxes that are apart give 0.
    - A box with a negative side, or with an area below 1e-14, gives 0 with every box.
    - A box with a NaN, an infinity or a side above 2⁶⁰ gives NaN.

    Args:
        boxes1: `(..., N, 5)` rows of `(cx, cy, w, h, angle)`. Any leading axes are batch axes, and broadcast.
        boxes2: `(..., M, 5)` rows of the same form.
        mode: `"iou"`, or `"iof"` for the intersection over the area of `boxes1`.
        aligned: If true, row `i` of `boxes1` is compared only with row `i` of `boxes2`. `M` must then equal `N`.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Returns:
        The overlaps, `(..., N, M)`, or `(..., N)` with `aligned=True`. They are float64 if either argument is float64,
        and otherwise float32.

    Examples:
        >>> import numpy as np
        >>> from regionops import box_iou_rotated
        >>> boxes = np.array([[0, 0, 6, 2, 30], [0, 0, 6, 2, 120]])
        >>> box_iou_rotated(boxes, boxes, degrees=True)
        array([[1. , 0.2],
               [0.2, 1. ]], dtype=float32)
    """
    name = "box_iou_rotated"
    options = RotatedOptions(*_pairing(name, mode, aligned), *angle_options(name, degrees, clockwise))
    return cast(Values, _overlaps(name, BOX_IOU_ROTATED, options, backend, boxes1, boxes2))


def _pairing(operator: str, mode: Any, aligned: Any) -> tuple[str, bool]:
    if not isinstance(mode, str):
        raise TypeError(f"{operator}: mode must be a string such as 'iou', got {mode!r}")
    return mode, arguments.flag(operator, "aligned", aligned)


def _overlaps(operator: str, op: AnyOp, options: Any, backend: str | None, boxes1: Array, boxes2: Array) -> Array:
    framework = framework_of(operator, "boxes1", boxes1)
    boxes2 = arguments.array(operator, "boxes2", boxes2, framework, "boxes1")
    xp = framework.namespace
    dtype = "float64" if "float64" in (xp.dtype(boxes1), xp.dtype(boxes2)) else "float32"
    boxes1 = arguments.real(operator, "boxes1", boxes1, framework, dtype)
    boxes2 = arguments.real(operator, "boxes2", boxes2, framework, dtype)
    arguments.check_rank_is_known(operator, "boxes1", boxes1)
    arguments.check_rank_is_known(operator, "boxes2", boxes2)
    ranks, columns = (len(boxes1.shape), len(boxes2.shape)), columns_and_hint(options)[0]
    # Wrong shapes are left as they are, for the primitive to name.
    if min(ranks) >= 2 and max(ranks) > 2 and not any(differs(each.shape[-1], columns) for each in (boxes1, boxes2)):
        boxes1, boxes2 = _broadcast(operator, framework, boxes1, boxes2)
    return framework.apply(op, options, resolve_backend(operator, backend), Inputs(boxes1, boxes2)).output


def _broadcast(operator: str, framework: Framework, boxes1: Array, boxes2: Array) -> tuple[Array, Array]:
    """Both with the same leading axes. A size that is unknown while a graph is traced may turn out to be 1."""
    xp = framework.namespace
    batches = [tuple(xp.shape(boxes)[:-2]) for boxes in (boxes1, boxes2)]
    rank = max(len(batches[0]), len(batches[1]))
    first, second = [(1,) * (rank - len(batch)) + batch for batch in batches]
    for one, other in zip(first, second, strict=True):
        if differs(one, other) and not _is_one(one) and not _is_one(other):
            raise ValueError(
                f"{operator}: the leading axes of boxes1 and boxes2 must be equal or broadcast, "
                f"got {batches[0]} and {batches[1]}"
            )

    def expanded(boxes: Array, own: tuple[Any, ...], others: tuple[Any, ...]) -> Array:
        missing = [1 if isinstance(size, int) and size != 1 else other for size, other in zip(own, others, strict=True)]
        if len(boxes.shape) == rank + 2 and all(_is_one(size) for size in missing):
            return boxes
        return boxes + xp.full((*missing, 1, 1), 0, xp.dtype(boxes), boxes)

    return expanded(boxes1, first, second), expanded(boxes2, second, first)


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1
