"""Every block size of the position-sensitive kernels. Those of tiles are powers of two."""

from typing import NamedTuple


class Share(NamedTuple):
    """What one program of a gathering kernel takes, as a tile of `(items, groups, lanes)`.

    Its channels are `groups * lanes`. Threads spread over the items and the lanes, which are adjacent in memory.
    A share should give each thread one item, whose geometry then serves all that thread's channels.
    """

    items: int
    groups: int
    lanes: int
    patch: int
    """The side of the square of cells that is loaded in one step. Any size from 2 on will do."""
    warps: int
    registers: int = 0
    """The most that a thread may have, or 0 to leave that to the compiler."""


class Tiling(NamedTuple):
    """What one program of the maps' gradient owns, and how it steps."""

    height: int
    width: int
    channels: int
    items: int
    """Added up in one step."""
    words: int
    """Of 32 marks each, looked through in one step."""
    rows_with_channels: bool
    """Whether the product is `columns × (rows · channels)` rather than `(rows · columns) × channels`."""
    warps: int
    enough: int = 512
    """Items are cut into slices until there are this many programs. Narrow tiles gain a quarter from more."""


SHARES = {
    ("forward", "planar"): Share(64, 4, 1, 4, 2),
    ("forward", "channels last"): Share(32, 4, 32, 2, 8),
    ("slopes", "planar"): Share(64, 4, 1, 4, 2),
    ("slopes", "channels last"): Share(8, 2, 32, 2, 2, registers=128),
}

# By the most channels that a class may have. The last serves all wider classes. Narrow ones take a single warp, since
# more would repeat its search: on an H200, two channels of 10,000 boxes take 100 µs rather than 167.
# Their 64 words a step make that 164 µs on a large map, where 32 take 237. With one channel a class, R-FCN's deformable
# pooling takes 162 µs in these tiles, and 194 in tiles of 32×32.
TILINGS = {
    1: Tiling(16, 16, 1, 32, 64, True, 1, enough=2048),
    4: Tiling(16, 16, 2, 32, 64, True, 1, enough=8192),
    32: Tiling(4, 64, 32, 32, 32, True, 4),
    64: Tiling(4, 16, 64, 32, 32, False, 4),
    128: Tiling(4, 16, 128, 32, 32, False, 4),
}
FLOAT64_TILING = Tiling(8, 16, 4, 16, 32, True, 1, enough=8192)

SHORTEST_SLICE = 1024  # items

# Beyond this many programs, each takes a row of tiles. Most are empty then, and on an H200 that saves 40%.
MOST_PROGRAMS = 65536

# Parts that one program adds up.
PARTS_BLOCK = 32
