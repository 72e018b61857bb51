"""The weight table, which says how much each pixel counts in each bin.

Bilinear interpolation is separable: a pixel's weight in a bin is a row weight times a column weight. So a box needs
one vector of weights, an *entry*, for each row of bins and each column of bins. An entry is zero outside a range of
pixels, its *support*. One kernel computes them for all boxes, and the forward and backward kernels look them up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from regionops.ops.common.cuda.boxes import Boxes, as_boxes
from regionops.ops.common.cuda.tile_index import Supports, TileGrid, TileIndex, index_axis, index_image
from regionops.ops.roi_align.cuda.levels import as_coarser, level_size, load_box_and_level
from regionops.ops.roi_align.shapes import NEARBY_SAMPLES, AnyOptions, Rule
from regionops.runtime.cuda.language import clip, divide, jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe, Scalar, as_constants
from regionops.runtime.spec import ceil_divide, next_power_of_two

_BLOCK_PIXELS = 4
_NEARBY_SAMPLES = tl.constexpr(NEARBY_SAMPLES)


class WeightTable(NamedTuple):
    """Within an entry's support, the weight of `pixel` is `data[box, 0, origins[box, entry] + pixel]`."""

    supports: Supports
    origins: Any  # (K, bin rows + bin columns)
    data: Any  # (K, 1 or 3, plane_stride): the weights, then any derivatives by the box's start and by its end
    box_stride: Any
    plane_stride: Any


def build_weight_table(
    recipe: Recipe,
    options: AnyOptions,
    boxes: Buffer,
    levels: Sequence[Buffer],
    pooled: Buffer,
    with_derivatives: bool = False,
    grid: TileGrid | None = None,
) -> WeightTable:
    """`levels` and `pooled` give only sizes. With a `grid`, the same launch fills its tile index."""
    images, _, height, width = levels[0].shape
    num_boxes, _, bin_rows, bin_columns = pooled.shape
    plane_size = 2 * max(sum(maps.shape[2:]) for maps in levels) + 4 * (bin_rows + bin_columns)  # see `origin` below
    data = recipe.allocate((num_boxes, 3 if with_derivatives else 1, plane_size), boxes.dtype)
    supports = grid.supports if grid else Supports.allocate(recipe, pooled)
    origins = recipe.allocate(supports.first.shape, "int32")
    table = WeightTable(supports, origins, data, Scalar(data.strides[0], "int64"), plane_size)
    index: Any = grid.index if grid else Constant(0)
    block_bins = min(next_power_of_two(max(bin_rows, bin_columns)), 32)
    programs = 2 * num_boxes + (images if grid else 0)
    recipe.launch(roi_align_weights_kernel, programs, num_warps=ceil_divide(block_bins * _BLOCK_PIXELS, 32))(
        table,
        index,
        as_boxes(boxes, options.levels()[0].scale),
        as_constants(options.rule()),
        images,
        height,
        width,
        as_coarser(options, levels),
        BIN_ROWS=bin_rows,
        BIN_COLUMNS=bin_columns,
        WITH_DERIVATIVES=with_derivatives,
        WITH_INDEX=grid is not None,
        BLOCK_BINS=block_bins,
        BLOCK_PIXELS=_BLOCK_PIXELS,
    )
    return table


