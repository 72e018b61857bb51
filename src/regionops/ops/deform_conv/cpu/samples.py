"""Where the taps of a tile's positions read, and the bilinear interpolation there with its backward pass.

A tile of samples has a row for each channel and tap, in the order of the weights. Interpolation works on one pixel's
vector of channels at a time, and transposes a panel of those on the way to or from the tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.deform_conv.cpu.layer import BLOCK_CHANNELS, ConvLayer
from regionops.ops.deform_conv.cpu.packed_input import OFF_MAP, first_row
from regionops.ops.deform_conv.cpu.tiles import TileExtent, clear, load_tile
from regionops.runtime.cpu import simd
from regionops.runtime.cpu.jit import helper, inlined, specialised
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.moves import TRANSPOSE_SIDE, move_transposed
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH
from regionops.runtime.cpu.simd import Pointer, address, advance, load, multiply_add, store

CORNERS = 4  # always in row-major order


class SampleTables(NamedTuple):
    """One thread's scratch for one tile and one offset group: arrays in Python, and pointers in the kernels."""

    bases: Any  # each position's row and column times the stride
    origins: Any  # the index in a plane of pixel (0, 0) of each position's image
    offsets: Any  # two rows for each tap. `_locate` replaces them with the fractions of `y` and `x`
    masks: Any
    pixels: Any  # the index in a plane of each sample's first corner
    weights: Any  # a row for each tap and corner: the bilinear weight times the mask
    panel: Any  # one tap's samples for a panel of positions, channels last
    dots: Any  # the dot product, over channels, of each sample's gradient with each of its corners
    grad_masks: Any


class ChannelVector(NamedTuple):
    lanes: int
    row_pixels: int  # of a plane
    taps: int
    columns: int
    tile: Pointer  # this vector's rows in a tile of samples, or of their gradients


class GatherGradient(NamedTuple):
    needs_plane: bool
    needs_dots: bool
    plane: Pointer
    grad_plane: Pointer  # starts at `first_pixel`, which also takes whatever the samples off the map pass back
    first_pixel: int


def allocate_tables(taps: int, dtype: Any) -> SampleTables:
    """The masks are ones, and stay so if the call has none."""
    masks = aligned_empty((taps, PITCH), dtype)
    masks.fill(1)
    return SampleTables(
        bases=aligned_empty((2, PITCH), dtype),
        origins=aligned_empty((1, PITCH), np.uint32),
        offsets=aligned_empty((2 * taps, PITCH), dtype),
        masks=masks,
        pixels=aligned_empty((taps, PITCH), np.uint32),
        weights=aligned_empty((CORNERS * taps, PITCH), dtype),
        panel=aligned_empty((PANEL, BLOCK_CHANNELS), dtype),
        dots=np.zeros((PITCH, taps * CORNERS), dtype),
        grad_masks=aligned_empty((taps, PITCH), dtype),
    )


@inlined
def as_pointers(arrays: SampleTables) -> SampleTables:
    return SampleTables(
        address(arrays.bases),
        address(arrays.origins),
        address(arrays.offsets),
        address(arrays.masks),
        address(arrays.pixels),
        address(arrays.weights),
        address(arrays.panel),
        address(arrays.dots),
        address(arrays.grad_masks),
    )


@helper
def prepare_tile(layer: ConvLayer, extent: TileExtent, tables: SampleTables) -> None:
    """Fill `bases` and `origins`. The columns after the last position get samples that are off the map."""
    chunk_row, column = divmod(extent.first, layer.columns)
    image, row = divmod(chunk_row, layer.rows)
    for index in range(extent.columns):
        tables.bases[index] = row * layer.stride_height if index < extent.length else np.inf
        tables.bases[PITCH + index] = column * layer.stride_width
        tables.origins[index] = first_row(image, layer.height) * (layer.width + 1) + 1
        column += 1
        if column == layer.columns:
            row, column = row + 1, 0
            if row == layer.rows:
                image, row = image + 1, 0


