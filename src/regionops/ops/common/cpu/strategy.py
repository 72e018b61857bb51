"""Choosing between two ways to the same bits: on the maps in place, or through slabs."""

from collections.abc import Callable

from regionops.runtime.cpu.memory import HostArray

Way = Callable[[slice], None]
"""Does the work for a slice of the boxes: all of them, or none so that its kernels compile."""

ALL, NONE = slice(None), slice(0)

_compiled: set[object] = set()


def take_the_quicker(in_place: Way, through_slabs: Way, is_sparse: bool, tiles: HostArray) -> None:
    """`tiles` is the pooled result or its gradient, for whose type and channels the kernels are compiled."""
    chosen, other = (in_place, through_slabs) if is_sparse else (through_slabs, in_place)
    # Other boxes must not have to wait for a compiler.
    if (variant := (in_place.__code__, through_slabs.__code__, tiles.dtype, tiles.shape[1])) not in _compiled:
        other(NONE)
        _compiled.add(variant)
    chosen(ALL)
