"""The original's Keras layer."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from regionops.core.namespace import Array
from regionops.keras import PrRoIPool
from regionops.keras._layer import Shape, serializable
from regionops.ops.common.arguments import integer

__all__ = ["PreciseRoIPooling"]


@serializable
class PreciseRoIPooling(PrRoIPool):
    """`regionops.keras.PrRoIPool`, called with one list, `[features, rois]`.

    Args:
        pooled_height: The number of rows of bins.
        pooled_width: The number of columns of bins.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        data_format: The axis order of the features and of the result. Keras's own default has no effect on this one.
    """

    def __init__(
        self,
        pooled_height: int,
        pooled_width: int,
        spatial_scale: float,
        data_format: str = "channels_first",
        **kwargs: Any,
    ) -> None:
        size = integer(self._title, "pooled_height", pooled_height), integer(self._title, "pooled_width", pooled_width)
        super().__init__(size, spatial_scale, data_format=data_format, **kwargs)
        self.pooled_height, self.pooled_width = size

    def call(self, inputs: Sequence[Array]) -> Array:  # type: ignore[override]
        return super().call(*self._features_and_rois(inputs))

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:  # type: ignore[override]
        return super().compute_output_shape(*self._features_and_rois(input_shape))

    def _features_and_rois(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        if not isinstance(inputs, (list, tuple)) or len(inputs) != 2:
            raise ValueError(f"{self._title}: inputs must be a list of two tensors, [features, rois]")
        return inputs[0], inputs[1]

    def _pool(self, maps: Array, rois: Array) -> Array:
        """The original truncates image indices."""
        images = ops.stop_gradient(rois[:, :1])
        images = ops.where(images < 0, ops.ceil(images), ops.floor(images))  # Keras 3.5 has no `trunc`
        return super()._pool(maps, ops.concatenate([images, rois[:, 1:]], 1))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["output_size"]
        return config | self._settings("pooled_height", "pooled_width")
