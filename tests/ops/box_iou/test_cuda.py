"""The Triton kernels of box overlap compile, and for no box count."""

import pytest

pytestmark = pytest.mark.triton


def test_the_kernels_compile(fresh_process, pytestconfig):
    """Short of every combination: float32 for one architecture."""
    targets = [(90, "float32"), (80, "float64"), (75, "float32")][
        : 3 if pytestconfig.getoption("--every-combination") else 1
    ]
    printed = fresh_process(f"""
        import torch, regionops
        from unittest import mock
        from tests.support.recording import binaries, compiled_names, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import compiler

        def step(operator, columns, rows, **options):
            boxes = torch.empty(rows, columns, dtype=getattr(torch, dtype), device="meta", requires_grad=True)
            with mock.patch.object(execution, "execute", recording(lambda r: compiler.build(r.launches, capability))):
                output = operator(boxes, boxes, **options)
                output.backward(torch.empty_like(output))

        for capability, dtype in {targets}:
            for aligned in False, True:
                step(regionops.box_iou, 4, 100, mode="ciou", aligned=aligned)
                step(regionops.box_iou_rotated, 5, 100, aligned=aligned)
        known = len(binaries())
        for rows in 1, 16, 200_000:
            step(regionops.box_iou, 4, rows, mode="ciou")
            step(regionops.box_iou_rotated, 5, rows, mode="iof", degrees=True)
        assert len(binaries()) == known
        print(*compiled_names())
    """)
    upright = "aligned", "backward", "pairwise"
    rotated = "aligned_backward", "aligned", "backward", "pairwise", "table"
    names = [*upright, *(f"rotated_{name}" for name in rotated)]
    assert printed.split() == [*(f"box_iou_{name}_kernel" for name in names), "reduce_partials_kernel"]
