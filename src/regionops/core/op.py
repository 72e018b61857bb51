"""An op: a forward primitive with its gradient rule, as in `torch.autograd.Function`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from regionops.core.namespace import Array
from regionops.core.primitive import AnyPrimitive, Inputs, Options, Outputs, Primitive
from regionops.runtime.spec import Specs

OtherOptions = TypeVar("OtherOptions", bound=tuple[Any, ...])
OtherInputs = TypeVar("OtherInputs", bound=tuple[Any, ...])

Run = Callable[[AnyPrimitive, Any, Sequence[Array], Specs], Sequence[Array]]
"""An adapter's `run(primitive, options, arrays, specs)`, on the device and with the backend of the forward pass."""

OPS: list["AnyOp"] = []
"""Each adds itself when it is made."""


@dataclass(slots=True)
class Context(Generic[Options, Inputs]):
    """What the backward pass knows of the forward pass."""

    options: Options
    needs_grad: Inputs
    """A bool for each input."""
    specs: Inputs
    saved: Sequence[Array]
    """What `Op.save` returned."""
    _run: Run

    def call(
        self, primitive: Primitive[OtherOptions, OtherInputs, Outputs], options: OtherOptions, inputs: OtherInputs
    ) -> Outputs:
        """Run a backward primitive. Its outputs must not go on to another."""
        return primitive.outputs.pack(self._run(primitive, options, *primitive.inputs.split(inputs)))


@dataclass(eq=False)
class Op(Generic[Options, Inputs, Outputs]):
    """The first output has gradients. `save` and `backward` only pass arrays on, so they may be given placeholders.

    The methods are for the adapters, and take flat lists. No primitive of an op has a `row_step`.
    """

    forward: Primitive[Options, Inputs, Outputs]
    differentiable: Callable[[Options], Inputs]
    """A bool for each input: whether it can have a gradient. The others are constants."""
    save: Callable[[Inputs, Inputs, Any], tuple[Array | None, ...]]
    """`save(needs_grad, inputs, outputs)` gives the arrays that the backward pass needs."""
    backward: Callable[[Context[Options, Inputs], Array], Inputs]
    """`backward(ctx, grad_output)` gives each input's gradient, or `None` where none is needed."""
    training: Primitive[Options, Inputs, Any] | None = None
    """Runs instead of `forward` when a gradient is needed. It has further outputs, for the backward pass alone."""

    def __post_init__(self) -> None:
        self.training_forward: AnyPrimitive = self.training or self.forward
        self.output_count = len(self.forward.outputs.names)
        OPS.append(self)

    def is_differentiable(self, options: Options) -> Sequence[bool]:
        return self.forward.inputs.flatten(self.differentiable(options))

    def saved_arrays(
        self, needs_grad: Sequence[bool], arrays: Sequence[Array], outputs: Sequence[Array]
    ) -> tuple[Array | None, ...]:
        pack = self.forward.inputs.pack_eagerly
        return self.save(pack(needs_grad), pack(arrays), self.training_forward.outputs.pack_eagerly(outputs))

    def gradients(
        self,
        run: Run,
        options: Options,
        needs_grad: Sequence[bool],
        specs: Specs,
        saved: Sequence[Array],
        grad_output: Array,
    ) -> tuple[Array | None, ...]:
        fields = self.forward.inputs
        ctx = Context(options, fields.pack(needs_grad), fields.pack(specs), saved, run)
        return tuple(fields.flatten(self.backward(ctx, grad_output)))


AnyOp = Op[Any, Any, Any]
