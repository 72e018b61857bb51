"""Compiling an operator's forward and backward passes, with no framework and no GPU."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import partial

from regionops import ops
from regionops.core.op import Op, Run
from regionops.frameworks.precompile import compile_for_cpu, compile_for_gpu
from regionops.ops.common.warmup import Calls, Setting

OPERATORS: dict[str, Callable[[Setting], Calls]] = {
    name: calls
    for family in pkgutil.iter_modules(ops.__path__)
    if family.name != "common"
    for name, calls in importlib.import_module(f"regionops.ops.{family.name}.warmup").CALLS.items()
}


def warm_up(name: str, setting: Setting, capability: int | None) -> None:
    """Compile the operator's usual calls, for a GPU of this compute capability or else for this CPU."""
    run: Run = compile_for_cpu if capability is None else partial(compile_for_gpu, capability)
    for op, options, inputs in OPERATORS[name](setting):
        forward = op.forward if isinstance(op, Op) else op
        arrays = tuple(forward.inputs.flatten(inputs))
        run(forward, options, arrays, ())
        if isinstance(op, Op):
            outputs, needs_grad = run(op.training_forward, options, arrays, ()), op.is_differentiable(options)
            op.gradients(run, options, needs_grad, arrays, op.saved_arrays(needs_grad, arrays, outputs), outputs[0])
