"""Choosing between two strategies that give the same bits: directly on the maps, or through packed buffers."""

from collections.abc import Callable

from regionops.runtime.cpu.memory import HostArray

Strategy = Callable[[slice], None]
"""Does the work for a slice of the boxes: all of them, or none so that its kernels compile."""

ALL, NONE = slice(None), slice(0)

_compiled: set[object] = set()


def run_chosen(run_direct: Strategy, run_packed: Strategy, use_direct: bool, pooled: HostArray) -> None:
    """Every choice goes through here, so that tests can force it. `pooled` is `output` or `grad_output`."""
    chosen, other = (run_direct, run_packed) if use_direct else (run_packed, run_direct)
    # Compile both for this type and channel count, so that a later call with other boxes does not wait for a compiler.
    if (variant := (run_direct.__code__, run_packed.__code__, pooled.dtype, pooled.shape[1])) not in _compiled:
        other(NONE)
        _compiled.add(variant)
    chosen(ALL)
