"""Non-maximum suppression as a layer."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import keras
from typing_extensions import NamedTuple

from regionops.core.check import Check
from regionops.core.namespace import Array, Namespace
from regionops.frameworks import framework_of
from regionops.frameworks.autograph import leave_unconverted
from regionops.keras._layer import serializable
from regionops.ops.common.arguments import integer, number
from regionops.ops.common.pooling import ROTATED, UPRIGHT, BoxForm
from regionops.ops.common.rotated import angle_options
from regionops.ops.nms.api import Kept, padded_nms, padded_nms_rotated
from regionops.ops.nms.shapes import check_count, check_thresholds
from regionops.runtime.spec import arithmetic_type

Values = TypeVar("Values")


class Detections(NamedTuple, Generic[Values]):
    boxes: Values
    scores: Values
    classes: Values
    indices: Values
    counts: Values


class _Suppression(keras.layers.Layer):  # type: ignore[misc]
    """What the layers for upright and for rotated boxes share."""

    _title: str
    _form: BoxForm
    _operator: Callable[..., Kept[Array]]
    _box_options: tuple[str, ...]

    def __init__(self, iou_threshold: float, max_output: int, score_threshold: float | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast, title = False, self._title  # a half type would move boxes and make scores tie
        self.iou_threshold = number(title, "iou_threshold", iou_threshold)
        self.max_output = integer(title, "max_output", max_output)
        self.score_threshold = None if score_threshold is None else number(title, "score_threshold", score_threshold)
        check_count(Check(title), "max_output", self.max_output)

    def _selection(self) -> dict[str, Any]:
        names = "iou_threshold", "max_output", "score_threshold", *self._box_options
        return {name: getattr(self, name) for name in names}

    def call(
        self, boxes: Array, scores: Array, classes: Array | None = None, *, counts: Array | None = None
    ) -> Detections[Array]:
        """Select from `(N, n, 4)` boxes, or `(N, n, 5)` rotated ones, by their `(N, n)` scores.

        `classes` is `(N, n)` whole numbers, and only boxes of one class suppress each other. Without it all are of
        class 0. `counts` is `(N,)` integers that say how many of each image's boxes take part.
        """
        self._check_shapes(boxes, scores, classes, counts)
        kept = self._operator(boxes, scores, idxs=classes, counts=counts, **self._selection())
        xp = framework_of(self._title, "boxes", boxes).namespace
        # A model must have the same types on every backend, and JAX has no int64 by default.
        classes = xp.full(xp.shape(scores), 0, "int32", scores) if classes is None else xp.astype(classes, "int32")
        return Detections(
            _gather(xp, xp.astype(boxes, arithmetic_type(xp.dtype(boxes))), kept.indices, 0),
            _gather(xp, scores, kept.indices, 0),
            _gather(xp, classes, kept.indices, -1),
            xp.astype(kept.indices, "int32"),
            xp.astype(kept.counts, "int32"),
        )

    def compute_output_spec(
        self, boxes: Array, scores: Array, classes: Array | None = None, *, counts: Array | None = None
    ) -> Detections[Array]:
        self._check_shapes(boxes, scores, classes, counts)
        shape = boxes.shape[0], self.max_output
        box_type, score_type = (keras.backend.standardize_dtype(each.dtype) for each in (boxes, scores))
        return Detections(
            keras.KerasTensor((*shape, self._form.columns), arithmetic_type(box_type)),
            keras.KerasTensor(shape, score_type),
            keras.KerasTensor(shape, "int32"),
            keras.KerasTensor(shape, "int32"),
            keras.KerasTensor(shape[:1], "int32"),
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._selection()}

    def _check_shapes(self, boxes: Array, scores: Array, classes: Array | None, counts: Array | None) -> None:
        def check_tensor(argument: str, tensor: Array, *wanted: Any, hint: str = "") -> None:
            if not hasattr(tensor, "shape"):
                raise TypeError(f"{self._title}: {argument} must be one tensor, got {type(tensor).__name__}")
            Check(self._title).shape(argument, tensor, *wanted, hint=hint)

        check_tensor("boxes", boxes, "N", "n", self._form.columns, hint=self._form.hint)
        check_tensor("scores", scores, *boxes.shape[:2])
        if classes is not None:
            check_tensor("classes", classes, *boxes.shape[:2])
        if counts is not None:
            check_tensor("counts", counts, boxes.shape[0])


# AutoGraph stops at Keras's `__call__`, but would follow a direct call of a method.
leave_unconverted(vars(_Suppression).values())


@serializable
class NonMaxSuppression(_Suppression):
    """`regionops.padded_nms` as a layer that gathers what it keeps, called as `(boxes, scores, classes=None)`.

    The result is the named tuple `(boxes, scores, classes, indices, counts)`. Each image has `max_output` rows, by
    falling score, of which the first `counts` are real. The others hold zeros for boxes and scores, and -1 for classes
    and indices. Classes, indices and counts are int32. Nothing is cast to the compute type, and the boxes and scores
    that are kept pass their gradients on.

    Args:
        iou_threshold: A box is suppressed by an intersection over union strictly above this.
        max_output: The most boxes that an image keeps, of all classes together.
        score_threshold: Only boxes that score strictly more take part.
        pixel_offset: 1 to count both ends of a box as inside it.
    """

    _title, _form, _box_options = "NonMaxSuppression", UPRIGHT, ("pixel_offset",)
    _operator = staticmethod(padded_nms)

    def __init__(
        self,
        iou_threshold: float,
        max_output: int,
        *,
        score_threshold: float | None = None,
        pixel_offset: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(iou_threshold, max_output, score_threshold, **kwargs)
        self.pixel_offset = integer(self._title, "pixel_offset", pixel_offset)
        check_thresholds(Check(self._title), self.iou_threshold, self.score_threshold, self.pixel_offset)


@serializable
class NonMaxSuppressionRotated(_Suppression):
    """`NonMaxSuppression` for `(N, n, 5)` boxes of `(cx, cy, w, h, angle)`, by `regionops.padded_nms_rotated`.

    Args:
        degrees: Whether angles are in degrees, and not in radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
    """

    _title, _form, _box_options = "NonMaxSuppressionRotated", ROTATED, ("degrees", "clockwise")
    _operator = staticmethod(padded_nms_rotated)

    def __init__(
        self,
        iou_threshold: float,
        max_output: int,
        *,
        score_threshold: float | None = None,
        degrees: bool = False,
        clockwise: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(iou_threshold, max_output, score_threshold, **kwargs)
        self.degrees, self.clockwise = angle_options(self._title, degrees, clockwise)
        check_thresholds(Check(self._title), self.iou_threshold, self.score_threshold, 0)


def _gather(xp: Namespace, values: Array, indices: Array, padding: int) -> Array:
    """Each image's `values` at its indices, and `padding` for an index of -1."""
    images, _, *rest = xp.shape(values)
    first = xp.full((images, 1, *rest), padding, xp.dtype(values), values)
    return xp.take_along(xp.concatenate([first, values], 1), indices + 1)
