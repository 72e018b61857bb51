"""The forward pass: a gather of four pixels for each sample."""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, element, maybe_channels_last
from regionops.ops.common.cuda.blocks import BlockConfig, ConfigsByLayout, program_block, store_bins
from regionops.ops.common.cuda.boxes import nan_if_broken
from regionops.ops.roi_align_rotated.cuda import samples
from regionops.ops.roi_align_rotated.cuda.samples import RoiTable, place_boxes
from regionops.ops.roi_align_rotated.shapes import Inputs, Options, Outputs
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
    input, output = channels_first(x.input, options.layout), channels_first(out.output, options.layout)
    (input,) = maybe_channels_last(recipe, [input], output, _COPY_COST, _COPY_GAIN)
    arguments = as_maps(input), place_boxes(recipe, options, x.boxes, input.shape[0]), as_maps(output)
    _CONFIGS.pick(input, output).launch(recipe, output, roi_align_rotated_forward_kernel, *arguments)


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
            y, x, counts = samples.locate(bin, u, v, input.height, input.width)
            top, left, down, across = y.to(tl.int32), x.to(tl.int32), y - tl.floor(y), x - tl.floor(x)
            for corner in tl.static_range(4):
                weight = (down if corner // 2 else 1 - down) * (across if corner % 2 else 1 - across)
                ptrs = element(input, bin.image, channel, top + corner // 2, left + corner % 2)
                total = tl.fma(weight, tl.load(ptrs, valid & counts & (weight != 0), 0).to(acc.dtype), total)
        acc = total if has_few_samples else acc + total
    store_bins(output, box, index, channel, acc * nan_if_broken(samples.inv_count(bin), bin.image), bins)
