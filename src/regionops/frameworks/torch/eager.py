"""Eager calls on a GPU, cut down to their allocations and launches.

Such a call is bound by Python unless it is large, and its backward pass runs on another thread, with cold caches. So
all that follows from the tensors' forms is worked out once: the checks, which gradients are wanted, what is kept for
them, and which kernels get which tensors.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from regionops.frameworks.contract import Kernel, Operator, Options
from regionops.frameworks.torch import autograd, execution
from regionops.runtime.cuda.compiler import KernelError
from regionops.runtime.cuda.recipe import POINTER_ALIGNMENT
from regionops.runtime.spec import Specs


def apply(operator: Operator, options: Options, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """For plain tensors, of which the first is on a GPU."""
    key, addresses = _describe([operator, options, backend, torch.is_grad_enabled()], tensors)
    routine: _Routine | None = execution.plans.get(key)
    if routine is None:
        if backend != "portable" and not execution.gpu_obstacle(tensors[0].get_device()):
            with contextlib.suppress(KernelError):  # `execute` will meet it too, and fall back
                routine = execution.remember(execution.plans, key, _Routine(operator, options, backend, tensors))
        if routine is None:
            return autograd.apply(operator, options, backend, tensors, execution.execute)
    if not routine.has_gradient:
        return routine.forward.run(addresses)
    if routine.constants:
        tensors = [tensor.detach() if place in routine.constants else tensor for place, tensor in enumerate(tensors)]
    results: Sequence[Tensor] = _record_operation((routine, addresses), *tensors)
    return results


def _describe(form: list[object], tensors: Sequence[Tensor]) -> tuple[object, list[int]]:
    """The key of the tensors' plan, and their addresses."""
    addresses = []
    for tensor in tensors:
        address = tensor.data_ptr()
        is_aligned = address % POINTER_ALIGNMENT == 0
        form += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), is_aligned, tensor.requires_grad
        addresses.append(address)
    return tuple(form), addresses


class _Routine:
    """An operator's own functions only pass arrays on, so they are given the arrays' places instead."""

    def __init__(self, operator: Operator, options: Options, backend: str, tensors: Sequence[Tensor]) -> None:
        self.call = operator, options, backend
        asked = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        self.wanted = [each and varies for each, varies in zip(asked, operator.differentiable(options), strict=True)]
        self.constants = [place for place, each in enumerate(asked) if each and not self.wanted[place]]
        self.has_gradient = any(self.wanted)
        self.forward = execution.Plan(operator.training if self.has_gradient else operator.forward, options, tensors)
        if self.has_gradient:
            self.result_count = operator.forward.result_count
            self.specs = tuple(map(execution.spec_of, tensors))
            places = range(len(tensors) + self.forward.result_count)
            self.kept = operator.keep(self.wanted, places[: len(tensors)], places[len(tensors) :])

    def backward_without_plan(self, gradient: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        kept = dict(zip(self.kept, saved, strict=True))
        return autograd.gradients(*self.call, self.wanted, self.specs, gradient, kept)

    def plan_backward(self, tensors: Sequence[Tensor]) -> tuple[list[Any], Sequence[int | None]]:
        """Each kernel's plan and its arrays' places, and the gradients' places. Results come after the tensors."""
        operator, options, _ = self.call
        steps: list[tuple[execution.Plan, Sequence[int]]] = []

        def run(kernel: Kernel, options: Options, *places: int, like: Specs = ()) -> Sequence[int]:
            first = len(tensors) + sum(plan.result_count for plan, _ in steps)
            plan = execution.Plan(kernel, options, [tensors[place] for place in places], like)
            steps.append((plan, places))
            return range(first, first + plan.result_count)

        kept = {name: place for place, name in enumerate(self.kept, start=1)}
        return steps, operator.backward(run, options, self.wanted, self.specs, 0, **kept)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: tuple[_Routine, list[int]], *tensors: Tensor) -> tuple[Tensor, ...]:
        routine, addresses = call
        results = routine.forward.run(addresses)
        arrays = *tensors, *results
        context.routine = routine
        context.save_for_backward(*map(arrays.__getitem__, routine.kept.values()))
        context.set_materialize_grads(False)
        return tuple(results[: routine.result_count])

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        routine: _Routine = context.routine
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        # Hooks and assignments to `data` can change what was kept, so its form is looked at again.
        tensors = gradient, *context.saved_tensors
        if not execution.is_plain_eager(tensors) or torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return None, *routine.backward_without_plan(*tensors)
        key, addresses = _describe([routine], tensors)
        try:
            steps, picks = execution.plans.get(key) or execution.remember(
                execution.plans, key, routine.plan_backward(tensors)
            )
        except KernelError:
            return None, *routine.backward_without_plan(*tensors)
        arrays = [*tensors]
        for plan, places in steps:
            arrays += plan.run([*map(addresses.__getitem__, places)])
        return None, *[None if pick is None else arrays[pick] for pick in picks]


_record_operation = autograd.recorder(_Replay)
