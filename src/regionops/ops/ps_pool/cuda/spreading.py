"""The maps' gradient: each tile multiplies its items' weights by their upstream gradients, on tensor cores.

A small map has too few tiles to fill the GPU, and offsets may send all items to one of them. So a long list of items
is cut into slices, whose sums are added afterwards. The cuts depend on shapes alone.
"""

import math

import triton.language as tl

from regionops.ops.ps_pool.cuda import blocks
from regionops.ops.ps_pool.cuda.blocks import Tiling
from regionops.ops.ps_pool.cuda.items import (
    Axis,
    Items,
    as_constants,
    as_items,
    count_classes,
    count_steps,
    place_items,
    split_positions,
    weigh,
)
from regionops.ops.ps_pool.cuda.marks import WORD, Marks, count_bits, find_bits, identify, load_marks, mark_items
from regionops.ops.ps_pool.options import PositionSensitive, Rule
from regionops.ops.regions.cuda.arrays import Maps, as_maps, channels_first, element, is_channels_last
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar
from regionops.runtime.spec import ceil_divide

_SUM_BLOCK = 512


def map_gradient(options: PositionSensitive, recipe: Recipe, gradient: Buffer, boxes: Buffer, result: Buffer) -> None:
    deformed_map_gradient(options, recipe, gradient, boxes, None, result)


