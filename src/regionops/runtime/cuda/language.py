"""What all Triton kernels are written with."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import triton
import triton.language as tl

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    """`triton.jit`, keeping the function's type."""
    return cast(Function, triton.jit(function))


@jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """A correctly rounded quotient, as on the CPU. In float32, `/` is an approximation."""
    divisor = tl.cast(divisor, dividend.dtype)
    return tl.div_rn(dividend, divisor) if dividend.dtype == tl.float32 else dividend / divisor


@jit
def clip(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest)


@jit
def find_ranks(running_count: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Among slots that hold some things each: the slot with the thing of each rank, and its rank within that slot."""
    slots: tl.constexpr = running_count.shape[0]
    slot, skipped = tl.zeros_like(rank), tl.zeros_like(rank)
    for level in tl.static_range(1, 16):
        if slots >> level > 0:
            probe = tl.gather(running_count, slot + ((slots >> level) - 1), 0)
            slot = tl.where(probe <= rank, slot + (slots >> level), slot)
            skipped = tl.where(probe <= rank, probe, skipped)
    return slot, rank - skipped
