"""Where the taps of a tile's positions read, and the passes between planes and tiles that follow from it.

A tile of samples has a row for each channel and tap, in the order of the weights. The passes work on one cell's
vector of channels at a time, and transpose a panel of those on the way to or from the tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regionops.ops.deform_conv.cpu.layer import BLOCK_CHANNELS, Layer
from regionops.ops.deform_conv.cpu.planes import OFF_MAP, first_row
from regionops.ops.deform_conv.cpu.tiles import Span, clear, load_tile
from regionops.runtime.cpu import simd
from regionops.runtime.cpu.jit import helper, inlined, unspecialised
from regionops.runtime.cpu.memory import HostArray, aligned_empty
from regionops.runtime.cpu.moves import TRANSPOSE_SIDE, move_transposed
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL, PITCH
from regionops.runtime.cpu.simd import Pointer, address, advance, load, multiply_add, store

CORNERS = 4
"""In row-major order, wherever there is one of something for each."""


class Geometry(NamedTuple):
    """One thread's tiles for one offset group: arrays in Python, and pointers in the kernels."""

    bases: Any
    """Each position's row and column times the stride."""
    origins: Any
    """Where the cell `(0, 0)` of each position's image is in a plane."""
    offsets: Any
    """Two rows a tap. `_locate` leaves in them how far down and across its first cell each sample is."""
    masks: Any
    cells: Any
    """A row a tap: the first of each sample's four cells."""
    factors: Any
    """A row for each tap and corner: weight times mask."""
    panel: Any
    """One tap's samples for a panel of positions, channels last."""
    dots: Any
    """`(PITCH, taps, CORNERS)`: the dot products of each sample's gradient with its cells."""
    to_masks: Any


class Strip(NamedTuple):
    lanes: int
    row_cells: int
    taps: int
    columns: int
    tile: Pointer
    """The strip's rows of a tile of samples, or of their gradients."""


class Pull(NamedTuple):
    wants_plane: bool
    wants_dots: bool
    plane: Pointer
    to_plane: Pointer
    """It starts at `first_cell`, which also takes whatever the samples off the map pass back."""
    first_cell: int


def empty_geometry(taps: int, dtype: Any) -> Geometry:
    """Its masks are ones, and stay so if the call has none."""
    masks = aligned_empty((taps, PITCH), dtype)
    masks.fill(1)
    return Geometry(
        aligned_empty((2, PITCH), dtype),
        aligned_empty((1, PITCH), np.uint32),
        aligned_empty((2 * taps, PITCH), dtype),
        masks,
        aligned_empty((taps, PITCH), np.uint32),
        aligned_empty((CORNERS * taps, PITCH), dtype),
        aligned_empty((PANEL, BLOCK_CHANNELS), dtype),
        np.zeros((PITCH, taps * CORNERS), dtype),
        aligned_empty((taps, PITCH), dtype),
    )


@inlined
def addresses(arrays: Geometry) -> Geometry:
    return Geometry(
        address(arrays.bases),
        address(arrays.origins),
        address(arrays.offsets),
        address(arrays.masks),
        address(arrays.cells),
        address(arrays.factors),
        address(arrays.panel),
        address(arrays.dots),
        address(arrays.to_masks),
    )


@helper
def enter_tile(layer: Layer, span: Span, geometry: Geometry) -> None:
    """The columns after the last position get samples that are off the map."""
    line, column = divmod(span.first, layer.columns)
    image, row = divmod(line, layer.rows)
    for place in range(span.columns):
        geometry.bases[place] = row * layer.stride_height if place < span.length else np.inf
        geometry.bases[PITCH + place] = column * layer.stride_width
        geometry.origins[place] = first_row(image, layer.height) * (layer.width + 1) + 1
        column += 1
        if column == layer.columns:
            row, column = row + 1, 0
            if row == layer.rows:
                image, row = image + 1, 0