@jit
def roi_align_weights_kernel(
    table: WeightTable,
    index: TileIndex,  # unused without `WITH_INDEX`
    boxes: Boxes,
    rule: Rule,
    images: tl.tensor,
    height: tl.tensor,  # of the finest level
    width: tl.tensor,
    coarser: tl.tuple,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
    WITH_DERIVATIVES: tl.constexpr,
    WITH_INDEX: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """One program fills the table for one axis of one box. With an index, the first programs take one image each."""
    pdl_wait()
    program = tl.program_id(0)
    if WITH_INDEX:
        if program < images:
            index_image(index, boxes, program)
            return
        program -= images
    box, is_rows = program // 2, program % 2 == 0
    level, image, top, left, bottom, right = load_box_and_level(boxes, box, images, coarser)
    height, width = level_size(level, height, width, coarser)
    tl.store(table.supports.images + box, tl.where(image < 0, image, level * images + image), is_rows)
    bins, length = tl.where(is_rows, BIN_ROWS, BIN_COLUMNS), tl.where(is_rows, height, width)
    start, size, is_unclamped = divide_axis(rule, tl.where(is_rows, top, left), tl.where(is_rows, bottom, right), bins)
    samples = tl.ceil(size) if rule.samples == 0 else tl.full((), rule.samples, size.dtype)  # 0 means adaptive
    first_entry = box.to(tl.int64) * (BIN_ROWS + BIN_COLUMNS) + tl.where(is_rows, 0, BIN_ROWS)

    for first_bin in range(0, bins, BLOCK_BINS):
        bin = first_bin + tl.arange(0, BLOCK_BINS)[:, None]
        bin_start = start + bin * size
        first, stop = _support(rule, bin_start, size, samples, length)
        stop = tl.where((image >= 0) & (bin < bins), stop, 0)
        # A box's weights fill four arrays of `length + 2 * bins`, indexed by pixel: two for rows, then two for columns.
        # Neighbouring supports overlap, so even and odd bins take separate arrays, and each bin is moved on by two.
        rank = tl.where(size < 0, bins - 1 - bin, bin)  # an inverted box's bins run backwards
        origin = tl.where(is_rows, 0, 2 * (height + 2 * BIN_ROWS)) + rank % 2 * (length + 2 * bins) + 2 * rank
        tl.store(table.supports.first + first_entry + bin, first, bin < bins)
        tl.store(table.supports.stop + first_entry + bin, stop, bin < bins)
        tl.store(table.origins + first_entry + bin, origin, bin < bins)

        for step in range(0, tl.max(stop - first), BLOCK_PIXELS):
            pixel = first + step + tl.arange(0, BLOCK_PIXELS)[None, :]
            center = pixel.to(size.dtype)
            if rule.precise:
                weight, dweight_dshift, dweight_dsize = _integrated_weight(bin_start, size, center)
            else:
                weight, dweight_dshift, dweight_dsize = _sampled_weight(rule, bin_start, size, samples, length, center)
            ptrs = table.data + box * table.box_stride + origin + pixel
            tl.store(ptrs, weight, pixel < stop)
            if WITH_DERIVATIVES:
                # The chain rule, through `bin_start = start + bin * size` and `size = (end - start) / bins`.
                dweight_dend = tl.where(is_unclamped, (bin * dweight_dshift + dweight_dsize) / bins, 0)
                tl.store(ptrs + table.plane_stride, (dweight_dshift - dweight_dend) * boxes.scale, pixel < stop)
                tl.store(ptrs + 2 * table.plane_stride, dweight_dend * boxes.scale, pixel < stop)
    if WITH_INDEX:
        index_axis(index, table.supports, box, is_rows, first_entry, bins)


@jit
def load_support(
    table: WeightTable, box: tl.tensor, entry: tl.tensor, mask: tl.tensor, ENTRIES: tl.constexpr
) -> tl.tensor:
    """An entry's first pixel, the one after its last, and a pointer to where the weight of pixel 0 would be."""
    entry = box.to(tl.int64) * ENTRIES + entry
    first, stop = tl.load(table.supports.first + entry, mask, 0), tl.load(table.supports.stop + entry, mask, 0)
    return first, stop, table.data + box * table.box_stride + tl.load(table.origins + entry, mask, 0)


@jit
def divide_axis(rule: Rule, start: tl.tensor, end: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Where the first bin starts, the bins' size, and whether the box has the rule's smallest extent or more."""
    start, end = start - rule.offset, end - rule.offset
    size = divide(tl.maximum(end - start, rule.smallest_extent), bins)
    return start, size, end - start >= rule.smallest_extent


@jit
def _support(rule: Rule, bin_start: tl.tensor, size: tl.tensor, samples: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The first pixel that can have weight in a bin, and the one after the last."""
    if rule.precise:
        low, high = bin_start, bin_start + size
    else:
        first = bin_start + divide(0.5 * size, tl.maximum(samples, 1))
        last = bin_start + divide((samples - 1 + 0.5) * size, tl.maximum(samples, 1))
        # In a bin of over 2^64 pixels the last sample overflows, and the support would take in all later bins.
        low, high = tl.minimum(first, last), tl.minimum(tl.maximum(first, last), bin_start + tl.abs(size))
    stop = tl.where(samples > 0, tl.minimum(clip(high, 0, length).to(tl.int32) + 2, length), 0)
    return clip(low, 0, length - 1).to(tl.int32), tl.where((high >= -1) & (low <= length), stop, 0)


@jit
def _sampled_weight(
    rule: Rule, bin_start: tl.tensor, size: tl.tensor, samples: tl.tensor, length: tl.tensor, pixel: tl.tensor
) -> tl.tensor:
    """RoI align: a pixel's mean weight in a bin's samples, and its derivatives by the bin's position and size."""
    sample, weight = tl.zeros_like(pixel), tl.zeros_like(pixel)
    dweight_dshift, dweight_dsize = tl.zeros_like(pixel), tl.zeros_like(pixel)
    steps = rule.samples
    if rule.samples == 0:  # Adaptive samples can be many, so visit only those from just before `pixel - 1` on.
        before = (pixel - 1 - bin_start) * (samples / size) - 0.5
        sample = tl.where(before > 0, tl.minimum(tl.floor(before), samples - 1), 0)
        steps = tl.minimum(samples, _NEARBY_SAMPLES).to(tl.int32)
    for _ in range(steps):
        position = bin_start + divide((sample + 0.5) * size, samples)
        clipped = clip(position, 0, length - 1)
        below = tl.floor(clipped)
        is_on_map = (position >= -1) & (position <= length)
        fraction = clipped - below
        reads_pixel = is_on_map & (sample < samples) & (below <= pixel) & (pixel <= below + 1)
        weight += tl.where(reads_pixel, tl.where(pixel == below, 1 - fraction, fraction), 0)
        derivative = tl.where(reads_pixel & (position >= 0) & (position < length - 1), 2 * (pixel - below) - 1, 0)
        dweight_dshift += derivative
        dweight_dsize += derivative * ((sample + 0.5) / samples)
        sample += 1
    return divide(weight, samples), dweight_dshift / samples, dweight_dsize / samples


@jit
def _integrated_weight(bin_start: tl.tensor, size: tl.tensor, pixel: tl.tensor) -> tl.tensor:
    """Precise RoI pooling: the mean over a bin of `max(1 - |t - pixel|, 0)`, and its derivatives as above.

    It is summed from the bin's overlaps with the rising and the falling side, which stays accurate in a small bin.
    """
    start = bin_start - pixel
    rising = clip(tl.minimum(-start, start + 1 + size), 0, tl.minimum(size, 1))
    falling = clip(tl.minimum(1 - start, start + size), 0, tl.minimum(size, 1))
    rising_from, falling_from = tl.maximum(start, -1), tl.maximum(start, 0)
    rising_part, falling_part = divide(rising, size), divide(falling, size)
    weight = rising_part * (1 + rising_from + 0.5 * rising) + falling_part * (1 - falling_from - 0.5 * falling)
    moment = rising_part * (rising_from - start + 0.5 * rising)
    moment -= falling_part * (falling_from - start + 0.5 * falling)
    return weight, rising_part - falling_part, divide(moment, size)
