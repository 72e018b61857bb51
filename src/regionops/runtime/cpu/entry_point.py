"""A C function that runs a Python function, for a caller that must never take a failure for a success.

A bare ctypes callback will not do. Python raises a pending Ctrl-C as the function begins, before any `try`, and ctypes
then drops the exception and returns an arbitrary value. Nor can it stay out of Python while the interpreter shuts down.
"""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding

# LLVM IR, which compiles in a thirtieth of the time that Numba would take. The functions in braces are given by their
# addresses. `store_result` leaves -1 in its slot if it is cut short.
_SOURCE = """
define i64 @enter(i64 %argument) {{
    %slot = alloca i64
    store i64 -1, i64* %slot
    %is_open = load volatile i1, i1* inttoptr (i64 {is_open} to i1*)
    br i1 %is_open, label %first_attempt, label %fail

first_attempt:
    %gil = call i32 inttoptr (i64 {PyGILState_Ensure} to i32 ()*)()
    %pending = call i32 inttoptr (i64 {PyOS_InterruptOccurred} to i32 ()*)()
    call void inttoptr (i64 {store_result} to void (i64, i64*)*)(i64 %argument, i64* %slot)
    %first_result = load i64, i64* %slot
    %was_cut_short = icmp eq i64 %first_result, -1
    br i1 %was_cut_short, label %second_attempt, label %check_pending

check_pending:
    %was_pending = icmp ne i32 %pending, 0
    br i1 %was_pending, label %press_ctrl_c_again, label %leave_python

second_attempt:
    call void inttoptr (i64 {store_result} to void (i64, i64*)*)(i64 %argument, i64* %slot)
    br label %press_ctrl_c_again

press_ctrl_c_again:
    call void inttoptr (i64 {PyErr_SetInterrupt} to void ()*)()
    br label %leave_python

leave_python:
    call void inttoptr (i64 {PyGILState_Release} to void (i32)*)(i32 %gil)
    %result = load i64, i64* %slot
    %has_result = icmp ne i64 %result, -1
    br i1 %has_result, label %succeed, label %fail

succeed:
    ret i64 %result

fail:
    %error = call i64 inttoptr (i64 {fail} to i64 (i64)*)(i64 {failure})
    ret i64 %error
}}
"""
_PYTHON_API = "PyGILState_Ensure", "PyGILState_Release", "PyOS_InterruptOccurred", "PyErr_SetInterrupt"


class EntryPoint:
    """`address` is a C function from a pointer to a pointer, which `function` takes and returns as ints.

    Ctrl-C takes effect once the caller has returned to Python, as with any native code. If it cuts `function` short,
    that runs again. If it does so twice, and after `close`, the result is that of the C function `fail(&failure)`.
    """

    def __init__(self, function: Callable[[int], int], fail: Any, failure: ctypes.Structure) -> None:
        def store_result(argument: int, slot: int) -> None:
            with contextlib.suppress(KeyboardInterrupt):
                ctypes.c_uint64.from_address(slot).value = function(argument)

        self._is_open, self._failure = ctypes.c_bool(True), failure
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64)(store_result)
        source = _SOURCE.format(
            is_open=ctypes.addressof(self._is_open),
            store_result=_address_of(self._callback),
            fail=_address_of(fail),
            failure=ctypes.addressof(failure),
            **{name: _address_of(ctypes.pythonapi[name]) for name in _PYTHON_API},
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
