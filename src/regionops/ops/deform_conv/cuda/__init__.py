"""Deformable convolution on the GPU. Every product is fused with its gather, so no matrix of samples is stored."""

from collections.abc import Sequence

from regionops.ops.common.arguments import ABSENT
from regionops.ops.common.cuda.arrays import channels_first
from regionops.ops.deform_conv.cuda.backward_input import InputGradient, is_stored
from regionops.ops.deform_conv.cuda.backward_offset import sample_gradients
from regionops.ops.deform_conv.cuda.backward_weight import BiasGradient, WeightGradient
from regionops.ops.deform_conv.cuda.batches import Staging, runs_of
from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.ops.deform_conv.cuda.filters import pack
from regionops.ops.deform_conv.cuda.forward import Convolution
from regionops.ops.deform_conv.cuda.samples import Samples, as_samples
from regionops.ops.deform_conv.shapes import BackwardOptions, ConvOptions
from regionops.runtime.cuda.recipe import Buffer, Recipe


def forward(
    options: ConvOptions,
    recipe: Recipe,
    input: Buffer,
    offset: Buffer,
    weight: Buffer,
    bias: Buffer,
    mask: Buffer,
    output: Buffer,
) -> None:
    input, offset, mask, output = _channels_first(options.layout, input, offset, mask, output)
    grouping = Grouping.of(input, offset, weight)
    filters = pack(recipe, grouping, weight, outputs_last=False)
    run, firsts = runs_of(input.shape[0], Staging.bytes_per_image(input, grouping.span))
    inputs, convolution = Staging(recipe, input, grouping.span, run), Convolution(recipe, grouping, output, run)
    for first in firsts:
        maps = inputs.load(first)
        samples = as_samples(options, maps, offset.part(first, run), _part(mask, first, run))
        convolution.fill(maps, samples, filters, bias, output.part(first, run))


def backward(
    options: BackwardOptions,
    recipe: Recipe,
    gradient: Buffer,
    input: Buffer,
    offset: Buffer,
    weight: Buffer,
    mask: Buffer,
    to_input: Buffer,
    to_offset: Buffer,
    to_weight: Buffer,
    to_bias: Buffer,
    to_mask: Buffer,
) -> None:
    gradient, input, offset, mask = _channels_first(options.layout, gradient, input, offset, mask)
    to_input, to_offset, to_mask = _channels_first(options.layout, to_input, to_offset, to_mask)
    grouping = Grouping.of(input, offset, weight)
    to_samples = options.needs_grad_offset or options.needs_grad_mask
    reads_input = to_samples or options.needs_grad_weight
    stores = options.needs_grad_input and is_stored(recipe, grouping, gradient, to_samples)
    staged_bytes = Staging.bytes_per_image(gradient, grouping.group_outputs)
    staged_bytes += reads_input * Staging.bytes_per_image(input, grouping.span)
    spread_bytes = options.needs_grad_input * InputGradient.bytes_per_plane(grouping, input, offset, stores)
    run, firsts = runs_of(input.shape[0], staged_bytes + grouping.offset_groups * spread_bytes)
    # Each run adds to the sums of weight and bias once more, so these go by runs only for the sake of the copies.
    summed_run = run if staged_bytes else max(input.shape[0], 1)

    filters = pack(recipe, grouping, weight, outputs_last=True) if to_samples or options.needs_grad_input else None
    gradients = Staging(recipe, gradient, grouping.group_outputs, run)
    inputs = Staging(recipe, input, grouping.span, run) if reads_input else None
    spreading = InputGradient(recipe, grouping, to_input, offset, run, stores) if options.needs_grad_input else None
    weighing = WeightGradient(recipe, grouping, gradient, summed_run) if options.needs_grad_weight else None
    summing = BiasGradient(recipe, gradient, summed_run) if options.needs_grad_bias else None

    def add_to_sums(upstream: Buffer, maps: Buffer, samples: Samples) -> None:
        if weighing:
            weighing.add(upstream, maps, samples)
        if summing:
            summing.add(upstream)

    for first in firsts:
        upstream, maps = gradients.load(first), inputs.load(first) if inputs else input
        samples = as_samples(options, maps, offset.part(first, run), _part(mask, first, run))
        results = _part(to_offset, first, run), _part(to_mask, first, run), spreading.stored if spreading else None
        for groups in spreading.group_runs if spreading else [range(grouping.offset_groups)]:
            if filters and any(results):
                arrays = upstream, maps, samples, filters
                sample_gradients(recipe, grouping, groups, *arrays, *results, options.slope_at_border)
            if filters and spreading:  # second, since it reads what may just have been stored
                spreading.fill(groups, upstream, samples, filters, to_input.part(first, run))
        if staged_bytes:
            add_to_sums(upstream, maps, samples)
    if firsts and not staged_bytes:
        add_to_sums(gradient, input, as_samples(options, input, offset, _part(mask, 0, summed_run)))
    if weighing:
        weighing.finish(to_weight)
    if summing:
        summing.finish(to_bias)


def _channels_first(layout: str, *buffers: Buffer) -> Sequence[Buffer]:
    return [buffer if buffer.shape == ABSENT else channels_first(buffer, layout) for buffer in buffers]


def _part(buffer: Buffer, first: int, count: int) -> Buffer | None:
    return None if buffer.shape == ABSENT else buffer.part(first, count)
