"""Pooling from a feature pyramid, as a layer."""

from collections.abc import Sequence
from typing import Any

from regionops.core.namespace import Array
from regionops.keras._layer import Shape, serializable, shape_of, spec
from regionops.keras._regions import RegionLayer, by_box
from regionops.ops.common.pooling import OutputSize
from regionops.ops.roi_align.api import multiscale_roi_align, pyramid_options
from regionops.ops.roi_align.op import MULTISCALE_ROI_ALIGN
from regionops.ops.roi_align.shapes import PyramidOptions

_SETTINGS = "spatial_scales", "sampling_ratio", "aligned", "canonical_scale", "canonical_level"


@serializable
class MultiScaleRoIAlign(RegionLayer):
    """`regionops.multiscale_roi_align` as a layer, called as `(list of maps, boxes, *, counts=None)`."""

    def __init__(
        self,
        output_size: OutputSize,
        spatial_scales: Sequence[float],
        sampling_ratio: int = 2,
        aligned: bool = False,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_size, data_format, **kwargs)
        given = spatial_scales, sampling_ratio, aligned, canonical_scale, canonical_level
        options = pyramid_options(self._title, output_size, *given, self._layout)
        for name in _SETTINGS:
            setattr(self, name, getattr(options, name))

    def call(self, inputs: Sequence[Array], boxes: Array, *, counts: Array | None = None) -> Array:
        """Pool `(K, 5)` rows to `(K, ...)`, or a padded batch of `(N, n, 4)` boxes to `(N, n, ...)`."""
        self.compute_output_shape(*shape_of([inputs, boxes, counts]))
        maps, settings = [*map(self._in_compute_type, inputs)], self._settings("output_size", *_SETTINGS)
        rois = self._as_rows(maps[0], boxes, counts)
        return by_box(multiscale_roi_align(maps, rois, **settings, layout=self._layout), boxes)

    def compute_output_shape(self, inputs_shape: Shape, boxes_shape: Shape, counts_shape: Shape | None = None) -> Shape:
        if not inputs_shape or not all(isinstance(shape, (list, tuple)) for shape in inputs_shape):
            raise TypeError(f"{self._title}: inputs must be a list with a tensor for each level, got {inputs_shape}")
        self._check_boxes(inputs_shape[0], boxes_shape, counts_shape)
        options = PyramidOptions(*self.output_size, layout=self._layout, **self._settings(*_SETTINGS))
        (pooled,) = MULTISCALE_ROI_ALIGN.forward.output_specs(options, [*map(spec, inputs_shape), spec((None, 5))])
        return *boxes_shape[:-1], *pooled.shape[1:]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings(*_SETTINGS)