@inlined
def prepare_group(
    layer: ConvLayer,
    shifts: HostArray,
    offset: HostArray,
    mask: HostArray,
    group: int,
    extent: TileExtent,
    tables: SampleTables,
) -> None:
    """Load an offset group's offsets and masks, and fill `pixels` and `weights`."""
    load_tile(offset, group * 2 * layer.taps, 2 * layer.taps, extent, tables.offsets)
    if len(mask):
        load_tile(mask, group * layer.taps, layer.taps, extent, tables.masks)
    _locate(layer, shifts, extent.columns, tables)


@helper
def _locate(layer: ConvLayer, shifts: HostArray, columns: int, tables: SampleTables) -> None:
    """A sample with a NaN offset is off the map and has NaN for weights. LLVM vectorises the inner loop."""
    real = shifts.dtype.type
    zero, one, height, width = real(0), real(1), real(layer.height), real(layer.width)
    for tap in range(layer.taps):
        offsets, masks = advance(tables.offsets, 2 * tap * PITCH), advance(tables.masks, tap * PITCH)
        pixels, weights = advance(tables.pixels, tap * PITCH), advance(tables.weights, CORNERS * tap * PITCH)
        row_shift, column_shift = shifts[tap, 0], shifts[tap, 1]
        for index in range(columns):
            y = (tables.bases[index] + row_shift) + offsets[index]
            x = (tables.bases[PITCH + index] + column_shift) + offsets[PITCH + index]
            inside = (y >= layer.min_coordinate) & (y < height) & (x >= layer.min_coordinate) & (x < width)
            nan_or_zero = real(np.nan) if (y != y) | (x != x) else zero
            y, x = (y, x) if inside else (zero, zero)
            top, left = np.floor(y), np.floor(x)
            pixel = tables.origins[index] + np.int32(top) * (layer.width + 1) + np.int32(left)
            pixels[index] = pixel if inside else OFF_MAP
            frac_y, frac_x = y - top + nan_or_zero, x - left
            offsets[index], offsets[PITCH + index] = frac_y, frac_x
            upper, lower = (one - frac_y) * masks[index], frac_y * masks[index]
            weights[index], weights[PITCH + index] = upper * (one - frac_x), upper * frac_x
            weights[2 * PITCH + index], weights[3 * PITCH + index] = lower * (one - frac_x), lower * frac_x


def _for_each_width(function: Callable[..., None]) -> Callable[..., None]:
    """A helper that calls `function` with the vector's number of lanes as a constant first argument."""
    for_lanes = specialised(function)

    @helper
    def dispatch(vector: ChannelVector, tables: SampleTables, planes: Any) -> None:
        if vector.lanes == BLOCK_CHANNELS:
            for_lanes(BLOCK_CHANNELS, vector, tables, planes)
        elif vector.lanes == 8:
            for_lanes(8, vector, tables, planes)
        elif vector.lanes == 4:
            for_lanes(4, vector, tables, planes)
        else:
            for_lanes(1, vector, tables, planes)

    return dispatch


@_for_each_width
def gather(lanes: int, vector: ChannelVector, tables: SampleTables, plane: Pointer) -> None:
    """Fill the vector's rows of the tile with its samples."""
    zero, below = simd.zeros(plane, lanes), vector.row_pixels * lanes
    for start in range(0, vector.columns, PANEL):
        for tap in range(vector.taps):
            pixels = advance(tables.pixels, tap * PITCH + start)
            weights = advance(tables.weights, CORNERS * tap * PITCH + start)
            for index in range(PANEL):
                pixel = advance(plane, pixels[index] * lanes)
                total = multiply_add(weights[index], load(pixel, 0, zero), zero)
                total = multiply_add(weights[PITCH + index], load(pixel, lanes, zero), total)
                total = multiply_add(weights[2 * PITCH + index], load(pixel, below, zero), total)
                total = multiply_add(weights[3 * PITCH + index], load(pixel, below + lanes, zero), total)
                store(tables.panel, index * lanes, total)
            rows = advance(vector.tile, tap * PITCH + start)
            _transpose(tables.panel, lanes, rows, vector.taps * PITCH, PANEL, lanes)


