"""Derivatives of any order, in forward and reverse mode.

The portable path loops over a count that depends on the boxes. JAX can differentiate such a loop forwards, but cannot
transpose it, so derivatives are transposed here. The n-th derivative of `f`, contracted with a cotangent `g` of the
output and with n tangents of the inputs, is a number that is linear in each of these vectors:

    ⟨g, Dⁿf(x)[v₁, …, vₙ]⟩

A `Derivative` is given all of them but one, and computes the gradient of that number by the remaining one. So:

- Transposing it exchanges a vector that is given for the one that remains.
- Differentiating it by `x` adds a tangent.
- If `g` remains, it is n forward-mode derivatives of the forward pass.
- If a tangent remains, it is n − 1 forward-mode derivatives of the backward pass. It does not matter which tangent,
  since derivatives are symmetric. With n = 1 this is the backward pass itself, which has kernels.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from regionops.core.namespace import Array
from regionops.core.op import AnyOp, Run
from regionops.frameworks.jax.calls import Call, PrimitiveCall
from regionops.frameworks.jax.equations import bind
from regionops.frameworks.jax.sharding import sharded_as
from regionops.runtime.spec import Spec, Specs

Positions = tuple[int, ...]
"""Of arrays, among an op's inputs followed by the outputs of its `training_forward`."""

Arrays = dict[int, Array]
"""By their positions. A tangent leaves out the arrays that are zero."""


@dataclass(frozen=True, kw_only=True, repr=False)
class OpCall(PrimitiveCall):
    """An op's forward pass."""

    op: AnyOp

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        op, output = self.op, len(operands)
        tangent = _input_tangent(op, self.options, enumerate(tangents))
        if not tangent:
            results = bind(self, operands)
            return results, [*map(_zero_tangent, results)]

        training = replace(self, primitive=op.training_forward)
        arrays = [*operands, *bind(training, operands)]
        needs_grad = [position in tangent for position in range(output)]
        kept = op.saved_arrays(needs_grad, range(output), range(output, len(arrays)))
        saved = {position: arrays[position] for position in kept if position is not None}
        assert output not in saved, "higher derivatives would take a saved output for a constant"
        derivative = Derivative(
            primitive=op.forward,
            options=self.options,
            backend=self.backend,
            batch=self.batch,
            precision=self.precision,
            x64=self.x64,
            op=op,
            specs=self.operand_specs(arrays),
            output=output,
            saved=tuple(saved),
            vectors=(tuple(tangent),),
            wanted=(output,),
        )
        results = arrays[output : output + len(self.primitive.outputs.names)]
        return results, [*bind(derivative, [*saved.values(), *tangent.values()]), *map(_zero_tangent, results[1:])]


