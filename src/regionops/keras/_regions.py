"""What the pooling layers share: a grid of bins, and boxes as rows or as a padded batch."""

from typing import Any

from keras import ops

from regionops.frameworks import framework_of
from regionops.frameworks.contract import Array
from regionops.keras._layer import MapLayer, Shape, spec
from regionops.ops.checks import check_shape, differs, known, with_shape
from regionops.ops.proposal.boxes import to_rois
from regionops.ops.regions.arguments import OutputSize, grid


class RegionLayer(MapLayer):
    def __init__(self, output_size: OutputSize, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.output_size = grid(self._title, "output_size", output_size)

    def _check_boxes(self, inputs_shape: Shape, boxes_shape: Shape, counts_shape: Shape | None) -> None:
        images, shape = self._map_sizes("inputs", inputs_shape)[0], self._tensor_shape("boxes", boxes_shape)
        is_rows = len(shape) == 2 and not differs(shape[1], 5)
        is_padded = len(shape) == 3 and not differs(shape[0], images) and not differs(shape[2], 4)
        if not is_rows and not is_padded:
            raise ValueError(
                f"{self._title}: boxes must have shape ({images if known(images) else 'N'}, n, 4), or (K, 5) with the "
                f"image index in column 0, got {shape}"
            )
        if counts_shape is not None:
            if is_rows:
                raise ValueError(f"{self._title}: counts goes with boxes of shape (N, n, 4), got boxes of {shape}")
            check_shape(self._title, "counts", spec(counts_shape), images)

    def _as_rows(self, maps: Array, boxes: Array, counts: Array | None) -> Array:
        if len(boxes.shape) == 2:
            return boxes
        framework = framework_of(self._title, "boxes", boxes)
        rule, images = "boxes must have a row for each image", framework.namespace.shape(maps)[0]
        return to_rois(with_shape(self._title, rule, boxes, framework, images, "n", "4"), counts)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("output_size")


def by_box(pooled: Array, boxes: Array) -> Array:
    """Padded boxes get their image axis back, since `fit` and `predict` take axis 0 for the batch."""
    if len(boxes.shape) == 2:
        return pooled
    return ops.reshape(pooled, (*ops.shape(boxes)[:2], *ops.shape(pooled)[1:]))
