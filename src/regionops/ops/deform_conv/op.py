"""The primitives of `deform_conv2d`, and its gradients."""

import math
from typing import TYPE_CHECKING, Any

from regionops.core.namespace import Array
from regionops.core.op import Context, Op
from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.common.arguments import is_absent
from regionops.ops.common.maps import map_sizes
from regionops.ops.deform_conv import shapes
from regionops.ops.deform_conv.shapes import (
    NAME,
    AnyOptions,
    BackwardInputs,
    BackwardOptions,
    ConvOptions,
    Grads,
    Inputs,
    Outputs,
)
from regionops.runtime.spec import Spec

if TYPE_CHECKING:
    from regionops.ops.deform_conv import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_OPTIONS = (
    "int stride_height, int stride_width, int padding_height, int padding_width, int dilation_height, "
    "int dilation_width, str layout, bool slope_at_border"
)


def _product_flops(options: AnyOptions, x: Inputs[Spec] | BackwardInputs[Spec]) -> int:
    """Every weight is multiplied and added at every position, as in an ordinary convolution."""
    images, _, rows, columns = map_sizes(x.offset.shape, options.layout)
    return 2 * math.prod((images, rows, columns, *x.weight.shape))


def _backward_flops(options: BackwardOptions, x: BackwardInputs[Spec]) -> int:
    """One product gives the weights' gradient, and one the samples', from which those of three inputs follow."""
    needs_grad_samples = options.needs_grad_input or options.needs_grad_offset or options.needs_grad_mask
    return (options.needs_grad_weight + needs_grad_samples) * _product_flops(options, x)


FORWARD = Primitive(
    schema=f"deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor bias, Tensor mask, {_OPTIONS}, str "
    "backend) -> Tensor",
    operator=NAME,
    types=(ConvOptions, Inputs[Any], Outputs[Any]),
    infer=shapes.forward,
    cpu=lambda: cpu.forward.forward,
    cuda=lambda: cuda.forward.forward,
    portable=lambda: portable.forward,
    onnx=lambda: onnx.forward,
    flops=_product_flops,
)
# One primitive for all gradients, since they share their copies of the arrays and, on the CPU, a matrix product.
BACKWARD = Primitive(
    schema="_deform_conv2d_gradients(Tensor gradient, Tensor input, Tensor offset, Tensor weight, Tensor mask, "
    f"{_OPTIONS}, bool to_input, bool to_offset, bool to_weight, bool to_bias, bool to_mask, str backend) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    operator=NAME,
    types=(BackwardOptions, BackwardInputs[Any], Grads[Any]),
    infer=shapes.backward,
    cpu=lambda: cpu.backward.backward,
    cuda=lambda: cuda.backward.backward,
    portable=lambda: portable.backward,
    flops=_backward_flops,
)


def _save(needs_grad: Inputs[bool], x: Inputs[Array], y: Outputs[Array]) -> tuple[Array, ...]:
    return x.input, x.offset, x.weight, x.mask


def _backward(ctx: Context[ConvOptions, Inputs[Any]], grad_output: Array) -> Inputs[Array]:
    needs_grad = [asked and not is_absent(spec.shape) for asked, spec in zip(ctx.needs_grad, ctx.specs, strict=True)]
    fields: list[Any] = [*ctx.options, *needs_grad]
    options = BackwardOptions(*fields)  # older releases of `torch.compile` cannot trace `_make`
    grads = ctx.call(BACKWARD, options, BackwardInputs(grad_output, *ctx.saved))
    return Inputs(*(grad if is_needed else None for grad, is_needed in zip(grads, needs_grad, strict=True)))


DEFORM_CONV = Op(FORWARD, lambda options: Inputs(True, True, True, True, True), _save, _backward)
