"""The decorator and the small device functions that all Triton kernels share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import triton
import triton.language as tl

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    """`triton.jit`, keeping the function's type."""
    return cast(Function, triton.jit(function))


@jit
def pdl_wait() -> None:
    """Wait for the earlier kernels in the stream. Every kernel calls this first.

    From Hopper on, it can then be set up while the one before it finishes (programmatic dependent launch), which
    saves 1 to 2 µs a launch. Letting the next kernel start any earlier than this one's end saves less.
    """
    if capability() >= 90:  # as Triton's `gdc_wait` does, which 3.4 cannot compile
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0 is unused", "=r", [], tl.int32, is_pure=False, pack=1)


@tl.core.builtin  # type: ignore[untyped-decorator]
def capability(_semantic: Any = None) -> tl.constexpr:
    """The compute capability that the kernel is being compiled for, such as 90."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")))


@jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """A correctly rounded quotient, as on the CPU. In float32, `/` is an approximation."""
    divisor = tl.cast(divisor, dividend.dtype)
    return tl.div_rn(dividend, divisor) if dividend.dtype == tl.float32 else dividend / divisor


@jit
def divide_sparse(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`divide`, for dividends that are often zero. A GPU divides those in a slow subroutine."""
    quotient = divide(tl.where(dividend == 0, 2.0**-30, dividend), divisor)
    return tl.where(dividend == 0, dividend * quotient, quotient)


@jit
def clip(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest)


@jit
def polynomial(COEFFICIENTS: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """By Horner's rule, with the highest power first."""
    total = tl.full(x.shape, COEFFICIENTS.value[0], x.dtype)
    for term in tl.static_range(1, len(COEFFICIENTS.value)):
        total = total * x + COEFFICIENTS.value[term]
    return total


@jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """The population count of each 32-bit word."""
    pairs = words - ((words >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    octets = (nibbles + (nibbles >> 4)) & 0x0F0F0F0F
    return ((octets * 0x01010101) >> 24).to(tl.int32)


@jit
def bit_index(bit: tl.tensor) -> tl.tensor:
    """The position of the one bit that is set in each int32. It is read from the exponent of that power of two."""
    return ((bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@jit
def find_ranks(running_count: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """For each `rank`, find the slot that holds that item and the item's rank within it, by binary search.

    `running_count` is the inclusive prefix sum of the slots' item counts. There are up to 2^15 slots, a power of two.
    A rank beyond the total gets the last slot.
    """
    slots: tl.constexpr = running_count.shape[0]
    slot, skipped = tl.zeros_like(rank), tl.zeros_like(rank)
    for level in tl.static_range(1, 16):
        if slots >> level > 0:
            pivot = tl.gather(running_count, slot + ((slots >> level) - 1), 0)
            slot = tl.where(pivot <= rank, slot + (slots >> level), slot)
            skipped = tl.where(pivot <= rank, pivot, skipped)
    return slot, rank - skipped


@jit
def find_set_bit(word: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The index of the `rank`-th set bit in each uint32 word, by binary search."""
    index = tl.zeros_like(rank)
    for level in tl.static_range(1, 6):
        in_low_half = count_bits(word & ((1 << (32 >> level)) - 1))
        skipped = tl.where(in_low_half <= rank, 32 >> level, 0)
        word, index = word >> skipped.to(tl.uint32), index + skipped
        rank = tl.where(in_low_half <= rank, rank - in_low_half, rank)
    return index
