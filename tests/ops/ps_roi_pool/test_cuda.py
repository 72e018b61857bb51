"""The Triton kernels of position-sensitive pooling."""

import pytest

import regionops
import regionops.torch
from tests.ops.ps_roi_pool.cases import ADAPTIVE, DEFORM, FIXED, WIDE, PositionSensitive
from tests.ops.ps_roi_pool.running import step, tensors
from tests.support.engines import TRITON, name_of
from tests.support.tolerances import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("no_plans")]


def test_the_kernels_compile(fresh_process, pytestconfig):
    """Short of every combination: the last call alone."""
    first = 0 if pytestconfig.getoption("--every-combination") else -1
    printed = fresh_process(f"""
        import torch
        from unittest import mock
        from tests.ops.ps_roi_pool.cases import ADAPTIVE, POOL, WIDE
        from tests.support.recording import compiled_names, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import compiler

        compile_only = recording(lambda recipe: compiler.build(recipe.launches, capability))

        for capability, case, dtype in (
            (80, POOL, torch.float64), (80, WIDE, torch.bfloat16),
            (90, ADAPTIVE, torch.float32), (90, WIDE, torch.float16),
        )[{first}:]:
            maps = torch.empty(2, 9, 9, 72, dtype=dtype, device="meta", requires_grad=True)
            offset = [torch.empty(900, 3, 2, 2, device="meta", requires_grad=True)] * case.classes
            with mock.patch.object(execution, "execute", compile_only):
                output = case(maps, torch.empty(900, 5, device="meta"), *offset, layout="NHWC")
                output.backward(torch.empty_like(output))
        print(*compiled_names())
    """)
    names = "forward", "grad_input", "grad_offset", "reduce_grad_offset", "tile_masks"
    assert printed.split() == [*(f"ps_roi_pool_{name}_kernel" for name in names), "reduce_partials_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [ADAPTIVE, WIDE], ids=name_of)
def test_new_box_counts_and_image_sizes_load_no_new_gpu_kernel(case):
    from regionops.runtime.cuda import compiler

    step(case, *tensors(case, "cuda"))
    known = len(compiler._compilations)
    for images, sides, count in (1, (16, 32), 1), (3, (17, 5), 2000), (2, (200, 304), 16), (1, (2, 2), 129):
        step(case, *tensors(case, "cuda", images=images, sides=sides, count=count))
    assert len(compiler._compilations) == known


def test_whole_rows_of_position_sensitive_tiles(forced, launches):
    forced.update(row_per_program=True)
    arrays, gradient = FIXED.problem(3, images=1, sides=(5, 70), count=4)
    assert_close(FIXED.run(TRITON, arrays, gradient), FIXED.expected(arrays, gradient))
    assert launches.argument("ps_roi_pool_grad_input_kernel", "tiles_per_program") > 1


@pytest.mark.parametrize(
    "case", [PositionSensitive("align", regionops.ps_roi_align, (1, 2), {"sampling_ratio": 3}), DEFORM], ids=name_of
)
def test_position_sensitive_samples_that_lie_far_apart(case):
    """The gaps are skipped, in boxes that hang off the map or are inverted too."""
    arrays, gradient = case.problem(4, images=1, sides=(40, 60), count=4)
    arrays[1][:, 1:] = (3, 5, 117, 77), (117, 77, 3, 5), (-90, -50, 100, 70), (30, 20, 260, 150)
    assert_close(case.run(TRITON, arrays, None), case.expected(arrays, gradient)[:1])
