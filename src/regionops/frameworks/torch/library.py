"""Registering primitives as `torch.ops.regionops.*`, for TorchScript, `torch.compile` and `torch.export`.

`torch.library.custom_op` would be shorter, but takes over a second at the first call and imports Triton.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from regionops.core.op import OPS, AnyOp
from regionops.core.primitive import PRIMITIVES, AnyPrimitive
from regionops.frameworks.torch import autograd, execution, onnx
from regionops.frameworks.torch.namespace import DTYPE_NAMES
from regionops.frameworks.torch.versions import check_vmap
from regionops.runtime.loading import ctrl_c_deferred
from regionops.runtime.spec import Spec, Specs

_libraries: dict[str, torch.library.Library] = {}
"""By the name of the operator that each has registered. An operator lasts as long as its library does."""

_SCHEMA_TYPES: dict[object, str] = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    int | None: "int?",
    float | None: "float?",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
}


def register() -> None:
    """Python runs an import again after Ctrl-C has stopped it, so this finishes its work, and may be called again."""
    ops = {op.forward: op for op in OPS}
    with ctrl_c_deferred():
        for primitive in PRIMITIVES:
            if primitive.is_backward:
                _define(primitive, partial(autograd.apply_backward, execute=_dispatch_below_autograd))
            else:
                _define(primitive, partial(_as_forward, ops[primitive]) if primitive in ops else _as_constant)


def check_schema(primitive: AnyPrimitive) -> None:
    """Its types must be those of the primitive's named tuples, in their order. Names are free."""
    inputs = ["Tensor[]" if is_list else "Tensor" for is_list in primitive.inputs.is_list]
    others = [*(_SCHEMA_TYPES[kind] for kind in primitive.types[0].__annotations__.values()), "str"]
    if primitive.inputs.ends_in_specs:
        others += ["SymInt[]", inputs.pop().replace("Tensor", "bool")]
    outputs = ["Tensor[]" if is_list else "Tensor" for is_list in primitive.outputs.is_list]
    wanted = [*inputs, *others, "->", *outputs]
    if re.findall(r"(?:(?<=[(])|(?<=, )|(?<=-> ))[\w\[\]?]+|->", primitive.schema) != wanted:
        raise TypeError(f"the schema of {primitive.name} must have the types {' '.join(wanted)}")


def _define(primitive: AnyPrimitive, differentiate: autograd.Execute) -> None:
    if primitive.name in _libraries:
        return
    check_schema(primitive)
    library = _libraries[primitive.name] = torch.library.Library("regionops", "FRAGMENT")
    library.define(primitive.schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(primitive.name, _implementation(primitive, execution.execute), "CompositeExplicitAutograd")
    library.impl(primitive.name, _implementation(primitive, differentiate), "Autograd")
    torch.library.register_fake(f"regionops::{primitive.name}", _implementation(primitive, _fake), lib=library)
    torch.library.register_vmap(f"regionops::{primitive.name}", partial(_member_by_member, primitive), lib=library)
    onnx.register(primitive, _implementation(primitive, onnx.expand), library)


def _implementation(primitive: AnyPrimitive, execute: autograd.Execute) -> Callable[..., Any]:
    """`execute`, taking the flat arguments of the schema."""
    array_fields = len(primitive.inputs.names) - primitive.inputs.ends_in_specs
    options_stop = array_fields + len(primitive.types[0].__annotations__)

    def call(*arguments: Any) -> Any:
        arrays, fields = arguments[:array_fields], arguments[array_fields:options_stop]
        backend, *layout = arguments[options_stop:]
        if backend not in ("auto", "kernel", "portable"):
            raise ValueError(f"{primitive.operator}: backend must be 'auto', 'kernel' or 'portable', got {backend!r}")
        options = primitive.types[0](*[tuple(field) if isinstance(field, list) else field for field in fields])
        tensors = _flatten(primitive, arrays)
        specs = _specs(primitive, DTYPE_NAMES[tensors[0].dtype], *layout) if layout else ()
        outputs = execute(primitive, options, backend, tensors, specs)
        if primitive.outputs.has_lists:
            return list(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call


def _flatten(primitive: AnyPrimitive, arrays: Sequence[Any]) -> list[Tensor]:
    pairs = zip(primitive.inputs.names, arrays, strict=False)
    lengths = {name: len(each) for name, each in pairs if not isinstance(each, Tensor)}
    if len({*lengths.values()}) > 1 or 0 in lengths.values():
        raise ValueError(f"{primitive.operator}: {', '.join(lengths)} must have a tensor for each level")
    return [tensor for each in arrays for tensor in ([each] if isinstance(each, Tensor) else each)]


def _specs(primitive: AnyPrimitive, dtype: str, sizes: Sequence[int], channels_last: Any) -> Specs:
    """A pyramid's shapes come one after the other."""
    if not primitive.inputs.is_list[-1]:
        return (Spec(tuple(sizes), dtype, channels_last),)
    return tuple(Spec(tuple(sizes[4 * level : 4 * level + 4]), dtype, flag) for level, flag in enumerate(channels_last))


def _as_forward(
    op: AnyOp, primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    return autograd.apply(op, options, backend, tensors, _dispatch_below_autograd)


def _as_constant(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    return autograd.evaluate(primitive, options, backend, tensors, _dispatch_below_autograd)


def _dispatch_below_autograd(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return autograd.dispatch(primitive, options, backend, tensors, specs)


def _member_by_member(primitive: AnyPrimitive, batch: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """The rule for `vmap`. PyTorch's own fallback does the same, but warns and cannot take a pyramid."""

    def member(argument: Any, axis: Any, number: int) -> Any:
        if isinstance(axis, list):
            return [member(*pair, number) for pair in zip(argument, axis, strict=True)]
        return argument if axis is None else argument.select(axis, number)

    check_vmap(primitive.operator)
    operator = getattr(torch.ops.regionops, primitive.name).default
    outputs = [operator(*member(arguments, list(axes), number)) for number in range(batch.batch_size)]
    return tree_map(lambda *members: torch.stack(members), *outputs), 0


def _fake(
    primitive: AnyPrimitive, options: Any, backend: str, tensors: Sequence[Tensor], specs: Specs
) -> Sequence[Tensor]:
    described = execution.output_specs(primitive, options, tensors, specs)
    return [execution.allocate(spec, tensors[0].device) for spec in described]
