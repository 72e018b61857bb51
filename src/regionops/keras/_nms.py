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
    """What the NMS layers return. Each image has `max_output` rows, by descending score.

    Attributes:
        boxes: The kept boxes, `(N, max_output, 4)`, or `(N, max_output, 5)` if rotated, padded with zeros.
        scores: The kept boxes' scores, `(N, max_output)`, padded with zeros.
        classes: The kept boxes' classes, `(N, max_output)` in int32, padded with -1.
        indices: The kept boxes' indices into the input, `(N, max_output)` in int32, padded with -1.
        counts: The number of kept boxes in each image, `(N,)` in int32.
    """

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
        """Select each image's boxes. The class's docstring gives the shapes."""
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
    """Non-maximum suppression for a batch of boxes, with outputs of fixed shape.

    The layer calls [`regionops.padded_nms`][], and gathers the boxes, scores and classes that are kept. It has no
    weights, and casts nothing to the compute dtype. Gradients flow through the kept boxes and scores.

    Args:
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes that one image keeps, in all classes together. The outputs are padded to this length.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        pixel_offset: 0, or 1 to add a pixel to every width and height, as the original Faster R-CNN does.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `boxes`: `(N, n, 4)` rows of `(x1, y1, x2, y2)`.
        - `scores`: `(N, n)`.
        - `classes`: optional `(N, n)` whole numbers. Only boxes of the same class suppress each other. By default, all
          boxes are of class 0.
        - `counts`: optional `(N,)` integers. Only the first `counts[i]` boxes of image `i` take part.
        - Output: the named tuple `Detections(boxes, scores, classes, indices, counts)`, by descending score. `boxes` is
          `(N, max_output, 4)`, `counts` is `(N,)`, and the others are `(N, max_output)`. Boxes and scores are padded
          with zeros, and classes and indices with -1.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import NonMaxSuppression
        >>> boxes = np.float32([[[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]]])
        >>> found = NonMaxSuppression(0.5, max_output=3)(boxes, np.float32([[0.8, 0.9, 0.7]]))
        >>> [int(index) for index in found.indices[0]], int(found.counts[0])
        ([1, 2, -1], 2)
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
    """Non-maximum suppression for a batch of rotated boxes, with outputs of fixed shape.

    The layer calls [`regionops.padded_nms_rotated`][], and gathers the boxes, scores and classes that are kept. It has
    no weights, and casts nothing to the compute dtype. Gradients flow through the kept boxes and scores.

    Args:
        iou_threshold: A box is suppressed if its IoU with a kept box is strictly above this threshold.
        max_output: The most boxes that one image keeps, in all classes together. The outputs are padded to this length.
        score_threshold: If given, only boxes that score strictly above this threshold take part.
        degrees: Whether angles are in degrees. The default is radians.
        clockwise: Whether a positive angle turns a box clockwise on the screen, where y points down.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `boxes`: `(N, n, 5)` rows of `(cx, cy, w, h, angle)`.
        - `scores`: `(N, n)`.
        - `classes`: optional `(N, n)` whole numbers. Only boxes of the same class suppress each other. By default, all
          boxes are of class 0.
        - `counts`: optional `(N,)` integers. Only the first `counts[i]` boxes of image `i` take part.
        - Output: the named tuple `Detections(boxes, scores, classes, indices, counts)`, by descending score. `boxes` is
          `(N, max_output, 5)`, `counts` is `(N,)`, and the others are `(N, max_output)`. Boxes and scores are padded
          with zeros, and classes and indices with -1.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import NonMaxSuppressionRotated
        >>> boxes = np.float32([[[50, 50, 40, 10, 45], [51, 51, 40, 10, 47], [50, 50, 40, 10, -45]]])
        >>> found = NonMaxSuppressionRotated(0.5, max_output=3, degrees=True)(boxes, np.float32([[0.8, 0.9, 0.7]]))
        >>> [int(index) for index in found.indices[0]], int(found.counts[0])
        ([1, 2, -1], 2)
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
