"""Taking a batch a run of images at a time, so that scratch memory stops growing with it."""

import math
from dataclasses import replace

from regionops.ops.common.cuda.arrays import Maps, as_maps, is_channels_last, launch_copy
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT, Buffer, Recipe
from regionops.runtime.spec import ITEM_SIZES, ceil_divide

SCRATCH_BYTES = 96 << 20
"""For a run's copies and lists. That is enough work to fill an H100."""
_SHORTEST_STAGED = 8  # channels. Fewer do not fill a sector of 32 bytes, and are read as they lie


def runs_of(count: int, bytes_each: int) -> tuple[int, range]:
    """Of images or offset groups: how many a run has, and the first of each. Runs are even, and never empty."""
    most = max(SCRATCH_BYTES // bytes_each if bytes_each else count, 1)
    run = ceil_divide(count, ceil_divide(count, most)) if count else 1
    return run, range(0, count, run)


def run_as_maps(buffer: Buffer) -> Maps:
    """`as_maps`, claiming no alignment that another image size would break. That would compile the kernel again."""
    cell_bytes = buffer.strides[3] * ITEM_SIZES[buffer.dtype]
    lasting = is_channels_last(buffer) and cell_bytes % POINTER_ALIGNMENT == 0
    return as_maps(replace(buffer, aligned=buffer.aligned and lasting))


class Staging:
    """Runs of images with their channels last, if they are read in runs of `span` channels that make it pay."""

    def __init__(self, recipe: Recipe, maps: Buffer, span: int, run: int) -> None:
        self._recipe, self._maps, self._run = recipe, maps, run
        is_copied = self.bytes_per_image(maps, span)
        self._copy = recipe.allocate((run, *maps.shape[1:]), maps.dtype, True) if is_copied else None

    @staticmethod
    def bytes_per_image(maps: Buffer, span: int) -> int:
        is_ready = is_channels_last(maps) or span < _SHORTEST_STAGED
        return 0 if is_ready else math.prod(maps.shape[1:]) * ITEM_SIZES[maps.dtype]

    def load(self, first: int) -> Buffer:
        source = self._maps.part(first, self._run)
        if self._copy is None:
            return source
        copy = self._copy.part(0, source.shape[0])
        launch_copy(self._recipe, run_as_maps(source), run_as_maps(copy))
        return copy
