"""The backward pass. The formulas, and the words for their indices, are in `deform_conv/__init__.py`.

The usual method stores `grad_samples` and scatters it with atomic additions, whose order changes from run to run. Here
every sum has one owner and a fixed order. For each chunk of images (`chunks.py`), those that are needed of these run:

1. `backward_offset.py` computes `grad_offset` and `grad_mask`. In some layers it stores `grad_samples` for step 2.
2. `backward_input.py` lists the samples that touch each tile of the input, and gathers `grad_input` from those lists.
3. `backward_weight.py` adds to partial sums of `grad_weight` and `grad_bias`, which are reduced after the last chunk.

`blocks.py` says how their kernels cut up channels, taps and positions. For accuracy, float32 operands reach the tensor
cores as sums of tf32 or, with `BF16_PARTS`, bfloat16 parts (`runtime/cuda/products.py`). Nothing runs here: the
`Recipe` records allocations and launches from shapes alone, and is replayed on each call's arrays.
"""

from regionops.ops.deform_conv.cuda.backward_input import InputGradient, stores_grad_samples
from regionops.ops.deform_conv.cuda.backward_offset import launch_grad_offset
from regionops.ops.deform_conv.cuda.backward_weight import BiasGradient, WeightGradient
from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.ops.deform_conv.cuda.chunks import ChunkLoader, as_nchw, optional_chunk, split_into_chunks
from regionops.ops.deform_conv.cuda.packed_weight import pack_weight
from regionops.ops.deform_conv.cuda.samples import Sampling, as_sampling
from regionops.ops.deform_conv.shapes import BackwardInputs, BackwardOptions, Grads
from regionops.runtime.cuda.recipe import Buffer, Recipe


def backward(options: BackwardOptions, recipe: Recipe, x: BackwardInputs[Buffer], out: Grads[Buffer]) -> None:
    grad_output, input, offset, mask = as_nchw(options.layout, x.grad_output, x.input, x.offset, x.mask)
    grad_input, grad_offset, grad_mask = as_nchw(options.layout, out.grad_input, out.grad_offset, out.grad_mask)
    grouping = Grouping.of(input, offset, x.weight)
    needs_offset_or_mask = options.needs_grad_offset or options.needs_grad_mask
    reads_input = needs_offset_or_mask or options.needs_grad_weight
    reads_weight = needs_offset_or_mask or options.needs_grad_input
    stores = options.needs_grad_input and stores_grad_samples(recipe, grouping, grad_output, needs_offset_or_mask)

    copy_bytes = ChunkLoader.bytes_per_image(grad_output, grouping.out_per_group)
    copy_bytes += ChunkLoader.bytes_per_image(input, grouping.span) if reads_input else 0
    plane_bytes = InputGradient.bytes_per_plane(grouping, input, offset, stores) if options.needs_grad_input else 0
    chunk_size, chunk_starts = split_into_chunks(input.shape[0], copy_bytes + grouping.offset_groups * plane_bytes)
    # Each launch of step 3 rewrites all its partial sums, so it takes the whole batch unless it reads copies.
    summed_images = chunk_size if copy_bytes else max(input.shape[0], 1)

    weight = pack_weight(recipe, grouping, x.weight, out_last=True) if reads_weight else None
    grad_outputs = ChunkLoader(recipe, grad_output, grouping.out_per_group, chunk_size)
    inputs = ChunkLoader(recipe, input, grouping.span, chunk_size) if reads_input else None
    input_pass = None
    if options.needs_grad_input:
        input_pass = InputGradient(recipe, grouping, grad_input, offset, chunk_size, stores)
    weight_pass = WeightGradient(recipe, grouping, grad_output, summed_images) if options.needs_grad_weight else None
    bias_pass = BiasGradient(recipe, grad_output, summed_images) if options.needs_grad_bias else None

    def add_to_weight_and_bias(grad_output: Buffer, input: Buffer, sampling: Sampling) -> None:
        if weight_pass:
            weight_pass.add(grad_output, input, sampling)
        if bias_pass:
            bias_pass.add(grad_output)

    for first in chunk_starts:
        grad_chunk = grad_outputs.load(first)
        input_chunk = inputs.load(first) if inputs else input  # a placeholder, if no result depends on it
        sampling = as_sampling(options, input, offset.part(first, chunk_size), optional_chunk(mask, first, chunk_size))
        grads = (
            optional_chunk(grad_offset, first, chunk_size),
            optional_chunk(grad_mask, first, chunk_size),
            input_pass.grad_samples if input_pass else None,
        )
        for groups in input_pass.group_chunks if input_pass else [range(grouping.offset_groups)]:
            if weight and any(grads):
                launch_grad_offset(options, recipe, grouping, groups, grad_chunk, input_chunk, sampling, weight, *grads)
            if weight and input_pass:
                input_pass.launch(groups, grad_chunk, sampling, weight, grad_input.part(first, chunk_size))
        if copy_bytes:
            add_to_weight_and_bias(grad_chunk, input_chunk, sampling)
    if chunk_starts and not copy_bytes:
        sampling = as_sampling(options, input, offset, optional_chunk(mask, 0, summed_images))
        add_to_weight_and_bias(grad_output, input, sampling)
    if weight_pass:
        weight_pass.reduce(out.grad_weight)
    if bias_pass:
        bias_pass.reduce(out.grad_bias)
