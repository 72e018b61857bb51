"""Position-sensitive pooling in PyTorch, and beside torchvision."""

import numpy as np
import pytest
import torch
import torchvision

import regionops
import regionops.torch
from tests.ops.ps_roi_pool.cases import DEFORM, PositionSensitive
from tests.ops.ps_roi_pool.running import step, tensors
from tests.support.engines import from_torch, kernels_used, to_torch
from tests.support.tolerances import assert_close


@pytest.mark.parametrize("seed", range(24))
def test_agreement_with_torchvision(device, seed):
    random = np.random.default_rng(seed)
    size, channels = [((7, 7), 21), ((2, 3), 3)][seed % 2]
    scale, sides = random.choice([1, 0.25, 1 / 16, 0.3]).item(), random.integers(2, 50, 2)
    case = PositionSensitive("", regionops.ps_roi_pool, size, channels=channels)
    (maps, boxes), gradient = case.problem(seed, random.integers(1, 4), sides, scale, count=40, awkward=True)
    # torchvision's gradient is wrong for whole pixels that reach the last row or column.
    is_inside = (np.maximum(boxes[:, 1:3], boxes[:, 3:]) * scale < sides[::-1] - 2).all(1)
    for name, options in ("ps_roi_pool", ()), ("ps_roi_align", ([-1, 0, 2, 3][seed % 4],)):
        grad_output = gradient if options else gradient * is_inside[:, None, None, None]
        results = []
        for package, where in (regionops, device), (torchvision.ops, "cpu"):
            variable = to_torch(maps, where).requires_grad_()
            output = getattr(package, name)(variable, to_torch(boxes, where), size, scale, *options)
            results.append(
                [*map(from_torch, (output, *torch.autograd.grad(output, variable, to_torch(grad_output, where))))]
            )
        results[1][0] = np.nan_to_num(results[1][0])  # its 0 / 0 for a bin with no samples
        assert_close(*results)


def test_torch_func_agrees_with_the_kernels_at_kinks_and_far_away(device):
    arrays, gradient = tensors(DEFORM, device, dtype="float64")
    with torch.no_grad():
        arrays[1][0, 1:], arrays[2][0] = torch.tensor([1, 1, 16, 12]), 0  # samples on whole coordinates
        arrays[2][1, :, 0, 0] = torch.tensor([torch.inf, 1, 1e300, 1])
    found = torch.func.grad(lambda *arrays: (DEFORM(*arrays) * gradient).sum(), (0, 2))(*arrays)
    assert not found[1][0].any()
    torch.testing.assert_close(found, step(DEFORM, arrays, gradient)[1:])


@pytest.mark.parametrize(("wanted", "kernel"), [(0, "map"), (2, "offset")])
def test_backward_computes_only_what_is_asked_for(device, wanted, kernel):
    arrays = [tensor.detach() for tensor in tensors(DEFORM, device)[0]]
    arrays[wanted].requires_grad_()
    output = DEFORM(*arrays)
    with kernels_used() as used:
        output.sum().backward()
    assert [each.name for each in used] == [f"_deform_ps_roi_pool_{kernel}_gradient"]