def deformed_map_gradient(
    options: PositionSensitive, recipe: Recipe, gradient: Buffer, boxes: Buffer, offset: Buffer | None, result: Buffer
) -> None:
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    rule, items = options.rule(), as_items(options, boxes, offset, maps)
    images, channels, height, width = maps.shape
    planes = count_classes(options, offset) * rule.group_rows * rule.group_columns
    tiling = _tiling(channels // planes, maps.dtype)

    bins = ceil_divide(rule.bin_rows, rule.group_rows) * ceil_divide(rule.bin_columns, rule.group_columns)
    words = ceil_divide(boxes.shape[0] * bins, WORD.value)
    lines = ceil_divide(height, tiling.height), ceil_divide(width, tiling.width), (images - 1).bit_length()
    marks = Marks(recipe.allocate((planes, sum(lines), words), "int32"), words, *lines)
    recipe.launch(
        mark_items,
        planes * words,
        marks,
        as_constants(rule),
        items,
        warps=1,
        TILE_HEIGHT=tiling.height,
        TILE_WIDTH=tiling.width,
    )

    programs = images * marks.tile_rows * marks.tile_columns * planes * ceil_divide(channels // planes, tiling.channels)
    slices = max(min(ceil_divide(blocks.ENOUGH_PROGRAMS, programs), words * WORD.value // blocks.SHORTEST_SLICE), 1)
    sums = maps
    if recipe.either(slices > 1):
        sums = recipe.allocate((slices * images, channels, height, width), boxes.dtype, is_channels_last(maps))
    arguments = as_constants(tiling), marks, as_constants(rule), items, slices, as_maps(gradient)
    recipe.launch(spread_items, slices * programs, *arguments, *split_positions(rule, sums), warps=tiling.warps)
    if sums is not maps:
        size = math.prod(maps.shape)
        recipe.launch(
            add_slices, ceil_divide(size, _SUM_BLOCK), sums, slices, Scalar(size, "int64"), maps, BLOCK=_SUM_BLOCK
        )


def _tiling(class_channels: int, dtype: str) -> Tiling:
    if dtype == "float64":
        return blocks.FLOAT64_TILING
    return blocks.TILINGS[min((most for most in blocks.TILINGS if most >= class_channels), default=max(blocks.TILINGS))]


@jit
def spread_items(
    tiling: Tiling,
    marks: Marks,
    rule: Rule,
    items: Items,
    slices: tl.tensor,
    gradient: Maps,
    sums: Maps,
    position_stride: tl.tensor,
) -> None:
    """One program sums one slice of one plane's items, for one tile and some channels."""
    positions: tl.constexpr = rule.group_rows * rule.group_columns
    rest, tile_column = _divide(tl.program_id(0), marks.tile_columns)
    rest, tile_row = _divide(rest, marks.tile_rows)
    rest, copy = _divide(rest, sums.images)
    block, plane = _divide(rest, items.classes * positions)
    slice, image = _divide(copy, items.images)
    top, left = tile_row * tiling.height, tile_column * tiling.width
    first_channel = plane // positions * items.class_channels + block * tiling.channels
    channel_count = items.class_channels - block * tiling.channels

    dtype: tl.constexpr = items.boxes.data.dtype.element_ty
    if tiling.rows_with_channels:
        total = tl.zeros((tiling.height * tiling.channels, tiling.width), dtype)
    else:
        total = tl.zeros((tiling.height * tiling.width, tiling.channels), dtype)
    slice_words = tl.cdiv(marks.words, slices)
    stop = tl.minimum((slice + 1) * slice_words, marks.words)
    for first_word in range(slice * slice_words, stop, tiling.words):
        word = first_word + tl.arange(0, tiling.words)
        words = load_marks(marks, plane, image, tile_row, tile_column, word, word < stop)
        running_count, count = tl.cumsum(count_bits(words)), tl.sum(count_bits(words))
        for done in range(0, count, tiling.items):
            rank = done + tl.arange(0, tiling.items)
            number = first_word * WORD + find_bits(words, running_count, rank)
            _, box, class_, row, column = identify(rule, items, plane, number[:, None])
            lane = tl.arange(0, tiling.channels)[None, :]
            mask = (rank[:, None] < count) & (lane < channel_count)
            upstream = tl.load(element(gradient, box, first_channel + lane, row, column), mask, 0).to(dtype)
            _, down, across = place_items(rule, items, box, class_, row, column)
            row_weights = _weights(rule, down, top, tiling.height)
            column_weights = _weights(rule, across, left, tiling.width)
            if tiling.rows_with_channels:
                total = _multiply_add(_outer(row_weights, upstream), column_weights, total)
            else:
                total = _multiply_add(_outer(row_weights, column_weights), upstream, total)

    first, second = tl.arange(0, total.shape[0])[:, None], tl.arange(0, total.shape[1])[None, :]
    if tiling.rows_with_channels:
        first, second, total = tl.trans(first), tl.trans(second), tl.trans(total)
        cell_row, cell_column, own_lane = top + first // tiling.channels, left + second, first % tiling.channels
    else:
        cell_row, cell_column, own_lane = top + first // tiling.width, left + first % tiling.width, second
    places = element(sums, copy, first_channel + own_lane, cell_row, cell_column) + plane % positions * position_stride
    tl.store(places, total, (cell_row < items.height) & (cell_column < items.width) & (own_lane < channel_count))


@jit
def add_slices(sums: tl.tensor, slices: tl.tensor, size: tl.tensor, result: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The slices' sums are laid out as the result is, one after the other."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), sums.dtype.element_ty)
    for slice in tl.range(slices, loop_unroll_factor=4):
        total += tl.load(sums + slice * size + place, place < size)
    tl.store(result + place, total, place < size)


@jit
def _divide(number: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return number // divisor, number % divisor


@jit
def _weights(rule: Rule, axis: Axis, origin: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """`(items, cells)` along one axis."""
    weights, _ = weigh(rule, axis, origin, (tl.arange(0, SPAN)[None, :],), count_steps(rule, axis, SPAN))
    return weights[0]


@jit
def _outer(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """For each item, all products of one number from the left and one from the right."""
    return tl.reshape(left[:, :, None] * right[:, None, :], (left.shape[0], left.shape[1] * right.shape[1]))


@jit
def _multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Sum over the items. Three short products on tensor cores have the accuracy of one in float32."""
    precision: tl.constexpr = "ieee" if total.dtype == tl.float64 else "tf32x3"
    return tl.dot(tl.trans(left), right, total, input_precision=precision, out_dtype=total.dtype)
