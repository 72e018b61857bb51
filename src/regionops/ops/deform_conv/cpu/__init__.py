"""Deformable convolution on the CPU: samples are gathered a tile at a time, and multiplied while in cache."""

import numpy as np

from regionops.ops.common.arguments import is_absent
from regionops.ops.common.cpu.jobs import channels_first
from regionops.ops.deform_conv.cpu.backward import Results, differentiate
from regionops.ops.deform_conv.cpu.forward import convolve
from regionops.ops.deform_conv.cpu.layer import describe, tap_shifts
from regionops.ops.deform_conv.shapes import BackwardOptions, ConvOptions
from regionops.runtime.cpu.memory import HostArray


def forward(
    options: ConvOptions,
    threads: int,
    input: HostArray,
    offset: HostArray,
    weight: HostArray,
    bias: HostArray,
    mask: HostArray,
    result: HostArray,
) -> None:
    input, offset, mask, result = _as_maps(options.layout, offset, input, offset, mask, result)
    layer = describe(options, input, offset, weight)
    convolve(layer, tap_shifts(options, weight), threads, input, offset, weight, bias, mask, result)


def backward(
    options: BackwardOptions,
    threads: int,
    gradient: HostArray,
    input: HostArray,
    offset: HostArray,
    weight: HostArray,
    mask: HostArray,
    *results: HostArray,
) -> None:
    to_input, to_offset, to_weight, to_bias, to_mask = results
    if not len(input):
        to_weight.fill(0)
        to_bias.fill(0)
        return
    gradient, input, offset, mask = _as_maps(options.layout, offset, gradient, input, offset, mask)
    to_input, to_offset, to_mask = _as_maps(options.layout, offset, to_input, to_offset, to_mask)
    layer, wanted = describe(options, input, offset, weight), Results(to_input, to_offset, to_weight, to_bias, to_mask)
    differentiate(layer, tap_shifts(options, weight), threads, gradient, input, offset, weight, mask, wanted)


def _as_maps(layout: str, offset: HostArray, *arrays: HostArray) -> list[HostArray]:
    """Each as `(N, C, H, W)`. An absent one has no images, and takes the offsets' type to spare a compilation."""
    return [
        np.empty((0, 0, 0, 0), offset.dtype) if is_absent(each.shape) else channels_first(each, layout)
        for each in arrays
    ]
