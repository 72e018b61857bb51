"""Polling for Ctrl-C in long kernels. Python handles a signal only between its own bytecode instructions."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from regionops.runtime.cpu import threads
from regionops.runtime.cpu.simd import Lowering, intrinsic

# Reading the clock takes as long as a short iteration, so the interval between readings doubles up to this many.
_MAX_INTERVAL = 256
_TICK_BITS = 27  # of nanoseconds: an eighth of a second

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_TIMESPEC_GET = "_timespec64_get" if sys.platform == "win32" else "timespec_get"
_TIME_UTC = 1


@intrinsic
def poll_interrupt(_: Any) -> Lowering:
    """Call this in each iteration of a long loop. About eight times a second it takes the GIL, and may then raise.

    Its counters are on the stack of the function that calls it, so the loop must be in that same function.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # These are zeroed as the function is entered.
        countdown, interval, last_tick = (cgutils.alloca_once(builder, _INT64) for _ in range(3))
        remaining = builder.sub(builder.load(countdown), _INT64(1))
        builder.store(remaining, countdown)
        with cgutils.if_unlikely(builder, builder.icmp_signed("<", remaining, _INT64(0))):
            before, now = builder.load(last_tick), _emit_tick(builder)
            builder.store(now, last_tick)
            has_ticked = builder.and_(cgutils.is_not_null(builder, before), builder.icmp_signed("!=", before, now))
            doubled = builder.add(builder.shl(builder.load(interval), _INT64(1)), _INT64(1))
            iterations = builder.select(has_ticked, _INT64(0), builder.and_(doubled, _INT64(_MAX_INTERVAL - 1)))
            builder.store(iterations, interval)
            builder.store(iterations, countdown)
            with cgutils.if_unlikely(builder, has_ticked):
                _emit_check_interrupt(context, builder)

    return types.void(), emit


def _emit_tick(builder: Any) -> Any:
    time = cgutils.alloca_once(builder, ir.LiteralStructType([_INT64, _INT32]))
    read = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT32, [time.type, _INT32]), _TIMESPEC_GET)
    builder.call(read, [time, _INT32(_TIME_UTC)])
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(time))
    total = builder.add(builder.mul(seconds, _INT64(10**9)), builder.zext(nanoseconds, _INT64))
    return builder.lshr(total, _INT64(_TICK_BITS))


def _emit_check_interrupt(context: Any, builder: Any) -> None:
    """Call `threads.check_interrupt`, and leave the kernel with whatever it raises."""
    python = context.get_python_api(builder)
    state = python.gil_ensure()
    function = python.unserialize(python.serialize_object(threads.check_interrupt))
    result = python.call_function_objargs(function, [])
    python.decref(function)
    python.decref(result)
    python.gil_release(state)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        context.call_conv.return_exc(builder)
