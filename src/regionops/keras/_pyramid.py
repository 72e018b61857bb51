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
    """RoI align on a feature pyramid: pool each box from the level that suits its size.

    The layer calls [`regionops.multiscale_roi_align`][], and has no weights.

    Args:
        output_size: The number of bins for each box, as an int or as `(height, width)`.
        spatial_scales: One factor for each feature map, from box coordinates to its pixels, such as `[1 / 4, 1 / 8]`.
        sampling_ratio: The number of samples in a bin along each axis. If it is 0 or negative, the number is the bin's
            size in pixels, rounded up.
        aligned: If true, the centre of pixel `k` lies at coordinate `k + 0.5`. If false, the centre lies at `k`, and
            boxes are made at least one pixel high and wide.
        canonical_scale: The side of the smallest square box that belongs to `canonical_level`.
        canonical_level: The pyramid level of a box with the area `canonical_scale**2`. Level `k` has the scale `2**-k`.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: a list of feature maps, finest first, each `(N, H_i, W_i, C)`.
        - `boxes`: a padded batch `(N, n, 4)` of `(x1, y1, x2, y2)`, or `(K, 5)` rows that start with the image index.
          `fit` and `predict` need the padded batch.
        - `counts`: optional `(N,)` integers, the number of real boxes in each image of a padded batch. The other boxes
          give zeros.
        - Output: `(N, n, height, width, C)` for a padded batch, or `(K, height, width, C)` for rows.
        - With `"channels_first"`, the channels come before the height and width instead.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import MultiScaleRoIAlign
        >>> pool = MultiScaleRoIAlign(7, spatial_scales=[1 / 8, 1 / 16])
        >>> features = [np.ones((1, 40, 60, 8), np.float32), np.ones((1, 20, 30, 8), np.float32)]
        >>> boxes = np.float32([[[32, 48, 300, 200], [0, 0, 0, 0]]])
        >>> tuple(pool(features, boxes, counts=np.array([1])).shape)
        (1, 2, 7, 7, 8)
    """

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
        """Pool each box from its level of the pyramid. The class's docstring gives the shapes."""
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
