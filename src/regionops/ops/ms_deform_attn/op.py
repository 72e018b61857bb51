"""The primitives of `ms_deform_attn`, and its gradients."""

from typing import TYPE_CHECKING, Any

from regionops.core.namespace import Array
from regionops.core.op import Context, Op
from regionops.core.primitive import Primitive, lazy_backends
from regionops.ops.ms_deform_attn import shapes
from regionops.ops.ms_deform_attn.shapes import NAME, BackwardInputs, BackwardOptions, Grads, Inputs, Options, Outputs

if TYPE_CHECKING:
    from regionops.ops.ms_deform_attn import cpu, cuda, onnx, portable
else:
    cpu, cuda, onnx, portable = lazy_backends(__package__)

_ARGUMENTS = (
    "Tensor value, Tensor spatial_shapes, Tensor sampling_locations, Tensor attention_weights, "
    "int[] points_per_level, str mode, bool like_grid_sample"
)

FORWARD = Primitive(
    schema=f"ms_deform_attn({_ARGUMENTS}, str backend) -> Tensor",
    operator=NAME,
    types=(Options, Inputs[Any], Outputs[Any]),
    infer=shapes.forward,
    cpu=lambda: cpu.forward.forward,
    cuda=lambda: cuda.forward.forward,
    portable=lambda: portable.forward,
    onnx=lambda: onnx.forward,
)
BACKWARD = Primitive(
    schema=f"_ms_deform_attn_backward(Tensor grad_output, {_ARGUMENTS}, bool needs_grad_value, "
    "bool needs_grad_locations, bool needs_grad_weights, str backend) -> (Tensor, Tensor, Tensor)",
    operator=NAME,
    types=(BackwardOptions, BackwardInputs[Any], Grads[Any]),
    infer=shapes.backward,
    cpu=lambda: cpu.backward.backward,
    cuda=lambda: cuda.backward.backward,
    portable=lambda: portable.backward,
)


def _differentiable(options: Options) -> Inputs[bool]:
    return Inputs(True, False, options.mode == "bilinear", True)


def _save(needs_grad: Inputs[bool], x: Inputs[Array], y: Outputs[Array]) -> tuple[Array, ...]:
    return x.value, x.spatial_shapes, x.sampling_locations, x.attention_weights


def _backward(ctx: Context[Options, Inputs[Any]], grad_output: Array) -> Inputs[Array]:
    needs = ctx.needs_grad
    options = BackwardOptions(*ctx.options, needs.value, needs.sampling_locations, needs.attention_weights)
    grads = ctx.call(BACKWARD, options, BackwardInputs(grad_output, *ctx.saved))
    return Inputs(
        grads.grad_value if needs.value else None,
        None,
        grads.grad_locations if needs.sampling_locations else None,
        grads.grad_weights if needs.attention_weights else None,
    )


MS_DEFORM_ATTN = Op(FORWARD, _differentiable, _save, _backward)
