"""Calls as equations of a jaxpr: running them eagerly, and JAX's rules for tracing and transforming them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive
from regionops.frameworks.jax import eager, lowering
from regionops.frameworks.jax.arrays import are_on_host, is_traced, put_beside
from regionops.frameworks.jax.calls import BatchAxis, Call
from regionops.frameworks.jax.sharding import result_type, varying_alike
from regionops.frameworks.jax.versions import enable_x64
from regionops.frameworks.settings import uses_host_kernels
from regionops.runtime.spec import Specs


def bind(call: Call, operands: Sequence[Array]) -> Sequence[Array]:
    """Run a call, or pass it to whatever is tracing its operands."""
    if not any(map(is_traced, operands)):
        return _execute(*operands, call=call)
    results: Sequence[Array] = _CALL.bind(*varying_alike(operands), call=call)
    return results


def _execute(*operands: Array, call: Call) -> Sequence[Array]:
    """Both passes of an eager `grad` come here too, with concrete arrays."""
    needs_no_program = call.has_kernels and not call.batch and are_on_host(operands)
    if needs_no_program and uses_host_kernels(call.primitive.operator, call.backend):
        return call.evaluate(_run_on_host, operands)
    try:
        results: Sequence[Array] = _program(call, call.operand_specs(operands))(*operands)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # Of an exception in a callback, XLA passes on only the words.
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise
    return results


def _run_on_host(primitive: AnyPrimitive, options: Any, arrays: Sequence[Array], specs: Specs) -> Sequence[Array]:
    outputs: Sequence[Array] = put_beside(eager.on_host(primitive, options, arrays, specs), arrays)
    return outputs


@functools.lru_cache(maxsize=256)
def _program(call: Call, given: Specs) -> Callable[..., Any]:
    """Cached, because JAX compiles again for every new function object. Its executable goes when the function does."""

    def program(*operands: Array) -> Any:
        return _COMPILED_CALL.bind(*varying_alike(operands), call=call)

    call.result_specs(given)  # here, an error does not come wrapped in a trace
    return jax.jit(program)


def _result_types(*types: Any, call: Call) -> list[Any]:
    with enable_x64(call.x64):
        return [result_type(spec, call.batch, types) for spec in call.result_specs(call.operand_specs(types))]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[Sequence[Array], list[int]]:
    """The batch stays in one equation, so that the portable path can be vectorised when it is lowered."""
    pairs = list(zip(operands, axes, strict=True))
    mapped, axis = next(pair for pair in pairs if pair[1] is not None)
    added = BatchAxis(mapped.shape[axis], jax.typeof(mapped).sharding.spec[axis])
    stacked = [jnp.expand_dims(each, 0) if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in pairs]
    results = bind(dataclasses.replace(call, batch=(added, *call.batch)), stacked)
    return results, [0] * len(results)


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    mlir.register_lowering(primitive, lowering.lower)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = lambda operands, tangents, call: call.jvp(operands, tangents)
    ad.primitive_transposes[primitive] = lambda cotangents, *operands, call: call.transpose(cotangents, operands)
    return primitive


_CALL = _define("regionops")
_CALL.def_impl(_execute)

# `disable_jit` and `debug_nans` run a program's body eagerly, and `_CALL` would then start that program again.
_COMPILED_CALL = _define("regionops_compiled")
_COMPILED_CALL.def_impl(functools.partial(xla.apply_primitive, _COMPILED_CALL))
