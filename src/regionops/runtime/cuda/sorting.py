"""A sort for one program, of any number of integers in memory."""

import triton.language as tl

from regionops.runtime.cuda.language import jit

_PAIRS = tl.constexpr(64)


@jit
def sort_in_place(values: tl.tensor, length: tl.tensor) -> None:
    """A bitonic network in which every exchange puts the lesser value first, so that absent values can stay last."""
    run = tl.full((), 1, tl.int32)
    while run < length:
        distance = run
        while distance > 0:
            for first_pair in range(0, length // 2 + distance, _PAIRS):
                pair = first_pair + tl.arange(0, _PAIRS)
                earlier = 2 * pair - (pair & (distance - 1))
                # Two sorted runs first meet back to front.
                later = earlier ^ tl.where(distance == run, 2 * run - 1, distance)
                one, other = tl.load(values + earlier, later < length), tl.load(values + later, later < length)
                tl.store(values + earlier, tl.minimum(one, other), later < length)
                tl.store(values + later, tl.maximum(one, other), later < length)
            tl.debug_barrier()
            distance //= 2
        run *= 2
