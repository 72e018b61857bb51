"""Numba's compiler, less the work that these kernels do not need.

Only subclasses and objects of our own are changed, so other Numba code in the process compiles as it always does.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import codegen, compiler, ir
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import cpu_target
from numba.core.untyped_passes import TranslateByteCode

from regionops.runtime.cpu.builtins import REPLACEMENTS

# Kernels have no inner functions, `with` blocks, array expressions, reference counts, or branches that type inference
# must not see, and LLVM does their inlining. A pass that a later Numba adds or renames is not listed, and so runs.
_SKIPPED_PASSES = {
    "AnnotateTypes",
    "DeadBranchPrune",
    "FindLiterallyCalls",
    "InlineClosureLikes",
    "InlineInlinables",
    "InlineOverloads",
    "IRLegalization",
    "IRProcessing",
    "LiteralPropagationSubPipelinePass",
    "LiteralUnroll",
    "MakeFunctionToJitFunction",
    "NopythonRewrites",
    "RewriteSemanticConstants",
    "WithLifting",
}


def compile_function(function: Callable[..., Any], kinds: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Numba's `CompileResult` for these argument types and options of `numba.njit`. Hold Numba's compiler lock.

    With `no_cpython_wrapper` Python cannot call it, and it stops at unoptimised LLVM IR, for a kernel to link.
    """
    flags = compiler.Flags()
    cpu_target.options.parse_as_flags(flags, options | {"nopython": True})
    flags.no_compile = flags.no_cpython_wrapper
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, pipeline_class=_Compiler)


class _Compiler(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.typingctx = _caching_context(state.typingctx)
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].__name__ not in _SKIPPED_PASSES]
        pipeline.add_pass_after(_ReplaceBuiltins, TranslateByteCode)
        pipeline.finalize()
        return [pipeline]


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A function's LLVM modules. A kernel's library takes in those of all its helpers, and is optimised once.

    Numba would optimise each helper and make machine code of it, and then do both again in each of its callers.
    """

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self.modules: list[Any] = []
        self.callees: dict[Any, None] = {}  # an ordered set of libraries, those of indirect calls too

    def add_llvm_module(self, module: Any) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees |= {library: None} | (library.callees if isinstance(library, _Library) else {})

    def finalize(self) -> None:
        linked, *others = self.modules
        for module in others:
            linked.link_in(module)
        exported = {function.name for function in linked.functions if not function.is_declaration}
        for library in self.callees:
            if isinstance(library, _Library):
                for module in library.modules:
                    linked.link_in(module, preserve=True)
            else:
                super().add_linking_library(library)
        for function in linked.functions:
            if not function.is_declaration and function.name not in exported:
                # Were it internal, LLVM would inline even a large helper into its only caller, and optimise it again.
                function.linkage = "linkonce_odr"
        super().add_llvm_module(linked)
        super().finalize()

    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module do all this again."""

    def _optimize_final_module(self) -> None:
        """Without the first of Numba's two rounds, which is there to remove reference counts."""
        passes = self.codegen._module_pass_manager()
        manager, *builder = passes if isinstance(passes, tuple) else [passes]  # LLVM's new pass manager, or its old
        manager.run(self._final_module, *builder)


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceBuiltins(FunctionPass):  # type: ignore[misc]
    """Makes the names of some builtins refer to ours. Numba knows `range` by its name too, so the names change."""

    _name = "regionops_replace_builtins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                load = assignment.value
                if isinstance(load, ir.Global) and callable(load.value) and load.value in REPLACEMENTS:
                    load.name, load.value = f"regionops_{load.name}", REPLACEMENTS[load.value]
        return True


class _CachingContext:
    """A typing context that looks for each call's signature once.

    Numba tries every overload in turn, for each `+` and index, and in each round of type inference.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._signatures: dict[object, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, kinds: Any, keywords: Any) -> Any:
        key = function, tuple(kinds), tuple(dict(keywords).items())
        if self._signatures.get(key) is None:
            self._signatures[key] = self._context.resolve_function_type(function, kinds, keywords)
        return self._signatures[key]


_caching_context = functools.cache(_CachingContext)
