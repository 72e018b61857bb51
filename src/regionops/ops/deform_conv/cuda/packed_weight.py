"""The weight as `(out_per_group, C, taps)`, in the memory order that a matrix product wants.

The input channel decides the weight group. A float32 weight is stored as the two tf32 parts that `split` makes of it,
one after the other, so that they can be copied straight to shared memory.
"""

from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps
from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.products import split
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, as_constants
from regionops.runtime.spec import Spec, ceil_divide

_BLOCK = 256


class PackedWeight(NamedTuple):
    data: Any
    size: Any  # the elements of one part
    out_stride: Any
    channel_stride: Any
    tap_stride: Any


def pack_weight(recipe: Recipe, grouping: Grouping, weight: Buffer, *, out_last: bool) -> PackedWeight:
    """Tensor cores want the summed axis last: input channels in the forward pass, output channels in the backward."""
    channels_last = weight.strides == Spec(weight.shape, weight.dtype, True).strides()
    parts = 2 if weight.dtype == "float32" else 1
    if channels_last and weight.aligned and weight.shape[1] == grouping.in_channels and not out_last and parts == 1:
        return as_packed(weight, grouping, out_last)
    size = packed_size(grouping)
    packed = as_packed(recipe.allocate((parts, size), weight.dtype), grouping, out_last)
    launch = recipe.launch(deform_conv_pack_weight_kernel, ceil_divide(size, _BLOCK))
    launch(as_constants(grouping), as_maps(weight), packed, BLOCK=_BLOCK)
    return packed


def packed_size(grouping: Grouping) -> int:
    return grouping.out_per_group * grouping.in_channels * grouping.taps


def as_packed(data: Buffer, grouping: Grouping, out_last: bool) -> PackedWeight:
    rows, channels = grouping.out_per_group, grouping.in_channels
    strides = (1, rows, channels * rows) if out_last else (grouping.taps * channels, 1, channels)
    return PackedWeight(data, *map(Constant, (packed_size(grouping), *strides)))


@jit
def deform_conv_pack_weight_kernel(grouping: Grouping, weight: Maps, packed: PackedWeight, BLOCK: tl.constexpr) -> None:
    """One program writes a block of the packed elements. `weight` is `(O, C / g, kh, kw)`."""
    pdl_wait()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weight_ptr, exists = unpacked_element(grouping, weight, packed, index)
    parts = split(tl.load(weight_ptr, exists, 0))
    for part in tl.static_range(len(parts)):
        tl.store(packed.data + part * packed.size + index, parts[part], index < packed.size)


@jit
def unpacked_element(grouping: Grouping, weight: Maps, packed: PackedWeight, index: tl.tensor) -> tl.tuple:
    """Where packed elements are in the caller's weight, and whether they are: the zeros of merged groups are not."""
    unmerged_in: tl.constexpr = grouping.in_per_group // grouping.merged
    unmerged_out: tl.constexpr = grouping.out_per_group // grouping.merged
    channel = index // packed.channel_stride % grouping.in_channels
    tap = index // packed.tap_stride % grouping.taps
    out_channel = channel // grouping.in_per_group * grouping.out_per_group
    out_channel += index // packed.out_stride % grouping.out_per_group
    weight_ptr = weight.data + out_channel * weight.image_stride + channel % unmerged_in * weight.channel_stride
    weight_ptr += tap // grouping.kernel_width * weight.row_stride + tap % grouping.kernel_width * weight.column_stride
    return weight_ptr, (index < packed.size) & (out_channel // unmerged_out == channel // unmerged_in)


@jit
def load_weight(
    packed: PackedWeight, out_channel: tl.tensor, channel: tl.tensor, tap: tl.tensor, exists: tl.tensor
) -> tl.tuple:
    """A block of weights, as the parts that `multiply_parts` takes."""
    weight_ptr = packed_element(packed, out_channel, channel, tap)
    parts: tl.tuple = (tl.load(weight_ptr, exists, 0),)
    if len(split(parts[0])) == 2:
        parts += (tl.load(weight_ptr + packed.size, exists, 0),)
    return parts


@jit
def packed_element(packed: PackedWeight, out_channel: tl.tensor, channel: tl.tensor, tap: tl.tensor) -> tl.tensor:
    """`out_channel` counts from the start of its weight group."""
    return packed.data + (out_channel * packed.out_stride + channel * packed.channel_stride + tap * packed.tap_stride)
