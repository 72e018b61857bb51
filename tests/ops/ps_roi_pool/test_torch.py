"""Position-sensitive pooling beside torchvision and inside PyTorch, and what it refuses."""

import doctest

import numpy as np
import pytest
import torch
import torchvision
from cases import assert_close
from engines import from_torch, kernels_used, name_of, to_torch
from position_cases import ADAPTIVE, DEFORM, WIDE, Case

import regionops
import regionops.torch
from regionops.ops.ps_pool import api

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def tensors(case, device, seed=0, **keywords):
    """The operator's arrays, of which all but the boxes want a gradient, and an upstream gradient."""
    arrays, gradient = case.problem(seed, **keywords)
    return [to_torch(array, device).requires_grad_(array.ndim == 4) for array in arrays], to_torch(gradient, device)


def step(case, arrays, gradient):
    arrays = [array.detach().requires_grad_(array.ndim == 4) for array in arrays]
    output = case(*arrays)
    return output.detach(), *torch.autograd.grad(output, arrays[::2], gradient)


@pytest.mark.parametrize("seed", range(24))
def test_agreement_with_torchvision(device, seed):
    random = np.random.default_rng(seed)
    size, channels = [((7, 7), 21), ((2, 3), 3)][seed % 2]
    scale, sides = random.choice([1, 0.25, 1 / 16, 0.3]).item(), random.integers(2, 50, 2)
    case = Case("", regionops.ps_roi_pool, size, channels=channels)
    (maps, boxes), gradient = case.problem(seed, random.integers(1, 4), sides, scale, count=40, awkward=True)
    # torchvision's gradient is wrong for whole cells that reach the last row or column.
    is_inside = (np.maximum(boxes[:, 1:3], boxes[:, 3:]) * scale < sides[::-1] - 2).all(1)
    for name, options in ("ps_roi_pool", ()), ("ps_roi_align", ([-1, 0, 2, 3][seed % 4],)):
        upstream = gradient if options else gradient * is_inside[:, None, None, None]
        results = []
        for package, where in (regionops, device), (torchvision.ops, "cpu"):
            variable = to_torch(maps, where).requires_grad_()
            output = getattr(package, name)(variable, to_torch(boxes, where), size, scale, *options)
            results.append(
                [*map(from_torch, (output, *torch.autograd.grad(output, variable, to_torch(upstream, where))))]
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


SCHEMAS = {
    "ps_roi_pool": ("", ""),
    "ps_roi_align": ("", "int sampling_ratio, "),
    "deform_ps_roi_pool": (
        "Tensor offset, ",
        "int group_height, int group_width, int sample_per_part, float trans_std, ",
    ),
    "_mxnet_ps_roi_pool": ("", "int group_size, "),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_schemas_that_exported_models_store(name):
    offset, options = SCHEMAS[name]
    assert str(getattr(torch.ops.regionops, name).default._schema) == (
        f"regionops::{name}(Tensor input, Tensor boxes, {offset}int pooled_height, "
        f"int pooled_width, float spatial_scale, str layout, {options}str backend) -> Tensor"
    )


@needs_gpu
@pytest.mark.parametrize("case", [ADAPTIVE, WIDE], ids=name_of)
def test_new_box_counts_and_image_sizes_load_no_new_gpu_kernel(case):
    from regionops.runtime.cuda import compiler

    step(case, *tensors(case, "cuda"))
    known = len(compiler._binaries)
    for images, sides, count in (1, (16, 32), 1), (3, (17, 5), 2000), (2, (200, 304), 16), (1, (2, 2), 129):
        step(case, *tensors(case, "cuda", images=images, sides=sides, count=count))
    assert len(compiler._binaries) == known


def test_the_examples_in_the_docstrings():
    assert doctest.testmod(api) == (0, 10)


MAPS, BOXES, OFFSET = np.zeros((1, 12, 4, 4), "f4"), np.zeros((3, 5), "f4"), np.zeros((3, 2, 2, 2), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group_size": 3}, ValueError, r"input must have shape \(N, C, H, W\) with C a multiple of 9 for group_size"),
        ({"group_size": 0}, ValueError, "group_size must be between 1 and 4096"),
        ({"group_size": 1.5}, TypeError, "group_size must be an integer"),
        ({"part_size": 3}, ValueError, r"offset must have shape \(K, 2 \* classes, 3, 3\) .* got \(3, 2, 2, 2\)"),
        ({"part_size": 3, "layout": "NHWC"}, ValueError, r"offset must have shape \(K, 3, 3, 2 \* classes\)"),
        ({"part_size": 0, "offset": OFFSET[:, :, :0, :0]}, ValueError, "part_size must be between 1 and 4096"),
        ({"offset": OFFSET[0]}, ValueError, r"offset must have shape \(K, 2 \* classes, 2, 2\)"),
        ({"offset": OFFSET[:2]}, ValueError, r"offset must have shape \(3, 2 \* classes, 2, 2\), got \(2, 2, 2, 2\)"),
        ({"offset": OFFSET[:, :1]}, ValueError, r"offset must have shape \(3, 2 \* classes, 2, 2\)"),
        ({"offset": OFFSET[:, :0]}, ValueError, r"offset must have shape \(3, 2 \* classes, 2, 2\)"),
        ({"offset": OFFSET.repeat(5, 1)}, ValueError, "offset must .* share the 12 output channels evenly, got 5"),
        ({"offset": OFFSET.astype(complex)}, TypeError, "offset must hold floats or integers, got complex"),
        ({"part_size": -5, "offset": None}, ValueError, "part_size must be between 1 and 4096"),
        ({"output_size": 0}, ValueError, "output_size must be between 1 and 4096"),
        ({"offset": torch.zeros(3, 2, 2, 2)}, TypeError, "offset must be a NumPy array like input, or None"),
        ({"offset": None, "boxes": BOXES[0, 0, ...]}, ValueError, r"boxes must have shape \(K, 5\)"),
        ({"sample_per_part": 0}, ValueError, "sample_per_part must be between 1 and 1024, got 0"),
        ({"trans_std": np.nan}, ValueError, "trans_std must be finite, got nan"),
        ({"layout": "CHW"}, ValueError, "layout must be 'NCHW' or 'NHWC'"),
    ],
)
def test_what_deformable_pooling_refuses(changes, error, message):
    with pytest.raises(error, match=f"^deform_ps_roi_pool: {message}"):
        regionops.deform_ps_roi_pool(**{"input": MAPS, "boxes": BOXES, "offset": OFFSET, "output_size": 2} | changes)


def test_other_errors():
    for operator in regionops.ps_roi_pool, regionops.ps_roi_align:
        with pytest.raises(ValueError, match=rf"{operator.__name__}: .* multiple of 9 for output_size \(3, 3\), got"):
            operator(MAPS, BOXES, 3)
    with pytest.raises(ValueError, match="ps_roi_align: sampling_ratio must be at most 1024, got 1025"):
        regionops.ps_roi_align(MAPS, BOXES, 2, 1.0, 1025)
    with pytest.raises(ValueError, match="deform_ps_roi_pool: offset must be on the device of input"):
        regionops.deform_ps_roi_pool(to_torch(MAPS), to_torch(BOXES), to_torch(OFFSET, "meta"), 2)
    maps, boxes, offset = (
        torch.empty(shape, device="meta") for shape in ((1, 4096, 1, 1), (2**20, 5), (2**20, 8192, 1, 1))
    )
    with pytest.raises(ValueError, match="at most 2147483647 bins in all boxes and classes together"):
        regionops.deform_ps_roi_pool(maps, boxes, offset, 1)
