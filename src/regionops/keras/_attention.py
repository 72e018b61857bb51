"""Multi-scale deformable attention as a layer."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.frameworks import framework_of
from regionops.frameworks.autograph import leave_unconverted
from regionops.frameworks.numpy import NUMPY
from regionops.keras._layer import Shape, serializable
from regionops.ops.common.arguments import count
from regionops.ops.ms_deform_attn.api import as_spatial_shapes, attend_around, initial_offsets
from regionops.ops.ms_deform_attn.shapes import check_layer_inputs
from regionops.runtime.spec import Spec, arithmetic_type

_TITLE = "MSDeformAttn"
_INPUTS = "query", "reference_points", "value", "padding_mask"


@serializable
class MSDeformAttn(keras.layers.Layer):  # type: ignore[misc]
    """Multi-scale deformable attention with its four `Dense` layers.

    This is the attention module of "Deformable DETR" (Zhu et al., 2020). It projects the feature pyramid, predicts
    sampling offsets and attention weights from each query, calls [`regionops.ms_deform_attn`][], and projects the
    result. The number of channels `C` comes from the query.

    Offsets, sampling locations and the softmax are computed in float32, even under a half-precision policy.

    Args:
        num_levels: The number of levels in the feature pyramid.
        num_heads: The number of attention heads. It must divide `C`.
        num_points: The number of points that each head samples on each level.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `query`: `(N, Q, C)`.
        - `reference_points`: `(N, Q, num_levels, 2)` points `(x, y)`, or `(N, Q, num_levels, 4)` boxes
          `(cx, cy, w, h)`, as fractions of a level's width and height. Any of the first three sizes may be 1.
        - `value`: `(N, S, C)`, the pixels of all levels, each level in row-major order.
        - `spatial_shapes`: each level's `(height, width)`, as a `(num_levels, 2)` tensor or as a list. Pass a list by
          keyword.
        - `padding_mask`: optional `(N, S)`, true for the pixels that count as zero.
        - Output: `(N, Q, C)`.

    Attributes:
        sampling_offsets (keras.layers.Dense): Maps `C` to `2 * num_heads * num_levels * num_points` channels. Its
            kernel starts at zero. Its initial bias gives each head its own direction, and puts point `p` at `p + 1`
            steps in that direction.
        attention_weights (keras.layers.Dense): Maps `C` to `num_heads * num_levels * num_points` channels. Its kernel
            and bias start at zero, so all points start with equal attention.
        value_proj (keras.layers.Dense): Maps `C` to `C` channels. Its kernel starts Xavier-uniform, and its bias at
            zero.
        output_proj (keras.layers.Dense): Has the shape and initialisation of `value_proj`.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import MSDeformAttn
        >>> attention = MSDeformAttn(num_levels=2, num_heads=4)
        >>> query, reference_points = np.ones((1, 10, 32), np.float32), np.full((1, 10, 2, 2), 0.5, np.float32)
        >>> pyramid = np.ones((1, 8 * 8 + 4 * 4, 32), np.float32)
        >>> tuple(attention(query, reference_points, pyramid, spatial_shapes=[(8, 8), (4, 4)]).shape)
        (1, 10, 32)
    """

    def __init__(self, num_levels: int = 4, num_heads: int = 8, num_points: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False  # a half type would move the reference points
        self.num_levels = count(_TITLE, "num_levels", num_levels)
        self.num_heads = count(_TITLE, "num_heads", num_heads)
        self.num_points = count(_TITLE, "num_points", num_points)

    def build(self, query_shape: Shape) -> None:
        if len(query_shape) != 3 or not query_shape[2] or query_shape[2] % self.num_heads:
            raise ValueError(
                f"{_TITLE}: query must have shape (N, Q, C), with C a known multiple of the {self.num_heads} heads, "
                f"got {tuple(query_shape)}"
            )

        def dense(name: str, units: int, dtype: Any = self.dtype_policy, **initializers: Any) -> Any:
            layer = keras.layers.Dense(units, name=name, dtype=dtype, trainable=self.trainable, **initializers)
            layer.build(query_shape)
            return layer

        def offsets(shape: Shape, dtype: str) -> Array:
            return ops.convert_to_tensor(initial_offsets(self.num_heads, self.num_levels, self.num_points), dtype)

        samples, unrounded = self.num_heads * self.num_levels * self.num_points, arithmetic_type(self.compute_dtype)
        self.sampling_offsets = dense(
            "sampling_offsets", 2 * samples, unrounded, kernel_initializer="zeros", bias_initializer=offsets
        )
        self.attention_weights = dense("attention_weights", samples, kernel_initializer="zeros")
        self.value_proj, self.output_proj = dense("value_proj", query_shape[2]), dense("output_proj", query_shape[2])

    def call(
        self,
        query: Array,
        reference_points: Array,
        value: Array,
        spatial_shapes: Sequence[Sequence[int]] | Array,
        padding_mask: Array | None = None,
    ) -> Array:
        """Attend to the pyramid from each query. The class's docstring gives the shapes."""
        framework = framework_of(_TITLE, "query", query)
        check, xp = framework.check(_TITLE), framework.namespace
        self._check_shapes(check, query, reference_points, value, padding_mask)
        value = self.value_proj(check.guard(value))

        def split_channels(array: Array, *sizes: int) -> Array:
            return xp.reshape(array, (*xp.shape(array)[:2], self.num_heads, *sizes))

        if padding_mask is not None:
            value = xp.where(xp.expand_dims(xp.astype(padding_mask, "bool"), 2), 0, value)
        value = split_channels(value, self.value_proj.units // self.num_heads)
        offsets = split_channels(self.sampling_offsets(query), self.num_levels, 2 * self.num_points)
        logits = split_channels(self.attention_weights(query), self.num_levels * self.num_points)
        weights = split_channels(ops.softmax(xp.astype(logits, xp.dtype(offsets))), self.num_levels, self.num_points)
        return self.output_proj(attend_around(_TITLE, value, spatial_shapes, reference_points, offsets, weights, None))

    def compute_output_spec(
        self,
        query: Array,
        reference_points: Array,
        value: Array,
        spatial_shapes: Any,
        padding_mask: Array | None = None,
    ) -> Array:
        self._check_shapes(Check(_TITLE), query, reference_points, value, padding_mask)
        if not any(isinstance(each, keras.KerasTensor) for each in keras.tree.flatten(spatial_shapes)):
            self._check_levels(spatial_shapes, value)
        return keras.KerasTensor(query.shape, self.compute_dtype)

    def _check_shapes(self, check: Check, *arrays: Array) -> None:
        for argument, array in zip(_INPUTS, arrays, strict=True):
            if not hasattr(array, "shape") and (array is not None or argument != "padding_mask"):
                raise TypeError(f"{_TITLE}: {argument} must be one tensor, got {type(array).__name__}")
        check_layer_inputs(check, _INPUTS, arrays, self.num_levels, self.value_proj.units)

    def _check_levels(self, spatial_shapes: Any, value: Array) -> None:
        """A compiled model may hold them as a tensor, which it could not read."""
        check, pyramid = Check(_TITLE), Spec((*value.shape[:2], 1, value.shape[2]), value.dtype)
        on_host = keras.tree.map_structure(
            lambda each: ops.convert_to_numpy(each) if ops.is_tensor(each) else each, spatial_shapes
        )
        check.shape("spatial_shapes", as_spatial_shapes(check, on_host, NUMPY, pyramid), self.num_levels, 2)

    def get_config(self) -> dict[str, Any]:
        names = "num_levels", "num_heads", "num_points"
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


# AutoGraph stops at Keras's `__call__`, but would follow a direct call of a method.
leave_unconverted(vars(MSDeformAttn).values())
