"""Eager calls on a GPU, cut down to their allocations and launches.

Such a call is bound by Python unless it is large, and its backward pass runs on another thread, with cold caches. So
all that follows from the tensors' shapes, strides and types is worked out once: the checks, which gradients are
needed, what is saved for them, and which primitives get which tensors.
"""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from regionops.core.op import AnyOp, Run
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks import precompile
from regionops.frameworks.torch import autograd, execution
from regionops.runtime.cuda.lowering import KernelError
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT
from regionops.runtime.spec import Specs


def apply(op: AnyOp, options: Any, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """For plain tensors, of which the first is on a GPU."""
    key, addresses = _describe([op, options, backend, torch.is_grad_enabled()], tensors)
    plan: _OpPlan | None = execution.plans.get(key)
    if plan is None:
        if backend != "portable" and not execution.unavailable_reason(tensors[0].get_device()):
            with contextlib.suppress(KernelError):  # `execute` will meet it too, and fall back
                plan = execution.remember(execution.plans, key, _OpPlan(op, options, backend, tensors))
        if plan is None:
            return autograd.apply(op, options, backend, tensors, execution.execute)
    if not plan.has_gradient:
        return plan.forward.run(addresses)
    if plan.constants:
        tensors = [tensor.detach() if index in plan.constants else tensor for index, tensor in enumerate(tensors)]
    outputs: Sequence[Tensor] = _record_operation((plan, addresses), *tensors)
    return outputs


def _describe(key: list[object], tensors: Sequence[Tensor]) -> tuple[object, list[int]]:
    """The key of the tensors' plan, and their addresses."""
    addresses = []
    for tensor in tensors:
        address = tensor.data_ptr()
        is_aligned = address % POINTER_ALIGNMENT == 0
        key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), is_aligned, tensor.requires_grad
        addresses.append(address)
    return tuple(key), addresses


class _OpPlan:
    """An op's own functions only pass arrays on, so they are given the arrays' indices in a list instead."""

    def __init__(self, op: AnyOp, options: Any, backend: str, tensors: Sequence[Tensor]) -> None:
        self.op, self._options, self._backend = op, options, backend
        asked = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        self._needs_grad = [each and varies for each, varies in zip(asked, op.is_differentiable(options), strict=True)]
        self.constants = [index for index, each in enumerate(asked) if each and not self._needs_grad[index]]
        self.has_gradient = any(self._needs_grad)
        if not self.has_gradient:
            self.forward = execution.Plan(op.forward, options, tensors)
            return
        self._specs = tuple(map(execution.spec_of, tensors))
        backward = partial(precompile.backward_launches, op, options, self._needs_grad, self._specs)
        self.forward = execution.Plan(op.training_forward, options, tensors, backward=backward)
        indices = range(len(tensors) + self.forward.output_count)
        self._saved = op.saved_arrays(self._needs_grad, indices[: len(tensors)], indices[len(tensors) :])
        self.saved_indices = [index for index in self._saved if index is not None]

    def backward_without_plan(self, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        return self._gradients(partial(autograd.run_backward, self._backend), *tensors)

    def plan_backward(self, tensors: Sequence[Tensor]) -> tuple[list[Any], Sequence[int | None]]:
        """Each primitive's plan and its inputs' indices, and the gradients' indices. Outputs come after the tensors."""
        steps: list[tuple[execution.Plan, Sequence[int]]] = []

        def run(primitive: AnyPrimitive, options: Any, indices: Sequence[int], specs: Specs) -> Sequence[int]:
            first = len(tensors) + sum(plan.output_count for plan, _ in steps)
            plan = execution.Plan(primitive, options, [tensors[index] for index in indices], specs)
            steps.append((plan, indices))
            return range(first, first + plan.output_count)

        return steps, self._gradients(run, *range(len(tensors)))

    def _gradients(self, run: Run, grad_output: Any, *arrays: Any) -> tuple[Any, ...]:
        remaining = iter(arrays)
        saved = [None if index is None else next(remaining) for index in self._saved]
        return self.op.gradients(run, self._options, self._needs_grad, self._specs, saved, grad_output)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[_OpPlan, list[int]], *tensors: Tensor) -> tuple[Tensor, ...]:
        plan, addresses = call
        outputs = plan.forward.run(addresses)
        arrays = *tensors, *outputs
        ctx.plan = plan
        ctx.save_for_backward(*map(arrays.__getitem__, plan.saved_indices))
        ctx.set_materialize_grads(False)
        return tuple(outputs[: plan.op.output_count])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        plan: _OpPlan = ctx.plan
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        # Hooks and assignments to `data` can change what was saved, so its layout is looked at again.
        tensors = grad_output, *ctx.saved_tensors
        if not execution.is_plain_eager(tensors) or torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return None, *plan.backward_without_plan(tensors)
        key, addresses = _describe([plan], tensors)
        try:
            steps, gradient_indices = execution.plans.get(key) or execution.remember(
                execution.plans, key, plan.plan_backward(tensors)
            )
        except KernelError:
            return None, *plan.backward_without_plan(tensors)
        arrays = [*tensors]
        for step, indices in steps:
            arrays += step.run([*map(addresses.__getitem__, indices)])
        return None, *[None if index is None else arrays[index] for index in gradient_indices]


_record_operation = autograd.recorder(_Replay)
