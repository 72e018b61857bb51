"""Where the samples of all bins lie on the maps, one sample of each at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from regionops.core.namespace import Array, Namespace
from regionops.ops.common.maps import map_sizes
from regionops.ops.common.pooling import FARTHEST
from regionops.ops.common.portable import pooling as common
from regionops.ops.common.portable.extended import cos_sin
from regionops.ops.common.portable.pooling import unfused
from regionops.ops.common.rotated import angle_unit
from regionops.ops.roi_align_rotated.shapes import REGION_MARGIN, Options


class _BoxAxis(NamedTuple):
    """One of the boxes' own axes. The arrays broadcast to `(K, height, width)`."""

    bin_start: Array
    bin_size: Array
    samples: Array  # in a bin
    count: Array  # of those in a window
    reach: Array  # of the map, from the window's middle
    steps: Any  # the largest count


class SampleGrid:
    def __init__(self, options: Options, xp: Namespace, boxes: Array, map_shape: Sequence[Any]) -> None:
        self.options, self.xp, self.sizes = options, xp, map_sizes(map_shape, options.layout)
        self.index_type = common.index_type_for([map_shape])
        valid, self.broken, image = common.read_images(xp, boxes, 6, self.sizes[0], self.index_type)
        self.valid, self.first_pixel = (
            valid[:, :, None],
            (image * xp.number(self.sizes[2] * self.sizes[3], image))[:, :, None],
        )
        *lengths, angle = (xp.where(valid, boxes[:, column : column + 1], 0)[:, :, None] for column in range(1, 6))
        x, y, width, height = (xp.clip(each * options.spatial_scale, -FARTHEST, FARTHEST) for each in lengths)
        self.x, self.y = x - options.offset, y - options.offset
        unit = angle_unit(options.degrees, options.clockwise)
        self.cos, self.sin = (xp.with_length_of(each.rounded(), valid) for each in cos_sin(xp, angle, unit))

        # The map as a region, and in its frame the middle of a row's window: `u_middle + u_slope * v`.
        self.lengths = [xp.number(size, boxes) for size in self.sizes[2:]]
        reach_y, reach_x = ((length - 1) / 2 + REGION_MARGIN for length in self.lengths)
        dy, dx = (self.lengths[0] - 1) / 2 - self.y, (self.lengths[1] - 1) / 2 - self.x
        cos, sin = self.cos, self.sin
        by_x = reach_x * xp.abs(sin) < reach_y * xp.abs(cos)
        divisor = xp.where(by_x, cos, sin)
        self.v_middle = dy * cos - dx * sin
        self.u_middle, self.u_slope = xp.where(by_x, dx, dy) / divisor, xp.where(by_x, sin, -cos) / divisor
        row_bins, column_bins = xp.arange(options.pooled_height, boxes), xp.arange(options.pooled_width, boxes)
        self.rows = self._axis(height, row_bins[:, None], reach_x * xp.abs(sin) + reach_y * xp.abs(cos))
        self.columns = self._axis(
            width, column_bins[None], xp.where(by_x, reach_x / xp.abs(divisor), reach_y / xp.abs(divisor))
        )

    def _axis(self, extent: Array, bins: Array, reach: Array) -> _BoxAxis:
        xp, fixed = self.xp, self.options.samples
        extent = extent if self.options.aligned else xp.clip(extent, self.options.smallest_extent)
        size = xp.with_length_of(common.bin_size(xp, extent, max(bins.shape)), self.valid)
        start = xp.with_length_of(unfused(xp, xp.multiply(size, bins)) - extent / 2, self.valid)
        if fixed:
            return _BoxAxis(start, size, fixed, fixed, reach, fixed)
        is_sampled = self.valid & (size > 0)
        size = xp.where(is_sampled, size, 1)
        samples = xp.ceil(size)
        count = xp.where(is_sampled, xp.minimum(samples, xp.floor(2 * reach * (samples / size)) + 2), 0)
        return _BoxAxis(start, size, samples, count, reach, xp.largest(count))

    def _position(self, axis: _BoxAxis, middle: Array, step: Any, repeats: bool) -> tuple[Array, Array]:
        """One sample of each bin's window, and whether there is such a one."""
        xp = self.xp
        sample, exists = xp.number(step, self.x), self.valid
        if not self.options.samples:
            first = xp.floor((middle - axis.reach - axis.bin_start) * (axis.samples / axis.bin_size) - 0.5)
            sample = xp.clip(axis.count - 1, 0, sample) if repeats else sample
            exists = sample < axis.count
            sample = sample + xp.minimum(xp.where(first > 0, first, 0), axis.samples - axis.count)
        return axis.bin_start + unfused(xp, (sample + 0.5) * axis.bin_size / axis.samples), exists

    @property
    def inv_count(self) -> Array:
        return 1 / self.rows.samples / self.columns.samples

    def sample(self, row_step: Any, column_step: Any, repeats: bool = False) -> tuple[Array, Array]:
        """The `y` and `x` of one sample of each bin, moved onto the map. Both are -1 for one that does not count.

        Nor do the steps beyond a bin's last sample, unless it `repeats` that one.
        """
        xp = self.xp
        v, has_row = self._position(self.rows, self.v_middle, row_step, repeats)
        u, has_column = self._position(self.columns, self.u_middle + self.u_slope * v, column_step, repeats)
        y = (unfused(xp, u * self.sin) + unfused(xp, v * self.cos)) + self.y
        x = (unfused(xp, u * self.cos) - unfused(xp, v * self.sin)) + self.x
        is_inside = has_row & has_column & (y >= -1) & (y <= self.lengths[0]) & (x >= -1) & (x <= self.lengths[1])
        y, x = xp.clip(y, 0, self.lengths[0] - 1), xp.clip(x, 0, self.lengths[1] - 1)
        y, x = xp.where(is_inside, y, -1), xp.where(is_inside, x, -1)
        return xp.with_length_of(y, self.valid), xp.with_length_of(x, self.valid)

    def corners(self, y: Array, x: Array, scale: Array = 1) -> Iterator[tuple[Array, Array]]:
        """The four pixels around such positions, as indices into the table of pixels, and their scaled weights."""
        xp, is_inside = self.xp, (y >= 0) & (y <= self.lengths[0] - 1) & (x >= 0) & (x <= self.lengths[1] - 1)

        def pixels(position: Array) -> list[tuple[Array, Array]]:
            position = xp.where(is_inside, position, 0)
            fraction = position - xp.floor(position)
            before, after = (xp.astype(each, self.index_type) for each in (xp.floor(position), xp.ceil(position)))
            return [(before, xp.where(is_inside, 1 - fraction, 0)), (after, fraction)]

        first_pixel = self.first_pixel if len(y.shape) == 3 else self.first_pixel[..., None]
        for (row, row_weight), (column, column_weight) in itertools.product(pixels(y), pixels(x)):
            yield first_pixel + row * xp.number(self.sizes[3], row) + column, row_weight * column_weight * scale
