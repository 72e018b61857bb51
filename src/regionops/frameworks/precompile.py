"""Compiling a call's kernels ahead of time, with no framework and no GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from regionops.core.primitive import AnyPrimitive
from regionops.runtime.cpu.memory import STORAGE_TYPES, HostArray
from regionops.runtime.cuda import launcher
from regionops.runtime.cuda.recipe import dense
from regionops.runtime.spec import Spec, Specs


def compile_for_gpu(
    capability: int, primitive: AnyPrimitive, options: Any, arrays: Sequence[Spec], specs: Specs = ()
) -> Sequence[Spec]:
    """Compile for dense arrays like these, for a GPU of this compute capability, and describe the outputs."""
    outputs = primitive.output_specs(options, [*arrays, *specs])
    recipe = primitive.record(options, [*map(dense, arrays)], specs, outputs, capabilities=[capability])
    launcher.prepare(recipe, capability)
    return outputs


def compile_for_cpu(primitive: AnyPrimitive, options: Any, arrays: Sequence[Spec], specs: Specs = ()) -> Sequence[Spec]:
    """The same for this CPU, by a call on zeros."""
    outputs = primitive.output_specs(options, [*arrays, *specs])
    primitive.run_cpu(options, 1, [*map(_zeros, arrays)], specs, [*map(_zeros, outputs)])
    return outputs


def _zeros(spec: Spec) -> HostArray:
    values = np.zeros(math.prod(spec.shape), STORAGE_TYPES.get(spec.dtype, spec.dtype))
    return np.ndarray(spec.shape, values.dtype, values, 0, [stride * values.itemsize for stride in spec.strides()])
