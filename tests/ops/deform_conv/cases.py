"""Deformable convolutions to test, and inputs for them."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import regionops
from regionops.ops.deform_conv.api import conv_options, convolve, deform_conv2d
from tests.ops.deform_conv import reference
from tests.support.case import Case, Limit, LongCall, Module, WrongSizes, bound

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


def _inputs(make, groups=1):
    offset = make.offsets(make.images, 12, make.height, make.width)
    return {"maps": make.maps(), "offset": offset, "weight": make.normal(6, make.channels // groups, 2, 3)}


def _same_size(maps, offset, weight, bias=None, mask=None, layout="NCHW"):
    return deform_conv2d(maps, offset, weight, bias, 1, 1, (2, 1), mask, layout=layout)


DEFORM_CONV2D = Case(
    "deform_conv2d",
    _same_size,
    lambda make: _inputs(make) | {"bias": make.normal(6), "mask": make.maps(6)},
    maps=("maps", "offset", "mask"),
    variables=("maps", "offset", "weight", "bias", "mask"),
)
CASES = [
    DEFORM_CONV2D,
    Case(
        "deform_conv2d-bare", _same_size, lambda make: _inputs(make, groups=2), variables=("maps", "offset", "weight")
    ),
]
MODULES = [
    Module(
        "DeformConv2d",
        lambda: regionops.torch.DeformConv2d(4, 6, (2, 3), 1, 1, (np.int64(2), 1), np.int64(2)),
        DEFORM_CONV2D,
        lambda maps, offset, mask, **_: (maps, offset, mask),
    ),
    Module(
        "SelfDeformConv2d",
        lambda: regionops.torch.SelfDeformConv2d(4, 6, 3, padding=1),
        DEFORM_CONV2D,
        lambda maps, **_: (maps,),
    ),
]

_ONE_PIXEL, _sparse = [(1, 1, 1, 1), (1, 2, 1, 1), (1, 1, 1, 1)], bound(deform_conv2d, stride=2**20)
LIMITS = [
    *(
        Limit(bound(deform_conv2d, **{option: 2**20 + 1}), _ONE_PIXEL, rf"{option} must be between \d and 1048576")
        for option in ("stride", "padding", "dilation")
    ),
    Limit(deform_conv2d, [(1, 1, 2**20 + 1, 1), (1, 2, 2**20 + 1, 1), (1, 1, 1, 1)], "at most 1048576 rows"),
    Limit(deform_conv2d, [(1, 1, 1, 2**20 + 1), (1, 2, 1, 2**20 + 1), (1, 1, 1, 1)], "at most 1048576 columns"),
    Limit(_sparse, [(1, 1, 2**16, 2**15), (1, 2, 1, 1), (1, 1, 1, 1)], "at most 2147483647 pixels"),
    Limit(_sparse, [(1, 1, 2**15, 2**15), (1, 18, 1, 1), (1, 1, 3, 3)], "at most 8589934592 taps times pixels"),
    Limit(_sparse, [(1, 1, 129, 128), (1, 2 * 129 * 128, 1, 1), (1, 1, 129, 128)], "at most 16384 taps in the kernel"),
    Limit(
        deform_conv2d, [(1, 2**16, 1, 1), (1, 2, 1, 1), (2**15, 2**16, 1, 1)], "at most 2147483647 elements in weight"
    ),
    Limit(deform_conv2d, [(1, 1, 2**15, 2**14), (1, 2, 2**15, 2**14), (1, 1, 1, 1)], "536870911 taps times positions"),
]

HUGE_RESULTS = [lambda ones: deform_conv2d(ones(16, 8, 1024, 1024), ones(16, 2, 1024, 1024), ones(32, 8, 1, 1))]
HUGE_SCRATCH = [lambda ones: deform_conv2d(ones(1, 8, 2**15, 2**15), ones(1, 2, 1, 1), ones(4, 8, 1, 1), stride=2**15)]


def _many_taps():
    maps, offset, weight = (
        torch.ones(1).expand(each) for each in ((1, 8, 1000, 1000), (1, 800, 981, 981), (4, 8, 20, 20))
    )
    return deform_conv2d(maps.requires_grad_(), offset, weight.requires_grad_())


LONG_CALLS = [LongCall(("_forward_tiles", "_backward_tiles"), _many_taps)]


WRONG_SIZES = [
    WrongSizes(
        "deform_conv2d",
        lambda maps, offset, weight, bias, mask: regionops.deform_conv2d(maps, offset, weight, bias, mask=mask),
        [(2, 8, 5, 6), (2, 4, 5, 5), (3, 8, 1, 2), (3,), (2, 2, 5, 5)],
        [
            ({1: (2, 4, 1, 25)}, "offset must have shape (None, 4 × offset groups, None, None)"),
            ({4: (1, 2, 10, 5)}, "mask must have shape (None, 2, None, None)"),
            ({3: (1,)}, "bias must have shape (3,)"),
            ({0: (2, 8, 5, 1), 1: (2, 4, 5, 0), 4: (2, 2, 5, 0)}, "input must have at least one pixel"),
        ],
        {0: (None, 8, None, None), 1: (None, 4, None, None), 2: (3, 8, 1, 2)},
    )
]


def _in_a_model(model):
    channels, is_channels_last = model.setting.channels, model.setting.memory == "channels-last"
    conv = torch.nn.Conv2d(channels, channels, 3, dtype=model.dtype, device=model.device)
    conv.to(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)
    arrays = model.maps(), model.maps(18), conv.weight, conv.bias
    return regionops.deform_conv2d(*arrays, padding=1, mask=model.maps(9), layout=model.layout)


MODEL_CALLS = [("deform_conv2d", _in_a_model)]
