"""The input in the memory order that the gathers want.

A sample reads one span of channels (see `blocks.py`) at each of its corners, so those channels should be adjacent. Most
spans are read from channels-last maps. With many offset groups a span is only a few bytes, and the rest of its cache
line would hold other groups' channels, which are sampled elsewhere. So each such span is packed as a channels-last
map of its own, `(N, spans, H, W, span)`, in which a line holds neighbouring pixels.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.ops.deform_conv.cuda.chunks import ChunkLoader, chunk_as_maps
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar
from regionops.runtime.spec import ITEM_SIZES, ceil_divide, next_power_of_two

_MAX_PACKED_BYTES = 32  # of one span of one pixel
_BLOCK_ELEMENTS = 4096


class SpanMaps(NamedTuple):
    """The input, as `(N, spans, span, H, W)`: the `Maps` of its first span, and the stride to the next."""

    data: Any
    images: Any
    channels: Any
    height: Any
    width: Any
    image_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any
    channels_last: Any
    span_stride: Any


class InputLoader:
    """Gives the input's chunks, packed or copied if that pays."""

    def __init__(self, recipe: Recipe, grouping: Grouping, input: Buffer, chunk_size: int) -> None:
        self._recipe, self._input, self._span, self._chunk_size = recipe, input, grouping.span, chunk_size
        self._source: Buffer | ChunkLoader
        if _is_packed(grouping, input):
            shape = chunk_size * input.shape[1] // grouping.span, grouping.span, *input.shape[2:]
            self._source = recipe.allocate(shape, input.dtype, channels_last=True)
        else:
            self._source = ChunkLoader(recipe, input, grouping.span, chunk_size)

    @staticmethod
    def bytes_per_image(grouping: Grouping, input: Buffer) -> int:
        if _is_packed(grouping, input):
            return math.prod(input.shape[1:]) * ITEM_SIZES[input.dtype]
        return ChunkLoader.bytes_per_image(input, grouping.span)

    def load(self, first: int) -> SpanMaps:
        if isinstance(self._source, ChunkLoader):
            return as_span_maps(self._source.load(first), self._span)
        chunk, packed = self._input.part(first, self._chunk_size), self._source
        images, channels, height, width = chunk.shape
        span_stride = packed.strides[0]
        strides = channels // self._span * span_stride, *packed.strides[1:]
        target = _span_maps(replace(packed, shape=(images, *packed.shape[1:]), strides=strides), span_stride)
        block_channels = min(next_power_of_two(channels), 64)
        block_pixels = _BLOCK_ELEMENTS // block_channels
        programs = images * ceil_divide(height * width, block_pixels) * ceil_divide(channels, block_channels)
        self._recipe.launch(deform_conv_pack_input_kernel, programs)(
            chunk_as_maps(chunk), target, SPAN=self._span, BLOCK_PIXELS=block_pixels, BLOCK_CHANNELS=block_channels
        )
        return target


def as_span_maps(input: Buffer, span: int) -> SpanMaps:
    """A view of `(N, C, H, W)` maps."""
    if input.shape[1] == span:
        return SpanMaps(*chunk_as_maps(input), Constant(0))
    return _span_maps(replace(input, shape=(input.shape[0], span, *input.shape[2:])), span * input.strides[1])


def _span_maps(first_span: Buffer, span_stride: int) -> SpanMaps:
    span = first_span.shape[1]
    return SpanMaps(*chunk_as_maps(first_span), Scalar(span_stride, "int64", math.gcd(span, 8)))


def _is_packed(grouping: Grouping, input: Buffer) -> bool:
    is_few_bytes = grouping.span < grouping.in_channels and grouping.span * ITEM_SIZES[input.dtype] <= _MAX_PACKED_BYTES
    is_packed_already = grouping.span == 1 and input.strides[3] == 1
    return is_few_bytes and not is_packed_already


@jit
def span_element(
    input: SpanMaps, image: tl.tensor, span: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Pointers to `input[image, span, channel, row, column]`."""
    span_ptr = input.data + (image * input.image_stride + span * input.span_stride)
    ptrs = span_ptr + channel * input.channel_stride + (row * input.row_stride + column * input.column_stride)
    # As in `element`, this settles how Triton lays threads out.
    contiguous: tl.constexpr = ptrs.shape[2] if input.channels_last else 1
    return tl.max_contiguous(ptrs, [2, 1, contiguous])


@jit
def deform_conv_pack_input_kernel(
    source: Maps, target: SpanMaps, SPAN: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
) -> None:
    """One program copies a block of pixels and a block of channels of one image."""
    pdl_wait()
    channel_blocks = tl.cdiv(source.channels, BLOCK_CHANNELS)
    pixel_blocks = (source.height * source.width - 1) // BLOCK_PIXELS + 1  # `tl.cdiv` could overflow int32
    program = tl.program_id(0)
    channel = program % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    pixel = program // channel_blocks % pixel_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    image = program // channel_blocks // pixel_blocks
    row, column = pixel // source.width, pixel % source.width
    mask = (row < source.height) & (channel < source.channels)
    values = tl.load(element(source, image, channel, row, column), mask)
    span_ptr = target.data + image * target.image_stride + channel // SPAN * target.span_stride
    tl.store(span_ptr + pixel.to(tl.int64) * SPAN + channel % SPAN, values, mask)