@_for_each_width
def gather_backward(lanes: int, vector: ChannelVector, tables: SampleTables, gradient: GatherGradient) -> None:
    """From a tile of `grad_samples`, add to the plane's gradient and to `dots`, where needed."""
    needs_plane, needs_dots, plane, grad_plane, first_pixel = gradient
    zero, four_zeros, below = simd.zeros(plane, lanes), simd.zeros(plane, CORNERS), vector.row_pixels * lanes
    for start in range(0, vector.columns, PANEL):
        for tap in range(vector.taps):
            rows = advance(vector.tile, tap * PITCH + start)
            _transpose(rows, vector.taps * PITCH, tables.panel, lanes, lanes, PANEL)
            pixels = advance(tables.pixels, tap * PITCH + start)
            weights = advance(tables.weights, CORNERS * tap * PITCH + start)
            for index in range(PANEL if needs_plane else 0):
                grad = load(tables.panel, index * lanes, zero)
                pixel = advance(grad_plane, max(pixels[index] - first_pixel, 0) * lanes)
                for corner in range(CORNERS):
                    step = (corner >> 1) * below + (corner & 1) * lanes
                    store(pixel, step, multiply_add(weights[corner * PITCH + index], grad, load(pixel, step, zero)))
            for index in range(PANEL if needs_dots else 0):
                grad, pixel = load(tables.panel, index * lanes, zero), advance(plane, pixels[index] * lanes)
                upper = load(pixel, 0, zero), load(pixel, lanes, zero)
                lower = load(pixel, below, zero), load(pixel, below + lanes, zero)
                dots = advance(tables.dots, ((start + index) * vector.taps + tap) * CORNERS)
                store(dots, 0, simd.add_dots(grad, upper + lower, load(dots, 0, four_zeros)))


@helper
def grad_offset_and_mask(taps: int, columns: int, tables: SampleTables) -> None:
    """Turn `dots` into `grad_masks` and the offsets' gradients, which replace `offsets`. This overwrites `weights`."""
    count = taps * CORNERS
    copy_matrix(tables.dots, (1, count), tables.weights, (PITCH, 1), (count, columns))
    clear(tables.dots, count * columns)
    for tap in range(taps):
        offsets, masks = advance(tables.offsets, 2 * tap * PITCH), advance(tables.masks, tap * PITCH)
        pixels, grad_masks = advance(tables.pixels, tap * PITCH), advance(tables.grad_masks, tap * PITCH)
        dots = advance(tables.weights, CORNERS * tap * PITCH)
        for index in range(columns):
            frac_y, frac_x = offsets[index], offsets[PITCH + index]
            rest_y, rest_x = type(frac_y)(1) - frac_y, type(frac_x)(1) - frac_x
            upper_left, upper_right = dots[index], dots[PITCH + index]
            lower_left, lower_right = dots[2 * PITCH + index], dots[3 * PITCH + index]
            upper, lower = rest_x * upper_left + frac_x * upper_right, rest_x * lower_left + frac_x * lower_right
            grad_y = lower - upper
            grad_x = rest_y * (upper_right - upper_left) + frac_y * (lower_right - lower_left)
            grads = grad_y * masks[index], grad_x * masks[index], rest_y * upper + frac_y * lower
            # Off the map, `frac_x` is 0, and so is `frac_y` unless an offset was NaN.
            grads = grads if pixels[index] != OFF_MAP else (frac_x, frac_x, frac_y)
            offsets[index], offsets[PITCH + index], grad_masks[index] = grads


@inlined
def _transpose(source: Pointer, source_step: int, target: Pointer, target_step: int, rows: int, columns: int) -> None:
    """Once this is inlined its sizes are constants, and only one branch is left."""
    if min(rows, columns) >= TRANSPOSE_SIDE:
        for row in range(0, rows, TRANSPOSE_SIDE):
            for column in range(0, columns, TRANSPOSE_SIDE):
                square = advance(source, row * source_step + column)
                move_transposed(square, source_step, advance(target, column * target_step + row), target_step)
    else:
        for row in range(rows):
            for column in range(columns):
                target[column * target_step + row] = source[row * source_step + column]
