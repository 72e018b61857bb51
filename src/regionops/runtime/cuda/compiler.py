"""From a launch to a cubin. Triton's own launcher is not used: it needs a C compiler, and in some versions PyTorch."""

import functools
import pickle
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from regionops.runtime import cache
from regionops.runtime.cuda.recipe import Buffer, Constant, Launch, RowCount, rebuilt
from regionops.runtime.loading import compile_lock

HIDDEN_POINTERS = 2
"""Triton gives every kernel two more parameters, for scratch memory that ours do not use."""

_TRITON_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "int32": "i32",
    "int64": "i64",
}


_TENSOR_MEMORY_COLUMNS = 512


class KernelError(RuntimeError):
    """A kernel cannot be compiled for a GPU, or cannot be loaded into it."""


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    has_pdl_wait: bool
    """Whether it waits for earlier kernels by itself, and so may start before they have finished."""


_binaries: dict[object, Binary] = {}
_failures: dict[object, str] = {}
"""Why a kernel could not be compiled, so that no call spends seconds on trying again."""


def build(launch: Launch, capability: int) -> Binary:
    """The launch's kernel for a GPU of this compute capability, such as 90."""
    variant = _variant(launch, capability)
    if binary := _binaries.get(variant):
        return binary
    if variant in _failures:
        raise KernelError(_failures[variant])
    with compile_lock():
        import triton

        module, name, key = launch.kernel.__module__, launch.kernel.__name__, repr((variant, triton.__version__))
        if payload := cache.load(module, name, key):
            _binaries[variant] = pickle.loads(payload)
        else:
            cache.compilations.info("compiling %s for the GPU", name)
            try:
                _binaries[variant] = _binary(launch, compile_with_triton(launch, capability))
            except Exception as error:
                reason = str(error).strip().rpartition("\n")[2] or type(error).__name__  # Triton's cause comes last
                _failures[variant] = f"Triton {triton.__version__} cannot compile {name} for sm_{capability}: {reason}"
                raise KernelError(_failures[variant]) from error
            cache.save(module, name, key, pickle.dumps(_binaries[variant]))
    return _binaries[variant]


@functools.cache
def knows(capability: int) -> bool:
    """Whether Triton's assembler lists this target. For any other, LLVM prints a page of errors and aborts."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas

        usage = subprocess.run([get_ptxas(capability).path, "--help"], capture_output=True, text=True).stdout
    except (ImportError, OSError, RuntimeError):  # the compilation will say what is wrong
        return True
    return f"'sm_{capability}'" in usage or "'sm_" not in usage


def compile_with_triton(launch: Launch, capability: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = dict(zip(launch.kernel.arg_names, map(_type, launch.arguments), strict=True))
    forms = dict(zip(_paths(launch.arguments), launch.forms, strict=True))
    constants = {path: form for path, form in forms.items() if not isinstance(form, tuple)}
    hints = {
        path: [["tt.divisibility", form[1]]] for path, form in forms.items() if path not in constants and form[1] > 1
    }
    source, target = ASTSource(launch.kernel, signature, constants, hints), GPUTarget("cuda", capability, 32)
    options = {
        "num_warps": launch.num_warps,
        "num_stages": 1,
        "enable_fp_fusion": launch.enable_fp_fusion,
        "maxnreg": launch.max_registers or None,
    }
    try:
        return triton.compile(source, target, options)
    except (OSError, ValueError):
        # Triton gives up if its own cache is read-only or damaged.
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return triton.compile(source, target, options)


def _binary(launch: Launch, compiled: Any) -> Binary:
    metadata = compiled.metadata
    passed = len(launch.parameters) + HIDDEN_POINTERS
    assembly = compiled.asm.get("ptx", "")  # there is none with TRITON_STORE_BINARY_ONLY
    declared = assembly.partition(".entry")[2].partition(")")[0].count(".param") if assembly else passed
    if declared != passed or metadata.global_scratch_size or metadata.profile_scratch_size:
        raise KernelError(
            f"it takes {declared} parameters where {passed} were expected, or needs scratch memory; "
            "install Triton 3.6 to 3.8"
        )
    # Such a kernel compiles and loads without complaint, but is nothing but a trap.
    if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise KernelError(f"it needs {metadata.tmem_size} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}")
    return Binary(
        metadata.name, compiled.asm["cubin"], 32 * metadata.num_warps, metadata.shared, _has_pdl_wait(assembly)
    )


def _has_pdl_wait(assembly: str) -> bool:
    """Whether the wait comes before any branch and any use of global memory.

    Nor may a kernel wait with Blackwell's tensor memory in hand, which the one before it might still ask for.
    """
    first = re.search(r"griddepcontrol\.wait|\bbra\b|\w\.global|tcgen05\.alloc", assembly)
    return first is not None and first[0] == "griddepcontrol.wait"


def _variant(launch: Launch, capability: int) -> tuple[object, ...]:
    settings = launch.num_warps, launch.enable_fp_fusion, launch.max_registers
    return launch.kernel.__module__, launch.kernel.__name__, *settings, capability, launch.forms


def _paths(arguments: tuple[Any, ...]) -> Iterator[tuple[int, ...]]:
    """Where each of a launch's forms is among its arguments."""
    for position, argument in enumerate(arguments):
        for rest in _paths(argument) if isinstance(argument, tuple) else [()]:
            yield position, *rest


def _type(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return rebuilt(argument, map(_type, argument))
    if isinstance(argument, Constant):
        return "constexpr"
    if isinstance(argument, (int, RowCount)):
        return _TRITON_TYPES["int32"]
    return ("*" if isinstance(argument, Buffer) else "") + _TRITON_TYPES[argument.dtype]
