"""Carries out a GPU recipe on CPU tensors, in Triton's interpreter. `TRITON_INTERPRET=1` must be set."""

import numpy as np
import torch
import triton.language as tl

from regionops.frameworks.torch import execution
from regionops.frameworks.torch.namespace import DTYPES
from regionops.runtime.cuda.recipe import Buffer, Constant, Scalar


def execute(kernel, options, backend, tensors, like):
    """A stand-in for `execution.execute`."""
    recipe = execution.record(kernel, options, tensors, like)
    made = [torch.empty_strided(spec.shape, spec.strides(), dtype=DTYPES[spec.dtype]) for spec in recipe.allocations]
    for tensor in made:
        # Anything that is read before it is written, or never written, must show.
        tensor.fill_(torch.nan if tensor.is_floating_point() else -(2**30))
    slots = [tensor.detach() for tensor in (*tensors, *made)]

    def realise(argument):
        if isinstance(argument, tuple):
            return type(argument)(*map(realise, argument))
        if isinstance(argument, Buffer):
            whole = slots[argument.slot]
            start = whole.storage_offset() + argument.start // whole.itemsize
            return whole.as_strided(argument.shape, argument.strides, start)
        if isinstance(argument, Constant):
            return tl.constexpr(argument.value)
        if isinstance(argument, Scalar):
            return np.dtype(argument.dtype).type(argument.value).item()
        return argument

    with np.errstate(all="ignore"):
        for launch in recipe.launches:
            launch.kernel[(launch.programs,)](*map(realise, launch.arguments))
    return made[: kernel.result_count]
