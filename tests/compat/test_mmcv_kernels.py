"""mmcv's max RoI align and deformable RoI pooling, which have kernels of their own, against plain loops."""

import json
import math

import numpy as np
import pytest
import torch

from regionops.compat.mmcv import _max_align
from regionops.compat.mmcv._deform_roi_pool import deform_roi_pool_backward, deform_roi_pool_forward
from tests.ops.common.pooling import problem
from tests.support.drawing import assert_same
from tests.support.engines import ENGINES, NUMBA, TRITON, from_torch, name_of, to_torch
from tests.support.marks import only
from tests.support.paths import DATA
from tests.support.tolerances import assert_close

PORTABLE = next(engine for engine in ENGINES if engine.name == "torch-portable")


@pytest.fixture(params=[NUMBA, TRITON, PORTABLE], ids=name_of)
def engine(request, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", request.param.backend)
    with request.param.context():
        yield request.param


def max_align(engine, maps, rois, grad_output, *settings):
    maps, rois, grad_output = (to_torch(each, engine.device) for each in (maps, rois, grad_output))
    output, argmax_y, argmax_x, grad_input = map(torch.zeros_like, (grad_output, grad_output, grad_output, maps))
    _max_align.forward(maps, rois, output, argmax_y, argmax_x, *output.shape[2:], *settings)
    _max_align.backward(grad_output, rois, argmax_y, argmax_x, grad_input, *output.shape[2:], *settings)
    return [*map(from_torch, (output, grad_input))]


def deform_pool(engine, maps, rois, offset, grad_output, *settings):
    maps, rois, offset, grad_output = (to_torch(each, engine.device) for each in (maps, rois, offset, grad_output))
    output, grad_input, grad_offset = map(torch.zeros_like, (grad_output, maps, offset))
    deform_roi_pool_forward(maps, rois, offset, output, *output.shape[2:], *settings)
    deform_roi_pool_backward(grad_output, maps, rois, offset, grad_input, grad_offset, *output.shape[2:], *settings)
    return [*map(from_torch, (output, grad_input, grad_offset))]


def _samples(image, start, size, sampling_ratio):
    """A bin's samples, as `(C, samples)` in row-major order. `start` and `size` are `(x, y)`."""
    axes = []
    for axis, length in enumerate(image.shape[:0:-1]):
        count = sampling_ratio or max(math.ceil(size[axis]), 0)
        position = start[axis] + (torch.arange(count, dtype=torch.float64) + 0.5) * size[axis] / count
        clamped = torch.where(
            (position >= 0) & (position < length - 1), position, position.detach().clamp(0, length - 1)
        )
        before, fraction = clamped.detach().floor().long(), clamped - clamped.detach().floor()
        pixels = torch.arange(length)[:, None]
        weights = (pixels == before) * (1 - fraction) + (pixels == before + 1) * fraction
        axes.append(weights * ((position >= -1) & (position <= length)))
    return (axes[1].T @ image @ axes[0]).flatten(1)


def reference(reduce, maps, rois, offset, grad_output, scale, sampling_ratio, aligned=True, gamma=0.0):
    maps, offset = (torch.tensor(each.astype(np.float64), requires_grad=True) for each in (maps, offset))
    output = torch.zeros(grad_output.shape, dtype=torch.float64) + 0 * (maps.sum() + offset.nan_to_num(0, 0, 0).sum())
    for box, row, column in np.ndindex(len(rois), *grad_output.shape[2:]):
        image, shift = int(rois[box, 0]), offset[box, :, row, column]
        if image == -1 or not np.isfinite(rois[box]).all() or shift.isnan().any():
            output[box, :, row, column] = 0 if image == -1 else math.nan
            continue
        start, end = torch.tensor(rois[box, 1:].astype(np.float64) * scale - 0.5 * aligned).split(2)
        extent = end - start if aligned else (end - start).clamp(min=1)
        size = extent / torch.tensor(grad_output.shape[:1:-1])
        if shift.isfinite().all():
            start = start + torch.tensor([column, row]) * size + gamma * extent * shift
            if (samples := _samples(maps[image], start, size, sampling_ratio)).numel():
                output[box, :, row, column] = reduce(samples)
    gradients = torch.autograd.grad(output, (maps, offset), torch.tensor(grad_output.astype(np.float64)))
    return [each.detach().numpy() for each in (output, *gradients)]


def largest(samples):
    return samples.max(1).values


def awkward_problem(dtype, size=(3, 2), channels=5):
    maps, rois, grad_output = problem(0, (2, channels, 7, 10), size, 0.5, dtype, awkward=True)
    rois[0, 0], rois[1, 2] = -1, math.nan
    return maps, rois, grad_output


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(2, True), (0, False), (0, True)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@only("triton-interpreter", dtype=["float32"], aligned=[True])
def test_max_align(engine, sampling_ratio, aligned, dtype):
    maps, rois, grad_output = awkward_problem(dtype)
    rois[:, 1:] += 1 / 64  # off the map's edges, where the two ways of rounding a position could differ
    expected = reference(largest, maps, rois, np.zeros((len(rois), 2, 3, 2)), grad_output, 0.5, sampling_ratio, aligned)
    assert_close(max_align(engine, maps, rois, grad_output, 0.5, sampling_ratio, aligned), expected)


def test_max_align_gives_ties_to_the_first_sample_and_passes_nan_on(engine):
    maps = np.float32([[[0, 0, 0, 0]], [[-2e4, -3e4, -4e4, -5e4]], [[1, 2, math.nan, 3]]])[None]
    rois = np.float32([[0, 0, 0, 4, 1], [0, -40, 0, 4, 1], [0, 0, 0, 1e6, 1]])
    output, grad_input = max_align(engine, maps, rois[:2], np.ones((2, 3, 1, 1), "f"), 1.0, 0, True)
    assert_same([output[:, :, 0, 0]], [[[0, -2e4, math.nan], [0, 0, math.nan]]])
    assert grad_input[0, :2, 0].tolist() == [[1, 0, 0, 0], [1, 0, 0, 0]]
    assert max_align(engine, maps, rois[2:], np.ones((1, 3, 1, 1), "f"), 1.0, 0, True)[0][0, :2].tolist() == [[[0]]] * 2


@only("triton-interpreter", engine=[])
def test_max_align_gives_mmcvs_recorded_results(engine):
    recorded = np.load(DATA / "mmcv_align_max.npz")
    params = json.loads(str(recorded["params"]))
    settings = params["spatial_scale"], params["sampling_ratio"], params["aligned"]
    results = max_align(engine, recorded["input"], recorded["rois"], recorded["grad_output"], *settings)
    for result, name in zip(results, ("output", "grad_input"), strict=True):
        np.testing.assert_allclose(result, recorded[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sampling_ratio", [2, 0])
@pytest.mark.parametrize(("dtype", "channels"), [("float32", 5), ("float64", 40)])
@only("triton-interpreter", dtype=["float32"])
def test_deformable_pooling(engine, sampling_ratio, dtype, channels):
    """One box keeps its samples on whole coordinates, where the derivative is the forward difference."""
    maps, rois, grad_output = awkward_problem(dtype, channels=channels)
    offset = 3 * np.random.default_rng(0).normal(size=(len(rois), 2, 3, 2)).astype(dtype)
    rois[2], offset[2], offset[3, 0, 0, 0], offset[3, 1, 1, 1] = (1, 0, 0, 8, 12), 0, math.nan, math.inf
    expected = reference(
        lambda samples: samples.mean(1), maps, rois, offset, grad_output, 0.5, sampling_ratio, gamma=0.1
    )
    assert expected[2][2].all()
    assert_close(deform_pool(engine, maps, rois, offset, grad_output, 0.5, sampling_ratio, 0.1), expected)


@only("triton-interpreter", engine=[])
def test_each_of_22_bins_has_its_own_offset_and_none_is_a_zero_one(engine):
    maps, rois, grad_output = problem(1, (1, 2, 9, 9), (22, 1), 1, count=1)
    rois[0], offset = (0, 1.2, 1.3, 7.1, 7.7), np.random.default_rng(0).normal(size=(1, 2, 22, 1)).astype("f")
    for given, shifts in (offset, offset), (offset[:0], 0 * offset):
        expected = reference(lambda samples: samples.mean(1), maps, rois, shifts, grad_output, 1, 0, gamma=0.1)
        assert_close(deform_pool(engine, maps, rois, given, grad_output, 1.0, 0, 0.1)[: 2 + len(given)], expected)


def test_offsets_of_another_shape_are_refused():
    tensors = torch.ones(1, 2, 4, 4), torch.zeros(3, 5), torch.ones(3, 2, 1, 1), torch.ones(3, 2, 2, 2)
    with pytest.raises(ValueError, match=r"deform_roi_pool: offset must have shape \(3, 2, 2, 2\)"):
        deform_roi_pool_forward(*tensors, 2, 2, 1.0, 0, 0.1)
