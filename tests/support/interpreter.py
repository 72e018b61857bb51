"""Carries out a GPU recipe on CPU tensors, in Triton's interpreter. `TRITON_INTERPRET=1` must be set."""

import contextlib
import functools
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from regionops.frameworks.torch import execution
from regionops.frameworks.torch.namespace import DTYPES
from regionops.runtime.cuda.recipe import Buffer, Constant, RowCount, Scalar, rebuilt

# Over half of the interpreter's time would go into overflow tests, whose outcome it only looks at when debugging.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


def _describe_types_once():
    """Much of the rest would go into working out the same few types, anew for every operation."""
    make_type, make_tensor, find_numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_types = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = find_numpy_type(type)
        return numpy_types[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, numpy_type


_describe_types_once()


def _multiply_as_tensor_cores(
    left, right, total, precision, *rest, multiply=interpreter.interpreter_builder.create_dot
):
    """The interpreter would read all bits of a float32, and those of a bfloat16 as an integer."""

    def read(operand):
        if operand.dtype.scalar == tl.bfloat16:
            return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if operand.dtype.scalar == tl.float32 and precision.name == "TF32":
            return interpreter.TensorHandle((operand.data.view(np.int32) & -(1 << 13)).view(np.float32), tl.float32)
        return operand

    return multiply(read(left), read(right), total, precision, *rest)


def _round_once(left, right, total, multiply_add=interpreter.interpreter_builder.create_fma):
    """The interpreter would round the product of a float32 `fma` too."""
    if total.dtype.scalar != tl.float32:
        return multiply_add(left, right, total)
    exact = left.data.astype(np.float64) * right.data + total.data
    return interpreter.TensorHandle(exact.astype(np.float32), tl.float32)


interpreter.interpreter_builder.create_dot = _multiply_as_tensor_cores
interpreter.interpreter_builder.create_fma = _round_once

CAPABILITY = 90
"""Of the GPU whose blocks and matrix products the kernels get."""

NAN_IN_EVERY_TYPE = 0xFFF8FFF8 - 2**32


def execute(primitive, options, backend, tensors, specs):
    """A stand-in for `execution.execute`."""
    recipe = execution.record(primitive, options, tensors, specs, CAPABILITY)
    made = [
        torch.empty_strided(
            tensors[0].shape[:1] if recipe.has_row_count(place) else spec.shape,
            spec.strides(),
            dtype=DTYPES[spec.dtype],
        )
        for place, spec in enumerate(recipe.allocations)
    ]
    for tensor in made:
        # Anything that is read before it is written, or never written, must show.
        tensor.fill_(torch.nan if tensor.is_floating_point() else NAN_IN_EVERY_TYPE)
    launch_all(recipe, [tensor.detach() for tensor in (*tensors, *made)], len(tensors[0]))
    return made[: recipe.output_count]


def launch_all(recipe, slots, rows):
    """`slots` are the arrays and then the allocations, as tensors."""

    def realise(argument):
        if isinstance(argument, tuple):
            return rebuilt(argument, map(realise, argument))
        if isinstance(argument, Buffer):
            whole = slots[argument.slot].view(DTYPES[argument.dtype])
            start = whole.storage_offset() + argument.start // whole.itemsize
            # Only the pointer matters, and a buffer with spare rows is longer than its tensor.
            return whole.as_strided([min(size, 1) for size in argument.shape], argument.strides, start)
        if isinstance(argument, RowCount):
            return rows
        if isinstance(argument, Constant):
            return tl.constexpr(argument.value)
        if isinstance(argument, Scalar) and argument.dtype == "float64":
            # Triton would compare with a Python float in float32.
            return tl.tensor(interpreter.TensorHandle(np.array([argument.value]), tl.float64), tl.float64)
        if isinstance(argument, Scalar):
            return np.dtype(argument.dtype).type(argument.value).item()
        return argument

    with np.errstate(all="ignore"):
        for launch in recipe.launches:
            with _patching_once():
                launch.kernel[(launch.programs,)](*map(realise, launch.arguments))


@contextlib.contextmanager
def side_by_side(kernel):
    """Run all programs of each launch of this kernel at once, as a GPU does. It must not ask for its program id."""
    program = kernel.rewrite()

    @functools.wraps(program)
    def all_programs(**arguments):
        if interpreter.interpreter_builder.grid_idx[0] == 0:
            count = interpreter.interpreter_builder.grid_dim[0]
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(lambda _: program(**arguments), range(count)))

    all_programs.__signature__ = inspect.signature(program)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with mock.patch.object(kernel, "rewrite", lambda: all_programs):
            yield
    finally:
        sys.setswitchinterval(interval)


def _patching_once():
    """The interpreter patches Triton's language anew for every call inside a kernel, which is slow."""
    patch, scopes = interpreter._patch_lang, {}

    def once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
            if "capability" in function.__globals__:  # from 90 on, kernels start with assembly code
                function.__globals__["capability"] = lambda: min(CAPABILITY, 89)
        return scopes[function.__module__]

    return mock.patch.object(interpreter, "_patch_lang", once)
