"""Taking a batch one chunk of images at a time, so that scratch memory stops growing with it."""

import math
from dataclasses import replace

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.cuda.arrays import Maps, as_maps, channels_first, is_channels_last, launch_copy
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT, Buffer, Recipe
from regionops.runtime.spec import ITEM_SIZES, ceil_divide

SCRATCH_BYTES = 96 << 20  # for one chunk's copies and tile lists. That is enough work to fill an H100
_MIN_COPIED_CHANNELS = 8  # fewer adjacent channels do not fill a sector of 32 bytes, so a copy would not pay


def split_into_chunks(count: int, bytes_each: int) -> tuple[int, range]:
    """Cut images or offset groups evenly into chunks that fit the scratch budget: their size, and where each starts."""
    max_size = max(SCRATCH_BYTES // bytes_each if bytes_each else count, 1)
    size = ceil_divide(count, ceil_divide(count, max_size)) if count else 1
    return size, range(0, count, size)


def as_nchw(layout: str, *buffers: Buffer) -> list[Buffer]:
    return [buffer if buffer.shape == ABSENT else channels_first(buffer, layout) for buffer in buffers]


def optional_chunk(buffer: Buffer, first: int, size: int) -> Buffer | None:
    return None if buffer.shape == ABSENT else buffer.part(first, size)


def chunk_as_maps(buffer: Buffer) -> Maps:
    """`as_maps`, claiming no alignment that another image size would break. That would compile the kernel again."""
    pixel_bytes = buffer.strides[3] * ITEM_SIZES[buffer.dtype]
    stays_aligned = is_channels_last(buffer) and pixel_bytes % POINTER_ALIGNMENT == 0
    return as_maps(replace(buffer, aligned=buffer.aligned and stays_aligned))


def groups_as_maps(buffer: Buffer) -> Maps:
    """`chunk_as_maps` for some offset groups of an offset or a mask. Their number, too, varies with the image size."""
    return as_maps(replace(buffer, aligned=False))._replace(channels=buffer.shape[1])


class ChunkLoader:
    """Gives an array's chunks, copied to channels-last if that pays for kernels that read `width` channels at once."""

    def __init__(self, recipe: Recipe, maps: Buffer, width: int, chunk_size: int) -> None:
        self._recipe, self._maps, self._chunk_size = recipe, maps, chunk_size
        is_copied = self.bytes_per_image(maps, width) > 0
        self._copy = recipe.allocate((chunk_size, *maps.shape[1:]), maps.dtype, True) if is_copied else None

    @staticmethod
    def bytes_per_image(maps: Buffer, width: int) -> int:
        is_direct = is_channels_last(maps) or width < _MIN_COPIED_CHANNELS
        return 0 if is_direct else math.prod(maps.shape[1:]) * ITEM_SIZES[maps.dtype]

    def load(self, first: int) -> Buffer:
        source = self._maps.part(first, self._chunk_size)
        if self._copy is None:
            return source
        copy = self._copy.part(0, source.shape[0])
        launch_copy(self._recipe, chunk_as_maps(source), chunk_as_maps(copy))
        return copy
