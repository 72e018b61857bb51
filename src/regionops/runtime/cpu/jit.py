"""The decorators that Numba code is written with."""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core import compiler, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from regionops.runtime import cache, notice
from regionops.runtime.cpu import pipeline
from regionops.runtime.cpu.simd import Lowering, intrinsic
from regionops.runtime.loading import compile_lock

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they do without reference counts, which are atomic operations on every array
# passed. NumPy's error model spares each division a test for zero. There is no fastmath: geometry must round
# exactly as written, and sums ask for fused multiply-adds one by one.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True}

_ARRAY, _NUMBERS = np.ndarray, {int, float, bool, np.float32, np.float64}


class Constant(NamedTuple):
    """An integer argument that is compiled into the kernel."""

    value: int


def helper(function: Function) -> Function:
    """Compile a function that only kernels and other helpers call, once for each combination of types."""
    return _as_intrinsic(function, _HELPER_OPTIONS, _without_constants)


def inlined(function: Function) -> Function:
    """A helper for inner loops, where vectors must stay in registers."""
    return _as_intrinsic(function, _HELPER_OPTIONS | {"forceinline": True}, _without_constants)


def specialised(function: Function) -> Function:
    """A helper that is compiled again for each constant that its callers pass, such as a vector's number of lanes."""
    return _as_intrinsic(function, _HELPER_OPTIONS, lambda kind: kind)


def method(declaration: Function) -> Function:
    """An inlined helper that is the method of this name of its first argument, a named tuple.

    The choice is made by type, so a kernel compiles only the methods of the class that it gets.
    """
    options = _HELPER_OPTIONS | {"forceinline": True}
    return _as_intrinsic(
        declaration, options, _without_constants, lambda kinds: getattr(kinds[0].instance_class, declaration.__name__)
    )


def _as_intrinsic(
    function: Function,
    options: dict[str, Any],
    parameter_type: Callable[[Any], Any],
    choose: Callable[[Any], Any] | None = None,
) -> Function:
    """An intrinsic that emits a call to `function`. Under `numba.njit`, it would become machine code of its own."""
    compile_for = functools.cache(
        lambda kinds: pipeline.compile_function(choose(kinds) if choose else function, kinds, options)
    )

    def define(_: Any, *kinds: Any) -> Lowering:
        compiled = compile_for(tuple(map(parameter_type, kinds)))

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            return context.call_internal(builder, compiled.fndesc, signature, values)

        return compiled.signature, emit

    # Numba matches a call's arguments with the definition's parameters, of which the first is for its typing context.
    context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([context, *inspect.signature(function).parameters.values()])
    vars(functools.update_wrapper(define, function))["__signature__"] = signature
    return cast(Function, intrinsic(define))


def _without_constants(kind: Any) -> Any:
    return types.Tuple([*map(_without_constants, kind)]) if type(kind) is types.Tuple else types.unliteral(kind)


class kernel(Generic[Arguments, Result]):
    """Compile a function that Python calls, once for each combination of element types and constants.

    Numba alone would compile it again for each mix of contiguous, strided and read-only arrays.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._function = function
        self._entry_points: dict[object, Callable[..., Result]] = {}

    def __call__(self, *arguments: Arguments.args, **_: Arguments.kwargs) -> Result:
        variant = _variant(arguments)
        return (self._entry_points.get(variant) or self._compile(variant, arguments))(*arguments)

    def _compile(self, variant: object, arguments: tuple[Any, ...]) -> Callable[..., Result]:
        # The threads of a first call all arrive here at once.
        with compile_lock():
            if variant not in self._entry_points:
                self._entry_points[variant] = _load_or_compile(self._function, tuple(map(_numba_type, arguments)))
        return self._entry_points[variant]


def _variant(values: tuple[Any, ...]) -> object:
    """A small call spends a good part of its time here, so the commonest kinds are tested first."""
    forms: list[object] = []
    for value in values:
        kind = type(value)
        if kind is _ARRAY:
            forms.append(value.dtype)
        elif kind in _NUMBERS:
            forms.append(kind)
        elif isinstance(value, tuple):
            forms.append(value if kind is Constant else _variant(value))
        else:
            forms.append((kind, getattr(value, "dtype", None)))
    return tuple(forms)


def _numba_type(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return types.Array(numba.from_dtype(value.dtype), value.ndim, "A")
    if isinstance(value, Constant):
        return types.NamedTuple([types.IntegerLiteral(value.value)], Constant)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_numba_type(field) for field in value], type(value))
    return numba.typeof(value)


def _load_or_compile(function: Callable[..., Result], kinds: tuple[Any, ...]) -> Callable[..., Result]:
    """Through our cache. Numba's raises when no folder is writable, and overlooks edits to helpers in other files."""
    context, module, name = cpu_target.target_context, function.__module__, function.__name__
    versions = sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK
    key = repr((module, kinds, context.codegen().magic_tuple(), versions))
    with global_compiler_lock:
        if payload := cache.load(module, name, key):
            context.refresh()
            compiled = compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        else:
            notice.logger.info("compiling %s for the CPU", name)
            with notice.compiling():
                compiled = pipeline.compile_function(function, kinds, _OPTIONS)
            cache.save(module, name, key, serialize.dumps(compiled._reduce()))
    entry_point: Callable[..., Result] = compiled.entry_point
    return entry_point