@dataclass(frozen=True, kw_only=True, repr=False)
class Derivative(Call):
    """Its operands are the saved arrays, and then those of each given vector. It has `specs` for every position."""

    op: AnyOp
    output: int
    """The position of the output that has gradients, and so of `g`."""
    saved: Positions
    """What the op saves for its backward pass. The derivative depends on no other part of `x`."""
    vectors: tuple[Positions, ...]
    """Those that are given."""
    wanted: Positions
    """The remaining vector, whose arrays are the results."""

    @property
    def has_kernels(self) -> bool:
        """Whether this is the backward pass itself, which is given `g` alone."""
        return self.vectors == ((self.output,),)

    def result_specs(self, given: Specs) -> Sequence[Spec]:
        return [self.specs[position] for position in self.wanted]

    def evaluate(self, run: Run, operands: Sequence[Array]) -> Sequence[Array]:
        x, vectors = self._split(operands)
        if self.has_kernels:
            return self._backward(run, self.wanted, vectors[0][self.output], x)

        tangents = [vector for vector in vectors if self.output not in vector]
        if len(tangents) < len(vectors):
            (cotangent,) = (vector[self.output] for vector in vectors if self.output in vector)
            function = functools.partial(self._backward, run, self.wanted, cotangent)
        elif any(position > self.output for position in self.saved):
            function = functools.partial(self._transposed_backward, run, tangents.pop())
        else:
            function = functools.partial(self._forward, run)
        for tangent in tangents:
            function = functools.partial(_directional_derivative, function, tangent)
        return function({position: self._zeros(position) for position in range(self.output)} | x)

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """The product rule: a term for `x`, and one for each given vector."""
        (x, vectors), (x_tangent, vector_tangents) = self._split(operands), self._split(tangents)
        terms = []
        if tangent := _input_tangent(self.op, self.options, x_tangent.items()):
            terms.append(self._bind(x, [*vectors, tangent], self.wanted))
        for index, vector_tangent in enumerate(vector_tangents):
            if tangent := _nonzero(vector_tangent.items()):
                terms.append(self._bind(x, [*vectors[:index], tangent, *vectors[index + 1 :]], self.wanted))
        results = bind(self, operands)
        if not terms:
            return results, [*map(_zero_tangent, results)]
        return results, [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]

    def transpose(self, cotangents: Sequence[Array], operands: Sequence[Array]) -> Sequence[Array | None]:
        x, vectors = self._split(operands)
        linear = [vector for vector in vectors if any(map(ad.is_undefined_primal, vector.values()))]
        if len(linear) != 1 or any(map(ad.is_undefined_primal, x.values())):
            return super().transpose(cotangents, operands)
        cotangent = _nonzero(zip(self.wanted, cotangents, strict=True))
        if not cotangent:
            return [None] * len(operands)

        wanted = tuple(position for position, array in linear[0].items() if ad.is_undefined_primal(array))
        found = iter(self._bind(x, [cotangent if vector is linear[0] else vector for vector in vectors], wanted))
        return [self._cotangent(next(found), each.aval) if ad.is_undefined_primal(each) else None for each in operands]

    def _split(self, operands: Sequence[Array]) -> tuple[Arrays, list[Arrays]]:
        remaining = iter(operands)
        x, *vectors = ({position: next(remaining) for position in each} for each in (self.saved, *self.vectors))
        return x, vectors

    def _bind(self, x: Arrays, vectors: Sequence[Arrays], wanted: Positions) -> Sequence[Array]:
        """Another derivative at the same `x`."""
        call = replace(self, vectors=tuple(map(tuple, vectors)), wanted=wanted)
        if not call.has_kernels and self.wanted != (self.output,):
            # As in PyTorch, the backward kernels have derivatives even where they were asked for by name.
            call = replace(call, backend="portable")
        return bind(call, [array for arrays in (x, *vectors) for array in arrays.values()])

    def _cotangent(self, array: Array, kind: Any) -> Array:
        """For an operand of that type. One that the elements of a batch share gets their sum."""
        shared = [axis for axis in range(len(self.batch)) if kind.shape[axis] != array.shape[axis]]
        return sharded_as(array.sum(shared, keepdims=True) if shared else array, kind)

    def _forward(self, run: Run, x: Arrays) -> Sequence[Array]:
        return run(self.op.forward, self.options, [x[position] for position in range(self.output)], ())[:1]

    def _backward(self, run: Run, wanted: Positions, cotangent: Array, x: Arrays) -> Sequence[Array]:
        arrays, count = [x.get(position) for position in range(len(self.specs))], self.output
        needs_grad = [position in wanted for position in range(count)]
        saved = self.op.saved_arrays(needs_grad, arrays[:count], arrays[count:])
        gradients = self.op.gradients(run, self.options, needs_grad, self.specs[:count], saved, cotangent)
        # The placeholder for an optional input that was left out gets no gradient from the op.
        return [self._zeros(position) if gradients[position] is None else gradients[position] for position in wanted]

    def _transposed_backward(self, run: Run, tangent: Arrays, x: Arrays) -> Sequence[Array]:
        """The output's tangent, for an op that saves what its forward pass chose in place of the input to choose from.

        Its backward pass only follows those choices, and has no loop.
        """
        backward = functools.partial(self._backward, run, tuple(tangent), x=x)
        output_tangent: Sequence[Array] = jax.vjp(backward, self._zeros(self.output))[1]([*tangent.values()])
        return output_tangent

    def _zeros(self, position: int) -> Array:
        return jnp.zeros(self.specs[position].shape, self.specs[position].dtype)

    def __repr__(self) -> str:
        return f"{self.primitive.name}_{'jvp' if self.wanted == (self.output,) else 'vjp'}{len(self.vectors)}"


def _directional_derivative(
    function: Callable[[Arrays], Sequence[Array]], tangent: Arrays, x: Arrays
) -> Sequence[Array]:
    primals = {position: x[position] for position in tangent}
    derivative: Sequence[Array] = jax.jvp(lambda moved: function(x | moved), (primals,), (tangent,))[1]
    return derivative


def _input_tangent(op: AnyOp, options: Any, tangents: Iterable[tuple[int, Array]]) -> Arrays:
    """Leaves out the inputs that are constants for the op, and its saved outputs."""
    variables = {position for position, varies in enumerate(op.is_differentiable(options)) if varies}
    return _nonzero(pair for pair in tangents if pair[0] in variables)


def _nonzero(tangents: Iterable[tuple[int, Array]]) -> Arrays:
    return {position: tangent for position, tangent in tangents if not isinstance(tangent, ad.Zero)}


def _zero_tangent(array: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())
