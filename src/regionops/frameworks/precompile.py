"""Compiling a call's kernels ahead of time, with no framework and no GPU."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.core.op import AnyOp
from regionops.core.primitive import AnyPrimitive
from regionops.runtime.cpu.memory import STORAGE_TYPES, HostArray
from regionops.runtime.cuda import launcher
from regionops.runtime.cuda.recipe import Launch, Recipe, dense
from regionops.runtime.spec import FLOAT_TYPES, Spec, Specs


def compile_for_gpu(
    capability: int, primitive: AnyPrimitive, options: Any, arrays: Sequence[Spec], specs: Specs = ()
) -> Sequence[Spec]:
    """Compile for dense arrays like these, for a GPU of this compute capability, and describe the outputs."""
    recipe = _record(capability, primitive, options, arrays, specs)
    launcher.prepare(recipe, capability)
    return recipe.outputs


def backward_launches(
    op: AnyOp, options: Any, needs_grad: Sequence[bool], inputs: Specs, capability: int
) -> list[Launch]:
    """Those of a backward pass from dense inputs like these, with `grad_output` laid out as the output is."""
    launches: list[Launch] = []

    def record(primitive: AnyPrimitive, options: Any, arrays: Sequence[Spec], specs: Specs) -> Sequence[Spec]:
        recipe = _record(capability, primitive, options, arrays, specs)
        launches.extend(recipe.launches)
        return recipe.outputs

    with contextlib.suppress(ValueError):  # a size that only the backward pass refuses, which may never be run
        outputs = op.training_forward.output_specs(options, inputs)
        op.gradients(record, options, needs_grad, inputs, op.saved_arrays(needs_grad, inputs, outputs), outputs[0])
    return launches


def compile_for_cpu(primitive: AnyPrimitive, options: Any, arrays: Sequence[Spec], specs: Specs = ()) -> Sequence[Spec]:
    """As `compile_for_gpu`, for this CPU, by a call on blank arrays."""
    outputs = primitive.output_specs(options, [*arrays, *specs])
    primitive.run_cpu(options, 1, [*map(_blank, arrays)], specs, [*map(_blank, outputs)])
    return outputs


def _record(capability: int, primitive: AnyPrimitive, options: Any, arrays: Sequence[Spec], specs: Specs) -> Recipe:
    outputs = primitive.output_specs(options, [*arrays, *specs])
    return primitive.record(options, [*map(dense, arrays)], specs, outputs, capabilities=[capability])


def _blank(spec: Spec) -> HostArray:
    """Floats are zero. Integers are one, since they may be the sizes without which no kernel runs."""
    values = np.full(math.prod(spec.shape), spec.dtype not in FLOAT_TYPES, STORAGE_TYPES.get(spec.dtype, spec.dtype))
    return np.ndarray(spec.shape, values.dtype, values, 0, [stride * values.itemsize for stride in spec.strides()])
