"""The maps' gradient: each tile multiplies its items' weights by their upstream gradients, on tensor cores.

A small map has too few tiles to fill the GPU, and offsets may send all items to one of them. So a long list of items
is cut into slices.
"""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element
from regionops.ops.ps_roi_pool.cuda import blocks
from regionops.ops.ps_roi_pool.cuda.blocks import Tiling
from regionops.ops.ps_roi_pool.cuda.items import (
    Axis,
    Items,
    as_items,
    count_classes,
    count_steps,
    split_positions,
    weigh,
)
from regionops.ops.ps_roi_pool.cuda.tile_masks import WORD, Marks, find_bits, identify, load_axis, load_marks, mark
from regionops.ops.ps_roi_pool.shapes import AnyOptions, Rule
from regionops.runtime.cuda.language import count_bits, jit, pdl_wait
from regionops.runtime.cuda.products import multiply_parts, split, transposed
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, as_constants
from regionops.runtime.cuda.split_k import allocate_partials, reduce_partials
from regionops.runtime.spec import ceil_divide, tightest


def map_gradient(options: AnyOptions, recipe: Recipe, gradient: Buffer, boxes: Buffer, result: Buffer) -> None:
    deformed_map_gradient(options, recipe, gradient, boxes, None, result)


def deformed_map_gradient(
    options: AnyOptions, recipe: Recipe, gradient: Buffer, boxes: Buffer, offset: Buffer | None, result: Buffer
) -> None:
    maps, gradient = channels_first(result, options.layout), channels_first(gradient, options.layout)
    rule, items = options.rule(), as_items(options, boxes, offset, maps)
    images, channels, _, _ = maps.shape
    planes = count_classes(options, offset) * rule.group_rows * rule.group_columns
    tiling = blocks.FLOAT64_TILING if maps.dtype == "float64" else tightest(blocks.TILINGS, channels // planes)
    marks = mark(recipe, rule, items, planes, tiling.height, tiling.width)

    programs = images * marks.tile_rows * marks.tile_columns * planes * ceil_divide(channels // planes, tiling.channels)
    most_slices = max(marks.words * WORD.value // blocks.SHORTEST_SLICE, 1)
    slices = min(ceil_divide(tiling.enough, programs), most_slices)
    sums = allocate_partials(recipe, maps, slices) if recipe.either("split_k", slices > 1) else maps
    run = marks.tile_columns if recipe.either("row_per_program", programs > blocks.MOST_PROGRAMS) else None
    arguments = as_constants(tiling), marks, as_constants(rule), items, slices, run or Constant(1), as_maps(gradient)
    recipe.launch(spread_items, slices * programs // (run or 1), num_warps=tiling.warps)(
        *arguments, *split_positions(rule, sums)
    )
    if sums is not maps:
        reduce_partials(recipe, sums, maps)


@jit
def spread_items(
    tiling: Tiling,
    marks: Marks,
    rule: Rule,
    items: Items,
    slices: tl.tensor,
    run: tl.tensor,
    gradient: Maps,
    sums: Maps,
    position_stride: tl.tensor,
) -> None:
    """One program sums one slice of one plane's items, for some channels and one tile or a whole row of them."""
    pdl_wait()
    rest, first_column = _divide(tl.program_id(0), marks.tile_columns // run)
    rest, tile_row = _divide(rest, marks.tile_rows)
    rest, copy = _divide(rest, sums.images)
    block, plane = _divide(rest, items.classes * (rule.group_rows * rule.group_columns))
    for step in range(run):
        tile = copy, plane, block, tile_row, first_column + step
        _spread_tile(tiling, marks, rule, items, slices, gradient, sums, position_stride, tile)


@jit
def _spread_tile(
    tiling: Tiling,
    marks: Marks,
    rule: Rule,
    items: Items,
    slices: tl.tensor,
    gradient: Maps,
    sums: Maps,
    position_stride: tl.tensor,
    tile: tl.tuple,
) -> None:
    positions: tl.constexpr = rule.group_rows * rule.group_columns
    copy, plane, block, tile_row, tile_column = tile
    slice, image = _divide(copy, items.images)  # `sums` has a copy of each image for each slice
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
            row_weights = _weights(rule, down, top, tiling.height)
            column_weights = _weights(rule, across, left, tiling.width)
            if tiling.rows_with_channels:
                total = multiply_parts(split(_outer(row_weights, upstream)), transposed(split(column_weights)), total)
            else:
                total = multiply_parts(split(_outer(row_weights, column_weights)), transposed(split(upstream)), total)

    first, second = tl.arange(0, total.shape[0])[:, None], tl.arange(0, total.shape[1])[None, :]
    if tiling.rows_with_channels:
        first, second, total = tl.trans(first), tl.trans(second), tl.trans(total)
        cell_row, cell_column, own_lane = top + first // tiling.channels, left + second, first % tiling.channels
    else:
        cell_row, cell_column, own_lane = top + first // tiling.width, left + first % tiling.width, second
    places = element(sums, copy, first_channel + own_lane, cell_row, cell_column) + plane % positions * position_stride
    tl.store(places, total, (cell_row < items.height) & (cell_column < items.width) & (own_lane < channel_count))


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
