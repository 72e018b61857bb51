"""The Triton kernels of deformable attention."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from regionops import ms_deform_attn
from tests.ops.ms_deform_attn.cases import problem
from tests.ops.ms_deform_attn.running import assert_as_the_reference, run
from tests.support.engines import NUMBA, TRITON
from tests.support.tolerances import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("no_plans")]

ALONE = {"images": 1, "heads": 1}


def assert_grad_value_as_on_the_cpu(given):
    """The other kernels would take long in the interpreter, and so would the reference."""
    from regionops.frameworks.torch import TORCH
    from regionops.ops.ms_deform_attn import op, shapes

    options = shapes.BackwardOptions(given.points or (), given.mode, False, True, False, False)
    arrays = given.gradient, given.value, np.array(given.shapes), given.locations, given.weights
    inputs = shapes.BackwardInputs(*(torch.tensor(array, device=TRITON.device) for array in arrays))
    with TRITON.context():
        found = TORCH.call(op.BACKWARD, options, "kernel", inputs).grad_value
    assert_close([found.numpy(force=True)], run(NUMBA, given)[1:2])


def test_the_kernels_compile(fresh_process, pytestconfig):
    """Short of every combination: the last call alone."""
    first = 0 if pytestconfig.getoption("--every-combination") else -1
    printed = fresh_process(f"""
        import torch
        from unittest import mock
        from regionops import ms_deform_attn
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import compiler
        from tests.support.recording import compiled_names, recording

        for capability, dtype, channels in (
            (75, torch.float16, 5), (80, torch.float64, 1), (86, torch.float32, 300), (90, torch.bfloat16, 32),
        )[{first}:]:
            value = torch.empty(2, 3, 9, channels, dtype=dtype, device="meta", requires_grad=True).transpose(1, 2)
            samples = [torch.empty(2, 7, 3, 5, *pair, device="meta", requires_grad=True) for pair in ([2], [])]
            compile_only = recording(lambda recipe: compiler.build(recipe.launches, capability), capability)
            with mock.patch.object(execution, "execute", compile_only):
                output = ms_deform_attn(value, [(2, 4), (1, 1)], *samples, points_per_level=(2, 3))
                output.backward(torch.empty_like(output))
        print(*compiled_names())
    """)
    names = "forward", "grad_samples", "grad_value", "reduce_partials", "tile_masks"
    assert printed.split() == ["contiguous_kernel", *(f"ms_deform_attn_{name}_kernel" for name in names)]


def test_coarse_levels_are_split_and_masks_are_searched_in_several_steps(launches):
    """The first level's tile is not split, and the second's has three splits."""
    assert_grad_value_as_on_the_cpu(problem([(3, 2), (1, 1)], (1, 3), queries=1030, **ALONE))
    assert launches.argument("ms_deform_attn_reduce_partials_kernel", "targets").max_partials == 4


@pytest.mark.parametrize("shape", [(270, 1), (1, 270)])
def test_a_long_level_uses_masks_again_and_has_more_tiles_than_programs(launches, shape):
    assert_grad_value_as_on_the_cpu(problem([shape], 4, queries=40, **ALONE))
    assert launches.of("ms_deform_attn_grad_value_kernel")[0].programs < 270 // 8


@pytest.mark.parametrize("shape", [(270, 1), (1, 270)])
def test_an_infinite_gradient_stays_out_of_tiles_that_share_a_mask(shape):
    given = problem([shape], 1, queries=1, **ALONE)
    given.locations[:], given.gradient[:] = np.divide(0.5, shape[::-1]), np.inf
    grad_value = run(TRITON, given)[1]
    assert not np.isfinite(grad_value[0, 0]).any() and not grad_value[0, 8:].any()


def test_a_head_of_several_blocks_of_channels(launches):
    assert_as_the_reference(TRITON, problem([(2, 3)], channels=70, **ALONE))
    assert launches.argument("ms_deform_attn_forward_kernel", "block").channels < 70


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("is_piled", [False, True])
def test_a_large_pyramid_gives_the_cpus_results_and_repeats(dtype, is_piled):
    given = problem([(300, 270), (50, 76), (7, 10)], (4, 3, 6), dtype, queries=5000, heads=3, channels=32)
    if is_piled:
        given = replace(given, locations=0.5 + given.locations / 20)
    results = run(TRITON, given)
    wide = given.locations.dtype  # so that the expected results are not rounded too
    widened = {name: getattr(given, name).astype(wide) for name in ("value", "weights", "gradient")}
    assert_close(results, run(NUMBA, replace(given, **widened)))
    assert all(map(np.array_equal, results, run(TRITON, given)))


@pytest.mark.gpu
def test_new_sizes_load_no_new_gpu_kernel():
    from regionops.runtime.cuda import compiler

    run(TRITON, problem())
    known = len(compiler._compilations)
    for shapes, images, queries in (
        ([(1, 1), (1, 1)], 1, 1),
        ([(64, 64), (32, 32)], 16, 4096),
        ([(9, 5), (3, 7)], 3, 77),
    ):
        run(TRITON, problem(shapes, images=images, queries=queries))
    assert len(compiler._compilations) == known


@pytest.mark.gpu
def test_an_image_of_over_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of GPU memory")
    side, channels = 1025, 2048
    value = torch.zeros(1, side * side, 1, channels, dtype=torch.float16, device="cuda")
    value[0, -1] = 3
    last_pixel = torch.ones(1, 1, 1, 1, 1, 2, device="cuda")  # its far corner, where it has a quarter of the weight
    weights = torch.ones(1, 1, 1, 1, 1, device="cuda", requires_grad=True)
    output = ms_deform_attn(value.requires_grad_(), [(side, side)], last_pixel, weights)
    output.backward(torch.ones_like(output))
    assert (output == 0.75).all() and weights.grad.item() == 0.75 * channels
    assert (value.grad[0, -1] == 0.25).all() and not value.grad[0, :-1].amax() and not value.grad.amin()
