"""Deformable convolutions to test, and inputs for them."""

from dataclasses import dataclass, replace

import numpy as np

from regionops.ops.deform_conv.api import conv_options, convolve, deform_conv2d
from tests.ops.deform_conv import reference

ARRAYS = ("input", "offset", "weight", "bias", "mask")


@dataclass(frozen=True)
class Layer:
    """What a GPU kernel is compiled for, beside type and memory format. Each new one costs seconds there."""

    name: str
    channels: int
    outputs: int
    kernel: tuple[int, int] = (3, 3)
    groups: int = 1
    offset_groups: int = 1
    has_mask: bool = True
    has_bias: bool = True


PLAIN = Layer("plain", 6, 10, (2, 3), offset_groups=2)
BARE = Layer("bare", 5, 3, has_mask=False, has_bias=False)
DEPTHWISE = Layer("depthwise", 12, 12, (2, 2), groups=12, offset_groups=2)
NARROW = Layer("narrow-groups", 16, 8, (1, 2), groups=4)
STRADDLING = Layer("straddling-groups", 12, 9, (2, 1), groups=3, offset_groups=2)
WIDE = Layer("wide", 72, 40, (1, 2))
LAYERS = [PLAIN, BARE, DEPTHWISE, NARROW, STRADDLING, WIDE]


@dataclass(frozen=True)
class Convolution:
    """The operator with its options. Equal ones share their compiled programs, which take seconds to make."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    slope_at_border: bool
    layout: str
    backend: str | None

    def __call__(self, input, offset, weight, bias=None, mask=None):
        geometry = self.stride, self.padding, self.dilation
        if self.slope_at_border:
            return deform_conv2d(input, offset, weight, bias, *geometry, mask, layout=self.layout, backend=self.backend)
        options = conv_options("deform_conv2d", *geometry, self.layout, slope_at_border=False)
        return convolve(options, input, offset, weight, bias, mask, self.backend)


@dataclass
class Problem:
    """The arrays are NCHW. Tests may write to them."""

    input: np.ndarray
    offset: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    mask: np.ndarray | None
    gradient: np.ndarray
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    slope_at_border: bool = True

    def arrays(self):
        return {name: getattr(self, name) for name in ARRAYS if getattr(self, name) is not None}

    def map(self, function, names=(*ARRAYS, "gradient")):
        given = [name for name in names if getattr(self, name) is not None]
        return replace(self, **{name: function(getattr(self, name)) for name in given})

    def function(self, layout="NCHW", backend=None):
        return Convolution(self.stride, self.padding, self.dilation, self.slope_at_border, layout, backend)

    def call(self, input, offset, weight, bias=None, mask=None, *, backend=None):
        return self.function(backend=backend)(input, offset, weight, bias, mask)

    def expected(self):
        """The result as `"output"`, and each array's gradient under that array's name."""
        results = reference.deform_conv2d(**vars(self))
        return {name: result for name, result in zip(("output", *ARRAYS), results, strict=True) if result is not None}


def problem(layer, size=(2, 5, 6), dtype="float32", *, stride=(1, 1), padding=(1, 1), dilation=(1, 1), seed=0):
    """Random arrays for `size`, which is `(N, H, W)`. On a small map, many samples hang off it."""
    random = np.random.default_rng(seed)
    images, *sides = size
    geometry = zip(sides, layer.kernel, stride, padding, dilation, strict=True)
    positions = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in geometry]
    samples = layer.offset_groups * layer.kernel[0] * layer.kernel[1]
    return Problem(
        random.normal(size=(images, layer.channels, *sides)),
        random.normal(scale=1.5, size=(images, 2 * samples, *positions)),
        random.normal(size=(layer.outputs, layer.channels // layer.groups, *layer.kernel)),
        random.normal(size=layer.outputs) if layer.has_bias else None,
        random.uniform(-0.5, 1.5, (images, samples, *positions)) if layer.has_mask else None,
        random.normal(size=(images, layer.outputs, *positions)),
        stride,
        padding,
        dilation,
    ).map(lambda array: array.astype(dtype))
