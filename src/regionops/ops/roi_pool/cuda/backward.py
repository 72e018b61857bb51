"""The backward pass: each pixel gets the sum of `grad_output` over the bins whose argmax it is.

To need no atomics, one program computes one tile of `grad_input`. It finds the bins that touch the tile (see
`common/cuda/tile_index.py`), and compares the argmax of each with every pixel of the tile.
"""

import triton.language as tl

from regionops.ops.common.cuda import tile_index
from regionops.ops.common.cuda.arrays import Maps, as_maps, as_pooled, channels_first, element
from regionops.ops.common.cuda.boxes import Boxes, as_boxes, load_box
from regionops.ops.common.cuda.hot_tiles import merge_splits
from regionops.ops.common.cuda.tile_index import Supports, TileConfig, TileGrid, TileIndex, TileWork
from regionops.ops.roi_pool.cuda.forward import bin_support
from regionops.ops.roi_pool.shapes import BackwardInputs, Grads, PoolOptions
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe
from regionops.runtime.spec import smallest_fitting

# The keys are the most channels that a config serves; the last also serves all wider maps. Every bin is compared with
# every pixel of its tile, so tiles are small unless most are empty. A tile with little to do takes one warp, which
# waits for no other. H200, both passes: 23 µs rather than 32, for three channels as for one box on a large map.
_DENSE_CONFIGS = {
    # height, width, channels, bins, num_warps, target_programs
    1: TileConfig(4, 8, 1, 32, 1, 3072, boxes=128, queue=32),
    4: TileConfig(4, 4, 4, 8, 1, 3072, boxes=256, queue=32, unroll=4),
    8: TileConfig(4, 4, 8, 8, 1, 3072, boxes=256, queue=32, unroll=4),
    16: TileConfig(4, 4, 16, 4, 1, 3072, boxes=256, queue=32, unroll=4, max_registers=80),
    32: TileConfig(4, 4, 32, 8, 4, 3072, unroll=4, max_registers=80),
}
_SPARSE_CONFIGS = {
    1: TileConfig(8, 16, 1, 8, 1, 3072, boxes=64, queue=32),
    4: TileConfig(4, 8, 4, 8, 1, 3072, boxes=64, queue=32, unroll=4),
    16: TileConfig(4, 8, 16, 4, 1, 3072, boxes=64, queue=32, unroll=4),
    32: TileConfig(2, 8, 32, 1, 1, 3072, boxes=64, queue=32, unroll=4),
}
_WIDE_FLOAT64_CONFIG = TileConfig(2, 4, 32, 2, 1, 3072, boxes=64, queue=32, unroll=4)

# A large map has enough tiles to fill the GPU with one warp each. H200, both passes, 10,000 boxes: 1010 µs rather
# than 1400 on 200×304 pixels, but 860 rather than 790 on 100×152.
_WIDE_LARGE_CONFIG = TileConfig(4, 4, 32, 2, 1, 3072, boxes=256, queue=32, unroll=4, max_registers=80)
_LARGE_MAP_PIXELS = 2**15


def backward(options: PoolOptions, recipe: Recipe, x: BackwardInputs[Buffer], out: Grads[Buffer]) -> None:
    grad_input = channels_first(out.grad_input, options.layout)
    grad_output = channels_first(x.grad_output, options.layout)
    images, _, height, width = grad_input.shape
    num_boxes, _, rows, columns = grad_output.shape
    grid = TileGrid(recipe, _pick_config(recipe, grad_input, num_boxes * rows * columns), [grad_input], grad_output)
    boxes = as_boxes(x.boxes, options.spatial_scale)
    recipe.launch(roi_pool_index_kernel, images + 2 * num_boxes, num_warps=1)(
        grid.supports, grid.index, boxes, images, height, width, BIN_ROWS=rows, BIN_COLUMNS=columns
    )
    arrays = as_pooled(grad_output), as_maps(channels_first(x.argmax, "NHWC")), as_maps(grid.targets[0])
    grid.launch(roi_pool_grad_input_kernel, *arrays, BIN_ROWS=rows, BIN_COLUMNS=columns)


def _pick_config(recipe: Recipe, grad_input: Buffer, bins: int) -> TileConfig:
    images, channels, height, width = grad_input.shape
    if recipe.either("sparse", 2 * bins < images * height * width, channels):
        return smallest_fitting(_SPARSE_CONFIGS, channels)
    config = smallest_fitting(_DENSE_CONFIGS, channels)
    if config.channels < 32:
        return config
    if grad_input.dtype == "float64":
        return _WIDE_FLOAT64_CONFIG
    return _WIDE_LARGE_CONFIG if recipe.either("large_map", height * width >= _LARGE_MAP_PIXELS) else config


