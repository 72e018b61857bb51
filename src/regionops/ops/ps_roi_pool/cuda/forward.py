"""The forward pass: each item, which is one bin of one box for one class, is a weighted sum of pixels."""

import triton.language as tl

from regionops.ops.common.cuda.arrays import Maps, element
from regionops.ops.common.cuda.boxes import nan_if_broken
from regionops.ops.ps_roi_pool.cuda.item_blocks import ItemBlockConfig, ItemGrid, pool_items, program_items
from regionops.ops.ps_roi_pool.cuda.items import ItemArgs, locate_items, position_of
from regionops.ops.ps_roi_pool.shapes import AnyOptions, DeformInputs, Inputs, Outputs, Rule
from regionops.runtime.cuda.language import jit, pdl_wait
from regionops.runtime.cuda.recipe import Buffer, Recipe

_CHANNELS_LAST_CONFIG = ItemBlockConfig(items=32, groups=4, lanes=32, patch=2, num_warps=8)


def forward(
    options: AnyOptions, recipe: Recipe, x: Inputs[Buffer] | DeformInputs[Buffer], out: Outputs[Buffer]
) -> None:
    ItemGrid(options, recipe, _CHANNELS_LAST_CONFIG, x, out.output).launch(ps_roi_pool_forward_kernel)


@jit
def ps_roi_pool_forward_kernel(
    config: ItemBlockConfig,
    rule: Rule,
    items: ItemArgs,
    num_items: tl.tensor,
    input: Maps,  # (N, C, H, W): the channels of position 0
    position_stride: tl.tensor,
    output: Maps,  # (K, C, bin rows, bin columns)
) -> None:
    """One program pools a block of items, for a block of their classes' channels."""
    pdl_wait()
    _, box, class_, row, column, channel, exists = program_items(config, rule, items, num_items)
    image, y, x = locate_items(rule, items, box, class_, row, column)
    corner_ptr = element(input, image, channel, y.first, x.first) + position_of(rule, row, column) * position_stride
    values, _, _ = pool_items(config, rule, input, corner_ptr, exists, y, x)
    tl.store(element(output, box, channel, row, column), nan_if_broken(values, image), exists)
