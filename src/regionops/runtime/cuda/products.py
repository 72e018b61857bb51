"""Matrix products on tensor cores that keep float32's accuracy.

Tensor cores take only tf32 or 16-bit operands, so a float32 operand is split into *parts* that add up to it, and the
products of the parts that matter are summed. Triton's own `tf32x3` and `bf16x6` do that too, but test every element for
infinity and convert one number at a time, which doubles the instructions in an iteration.

Before Ampere, Triton multiplies in float32 without tensor cores, so nothing is split there.
"""

import triton.language as tl

from regionops.runtime.cuda.language import capability, jit

_MAX_HIGH_PART = tl.constexpr((2 - 2**-10) * 2.0**127)
_HALF_SCALE = tl.constexpr(2.0**15)


@jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, BF16_PARTS: tl.constexpr = False) -> tl.tensor:
    return multiply_parts(split(left, BF16_PARTS), split(right, BF16_PARTS), total)


@jit
def multiply_add_weights(weights: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + weights @ right`, with weights in the type of `total`. A 16-bit `right` meets them as two such parts."""
    if right.dtype == total.dtype or capability() < 80:
        total = multiply_add(weights, right, total)
    else:
        high = weights.to(right.dtype)
        low = (weights - high).to(right.dtype)
        total = tl.dot(high, right, tl.dot(low, right, total))
    return total


@jit
def multiply_add_fractions(weights: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The same for weights of at most 1, which are lifted out of float16's subnormal range. `unscaled` undoes that."""
    if right.dtype == tl.float16:
        weights *= _HALF_SCALE
    return multiply_add_weights(weights, right, total)


@jit
def unscaled(total: tl.tensor, RIGHT_TYPE: tl.constexpr) -> tl.tensor:
    return total * (1 / _HALF_SCALE) if tl.float16 == RIGHT_TYPE else total


@jit
def split(value: tl.tensor, BF16_PARTS: tl.constexpr = False) -> tl.tuple:
    """A float32 as two tf32 parts or three bfloat16 ones. Any other type is its own single part.

    Tensor cores take bfloat16 with either axis contiguous, but tf32 only with the summed one. In bfloat16 parts, an
    infinity becomes NaN.
    """
    parts: tl.tuple = ()
    if value.dtype != tl.float32 or capability() < 80:
        parts = (value,)
    elif BF16_PARTS:
        for _ in tl.static_range(3):
            bits = value.to(tl.int32, bitcast=True)
            parts += ((bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True),)
            value -= (bits & -(1 << 16)).to(tl.float32, bitcast=True)
    else:
        # The high part stays finite, so that an infinity goes to the low part and meets only the other's high part.
        high = tl.clamp(value, -_MAX_HIGH_PART, _MAX_HIGH_PART)
        rounded = (high.to(tl.int32, bitcast=True) + (1 << 12)) & -(1 << 13)  # to tf32's 10 bits of mantissa
        high = rounded.to(tl.float32, bitcast=True)
        parts = high, value - high
    return parts


@jit
def transposed(parts: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        result += (tl.trans(parts[part]),)
    return result


@jit
def multiply_parts(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`, for split operands.

    The smallest products come first. Tensor cores round their sums towards zero, so `total` is added outside them.
    """
    if capability() < 80:
        total = tl.dot(left[0].to(total.dtype), right[0].to(total.dtype), total, "ieee", out_dtype=total.dtype)
    elif len(left) == 1:
        total = tl.dot(left[0], right[0], total, input_precision="ieee", out_dtype=total.dtype)
    else:
        product = tl.zeros_like(total)
        for order in tl.static_range(len(left) - 1, -1, -1):
            for rank in tl.static_range(order + 1):
                product = tl.dot(left[rank], right[order - rank], product, input_precision="tf32")
        total += product
    return total


@jit
def wait_for_dot(total: tl.tensor) -> tl.tensor:
    """Wait for the `tl.dot` that gives `total`. For pipelined loops whose operands are computed, not loaded.

    On Hopper, Triton 3.6 lets such a product run on into the next iteration, which may overwrite the registers that it
    is still reading. Any use of the accumulator makes it wait, and this one compiles to nothing.
    """
    return tl.split(tl.join(total, total))[0]
