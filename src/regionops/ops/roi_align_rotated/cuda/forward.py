"""The forward pass: a gather of four pixels for each sample."""

from collections.abc import Callable, Sequence

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element, maybe_channels_last
from regionops.ops.common.cuda.blocks import BlockConfig, ConfigsByLayout, program_block, store_bins
from regionops.ops.common.cuda.boxes import nan_if_broken
from regionops.ops.roi_align_rotated.cuda import samples
from regionops.ops.roi_align_rotated.cuda.samples import RoiTable, place_boxes
from regionops.ops.roi_align_rotated.shapes import Inputs, MaxOutputs, Options, Outputs
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe

# A channels-last copy pays from a quarter as many bins as pixels. H200, 1,024 boxes on 2 × 256 × 256 × 256: 64 µs for
# the copy and 81 for pooling, against 177 for pooling without it.
_COPY_COST, _COPY_GAIN = 2**20, 4
_CONFIGS = ConfigsByLayout(
    BlockConfig(bins=64, groups=1, lanes=4, num_warps=2, unroll=2),
    BlockConfig(bins=16, groups=2, lanes=32, num_warps=4, unroll=2),
    BlockConfig(bins=16, groups=2, lanes=64, num_warps=4, unroll=2),
)


def forward(options: Options, recipe: Recipe, x: Inputs[Buffer], out: Outputs[Buffer]) -> None:
    _launch(roi_align_rotated_forward_kernel, options, recipe, x, out)


def max_forward(options: Options, recipe: Recipe, x: Inputs[Buffer], out: MaxOutputs[Buffer]) -> None:
    _launch(max_roi_align_forward_kernel, options, recipe, x, out)


def _launch(
    kernel: Callable[..., None], options: Options, recipe: Recipe, x: Inputs[Buffer], out: Sequence[Buffer]
) -> None:
    input, *outputs = (channels_first(array, options.layout) for array in (x.input, *out))
    (input,) = maybe_channels_last(recipe, [input], outputs[0], _COPY_COST, _COPY_GAIN)
    arguments = as_maps(input), place_boxes(recipe, options, x.boxes, input.shape[0]), *map(as_maps, outputs)
    _CONFIGS.pick(input, outputs[0]).launch(recipe, outputs[0], kernel, *arguments)


@jit
def roi_align_rotated_forward_kernel(
    config: BlockConfig,
    input: Maps,  # (N, C, H, W)
    table: RoiTable,
    output: Maps,  # (K, C, bin_rows, bin_columns)
) -> None:
    """One program pools a block of bins and channels of one box."""
    pdl_wait()
    bins: tl.constexpr = table.bin_rows * table.bin_columns
    box, first_bin, channel = program_block(config, table.num_boxes, bins)
    index = first_bin + tl.arange(0, config.bins)[:, None, None]
    bin = samples.load_bin(table, box, index)
    rows, columns = samples.find_windows(table, bin, (0, 0, input.height, input.width))
    valid = (bin.image >= 0) & (index < bins) & (channel < input.channels)

    # Rows are summed apart, since one running sum of a million samples would lose two digits. A few need not be.
    has_few_samples: tl.constexpr = table.samples > 0 and table.samples <= 8
    acc = tl.zeros(valid.shape, bin.x.dtype)
    for row_step in range(rows.count):
        v = samples.position(table, bin.rows, rows, 0, row_step)
        total = acc if has_few_samples else tl.zeros_like(acc)
        for column_step in tl.range(columns.count, loop_unroll_factor=config.unroll):
            u = samples.position(table, bin.columns, columns, v, column_step)
            y, x, is_inside = samples.locate(bin, u, v, input.height, input.width)
            for corner in tl.static_range(4):
                weight, values = _load_corner(input, bin.image, channel, y, x, valid & is_inside, corner)
                total = tl.fma(weight, values, total)
        acc = total if has_few_samples else acc + total
    store_bins(output, box, index, channel, acc * nan_if_broken(samples.inv_count(bin), bin.image), bins)


@jit
def max_roi_align_forward_kernel(
    config: BlockConfig, input: Maps, table: RoiTable, output: Maps, argmax_y: Maps, argmax_x: Maps
) -> None:
    """One program finds the largest samples of a block of bins and channels of one box. A NaN beats every number."""
    pdl_wait()
    bins: tl.constexpr = table.bin_rows * table.bin_columns
    box, first_bin, channel = program_block(config, table.num_boxes, bins)
    index = first_bin + tl.arange(0, config.bins)[:, None, None]
    bin = samples.load_bin(table, box, index)
    rows, columns = samples.find_windows(table, bin, (0, 0, input.height, input.width))
    valid = (bin.image >= 0) & (index < bins) & (channel < input.channels)

    best = tl.zeros(valid.shape, bin.x.dtype)
    best_y, best_x = best - 1, best - 1
    for row_step in range(tl.where(bin.image >= 0, rows.count, 0)):
        v = samples.position(table, bin.rows, rows, 0, row_step)
        for column_step in range(columns.count):
            u = samples.position(table, bin.columns, columns, v, column_step)
            y, x, is_inside = samples.locate(bin, u, v, input.height, input.width)
            value = tl.zeros_like(best)
            for corner in tl.static_range(4):
                weight, values = _load_corner(input, bin.image, channel, y, x, valid & is_inside, corner)
                value += weight * values
            wins = (row_step + column_step == 0) | (value > best) | ((value != value) & (best == best))
            best_y, best_x = (
                tl.where(wins, tl.where(is_inside, y, -1), best_y),
                tl.where(wins, tl.where(is_inside, x, -1), best_x),
            )
            best = tl.where(wins, value, best)
    store_bins(output, box, index, channel, nan_if_broken(best, bin.image), bins)
    store_bins(argmax_y, box, index, channel, best_y, bins)
    store_bins(argmax_x, box, index, channel, best_x, bins)


@jit
def _load_corner(
    input: Maps, image: tl.tensor, channel: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor, CORNER: tl.constexpr
) -> tl.tuple:
    """The weight and the values of one of a sample's four pixels, in row-major order."""
    down, across = y - tl.floor(y), x - tl.floor(x)
    weight = (down if CORNER // 2 else 1 - down) * (across if CORNER % 2 else 1 - across)
    ptrs = element(input, image, channel, y.to(tl.int32) + CORNER // 2, x.to(tl.int32) + CORNER % 2)
    return weight, tl.load(ptrs, mask & (weight != 0), 0).to(y.dtype)
