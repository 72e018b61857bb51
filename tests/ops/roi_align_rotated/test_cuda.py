"""The Triton kernels compile, and the paths that sizes choose are right."""

import pytest

import regionops
from tests.ops.roi_align_rotated import reference
from tests.ops.roi_align_rotated.cases import rotated_problem
from tests.support.engines import TRITON
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.triton


def test_a_channels_last_copy_and_split_sums(forced, launches, monkeypatch):
    monkeypatch.setattr("regionops.ops.roi_align_rotated.cuda.backward._MIN_BINS_PER_SPLIT", 32)
    forced.update(channels_last_copy=True, split_k=True)
    maps, boxes, gradient = rotated_problem(0, (3, 9, 4, 7), (3, 4), 1, count=9)
    results = TRITON(regionops.roi_align_rotated, maps, boxes, (3, 4), 1.0, 1, gradient=gradient)
    assert_close(results, reference.roi_align_rotated(maps, boxes, gradient, 1.0, 1))
    assert launches.of("copy_maps_kernel") and launches.argument("roi_align_rotated_backward_kernel", "num_splits") == 3


def test_the_kernels_compile(fresh_process, pytestconfig):
    """Short of every combination: the last call alone."""
    first = 0 if pytestconfig.getoption("--every-combination") else -1
    printed = fresh_process(f"""
        import torch, regionops
        from unittest import mock
        from tests.support.recording import compiled_names, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import compiler

        for capability, dtype, channels, ratio in (
            (75, torch.float16, 72, 2), (80, torch.float64, 72, 3), (86, torch.bfloat16, 256, 2),
            (100, torch.float32, 256, 2), (90, torch.float32, 1, 2), (90, torch.float32, 72, -1),
        )[{first}:]:
            compile_only = recording(lambda recipe: compiler.build(recipe.launches, capability), capability)
            maps = torch.empty(2, 9, 9, channels, dtype=dtype, device="meta", requires_grad=True)
            with mock.patch.object(execution, "execute", compile_only):
                boxes = torch.empty(900, 6, device="meta")
                output = regionops.roi_align_rotated(maps, boxes, 7, 1.0, ratio, layout="NHWC")
                output.backward(torch.empty_like(output))
        print(*compiled_names())
    """)
    names = "backward", "forward", "table", "tile_masks"
    assert printed.split() == ["reduce_partials_kernel", *(f"roi_align_rotated_{name}_kernel" for name in names)]
