"""All that differs between the supported versions of Triton. Importing this does not import Triton."""

import functools
from typing import Any

OLDEST = (3, 4)
HOW_TO_UPGRADE = "install Triton 3.4 or later, which comes with PyTorch 2.8 or later"


@functools.cache
def installed() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def hidden_pointers() -> int:
    """How many parameters Triton adds to every kernel, for scratch memory that ours do not use."""
    return 2 if installed() >= (3, 5) else 1


def min_product_side() -> int:
    """The fewest rows, and columns, that the result of a `tl.dot` may have here."""
    return 8 if installed() >= (3, 5) else 16


def ptxas_path(capability: int) -> str:
    from triton.backends.nvidia.compiler import get_ptxas

    return str((get_ptxas(capability) if installed() >= (3, 6) else get_ptxas()).path)


def new_context() -> Any:
    """An MLIR context without a thread pool, which would hang a forked child."""
    from triton._C.libtriton import ir

    context = ir.context()
    if installed() < (3, 6):
        context.disable_multithreading()
    return context


def run_frontend(source: Any, backend: Any, options: Any, context: Any) -> Any:
    arguments = options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    return source.make_ir(backend.target, *arguments) if installed() >= (3, 5) else source.make_ir(*arguments)
