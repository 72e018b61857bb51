"""The weights as `(a merged group's outputs, all channels, taps)`, in the memory order that a product wants.

float32 weights are split beforehand, so that their parts can be copied straight to shared memory.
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


class Filters(NamedTuple):
    data: Any
    size: Any
    output_stride: Any
    channel_stride: Any
    tap_stride: Any


def size_of(grouping: Grouping) -> int:
    return grouping.group_outputs * grouping.channels * grouping.taps


def as_filters(data: Buffer, grouping: Grouping, outputs_last: bool) -> Filters:
    """Tensor cores want the axis that is summed over last: channels going forward, and outputs going back."""
    outputs, channels = grouping.group_outputs, grouping.channels
    strides = (1, outputs, channels * outputs) if outputs_last else (grouping.taps * channels, 1, channels)
    return Filters(data, *map(Constant, (size_of(grouping), *strides)))


def pack(recipe: Recipe, grouping: Grouping, weight: Buffer, *, outputs_last: bool) -> Filters:
    channels_last = weight.strides == Spec(weight.shape, weight.dtype, True).strides()
    parts = 2 if weight.dtype == "float32" else 1
    if channels_last and weight.aligned and weight.shape[1] == grouping.channels and not outputs_last and parts == 1:
        return as_filters(weight, grouping, outputs_last)
    filters = as_filters(recipe.allocate((parts, size_of(grouping)), weight.dtype), grouping, outputs_last)
    programs = ceil_divide(size_of(grouping), _BLOCK)
    recipe.launch(pack_filters, programs)(as_constants(grouping), as_maps(weight), filters, BLOCK=_BLOCK)
    return filters


@jit
def pack_filters(grouping: Grouping, weight: Maps, filters: Filters, BLOCK: tl.constexpr) -> None:
    pdl_wait()
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places, exists = weight_element(grouping, weight, filters, number)
    parts = split(tl.load(places, exists, 0))
    for rank in tl.static_range(len(parts)):
        tl.store(filters.data + rank * filters.size + number, parts[rank], number < filters.size)


@jit
def weight_element(grouping: Grouping, weight: Maps, filters: Filters, number: tl.tensor) -> tl.tensor:
    """Where the filters' elements are in the caller's weight, and whether they are. The others are zeros."""
    own_channels: tl.constexpr = grouping.group_channels // grouping.merged
    own_outputs: tl.constexpr = grouping.group_outputs // grouping.merged
    channel, tap = number // filters.channel_stride % grouping.channels, number // filters.tap_stride % grouping.taps
    output = channel // grouping.group_channels * grouping.group_outputs
    output += number // filters.output_stride % grouping.group_outputs
    places = weight.data + output * weight.image_stride + channel % own_channels * weight.channel_stride
    places += tap // grouping.kernel_width * weight.row_stride + tap % grouping.kernel_width * weight.column_stride
    return places, (number < filters.size) & (output // own_outputs == channel // own_channels)


@jit
def load_filters(filters: Filters, output: tl.tensor, channel: tl.tensor, tap: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """As the parts that `split` makes."""
    places = filter_element(filters, output, channel, tap)
    parts: tl.tuple = (tl.load(places, mask, 0),)
    if filters.data.dtype.element_ty == tl.float32:
        parts += (tl.load(places + filters.size, mask, 0),)
    return parts


@jit
def filter_element(filters: Filters, output: tl.tensor, channel: tl.tensor, tap: tl.tensor) -> tl.tensor:
    return filters.data + (output * filters.output_stride + channel * filters.channel_stride + tap * filters.tap_stride)
