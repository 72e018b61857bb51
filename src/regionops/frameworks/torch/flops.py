"""Giving `torch.utils.flop_counter.FlopCounterMode` the formulas of the primitives that have one.

`register_flop_formula` would not do. Importing it imports Triton, and a counter copies the formulas when it is made,
which may be before this adapter has loaded. So a running counter gets each formula as the call is dispatched.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.torch import execution
from regionops.frameworks.torch.versions import flop_counter_of


def register_with_running_counters(primitive: AnyPrimitive) -> None:
    """A formula from the user's `custom_mapping` stays."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return
    for counter in map(flop_counter_of, _get_current_dispatch_mode_stack()):
        if isinstance(counter, module.FlopCounterMode):
            counter.flop_registry.setdefault(getattr(torch.ops.regionops, primitive.name), partial(_count, primitive))


def _count(primitive: AnyPrimitive, *arguments: Any, out_val: object) -> int:
    """`arguments` are those of the schema, which begin with the tensors and then the options."""
    assert primitive.flops is not None
    tensor_count, options_type = len(primitive.inputs.names), primitive.types[0]
    options = options_type(*arguments[tensor_count:][: len(options_type.__annotations__)])
    return primitive.flops(options, primitive.inputs.pack([*map(execution.spec_of, arguments[:tensor_count])]))