@inlined
def enter_group(
    layer: Layer, shifts: HostArray, offset: HostArray, mask: HostArray, group: int, span: Span, geometry: Geometry
) -> None:
    load_tile(offset, group * 2 * layer.taps, 2 * layer.taps, span, geometry.offsets)
    if len(mask):
        load_tile(mask, group * layer.taps, layer.taps, span, geometry.masks)
    _locate(layer, shifts, span.columns, geometry)


@helper
def _locate(layer: Layer, shifts: HostArray, columns: int, geometry: Geometry) -> None:
    """A sample with a NaN offset is off the map and has NaN for factors. LLVM vectorises the inner loop."""
    real = shifts.dtype.type
    zero, one, height, width = real(0), real(1), real(layer.height), real(layer.width)
    for tap in range(layer.taps):
        offsets, masks = advance(geometry.offsets, 2 * tap * PITCH), advance(geometry.masks, tap * PITCH)
        cells, factors = advance(geometry.cells, tap * PITCH), advance(geometry.factors, CORNERS * tap * PITCH)
        row_shift, column_shift = shifts[tap, 0], shifts[tap, 1]
        for place in range(columns):
            y = (geometry.bases[place] + row_shift) + offsets[place]
            x = (geometry.bases[PITCH + place] + column_shift) + offsets[PITCH + place]
            inside = (y >= layer.lowest) & (y < height) & (x >= layer.lowest) & (x < width)
            elsewhere = real(np.nan) if (y != y) | (x != x) else zero
            y, x = (y, x) if inside else (zero, zero)
            top, left = np.floor(y), np.floor(x)
            cell = geometry.origins[place] + np.int32(top) * (layer.width + 1) + np.int32(left)
            cells[place] = cell if inside else OFF_MAP
            down, across = y - top + elsewhere, x - left
            offsets[place], offsets[PITCH + place] = down, across
            upper, lower = (one - down) * masks[place], down * masks[place]
            factors[place], factors[PITCH + place] = upper * (one - across), upper * across
            factors[2 * PITCH + place], factors[3 * PITCH + place] = lower * (one - across), lower * across


def _for_any_strip(function: Callable[..., None]) -> Callable[..., None]:
    """A helper that calls `function` with the strip's width, one of `STRIP_WIDTHS`, as a constant first argument."""
    specialised = helper(function)

    @helper
    def choose(strip: Strip, geometry: Geometry, planes: Any) -> None:
        if strip.lanes == BLOCK_CHANNELS:
            specialised(BLOCK_CHANNELS, strip, geometry, planes)
        elif strip.lanes == 8:
            specialised(8, strip, geometry, planes)
        elif strip.lanes == 4:
            specialised(4, strip, geometry, planes)
        else:
            specialised(1, strip, geometry, planes)

    return choose


@_for_any_strip
def gather(lanes: int, strip: Strip, geometry: Geometry, plane: Pointer) -> None:
    """Fill the strip's rows of the tile with its samples."""
    zero, below = simd.zeros(plane, lanes), strip.row_cells * lanes
    for start in range(0, strip.columns, PANEL):
        for tap in range(strip.taps):
            cells = advance(geometry.cells, tap * PITCH + start)
            factors = advance(geometry.factors, CORNERS * tap * PITCH + start)
            for place in range(PANEL):
                cell = advance(plane, cells[place] * lanes)
                total = multiply_add(factors[place], load(cell, 0, zero), zero)
                total = multiply_add(factors[PITCH + place], load(cell, lanes, zero), total)
                total = multiply_add(factors[2 * PITCH + place], load(cell, below, zero), total)
                total = multiply_add(factors[3 * PITCH + place], load(cell, below + lanes, zero), total)
                store(geometry.panel, place * lanes, total)
            rows = advance(strip.tile, tap * PITCH + start)
            _transpose(geometry.panel, lanes, rows, strip.taps * PITCH, PANEL, lanes)


