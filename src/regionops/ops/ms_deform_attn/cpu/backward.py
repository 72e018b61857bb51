"""The backward pass: one kernel for the gradient of `value`, and one for those of the locations and weights."""

from regionops.ops.ms_deform_attn.cpu.backward_samples import backward_samples
from regionops.ops.ms_deform_attn.cpu.backward_value import backward_value
from regionops.ops.ms_deform_attn.cpu.samples import describe_samples
from regionops.ops.ms_deform_attn.shapes import BackwardInputs, BackwardOptions, Grads
from regionops.runtime.cpu.memory import HostArray


def backward(options: BackwardOptions, thread_count: int, x: BackwardInputs[HostArray], out: Grads[HostArray]) -> None:
    samples = describe_samples(options, x)
    if samples is None or not x.grad_output.size:
        for grad in out:
            grad.fill(0)
        return
    grad_output = x.grad_output.reshape(*x.grad_output.shape[:2], *x.value.shape[2:])  # splitting an axis never copies
    if out.grad_locations.size or out.grad_weights.size:
        backward_samples(thread_count, grad_output, x.value, samples, out.grad_locations, out.grad_weights)
    if out.grad_value.size:
        backward_value(thread_count, grad_output, samples, out.grad_value)
