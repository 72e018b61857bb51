"""Deformable convolution as layers."""

import math
from typing import Any

import keras
from keras import activations, constraints, initializers, ops, regularizers
from typing_extensions import Self

from regionops.core.check import Check
from regionops.core.namespace import Array
from regionops.core.sizes import as_size, known, map_shape
from regionops.keras._layer import MapLayer, Shape, serializable, shape_of, spec
from regionops.ops.common.arguments import ABSENT, count, flag, height_and_width
from regionops.ops.common.maps import map_sizes
from regionops.ops.deform_conv.api import Pair, deform_conv2d
from regionops.ops.deform_conv.shapes import check_samples
from regionops.runtime.spec import arithmetic_type


class _Convolution(MapLayer):
    """The arguments, weights and geometry of `keras.layers.Conv2D`."""

    def __init__(
        self,
        filters: int,
        kernel_size: Pair,
        strides: Pair = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Pair = 1,
        groups: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, activity_regularizer=activity_regularizer, **kwargs)
        self.filters, self.groups = count(self._title, "filters", filters), count(self._title, "groups", groups)
        self._check_divides("groups", self.groups, self.filters, "filters")
        self.kernel_size, self.strides = self._pair("kernel_size", kernel_size), self._pair("strides", strides)
        self.dilation_rate = self._pair("dilation_rate", dilation_rate)
        if not isinstance(padding, str) or padding.lower() not in ("valid", "same"):
            raise ValueError(f"{self._title}: padding must be 'valid' or 'same', got {padding!r}")
        self.padding = padding.lower()
        self.activation = activations.get(activation)
        self.use_bias = flag(self._title, "use_bias", use_bias)
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.bias_constraint = constraints.get(bias_constraint)

    def _pair(self, argument: str, value: object) -> tuple[int, int]:
        height, width = height_and_width(self._title, argument, value)
        return count(self._title, argument, height), count(self._title, argument, width)

    def _check_divides(self, argument: str, divisor: int, total: int, subject: str) -> None:
        if total % divisor:
            raise ValueError(f"{self._title}: {argument} must divide the {total} {subject}, got {divisor}")

    @property
    def _channel_axis(self) -> int:
        return self._layout.index("C")

    def _channels(self, input_shape: Shape) -> int:
        channels: int = self._map_sizes("inputs", input_shape)[1]
        if not channels:
            raise ValueError(f"{self._title}: inputs must have a known number of channels, got {tuple(input_shape)}")
        return channels

    def build(self, input_shape: Shape) -> None:
        channels = self._channels(input_shape)
        self._check_divides("groups", self.groups, channels, "channels of inputs")
        # The operator would take a multiple of the channels for more groups.
        self.input_spec = keras.InputSpec(ndim=4, axes={self._channel_axis: channels})
        self.kernel = self.add_weight(
            name="kernel",
            shape=(*self.kernel_size, channels // self.groups, self.filters),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(self.filters,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )

    def _convolve(self, inputs: Array, offset: Array, mask: Array | None) -> Array:
        maps, padding = self._pad(self._in_compute_type(inputs))
        weight = ops.transpose(self._in_compute_type(self.kernel), (3, 2, 0, 1))
        bias = None if self.bias is None else self._in_compute_type(self.bias)
        geometry = self.strides, padding, self.dilation_rate
        return self.activation(deform_conv2d(maps, offset, weight, bias, *geometry, mask, layout=self._layout))

    def _pad(self, maps: Array) -> tuple[Array, Pair]:
        """The maps, and the padding that is left to the operator. It needs no copy, but pads both sides alike."""
        if self.padding == "valid":
            return maps, 0
        height, width = map_sizes(ops.shape(maps), self._layout)[2:]
        rows, columns = self._zeros(0, height), self._zeros(1, width)
        if known(rows, columns) and rows % 2 == columns % 2 == 0:
            return maps, (rows // 2, columns // 2)
        sides = [(0, 0), *((zeros // 2, zeros - zeros // 2) for zeros in (rows, columns))]
        sides.insert(self._channel_axis, (0, 0))
        return ops.pad(maps, sides), 0

    def _reach(self, axis: int) -> int:
        return self.dilation_rate[axis] * (self.kernel_size[axis] - 1) + 1

    def _zeros(self, axis: int, length: Any) -> Any:
        """How many `"same"` adds to an axis, whose length may be unknown until run time."""
        stride, reach = self.strides[axis], self._reach(axis)
        if stride == 1 or reach == 1:
            return reach - 1
        zeros = reach - 1 - (length - 1) % stride
        if keras.config.backend() == "jax":
            from jax.core import max_dim  # a symbolic size cannot be compared with zero

            return max_dim(zeros, 0)
        return ops.maximum(zeros, 0) if ops.is_tensor(zeros) else max(zeros, 0)

    def _positions(self, axis: int, length: Any) -> Any:
        reach = 1 if self.padding == "same" else self._reach(axis)
        return None if length is None else (length - reach) // self.strides[axis] + 1

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        images, _, height, width = self._map_sizes("inputs", input_shape)
        sides = self._positions(0, height), self._positions(1, width)
        if any(known(side) and side < 1 for side in sides):
            raise ValueError(
                f"{self._title}: inputs must cover the kernel's {self._reach(0)}×{self._reach(1)} pixels, "
                f"got {tuple(input_shape)}"
            )
        shape = [images, *sides]
        shape.insert(self._channel_axis, self.filters)
        return tuple(shape)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **self._settings("filters", "kernel_size", "strides", "padding", "dilation_rate", "groups", "use_bias"),
            "activation": activations.serialize(self.activation),
            "kernel_initializer": initializers.serialize(self.kernel_initializer),
            "bias_initializer": initializers.serialize(self.bias_initializer),
            "kernel_regularizer": regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": regularizers.serialize(self.bias_regularizer),
            "activity_regularizer": regularizers.serialize(self.activity_regularizer),
            "kernel_constraint": constraints.serialize(self.kernel_constraint),
            "bias_constraint": constraints.serialize(self.bias_constraint),
        }


@serializable
class DeformConv2D(_Convolution):
    """A deformable convolution whose offsets and mask you supply.

    The layer holds the kernel and bias for [`regionops.deform_conv2d`][]. Its arguments, weights and padding are those
    of `keras.layers.Conv2D`. For a layer that predicts its own offsets, use `SelfDeformConv2D`.

    Args:
        filters: The number of output channels.
        kernel_size: The kernel's size `(kh, kw)`, or one int for both.
        strides: The stride, as an int or as `(height, width)`.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for `keras.config.image_data_format()`.
        dilation_rate: The spacing of the kernel's taps, as an int or as `(height, width)`.
        groups: The number of weight groups, as in an ordinary convolution. It must divide the input and output
            channels.
        activation: The activation function of the output, or `None`.
        use_bias: Whether to add a learnable bias.
        kernel_initializer: The initializer of the kernel.
        bias_initializer: The initializer of the bias.
        kernel_regularizer: The regularizer of the kernel.
        bias_regularizer: The regularizer of the bias.
        activity_regularizer: The regularizer of the output.
        kernel_constraint: The constraint of the kernel.
        bias_constraint: The constraint of the bias.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Shape:
        - `inputs`: `(N, H, W, C)`.
        - `offset`: `(N, H', W', 2 * D * kh * kw)` for `D` offset groups, with `(y, x)` in pixels for each tap.
        - `mask`: optional, `(N, H', W', D * kh * kw)`. No sigmoid is applied.
        - Output: `(N, H', W', filters)`, with `H'` and `W'` as in an ordinary convolution.
        - With `"channels_first"`, the channels come before the height and width instead.

    Attributes:
        kernel (keras.Variable): `(kh, kw, C / groups, filters)`, from `kernel_initializer`, which is Glorot-uniform by
            default.
        bias (keras.Variable | None): `(filters,)`, from `bias_initializer`, which is zero by default. `None` with
            `use_bias=False`.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import DeformConv2D
        >>> conv = DeformConv2D(16, 3, padding="same")
        >>> features, offset = np.ones((2, 20, 30, 8), np.float32), np.zeros((2, 20, 30, 2 * 3 * 3), np.float32)
        >>> tuple(conv(features, offset).shape)
        (2, 20, 30, 16)
    """

    def call(self, inputs: Array, offset: Array, mask: Array | None = None) -> Array:
        return self._convolve(inputs, offset, mask)

    def compute_mask(self, inputs: Array, previous_mask: Array) -> None:
        """Keras takes any argument named `mask` for a sequence's mask, and warns if a layer does not deal with it."""

    def compute_output_spec(self, inputs: Array, offset: Array, mask: Array | None = None) -> Array:
        shape = self.compute_output_shape(inputs.shape)
        images, channels, _, _ = map_sizes(inputs.shape, self._layout)
        sizes = [*map(as_size, (images, channels, *map_sizes(shape, self._layout)[2:]))]
        shapes = self._tensor_shape("offset", shape_of(offset)), shape_of(mask) or ABSENT
        offset_spec, mask_spec = (map_shape(as_size, spec(each)) for each in shapes)
        check_samples(Check(self._title), self._layout, offset_spec, mask_spec, sizes, math.prod(self.kernel_size))
        return keras.KerasTensor(shape, self.compute_dtype)


@serializable
class SelfDeformConv2D(_Convolution):
    """A deformable convolution that predicts its own offsets and mask, and is used like `keras.layers.Conv2D`.

    An ordinary convolution with the same kernel size, stride, padding and dilation predicts the offsets from the input.
    The offsets are its first `2 * offset_groups * kh * kw` channels. With `modulated=True`, the mask is twice the
    sigmoid of its remaining channels.

    The offsets start at zero and the mask at one. So a new layer computes the same output as a `Conv2D` with the same
    weights, and can replace one in a trained model: see `from_conv`.

    Args:
        filters: The number of output channels.
        kernel_size: The kernel's size `(kh, kw)`, or one int for both.
        *args: The further arguments of `DeformConv2D` and `Conv2D` in their order, from `strides` on. As in `Conv2D`,
            `strides` and `dilation_rate` cannot both be above 1.
        offset_groups: The number of groups of adjacent input channels that share their offsets. It must divide the
            input channels.
        modulated: Whether to predict a mask as well as offsets (DCNv2), or offsets alone (DCNv1).
        **kwargs: The same arguments by keyword, and those of `keras.layers.Layer`.

    Shape:
        - `inputs`: `(N, H, W, C)`.
        - Output: `(N, H', W', filters)`, with `H'` and `W'` as in an ordinary convolution.
        - With `"channels_first"`, the channels come before the height and width instead.

    Attributes:
        kernel (keras.Variable): `(kh, kw, C / groups, filters)`, from `kernel_initializer`, which is Glorot-uniform by
            default.
        bias (keras.Variable | None): `(filters,)`, from `bias_initializer`, which is zero by default. `None` with
            `use_bias=False`.
        offset_kernel (keras.Variable): `(kh, kw, C, P)`, initially zero. `P` is `offset_groups * kh * kw` times 3 if
            `modulated`, and otherwise times 2.
        offset_bias (keras.Variable): `(P,)`, initially zero. Neither offset weight has a regularizer or a constraint.

    Examples:
        >>> import numpy as np
        >>> from regionops.keras import SelfDeformConv2D
        >>> conv = SelfDeformConv2D(16, 3, padding="same")
        >>> tuple(conv(np.ones((2, 20, 30, 8), np.float32)).shape)
        (2, 20, 30, 16)
    """

    def __init__(
        self, filters: int, kernel_size: Pair, *args: Any, offset_groups: int = 1, modulated: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(filters, kernel_size, *args, **kwargs)
        self.offset_groups = count(self._title, "offset_groups", offset_groups)
        self.modulated = flag(self._title, "modulated", modulated)
        # Not every backend has the ordinary convolution for this, and `Conv2D` refuses it too.
        if max(self.strides) > 1 and max(self.dilation_rate) > 1:
            raise ValueError(
                f"{self._title}: strides or dilation_rate must be 1, got {self.strides} and {self.dilation_rate}"
            )

    @classmethod
    def from_conv(cls, conv: keras.layers.Conv2D, *, offset_groups: int = 1, modulated: bool = True) -> Self:
        """Make a layer that replaces `conv`.

        Args:
            conv: The convolution to replace.
            offset_groups: The number of groups of adjacent input channels that share their offsets. It must divide the
                input channels.
            modulated: Whether to predict a mask as well as offsets (DCNv2), or offsets alone (DCNv1).

        Returns:
            A layer with the name and settings of `conv`, and with a copy of its weights if `conv` is built.

        Raises:
            TypeError: `conv` is not a plain `keras.layers.Conv2D`, or it uses LoRA. Subclasses are refused.
        """
        # A subclass may compute anything, and the new layer would silently differ.
        if type(conv) is not keras.layers.Conv2D or conv.lora_rank:
            raise TypeError(f"{cls.__name__}: conv must be a plain keras.layers.Conv2D without LoRA, got {conv!r}")
        layer: Self = cls.from_config(conv.get_config() | {"offset_groups": offset_groups, "modulated": modulated})
        if conv.built:
            shape = [None] * 4
            shape[layer._channel_axis] = conv.kernel.shape[2] * conv.groups
            layer.build(tuple(shape))
            layer.set_weights(conv.get_weights() + layer.get_weights()[-2:])
        return layer

    def build(self, input_shape: Shape) -> None:
        channels = self._channels(input_shape)
        self._check_divides("offset_groups", self.offset_groups, channels, "channels of inputs")
        super().build(input_shape)
        predicted = (3 if self.modulated else 2) * self.offset_groups * math.prod(self.kernel_size)
        shape = *self.kernel_size, channels, predicted
        self.offset_kernel = self.add_weight(name="offset_kernel", shape=shape, initializer="zeros", autocast=False)
        self.offset_bias = self.add_weight(name="offset_bias", shape=(predicted,), initializer="zeros", autocast=False)

    def call(self, inputs: Array) -> Array:
        self.compute_output_shape(inputs.shape)  # the backends' convolutions do not all refuse maps that are too small
        predicted = self._predict(inputs)
        if not self.modulated:
            return self._convolve(inputs, predicted, None)
        # On the torch backend, `ops.split` would break a compiled graph.
        leading, split = (slice(None),) * self._channel_axis, self.offset_bias.shape[0] // 3 * 2
        offset, logits = predicted[(*leading, slice(split))], predicted[(*leading, slice(split, None))]
        return self._convolve(inputs, offset, 2 * ops.sigmoid(logits))

    def _predict(self, inputs: Array) -> Array:
        """Never in a half type, which would round the offsets."""
        dtype = arithmetic_type(self.compute_dtype)
        maps, kernel, bias = (ops.cast(each, dtype) for each in (inputs, self.offset_kernel, self.offset_bias))
        products = ops.conv(maps, kernel, self.strides, self.padding, self.data_format, self.dilation_rate)
        return products + (bias if self._layout == "NHWC" else bias[:, None, None])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._settings("offset_groups", "modulated")
