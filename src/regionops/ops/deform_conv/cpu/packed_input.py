"""The copy of a wave's maps that samples are read from.

Each strip has a *plane* of `(rows, W + 1, strip width)` in the type of the arithmetic. Its images lie one below the
other with a row of zeros between them, and each row starts with a cell of zeros. So a sample needs no test for the
border: its four cells are always there. The first two rows are zeros too, and samples off the map read cell 0.
"""

from regionops.ops.deform_conv.cpu.layer import Cuts, Layer
from regionops.ops.deform_conv.cpu.tiles import clear, place_in
from regionops.runtime.cpu import threads
from regionops.runtime.cpu.jit import inlined, kernel
from regionops.runtime.cpu.memory import HostArray
from regionops.runtime.cpu.packing import copy_matrix
from regionops.runtime.cpu.products import PANEL
from regionops.runtime.cpu.simd import address, advance
from regionops.runtime.spec import ceil_divide

OFF_MAP = 0
TOP_ROWS = 2
BAND_ROWS = 16
"""The rows that one job copies."""


def plane_cells(layer: Layer, images: int) -> int:
    """The last sample's last cell begins one more row. Rounding up starts each plane on a cache line."""
    return ceil_divide((TOP_ROWS + images * (layer.height + 1) + 1) * (layer.width + 1), PANEL) * PANEL


def pack(maps: HostArray, planes: HostArray, cuts: Cuts, thread_count: int) -> None:
    """Fill `planes`, which is `(C, plane_cells)`. A strip's plane takes the room of its channels' rows."""

    def worker(turns: threads.Turns) -> None:
        for first, last in turns:
            _pack_rows(first, last, maps, planes, cuts.strips)

    bands = ceil_divide(TOP_ROWS + len(maps) * (maps.shape[2] + 1) + 1, BAND_ROWS)
    threads.parallel_for(worker, bands * (len(cuts.strips) - 1), threads.worth_using(thread_count, 2 * maps.size))


@inlined
def first_row(image: int, height: int) -> int:
    return TOP_ROWS + image * (height + 1)


@kernel
def _pack_rows(first: int, last: int, maps: HostArray, planes: HostArray, strips: HostArray) -> None:
    images, _, height, width = maps.shape
    for job in range(first, last):
        band, strip = divmod(job, len(strips) - 1)
        channel, lanes = strips[strip], strips[strip + 1] - strips[strip]
        for row in range(band * BAND_ROWS, min((band + 1) * BAND_ROWS, first_row(images, height) + 1)):
            line = advance(address(planes), channel * planes.shape[1] + row * (width + 1) * lanes)
            image, y = divmod(row - TOP_ROWS, height + 1)
            if 0 <= image < images and y < height:
                clear(line, lanes)
                source, steps = place_in(maps, image, channel, y, 0)
                copy_matrix(source, steps, advance(line, lanes), (1, lanes), (lanes, width))
            else:
                clear(line, (width + 1) * lanes)
