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
