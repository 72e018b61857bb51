"""The inputs that compiled extensions get wrong, for every pooling operator. Refusals are in `test_errors.py`.

By default each engine runs the operators that their own families' tests do not already take through it.
"""

import numpy as np
import pytest
import torch

from tests.ops.common.cases import OPERATORS
from tests.support.engines import NUMBA, TRITON, each_engine
from tests.support.marks import only
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)


def named(*names):
    return [operator for operator in OPERATORS if operator.__name__ in names]


AVERAGES = named("roi_align", "multiscale_roi_align", "prroi_pool", "ps_roi_align")


@each_engine
@only("triton-interpreter", "jax-gpu-portable", operator=named("ps_roi_align"))
@only("jax", "tensorflow", operator=named("ps_roi_align", "multiscale_roi_align"))
def test_a_good_box_among_padding_broken_and_huge_ones(engine, operator):
    random = np.random.default_rng(0)
    maps, good = random.normal(size=(1, 12, 8, 8)).astype("f4"), [0, 1, 1, 6, 6]
    broken = [[0, np.nan, 1, 6, 6], [0, 1, 1, np.inf, np.inf]]
    broken += [[index, *good[1:]] for index in (1, 1e6, -2, 0.5) if not engine.sees_values]
    boxes = np.float32([good, [0, 0, 0, 1e30, 1e30], [-1, *good[1:]], *broken])
    gradient = np.full((len(boxes), *operator(maps, boxes[:1], 2).shape[1:]), np.nan, "f4")
    gradient[0], gradient[1] = random.normal(size=gradient.shape[1:]), 0

    output, *gradients = engine(operator, maps, boxes, 2, gradient=gradient)
    assert np.isfinite(output[1]).all() and not output[2].any() and np.isnan(output[3:]).all()
    assert operator not in AVERAGES or abs(output[1]).max() < 1e-30
    alone = NUMBA(operator, maps, boxes[:1], 2, gradient=gradient[:1])
    assert_close([output[:1], *gradients[:1], *(each[:1] for each in gradients[1:])], alone)
    assert not any(each[1:].any() for each in gradients[1:])


def test_the_half_precision_mean_of_a_whole_image_of_ones(device, operator):
    """A float16 sum would stall at 2048. The box ends at the last pixel, beyond which `prroi_pool` reads zeros."""
    maps, boxes = np.ones((1, 1, 128, 128), np.float16), np.float32([[0, 0, 0, 127, 127]])
    assert (NUMBA if device == "cpu" else TRITON)(operator, maps, boxes, 1)[0].item() == 1


def test_the_tangent_of_a_map_that_rises_by_one_is_one(device, operator):
    maps = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)).to(device)
    boxes = torch.tensor([[0.0, 1, 1, 6, 6]], device=device)
    output, tangent = torch.func.jvp(lambda maps: operator(maps, boxes, 2), (maps,), (torch.ones_like(maps),))
    torch.testing.assert_close(output, operator(maps, boxes, 2))
    torch.testing.assert_close(tangent, torch.ones_like(output))


@only(operator=named("roi_align", "deform_ps_roi_pool"))
def test_more_than_two_billion_elements(device, operator):
    """Little but the last image is ever touched, so on the CPU the rest takes no memory."""
    maps = torch.empty(2049, 1, 1024, 1024, dtype=torch.float16, device=device)
    maps[-1] = 3
    boxes = torch.tensor([[2048.0, 1000, 1000, 1016, 1016]], device=device)
    assert operator(maps, boxes, 1).item() == 3
    if device == "cuda":
        (gradient,) = torch.autograd.grad(operator(maps.requires_grad_(), boxes, 1).sum(), maps)
        last = maps[-1:]
        (alone,) = torch.autograd.grad(operator(last, boxes * (boxes < 2048), 1).sum(), last)
        assert alone.any() and torch.equal(gradient[-1:], alone) and not gradient[:-1].any()

    # The same memory as one image of many channels, where offsets inside an image pass 2^31.
    maps, boxes[0, 0] = maps.detach().view(1, 2049, 1024, 1024), 0
    maps[..., 998:, 998:] = torch.arange(2049, device=device)[:, None, None]
    assert operator(maps, boxes, 1).flatten().tolist() == list(range(2049))


@pytest.mark.parametrize("side", [8000, 1e5, 1e30])
def test_a_huge_box_costs_no_more_than_the_map(device, operator, side):
    """An array for each sample, or a step for each pixel that it claims, would never finish."""
    maps = torch.ones(1, 49, 8, 8, device=device)
    output = operator(maps, torch.tensor([[0, 0, 0, side, side]], device=device), 7).cpu()
    expected = operator(maps.cpu(), torch.tensor([[0, 0, 0, side, side]]), 7, backend="portable")
    torch.testing.assert_close(output, expected, rtol=1e-5, atol=0)
    assert not output[..., 1:, :].any() and not output[..., 1:].any()


def test_a_map_of_nans_gives_nans(device, operator):
    maps, boxes = torch.full((1, 4, 8, 8), torch.nan, device=device), torch.tensor([[0.0, 1, 1, 6, 6]], device=device)
    assert operator(maps, boxes, 2).isnan().all()
