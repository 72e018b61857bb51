"""What all layers share: data formats, casting and serialisation."""

from collections.abc import Sequence
from typing import Any, TypeVar

import keras

from regionops.core.namespace import Array
from regionops.frameworks.autograph import leave_unconverted
from regionops.ops.common.maps import map_sizes
from regionops.runtime.spec import Spec

Shape = Sequence[Any]
Class = TypeVar("Class", bound=type)

_LAYOUTS = {"channels_last": "NHWC", "channels_first": "NCHW"}


def serializable(layer: Class) -> Class:
    """Let saved models name a layer, by the public package of its private module: that name will last."""
    layer.__module__ = layer.__module__.rpartition(".")[0]
    keras.saving.register_keras_serializable("regionops")(layer)
    return layer


class MapLayer(keras.layers.Layer):  # type: ignore[misc]
    """A layer that takes feature maps, and beside them coordinates that must keep their precision."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """AutoGraph stops at Keras's `__call__`, but would follow a direct call of one of our methods."""
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("regionops."):
            leave_unconverted(vars(cls).values())

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Keras would cast every input to the compute type, and in bfloat16 the number after 512 is 516.
        self.autocast = False
        self.data_format = keras.config.image_data_format() if data_format is None else data_format
        if self.data_format not in tuple(_LAYOUTS):
            raise ValueError(
                f"{self._title}: data_format must be 'channels_last', 'channels_first' or None, got {data_format!r}"
            )

    @property
    def _title(self) -> str:
        """What errors call the layer."""
        return type(self).__name__

    @property
    def _layout(self) -> str:
        return _LAYOUTS[self.data_format]

    def _in_compute_type(self, values: Array) -> Array:
        return keras.ops.cast(values, self.compute_dtype)

    def _tensor_shape(self, argument: str, shape: Shape) -> tuple[Any, ...]:
        """Keras takes None or a list wherever it takes a tensor, and then passes on None or a list of shapes."""
        if shape is None or any(isinstance(size, (list, tuple)) for size in shape):
            raise TypeError(f"{self._title}: {argument} must be one tensor, got {shape and 'a list of them'}")
        return tuple(shape)

    def _map_sizes(self, argument: str, shape: Shape) -> tuple[Any, Any, Any, Any]:
        """The shape of some maps, as `(N, C, H, W)`."""
        shape = self._tensor_shape(argument, shape)
        if len(shape) != 4:
            raise ValueError(f"{self._title}: {argument} must have shape ({', '.join(self._layout)}), got {shape}")
        return map_sizes(shape, self._layout)

    def _settings(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._settings("data_format")}


def shape_of(tensors: Any) -> Any:
    """The shape of a tensor, or the shapes of a list of them, with None for a tensor that is left out."""
    return keras.tree.map_structure(lambda tensor: None if tensor is None else tuple(tensor.shape), tensors)


def spec(shape: Shape) -> Spec:
    """For the operators' checks of shapes. Types need none, since layers and operators cast what they get."""
    return Spec(tuple(shape), "float32")