@_for_any_strip
def pull_back(lanes: int, strip: Strip, geometry: Geometry, pull: Pull) -> None:
    """From a tile of the samples' gradients, add to the plane's gradient and to `dots`, where wanted."""
    wants_plane, wants_dots, plane, to_plane, first_cell = pull
    zero, four, below = simd.zeros(plane, lanes), simd.zeros(plane, CORNERS), strip.row_cells * lanes
    for start in range(0, strip.columns, PANEL):
        for tap in range(strip.taps):
            rows = advance(strip.tile, tap * PITCH + start)
            _transpose(rows, strip.taps * PITCH, geometry.panel, lanes, lanes, PANEL)
            cells = advance(geometry.cells, tap * PITCH + start)
            factors = advance(geometry.factors, CORNERS * tap * PITCH + start)
            for place in range(PANEL if wants_plane else 0):
                share = load(geometry.panel, place * lanes, zero)
                cell = advance(to_plane, max(cells[place] - first_cell, 0) * lanes)
                for corner in range(CORNERS):
                    step = (corner >> 1) * below + (corner & 1) * lanes
                    store(cell, step, multiply_add(factors[corner * PITCH + place], share, load(cell, step, zero)))
            for place in range(PANEL if wants_dots else 0):
                share, cell = load(geometry.panel, place * lanes, zero), advance(plane, cells[place] * lanes)
                upper = load(cell, 0, zero), load(cell, lanes, zero)
                lower = load(cell, below, zero), load(cell, below + lanes, zero)
                sums = advance(geometry.dots, ((start + place) * strip.taps + tap) * CORNERS)
                store(sums, 0, simd.add_dots(share, upper + lower, load(sums, 0, four)))


@helper
def find_slopes(taps: int, columns: int, geometry: Geometry) -> None:
    """Turn the dot products into `to_masks` and into the offsets' gradients, which replace the offsets."""
    count = taps * CORNERS
    copy_matrix(geometry.dots, (1, count), geometry.factors, (PITCH, 1), (count, columns))
    clear(geometry.dots, count * columns)
    for tap in range(taps):
        offsets, masks = advance(geometry.offsets, 2 * tap * PITCH), advance(geometry.masks, tap * PITCH)
        cells, to_masks = advance(geometry.cells, tap * PITCH), advance(geometry.to_masks, tap * PITCH)
        dots = advance(geometry.factors, CORNERS * tap * PITCH)
        for place in range(columns):
            down, across = offsets[place], offsets[PITCH + place]
            up, back = type(down)(1) - down, type(across)(1) - across
            upper_left, upper_right = dots[place], dots[PITCH + place]
            lower_left, lower_right = dots[2 * PITCH + place], dots[3 * PITCH + place]
            upper, lower = back * upper_left + across * upper_right, back * lower_left + across * lower_right
            by_row, by_column = lower - upper, up * (upper_right - upper_left) + down * (lower_right - lower_left)
            slopes = by_row * masks[place], by_column * masks[place], up * upper + down * lower
            # Off the map, `across` is 0, and so is `down` unless an offset was NaN.
            slopes = slopes if cells[place] != OFF_MAP else (across, across, down)
            offsets[place], offsets[PITCH + place], to_masks[place] = slopes


@unspecialised
@inlined
def _transpose(source: Pointer, source_step: int, target: Pointer, target_step: int, rows: int, columns: int) -> None:
    """Once this is inlined its sizes are constants, and only one branch is left."""
    if min(rows, columns) >= TRANSPOSE_SIDE:
        for row in range(0, rows, TRANSPOSE_SIDE):
            for column in range(0, columns, TRANSPOSE_SIDE):
                origin, place = advance(source, row * source_step + column), advance(target, column * target_step + row)
                move_transposed(origin, source_step, place, target_step)
    else:
        for row in range(rows):
            for column in range(columns):
                target[column * target_step + row] = source[row * source_step + column]