@jit
def roi_pool_index_kernel(
    supports: Supports,
    index: TileIndex,
    boxes: Boxes,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """Fill the supports and the index. The first programs take one image each, and the others one axis of one box."""
    pdl_wait()
    if tl.program_id(0) < images:
        tile_index.index_image(index, boxes, tl.program_id(0))
        return
    box, is_rows = (tl.program_id(0) - images) // 2, (tl.program_id(0) - images) % 2 == 0
    image, top, left, bottom, right = load_box(boxes, box, images)
    tl.store(supports.images + box, image, is_rows)
    start, end = tl.where(is_rows, top, left), tl.where(is_rows, bottom, right)
    bins, length = tl.where(is_rows, BIN_ROWS, BIN_COLUMNS), tl.where(is_rows, height, width)
    first_entry = box.to(tl.int64) * (BIN_ROWS + BIN_COLUMNS) + tl.where(is_rows, 0, BIN_ROWS)
    for first_bin in range(0, bins, 32):
        bin = first_bin + tl.arange(0, 32)
        first, stop = bin_support(start, end, bin, length, bins)
        tl.store(supports.first + first_entry + bin, first, bin < bins)
        tl.store(supports.stop + first_entry + bin, stop, bin < bins)
    tile_index.index_axis(index, supports, box, is_rows, first_entry, bins)


@jit
def roi_pool_grad_input_kernel(
    config: TileConfig,
    index: TileIndex,
    grad_output: Maps,  # (K, C, BIN_ROWS, BIN_COLUMNS)
    argmax: Maps,  # like `grad_output`
    grad_input: Maps,  # (num_splits * N, C, H, W)
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> None:
    """One program computes one tile for a block of channels. The last programs are the probes', and share hot tiles."""
    pdl_wait()
    if tl.program_id(0) < index.tile_programs:
        tile, is_hot = tile_index.tile_work(index, 0, tl.program_id(0), index.tile_rows, index.tile_columns)
        if not is_hot:
            sums = _sum_bins(config, index, tile, grad_output, argmax, grad_input, BIN_ROWS, BIN_COLUMNS)
            _store_tile(config, tile, grad_input, sums)
    else:
        work, split = tile_index.probe_work(index)
        if split.num_splits:
            partial = _sum_bins(config, index, work, grad_output, argmax, grad_input, BIN_ROWS, BIN_COLUMNS)
            is_last, total = merge_splits(index.hot, split, partial)
            if is_last:
                _store_tile(config, work, grad_input, total)


@jit
def _sum_bins(
    config: TileConfig,
    index: TileIndex,
    work: TileWork,
    grad_output: Maps,
    argmax: Maps,
    grad_input: Maps,
    BIN_ROWS: tl.constexpr,
    BIN_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The tile's `(pixels, channels)` gradient from this program's boxes."""
    pixels: tl.constexpr = config.height * config.width
    row = work.tile_row * config.height + tl.arange(0, pixels) // config.width
    column = work.tile_column * config.width + tl.arange(0, pixels) % config.width
    pixel = (row * grad_input.width + column)[None, :, None]
    channel = work.channel_block * config.channels + tl.arange(0, config.channels)

    # Each of a step's bins has an accumulator of its own, so that threads exchange nothing until the end.
    dtype: tl.constexpr = tl.float64 if grad_input.data.dtype.element_ty == tl.float64 else tl.float32
    acc = tl.zeros((config.bins, pixels, config.channels), dtype)
    has_bins = 0
    for first_box in range(work.first_box, work.stop_box, work.box_step * config.boxes):
        cumulative, count = tile_index.count_bins(config, index, work, first_box)
        has_bins |= count
        for done in range(0, count, config.queue):
            queue = tile_index.queue_bins(config, index, work, first_box, cumulative, done, BIN_ROWS, BIN_COLUMNS)
            for start in range(0, tl.minimum(count - done, config.queue), config.unroll * config.bins):
                loaded: tl.tuple = ()
                for step in tl.static_range(config.unroll):
                    bins = tile_index.take_bins(queue, start + step * config.bins, config.bins, BIN_ROWS, BIN_COLUMNS)
                    loaded += (_load_bins(argmax, grad_output, bins, channel),)
                for step in tl.static_range(config.unroll):
                    best_pixel, grad = loaded[step]
                    acc = tl.where(best_pixel == pixel, acc + grad.to(dtype), acc)

    total = tl.zeros((pixels, config.channels), dtype)
    if has_bins:
        total = tl.sum(acc, 0)
    return total


@jit
def _load_bins(argmax: Maps, grad_output: Maps, bins: tl.tuple, channel: tl.tensor) -> tl.tuple:
    """The argmax and `grad_output` of some bins from `take_bins`, each as `(bins, 1, channels)`."""
    exists, box, row, column = bins
    box, row, column, channel = box[:, None, None], row[:, None, None], column[:, None, None], channel[None, None, :]
    mask = exists[:, None, None] & (channel < grad_output.channels)
    best_pixel = tl.load(element(argmax, box, channel, row, column), mask, -1)
    return best_pixel, tl.load(element(grad_output, box, channel, row, column), mask, 0)


@jit
def _store_tile(config: TileConfig, work: TileWork, grad_input: Maps, total: tl.tensor) -> None:
    row, column, channel = tile_index.tile_coordinates(config, work, config.channels)
    mask = (row < grad_input.height) & (column < grad_input.width) & (channel < grad_input.channels)
    tl.store(element(grad_input, work.target_image, channel, row, column), total, mask)
