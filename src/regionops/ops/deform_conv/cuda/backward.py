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

from regionops.ops.common.arguments import ABSENT
from regionops.ops.deform_conv.cuda.backward_input import InputGradient, stores_grad_samples
from regionops.ops.deform_conv.cuda.backward_offset import launch_grad_offset
from regionops.ops.deform_conv.cuda.backward_weight import BiasGradient, WeightGradient
from regionops.ops.deform_conv.cuda.blocks import Grouping
from regionops.ops.deform_conv.cuda.chunks import ChunkLoader, as_nchw, optional_chunk, split_into_chunks
from regionops.ops.deform_conv.cuda.packed_input import InputLoader, SpanMaps, as_span_maps
from regionops.ops.deform_conv.cuda.packed_weight import pack_weight
from regionops.ops.deform_conv.cuda.planar_offsets import PlanarChunks
from regionops.ops.deform_conv.cuda.samples import as_sampling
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
    copy_bytes += InputLoader.bytes_per_image(grouping, input) if reads_input else 0
    plane_bytes = InputGradient.bytes_per_plane(grouping, input, offset, stores) if options.needs_grad_input else 0
    by_sample = offset, mask, grad_offset, grad_mask
    plane_bytes += sum(PlanarChunks.bytes_per_plane(grouping, maps) for maps in by_sample) if reads_weight else 0
    chunk_size, chunk_starts = split_into_chunks(input.shape[0], copy_bytes + grouping.offset_groups * plane_bytes)
    # If one image is more than a chunk, steps 1 and 2 take its offset groups a few at a time.
    num_groups, group_starts = split_into_chunks(grouping.offset_groups, plane_bytes)
    # Each launch of step 3 rewrites all its partial sums, so it takes the whole batch unless it reads copies.
    summed_images = chunk_size if copy_bytes else max(input.shape[0], 1)

    weight = pack_weight(recipe, grouping, x.weight, out_last=True) if reads_weight else None
    grad_outputs = ChunkLoader(recipe, grad_output, grouping.out_per_group, chunk_size)
    inputs = InputLoader(recipe, grouping, input, chunk_size) if reads_input else None
    whole_input = as_span_maps(input, grouping.span)
    offsets, masks, grad_offsets, grad_masks = (
        PlanarChunks(recipe, grouping, maps, chunk_size, num_groups) if reads_weight and maps.shape != ABSENT else None
        for maps in by_sample
    )
    input_pass = None
    if options.needs_grad_input:
        input_pass = InputGradient(recipe, grouping, grad_input, offset, chunk_size, num_groups, stores)
    weight_pass = WeightGradient(recipe, grouping, grad_output, summed_images) if options.needs_grad_weight else None
    bias_pass = BiasGradient(recipe, grad_output, summed_images) if options.needs_grad_bias else None

    def run_steps_1_and_2(first: int, groups: range, grad_chunk: Buffer, input_chunk: SpanMaps) -> None:
        assert weight and offsets
        first_group = groups.start if grouping.offset_groups > 1 else None
        arrays = offsets.load(first, groups), masks.load(first, groups) if masks else None
        sampling = as_sampling(options, input, *arrays, first_group)
        grads = (
            grad_offsets.chunk(first, groups) if grad_offsets else None,
            grad_masks.chunk(first, groups) if grad_masks else None,
            input_pass.grad_samples if input_pass else None,
        )
        if any(grads):
            launch_grad_offset(
                options, recipe, grouping, len(groups), grad_chunk, input_chunk, sampling, weight, *grads
            )
        for chunks in filter(None, (grad_offsets, grad_masks)):
            chunks.store(first, groups)
        if input_pass:
            input_pass.launch(groups, grad_chunk, sampling, weight, grad_input.part(first, chunk_size))

    def run_step_3(first: int, grad_chunk: Buffer, input_chunk: SpanMaps) -> None:
        if weight_pass:
            arrays = offset.part(first, summed_images), optional_chunk(mask, first, summed_images)
            weight_pass.add(grad_chunk, input_chunk, as_sampling(options, input, *arrays))
        if bias_pass:
            bias_pass.add(grad_chunk)

    for first in chunk_starts:
        grad_chunk = grad_outputs.load(first)
        input_chunk = inputs.load(first) if inputs else whole_input  # a placeholder, if no result depends on it
        if reads_weight:
            for start in group_starts:
                groups = range(start, min(start + num_groups, grouping.offset_groups))
                run_steps_1_and_2(first, groups, grad_chunk, input_chunk)
        if copy_bytes:
            run_step_3(first, grad_chunk, input_chunk)
    if chunk_starts and not copy_bytes:
        run_step_3(0, grad_output, whole_input)
    if weight_pass:
        weight_pass.reduce(out.grad_weight)
    if bias_pass:
        bias_pass.reduce(out.grad_bias)
