"""The backward pass, whose two halves share nothing but their inputs."""

from regionops.ops.ms_deform_attn.cuda.backward_samples import launch_grad_samples
from regionops.ops.ms_deform_attn.cuda.backward_value import launch_grad_value
from regionops.ops.ms_deform_attn.cuda.samples import as_samples
from regionops.ops.ms_deform_attn.shapes import BackwardInputs, BackwardOptions, Grads
from regionops.runtime.cuda.copies import contiguous
from regionops.runtime.cuda.recipe import Buffer, Recipe


def backward(options: BackwardOptions, recipe: Recipe, x: BackwardInputs[Buffer], grads: Grads[Buffer]) -> None:
    samples, grad_output = as_samples(recipe, options, x), contiguous(recipe, x.grad_output)
    if options.needs_grad_locations or options.needs_grad_weights:
        launch_grad_samples(recipe, options, grad_output, contiguous(recipe, x.value), samples, grads)
    if options.needs_grad_value:
        launch_grad_value(recipe, grad_output, samples, grads.grad_value)
