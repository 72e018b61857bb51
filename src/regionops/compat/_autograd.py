"""What a checkout's own autograd functions need to run on today's PyTorch. `install()` edits them to use these."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regionops.frameworks.torch.autograd import is_in_torchscript_onnx_export


class LegacyFunction:
    """The base of an autograd function in PyTorch 0.4's style: made with its settings, and then called with tensors."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...] = ()

    def __call__(self, *tensors: Tensor) -> Any:
        # Modules call one instance many times, and each call keeps tensors on it.
        return _LegacyCall.apply(copy.copy(self), *tensors)

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


class _LegacyCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: LegacyFunction, *tensors: Tensor) -> Any:
        ctx.function, function.needs_input_grad = function, ctx.needs_input_grad[1:]
        output = function.forward(*tensors)
        ctx.save_for_backward(*function.saved_tensors)
        function.saved_tensors = ()
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        function = copy.copy(ctx.function)
        function.saved_tensors = ctx.saved_tensors
        gradients = function.backward(*grad_outputs)
        return None, *(gradients if isinstance(gradients, tuple) else [gradients])


def untraced(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Hide `forward` from the ONNX exporter, as compiled code is hidden, when the function has its own `symbolic`."""

    @functools.wraps(forward)
    def run(*arguments: Any) -> Any:
        if not is_in_torchscript_onnx_export():
            return forward(*arguments)
        state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            output = forward(*arguments)
        finally:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
        # The tracer wants to have seen each result being made.
        return output.clone() if isinstance(output, Tensor) else tuple(each.clone() for each in output)

    return run


def unless_exporting(stand_in: Callable[..., Tensor], apply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The stand-in, for a function that differs from the original by its `symbolic` alone."""

    def run(*arguments: Any, **keywords: Any) -> Tensor:
        return (apply if is_in_torchscript_onnx_export() else stand_in)(*arguments, **keywords)

    return run
