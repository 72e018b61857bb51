"""From a launch to a cubin, through the stages of Triton's compiler.

`triton.compile` would first hash Triton's own library of 500 MB, for a cache that we do not need. Nor could it run in
the background, since the frontend of some releases changes the process's warning filters.
"""

import functools
import re
import subprocess
from collections.abc import Iterator
from typing import Any, NamedTuple

from regionops.runtime.cuda import versions
from regionops.runtime.cuda.recipe import Buffer, Constant, Launch, RowCount, rebuilt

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


class Lowering:
    """Making one runs Triton's frontend, which is Python. The later stages may run in any thread."""

    def __init__(self, launch: Launch, capability: int) -> None:
        from triton._C.libtriton import ir
        from triton.backends.compiler import GPUTarget
        from triton.compiler import make_backend

        target = GPUTarget("cuda", capability, 32)
        backend, source = make_backend(target), _as_source(launch)
        options = backend.parse_options(
            {
                "num_warps": launch.num_warps,
                "num_stages": 1,
                "enable_fp_fusion": launch.enable_fp_fusion,
                "maxnreg": launch.max_registers or None,
            }
        )
        self._parameter_count = len(launch.parameters)
        self._metadata: dict[str, Any] = {"target": target, **vars(options)}
        self._stages: dict[str, Any] = {}
        backend.add_stages(self._stages, options, source.language)
        self._context = context = versions.new_context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        self._code = versions.run_frontend(source, backend, options, context)

    def run_to(self, last_stage: str) -> Any:
        """The code after the stage `ttir`, `ttgir`, `llir`, `ptx` or `cubin`."""
        while last_stage in self._stages:
            run_stage = self._stages.pop(next(iter(self._stages)))
            self._code = run_stage(self._code, self._metadata)
        return self._code

    def finish(self) -> Binary:
        metadata, assembly = self._metadata, self.run_to("ptx")
        _check(metadata, assembly, self._parameter_count + versions.hidden_pointers())
        threads = 32 * metadata["num_warps"]
        return Binary(metadata["name"], self.run_to("cubin"), threads, metadata["shared"], _has_pdl_wait(assembly))


def compiler_settings() -> list[tuple[str, str]]:
    """The environment variables that are set and change what Triton makes of a kernel."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    return sorted(get_cache_invalidating_env_vars().items())


@functools.cache
def knows(capability: int) -> bool:
    """Whether Triton's assembler lists this target. For any other, LLVM prints a page of errors and aborts."""
    try:
        usage = subprocess.run([versions.ptxas_path(capability), "--help"], capture_output=True, text=True).stdout
    except (ImportError, OSError, RuntimeError):  # the compilation will say what is wrong
        return True
    return f"'sm_{capability}'" in usage or "'sm_" not in usage


def _as_source(launch: Launch) -> Any:
    from triton.compiler import ASTSource

    signature = dict(zip(launch.kernel.arg_names, map(_type, launch.arguments), strict=True))
    forms = dict(zip(_paths(launch.arguments), launch.forms, strict=True))
    constants = {path: form for path, form in forms.items() if not isinstance(form, tuple)}
    hints = {
        path: [["tt.divisibility", form[1]]] for path, form in forms.items() if path not in constants and form[1] > 1
    }
    return ASTSource(launch.kernel, signature, constants, hints)


def _check(metadata: dict[str, Any], assembly: str, passed: int) -> None:
    declared = assembly.partition(".entry")[2].partition(")")[0].count(".param")
    if declared != passed or metadata["global_scratch_size"] or metadata.get("profile_scratch_size"):
        raise KernelError(f"it takes {declared} parameters where {passed} were expected, or needs scratch memory")
    # Such a kernel compiles and loads without complaint, but is nothing but a trap.
    if (metadata["tmem_size"] or 0) > _TENSOR_MEMORY_COLUMNS:
        raise KernelError(f"it needs {metadata['tmem_size']} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}")


def _has_pdl_wait(assembly: str) -> bool:
    """Whether the wait comes before any branch and any use of global memory.

    Nor may a kernel wait with Blackwell's tensor memory in hand, which the one before it might still ask for.
    """
    first = re.search(r"griddepcontrol\.wait|\bbra\b|\w\.global|tcgen05\.alloc", assembly)
    return first is not None and first[0] == "griddepcontrol.wait"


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
