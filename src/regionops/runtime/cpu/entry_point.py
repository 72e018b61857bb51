"""A C function that runs a Python function, for a caller that must never take a failure for a success.

A bare ctypes callback will not do. Python raises a pending Ctrl-C as the function begins, before any `try`, and ctypes
then drops the exception and returns an arbitrary value. Nor can it stay out of Python while the interpreter shuts down.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding

# `store_result` leaves -1 in place if it is interrupted.
_SOURCE = """
define i64 @enter(i64 %argument) {{
    %slot = alloca i64
    %is_open = load volatile i1, i1* inttoptr (i64 {is_open} to i1*)
    br i1 %is_open, label %run, label %fail
run:
    store i64 -1, i64* %slot
    call void inttoptr (i64 {store_result} to void (i64, i64*)*)(i64 %argument, i64* %slot)
    %result = load i64, i64* %slot
    %was_interrupted = icmp eq i64 %result, -1
    br i1 %was_interrupted, label %interrupt, label %succeed
succeed:
    ret i64 %result
interrupt:
    call void inttoptr (i64 {press_ctrl_c} to void ()*)()
    br label %fail
fail:
    %error = call i64 inttoptr (i64 {fail} to i64 (i64)*)(i64 {failure})
    ret i64 %error
}}
"""


class EntryPoint:
    """`address` is a C function from a pointer to a pointer, which `function` takes and returns as ints.

    After `close`, the result is that of the C function `fail(&failure)`. So it is if an exception escapes, which is
    taken for Ctrl-C and raised again once the caller has returned to Python.
    """

    def __init__(self, function: Callable[[int], int], fail: Any, failure: ctypes.Structure) -> None:
        def store_result(argument: int, slot: int) -> None:
            ctypes.c_uint64.from_address(slot).value = function(argument)

        self._is_open, self._failure = ctypes.c_bool(True), failure
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64)(store_result)
        source = _SOURCE.format(
            is_open=ctypes.addressof(self._is_open),
            store_result=_address_of(self._callback),
            press_ctrl_c=_address_of(ctypes.pythonapi.PyErr_SetInterrupt),
            fail=_address_of(fail),
            failure=ctypes.addressof(failure),
        )
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
        engine.finalize_object()
        self.address: int = engine.get_function_address("enter")
        engine.detach()  # the code must outlast Python's objects, which are freed while other threads still run

    def close(self) -> None:
        self._is_open.value = False


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
