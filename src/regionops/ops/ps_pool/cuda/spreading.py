"""The maps' gradient: each tile multiplies its items' weights by their upstream gradients, on tensor cores.

A small map has too few tiles to fill the GPU, and offsets may send all items to one of them. So a long list of items
is cut into slices, whose sums are added afterwards. The cuts depend on shapes alone.
"""

import math
from dataclasses import replace

import triton.language as tl

from regionops.ops.ps_pool.cuda import blocks
from regionops.ops.ps_pool.cuda.blocks import Tiling
from regionops.ops.ps_pool.cuda.items import Axis, Items, as_items, count_classes, count_steps, split_positions, weigh
from regionops.ops.ps_pool.cuda.marks import WORD, Marks, count_bits, find_bits, identify, load_axis, load_marks, mark
from regionops.ops.ps_pool.options import PositionSensitive, Rule
from regionops.ops.regions.cuda.arrays import Maps, as_maps, channels_first, element
from regionops.runtime.cuda.language import jit
from regionops.runtime.cuda.recipe import Buffer, Recipe, Scalar, as_constants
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

    marks = mark(recipe, rule, items, planes, tiling.height, tiling.width)

    programs = images * marks.tile_rows * marks.tile_columns * planes * ceil_divide(channels // planes, tiling.channels)
    slices = max(
        min(ceil_divide(blocks.ENOUGH_PROGRAMS, programs), marks.words * WORD.value // blocks.SHORTEST_SLICE), 1
    )
    sums = maps
    if recipe.either(slices > 1):
        shape = slices * images, channels, height, width
        sums = replace(recipe.allocate(shape, boxes.dtype), strides=maps.strides)
    arguments = as_constants(tiling), marks, as_constants(rule), items, slices, as_maps(gradient)
    recipe.launch(
        spread_items,
        slices * programs,
        *arguments,
        *split_positions(rule, sums),
        warps=tiling.warps,
        registers=tiling.registers,
    )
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
            # Items lie along the last axis, where Triton spreads threads, so that each thread works on one item.
            number = find_bits(words, running_count, rank)[None, :] + first_word * WORD
            exists, lane = (rank < count)[None, :], tl.arange(0, tiling.channels)[:, None]
            box, row, column = identify(rule, plane, number)
            places = _gradient_element(gradient, box, first_channel + lane, row, column)
            upstream = tl.load(places, exists & (lane < channel_count), 0).to(dtype)
            down = load_axis(marks, plane, number, exists, 0, items.height)
            across = load_axis(marks, plane, number, exists, 1, items.width)
            row_weights, column_weights = (
                _weights(rule, down, top, tiling.height),
                _weights(rule, across, left, tiling.width),
            )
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
def _gradient_element(
    gradient: Maps, box: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """As `element`, for a tile of `(channels, items)`."""
    bin = gradient.data + box * gradient.image_stride + (row * gradient.row_stride + column * gradient.column_stride)
    places = bin + channel * gradient.channel_stride
    return tl.max_contiguous(places, [places.shape[0] if gradient.channels_last else 1, 2])


@jit
def _weights(rule: Rule, axis: Axis, origin: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """`(cells, items)` along one axis."""
    weights, _ = weigh(rule, axis, origin, (tl.arange(0, SPAN)[:, None],), count_steps(rule, axis, SPAN))
    return weights[0]


@jit
def _outer(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """For each item, all products of one number from the left and one from the right."""
    return tl.reshape(left[:, None, :] * right[None, :, :], (left.shape[0] * right.shape[0], left.shape[1]))


@jit
def _multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Sum over the items. Three short products on tensor cores have the accuracy of one in float32.

    Triton's own `tf32x3` tests every element for infinity, and doubles the instructions in a step.
    """
    if total.dtype == tl.float64:
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee", out_dtype=tl.float64)
    else:
        left_head, right_head = _head(left), _head(right)
        product = tl.dot(left - left_head, tl.trans(right_head), input_precision="tf32")
        product = tl.dot(left_head, tl.trans(right - right_head), product, input_precision="tf32")
        # Tensor cores round their sums towards zero, so they never get the running total.
        total += tl.dot(left_head, tl.trans(right_head), product, input_precision="tf32")
    return total


@jit
def _head(value: tl.tensor) -> tl.tensor:
    """A float32 rounded to the ten bits of fraction that tensor cores read."""
    return (value.to(tl.int32, bitcast=True) + (1 << 12) & -(1 << 13)).to(tl.float32, bitcast=True)
