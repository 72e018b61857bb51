"""A sort for one program, of any number of integers in memory."""

import triton.language as tl

from regionops.runtime.cuda.language import jit

_BLOCK_PAIRS = tl.constexpr(64)


@jit
def sort_in_place(values_ptr: tl.tensor, length: tl.tensor) -> None:
    """Sort `length` integers with a bitonic network.

    Every exchange puts the lesser value first, so a length that is no power of two needs no padding.
    """
    run = tl.full((), 1, tl.int32)
    while run < length:
        distance = run
        while distance > 0:
            for first_pair in range(0, length // 2 + distance, _BLOCK_PAIRS):
                pair = first_pair + tl.arange(0, _BLOCK_PAIRS)
                earlier = 2 * pair - (pair & (distance - 1))
                # Two sorted runs first meet back to front.
                later = earlier ^ tl.where(distance == run, 2 * run - 1, distance)
                one = tl.load(values_ptr + earlier, later < length)
                other = tl.load(values_ptr + later, later < length)
                tl.store(values_ptr + earlier, tl.minimum(one, other), later < length)
                tl.store(values_ptr + later, tl.maximum(one, other), later < length)
            tl.debug_barrier()
            distance //= 2
        run *= 2
