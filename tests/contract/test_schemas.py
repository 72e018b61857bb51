"""Exported programs and TorchScript files store operators' names and arguments, so the schemas must not change."""

from functools import partial
from pathlib import Path

import pytest
import torch

import regionops
import regionops.torch
from regionops.compat import mxnet

SCHEMAS = Path(__file__).parents[1] / "data" / "stored" / "schemas.txt"


def test_the_registered_schemas_are_the_stored_ones():
    registered = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("regionops::")]
    assert sorted(registered) == sorted(SCHEMAS.read_text().splitlines())


random = partial(torch.randn, generator=torch.Generator().manual_seed(0), requires_grad=True)
MAPS, COARSE_MAPS, PART_OFFSET = random(2, 36, 6, 7), random(2, 36, 3, 4), random(3, 2, 2, 3)
OFFSET, WEIGHT, BIAS, MASK = random(2, 12, 3, 5), random(4, 36, 3, 2), random(4), random(2, 6, 3, 5)
ROIS = torch.tensor([[0, 1.3, 0.6, 6.2, 5.1], [0, 4.4, 2.7, 15.2, 12.9], [1, -0.8, 1.9, 10.6, 9.3]], requires_grad=True)
SIZE = 2, 3

# Calls of the public functions.
roi_align = partial(regionops.roi_align, MAPS, ROIS, SIZE, 0.5, 4, False, box_grad=True)
prroi_pool = partial(regionops.prroi_pool, MAPS, ROIS, SIZE, 0.5)
roi_pool = partial(regionops.roi_pool, MAPS, ROIS, SIZE, 0.5)
ps_roi_pool = partial(regionops.ps_roi_pool, MAPS, ROIS, SIZE, 0.5)
ps_roi_align = partial(regionops.ps_roi_align, MAPS, ROIS, SIZE, 0.5, 4)
mxnet_ps_roi_pool = partial(mxnet.PSROIPooling, MAPS, ROIS, 0.5, output_dim=9, pooled_size=3, group_size=2)
deform_ps_roi_pool = partial(
    regionops.deform_ps_roi_pool, MAPS, ROIS, PART_OFFSET, SIZE, 0.5, group_size=(2, 1), trans_std=0.2
)
multiscale_roi_align = partial(
    regionops.multiscale_roi_align, [MAPS, COARSE_MAPS], ROIS, SIZE, (0.5, 0.25), 4, True, canonical_scale=32
)
deform_conv2d = partial(regionops.deform_conv2d, MAPS, OFFSET, WEIGHT, BIAS, (2, 1), (1, 0), (1, 2), MASK)

# The same settings, under the names that the schemas give them.
BINS = {"boxes": ROIS, "pooled_height": 2, "pooled_width": 3}
POOLING = BINS | {"spatial_scale": 0.5}
TO_MAPS = {"shape": MAPS.shape, "channels_last": False}
ALIGN = POOLING | {"sampling_ratio": 4, "aligned": False, "box_grad": True}
DEFORM = POOLING | {"offset": PART_OFFSET, "group_height": 2, "group_width": 1, "sample_per_part": 4, "trans_std": 0.2}
MXNET = POOLING | {"pooled_height": 3, "group_size": 2}
PYRAMID = (
    BINS
    | {"spatial_scales": [0.5, 0.25], "sampling_ratio": 4, "aligned": True, "canonical_scale": 32, "canonical_level": 4}
    | {"shapes": [*MAPS.shape, *COARSE_MAPS.shape], "channels_last": [False, False]}
)
CONVOLUTION = (
    {"input": MAPS, "offset": OFFSET, "weight": WEIGHT, "mask": MASK, "slope_at_border": True}
    | {"stride_height": 2, "stride_width": 1, "padding_height": 1, "padding_width": 0}
    | {"dilation_height": 1, "dilation_width": 2}
    | {"to_input": True, "to_offset": True, "to_weight": True, "to_bias": True, "to_mask": True}
)

# For each backward operator: the forward call, the tensors whose gradients it returns, and its own arguments.
BACKWARD_OPERATORS = {
    "_roi_align_map_gradient": (roi_align, [MAPS], ALIGN | TO_MAPS),
    "_roi_align_box_gradient": (roi_align, [ROIS], ALIGN | {"input": MAPS}),
    "_multiscale_roi_align_map_gradient": (multiscale_roi_align, [MAPS, COARSE_MAPS], PYRAMID),
    "_prroi_pool_map_gradient": (prroi_pool, [MAPS], POOLING | TO_MAPS),
    "_prroi_pool_box_gradient": (prroi_pool, [ROIS], POOLING | {"input": MAPS}),
    "_roi_pool_map_gradient": (roi_pool, [MAPS], POOLING | TO_MAPS),
    "_ps_roi_pool_map_gradient": (ps_roi_pool, [MAPS], POOLING | TO_MAPS),
    "_ps_roi_align_map_gradient": (ps_roi_align, [MAPS], POOLING | TO_MAPS | {"sampling_ratio": 4}),
    "_mxnet_ps_roi_pool_map_gradient": (mxnet_ps_roi_pool, [MAPS], MXNET | TO_MAPS),
    "_deform_ps_roi_pool_map_gradient": (deform_ps_roi_pool, [MAPS], DEFORM | TO_MAPS),
    "_deform_ps_roi_pool_offset_gradient": (deform_ps_roi_pool, [PART_OFFSET], DEFORM | {"input": MAPS}),
    "_deform_conv2d_gradients": (deform_conv2d, [MAPS, OFFSET, WEIGHT, BIAS, MASK], CONVOLUTION),
}


@pytest.mark.parametrize("name", BACKWARD_OPERATORS)
def test_a_backward_operator_called_by_keyword_gives_the_gradient_of_autograd(name):
    forward, tensors, arguments = BACKWARD_OPERATORS[name]
    output = forward()
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    expected = torch.autograd.grad(output, tensors, grad_output)
    assert all(gradient.any() for gradient in expected)

    operators, common = torch.ops.regionops, {"layout": "NCHW", "backend": "auto"}
    with torch.no_grad():
        if forward is roi_pool:
            _, argmax = operators.roi_pool_with_winners(input=MAPS, **POOLING, **common)
            arguments = arguments | {"winners": argmax}
        found = getattr(operators, name)(gradient=grad_output, **arguments, **common)
    torch.testing.assert_close([found] if isinstance(found, torch.Tensor) else found, expected, rtol=0, atol=0)


def test_attentions_operators_called_by_keyword_give_the_results_of_the_function():
    arrays = {
        "value": random(2, 23, 2, 4),
        "spatial_shapes": torch.tensor([(3, 5), (4, 2)]),
        "sampling_locations": random(2, 3, 2, 3, 2),
        "attention_weights": random(2, 3, 2, 3),
    }
    options, grad_output = {"points_per_level": [2, 1], "mode": "bilinear"}, random(2, 3, 8)
    output = regionops.ms_deform_attn(**arrays, **options)
    expected = (
        output,
        *torch.autograd.grad(output, [each for each in arrays.values() if each.requires_grad], grad_output),
    )

    arguments = arrays | options | {"like_grid_sample": False, "backend": "auto"}
    needs = {"needs_grad_value": True, "needs_grad_locations": True, "needs_grad_weights": True}
    with torch.no_grad():
        gradients = torch.ops.regionops._ms_deform_attn_backward(grad_output=grad_output, **arguments, **needs)
        found = torch.ops.regionops.ms_deform_attn(**arguments), *gradients
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
