"""What the pooling layers share: a grid of bins, and boxes as rows or as a padded batch."""

from typing import Any

from keras import ops

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import differs, known
from regionops.frameworks import framework_of
from regionops.keras._layer import MapLayer, Shape, spec
from regionops.ops.common.pooling import ROTATED, UPRIGHT, OutputSize, grid
from regionops.ops.proposal.api import to_rois


class RegionLayer(MapLayer):
    _form = UPRIGHT

    def __init__(self, output_size: OutputSize, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.output_size = grid(self._title, "output_size", output_size)

    def _check_boxes(self, inputs_shape: Shape, boxes_shape: Shape, counts_shape: Shape | None) -> None:
        images, shape = self._map_sizes("inputs", inputs_shape)[0], self._tensor_shape("boxes", boxes_shape)
        columns, hint = self._form.columns, self._form.hint
        is_rows = len(shape) == 2 and not differs(shape[1], 1 + columns)
        is_padded = len(shape) == 3 and not differs(shape[0], images) and not differs(shape[2], columns)
        if not is_rows and not is_padded:
            raise ValueError(
                f"{self._title}: boxes must have shape ({images if known(images) else 'N'}, n, {columns}){hint}, "
                f"or (K, {1 + columns}) with the image index in column 0, got {shape}"
            )
        if counts_shape is not None:
            if is_rows:
                raise ValueError(
                    f"{self._title}: counts goes with boxes of shape (N, n, {columns}), got boxes of {shape}"
                )
            Check(self._title).shape("counts", spec(counts_shape), images)

    def _as_rows(self, maps: Array, boxes: Array, counts: Array | None) -> Array:
        if len(boxes.shape) == 2:
            return boxes
        framework = framework_of(self._title, "boxes", boxes)
        check = framework.check(self._title)
        check.shape("boxes", boxes, framework.namespace.shape(maps)[0], "n", self._form.columns)
        return to_rois(check.guard(boxes), counts, rotated=self._form is ROTATED)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("output_size")


def by_box(pooled: Array, boxes: Array) -> Array:
    """Padded boxes get their image axis back, since `fit` and `predict` take axis 0 for the batch."""
    if len(boxes.shape) == 2:
        return pooled
    return ops.reshape(pooled, (*ops.shape(boxes)[:2], *ops.shape(pooled)[1:]))
