"""Copies between arrays of any strides and packed buffers, the layout that most CPU kernels compute on.

Kernels vectorise over channels, which lie far apart in NCHW maps and may be of a half type. So they first pack a window
of one image, for one block of channels, as `(rows, columns, lanes)` in the type of the arithmetic. One pixel is then
one vector, and the window is small enough to stay in cache while it is used.
"""

from typing import NamedTuple

from regionops.runtime.cpu import copies, simd
from regionops.runtime.cpu.copies import Pair
from regionops.runtime.cpu.jit import helper, inlined
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.simd import Pointer, address, advance, element_strides


class Window(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


class PackedBuffer(NamedTuple):
    """A ring buffer of the rows of a window, for one image and the `lanes` channels from `channel` on."""

    data: Pointer
    lanes: int
    image: int
    channel: int
    window: Window
    capacity: int  # rows held at a time, a power of two. Row `y + capacity` overwrites row `y`


def lanes_for(channels: int, item_size: int) -> int:
    """How many channels to pack together. Wide vectors amortise the cost of the geometry, if there are enough channels.

    On an AVX2 core, eight registers' worth make a pass over single bins a third faster than four do.
    """
    if channels >= 32:
        return 256 // item_size
    return 8 if channels >= 3 else 1


@inlined
def row_of(packed: PackedBuffer, row: int) -> Pointer:
    """Where the map's pixel `(row, 0)` would be, so that the map's own column indices apply."""
    return advance(packed.data, row_offset(packed, row))


@inlined
def row_offset(packed: PackedBuffer, row: int) -> int:
    slot = (row - packed.window.top) & (packed.capacity - 1)
    return (slot * packed.window.columns - packed.window.left) * packed.lanes


@helper
def load_rows(maps: HostArray, packed: PackedBuffer, loaded: int, top: int, bottom: int) -> int:
    """Make the buffer hold rows `top` to `bottom`, and as many more as fit. `top` must not fall from call to call.

    Returns the row after the last one held, which is the next call's `loaded`. The first call passes 0.
    """
    if bottom <= loaded:
        return loaded
    row, stop = max(loaded, top), min(top + packed.capacity, packed.window.top + packed.window.rows)
    while row < stop:
        target, window = _contiguous_rows(packed, row, stop)
        pack(maps, packed.image, packed.channel, window, target, packed.lanes)
        row += window.rows
    return stop


@inlined
def make_room(packed: PackedBuffer, maps: HostArray, flushed: int, top: int, bottom: int) -> int:
    """Flush the rows above `top` if those up to `bottom` would overwrite them. Returns the next call's `flushed`."""
    if bottom <= flushed + packed.capacity:
        return flushed
    flush_rows(packed, maps, flushed, top)
    return top


@helper
def flush_rows(packed: PackedBuffer, maps: HostArray, row: int, stop: int) -> None:
    """Write finished rows to the maps, and zero their slots for the rows that use them next."""
    while row < stop:
        source, window = _contiguous_rows(packed, row, stop)
        unpack(source, packed.lanes, maps, packed.image, packed.channel, window)
        clear(source, window, packed.lanes)
        row += window.rows


@inlined
def _contiguous_rows(packed: PackedBuffer, row: int, stop: int) -> tuple[Pointer, Window]:
    """The rows from `row` up to `stop`, or up to where the ring wraps around."""
    top, left, _, columns = packed.window
    rows = min(stop - row, packed.capacity - ((row - top) & (packed.capacity - 1)))
    return advance(row_of(packed, row), left * packed.lanes), Window(row, left, rows, columns)


@inlined
def prefetch_bin(pooled: HostArray, box: int, channel: int, bin: int, lanes: int) -> None:
    """Start loading one bin's worth of a box's block of channels, from a `(K, C, bin_rows, bin_columns)` array.

    The processor does not foresee the jump from box to box. One call per bin hides that wait behind the arithmetic.
    """
    box_stride, channel_stride, _, bin_stride = element_strides(pooled)
    stride = bin_stride if channel_stride == 1 else lanes
    start = advance(address(pooled), box * box_stride + channel * channel_stride + bin * stride)
    for offset in range(0, lanes, simd.line_length(start)):
        simd.prefetch(advance(start, offset))


@helper
def clear(data: Pointer, window: Window, lanes: int) -> None:
    for offset in range(window.rows * window.columns * lanes):
        data[offset] = 0


@helper
def pack(maps: HostArray, image: int, channel: int, window: Window, data: Pointer, lanes: int) -> None:
    """Copy a window of `(N, C, H, W)` maps to `(rows, columns, lanes)`. Lanes beyond the last channel get zeros."""
    channels = min(lanes, maps.shape[1] - channel)
    if channels < lanes:
        clear(data, window, lanes)
    corner, channel_stride, row_stride, column_stride, rows, columns = _locate(maps, image, channel, window)
    for row in range(rows):
        source, target = advance(corner, row * row_stride), advance(data, row * columns * lanes)
        copies.copy(source, (channel_stride, column_stride), target, (1, lanes), (channels, columns))


@helper
def unpack(data: Pointer, lanes: int, maps: HostArray, image: int, channel: int, window: Window) -> None:
    """The reverse of `pack`."""
    channels = min(lanes, maps.shape[1] - channel)
    corner, channel_stride, row_stride, column_stride, rows, columns = _locate(maps, image, channel, window)
    strides, shape = (channel_stride, column_stride), (channels, columns)
    for row in range(rows):
        source, target = advance(data, row * columns * lanes), advance(corner, row * row_stride)
        if not (is_streamed(maps) and copies.stream(source, lanes, target, strides, shape)):
            copies.copy(source, (1, lanes), target, strides, shape)


@inlined
def is_streamed(output: HostArray) -> bool:
    """Whether an array is so large that `unpack` writes it with non-temporal stores."""
    return output.size * output.itemsize >= copies.STREAMED_BYTES


@helper
def copy_matrix(source: Pointer, source_strides: Pair, target: Pointer, target_strides: Pair, shape: Pair) -> None:
    """Copy between two matrices of any strides and float types."""
    if source_strides[1] == 1 and target_strides[1] == 1:
        source_strides, target_strides, shape = source_strides[::-1], target_strides[::-1], shape[::-1]
    copies.copy(source, source_strides, target, target_strides, shape)


@inlined
def _locate(maps: HostArray, image: int, channel: int, window: Window) -> tuple[Pointer, int, int, int, int, int]:
    """The window's first element, its three strides, its rows and its columns. Contiguous rows count as one."""
    image_stride, channel_stride, row_stride, column_stride = element_strides(maps)
    offset = image * image_stride + channel * channel_stride
    corner = advance(address(maps), offset + window.top * row_stride + window.left * column_stride)
    if row_stride == window.columns * column_stride:
        return corner, channel_stride, row_stride, column_stride, 1, window.rows * window.columns
    return corner, channel_stride, row_stride, column_stride, window.rows, window.columns
