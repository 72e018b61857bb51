"""Compiling a call's Triton kernels ahead of time, with no framework and no GPU."""

from collections.abc import Sequence
from functools import partial

from regionops.frameworks.contract import Kernel, Options
from regionops.runtime.cuda import launcher, targets
from regionops.runtime.cuda.recipe import Recipe
from regionops.runtime.spec import Spec, Specs


def compile_for_gpu(
    capability: int, kernel: Kernel, options: Options, *arrays: Spec, like: Specs = ()
) -> Sequence[Spec]:
    """Compile for dense arrays like these, and describe the results."""
    results = kernel.results(options, *arrays, *like)
    dense, has_tensor_memory = [(spec, spec.strides(), True) for spec in arrays], targets.has_tensor_memory(capability)
    recipe = Recipe(partial(kernel.cuda, options), dense, results, has_tensor_memory=has_tensor_memory)
    launcher.prepare(recipe, capability)
    return results
