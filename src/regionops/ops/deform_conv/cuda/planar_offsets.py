"""Planar copies of channels-last offsets and masks, for the backward pass of layers with many small offset groups.

Its kernels take one tap at many positions, which in a channels-last offset is a few bytes of each cache line.
H200, 16 groups on 180×320 positions: copying both and their gradients takes 150 µs, and saves 550.
"""

import math
from dataclasses import replace

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.cuda.arrays import Maps, is_channels_last, launch_copy
from regionops.ops.deform_conv.cuda.blocks import NARROW, Grouping
from regionops.ops.deform_conv.cuda.chunks import groups_as_maps
from regionops.runtime.cuda.recipe import Buffer, Constant, Recipe
from regionops.runtime.spec import ITEM_SIZES

_MIN_OFFSET_GROUPS = 4


class PlanarChunks:
    """An offset, a mask or the gradient of one, a chunk of images and of offset groups at a time."""

    def __init__(self, recipe: Recipe, grouping: Grouping, maps: Buffer, chunk_size: int, num_groups: int) -> None:
        self._recipe, self._maps, self._chunk_size = recipe, maps, chunk_size
        self._group_channels = maps.shape[1] // grouping.offset_groups
        shape = chunk_size, num_groups * self._group_channels, *maps.shape[2:]
        self._copy = recipe.allocate(shape, maps.dtype) if self.bytes_per_plane(grouping, maps) else None

    @staticmethod
    def bytes_per_plane(grouping: Grouping, maps: Buffer) -> int:
        """Of the copy of one offset group of one image."""
        has_many_groups = grouping.offset_groups >= _MIN_OFFSET_GROUPS and grouping.offset_channels <= NARROW
        is_copied = has_many_groups and maps.shape != ABSENT and is_channels_last(maps) and _has_dense_rows(maps)
        return math.prod(maps.shape[1:]) // grouping.offset_groups * ITEM_SIZES[maps.dtype] if is_copied else 0

    def chunk(self, first: int, groups: range) -> Buffer:
        """Where kernels read or write the images from `first` on. Its channels start at the first of `groups`."""
        original = self._original(first, groups)
        return replace(self._copy, shape=original.shape) if self._copy else original

    def load(self, first: int, groups: range) -> Buffer:
        chunk = self.chunk(first, groups)
        if self._copy:
            launch_copy(self._recipe, _as_column(self._original(first, groups)), _as_column(chunk))
        return chunk

    def store(self, first: int, groups: range) -> None:
        if self._copy:
            launch_copy(self._recipe, _as_column(self.chunk(first, groups)), _as_column(self._original(first, groups)))

    def _original(self, first: int, groups: range) -> Buffer:
        by_channel = self._maps.part(first, self._chunk_size).permute(1, 0, 2, 3)
        channels = by_channel.part(groups.start * self._group_channels, len(groups) * self._group_channels)
        return channels.permute(1, 0, 2, 3)


def _has_dense_rows(maps: Buffer) -> bool:
    return maps.strides[2] == maps.shape[3] * maps.strides[3]


def _as_column(maps: Buffer) -> Maps:
    """All pixels as one column. A copy is otherwise bound by dividing their indices into rows."""
    by_rows = groups_as_maps(maps)
    return by_rows._replace(height=math.prod(maps.shape[2:]), width=Constant(1), row_stride=by_rows.column_stride)
