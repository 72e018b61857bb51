"""The deformable convolutions and attention of `mmcv._ext`, called as mmcv's Python calls them."""

import pytest
import torch
from torch.testing import assert_close

from regionops.compat import mmcv as ext
from tests.compat.mmcv_calls import assert_as_recorded, random, recorded, unwritten


@pytest.mark.parametrize("by_name", [True, False], ids=["by name", "by position"])
def test_plain_convolution_as_recorded(by_name, device):
    data, options = recorded("mmcv_conv_groups", device)
    maps, offset, weight, grad_output = (data[each] for each in ("input", "offset", "weight", "grad_output"))
    pairs = {"k": weight.shape[2:], "d": options["stride"], "pad": options["padding"], "dilation": options["dilation"]}
    sizes = {name + axis: pair["HW".index(axis)] for name, pair in pairs.items() for axis in "WH"}
    sizes |= {"group": options["groups"], "deformable_group": options["deform_groups"]}

    def call(function, *tensors, **more):
        named = sizes | more | {"im2col_step": 2}
        return function(*tensors, **named) if by_name else function(*tensors, *named.values())

    output, scratch = unwritten(grad_output), maps.new_empty(0)
    grad_input, grad_offset, grad_weight = map(torch.zeros_like, (maps, offset, weight))
    call(ext.deform_conv_forward, maps, weight, offset, output, scratch, scratch)
    call(ext.deform_conv_backward_input, maps, offset, grad_output, grad_input, grad_offset, weight, scratch)
    call(ext.deform_conv_backward_parameters, maps, offset, grad_output, grad_weight, scratch, scratch, scale=1)
    for name, result in ("output", output), ("grad_input", grad_input), ("grad_offset", grad_offset):
        assert_as_recorded(result, data[name])
    assert_as_recorded(grad_weight, data["grad_weight"])


def modulated(maps, weight, bias, offset, mask, grad_output, stride=1):
    """The result, and the gradients of the five tensors."""
    pairs = {"kernel": 3, "stride": stride, "pad": 1, "dilation": 1}
    sizes = {f"{name}_{axis}": size for name, size in pairs.items() for axis in "hw"}
    sizes |= {"group": 1, "deformable_group": 1, "with_bias": bias.numel() > 0}
    output, scratch = unwritten(grad_output), maps.new_empty(0)
    gradients = [torch.zeros_like(each) for each in (maps, weight, bias, offset, mask)]
    ext.modulated_deform_conv_forward(maps, weight, bias, scratch, offset, mask, output, scratch, **sizes)
    ext.modulated_deform_conv_backward(
        maps, weight, bias, scratch, offset, mask, scratch, *gradients, grad_output, **sizes
    )
    return [output, *gradients]


NAMES = "input", "weight", "bias", "offset", "mask"


@pytest.mark.parametrize("autocast", [False, True])
def test_modulated_convolution_as_recorded(autocast, device):
    """With zero offsets, so that the samples at -1 have no slope. Autocast leaves a compiled function alone."""
    data, _ = recorded("mmcv_conv_modulated_zero_offsets", device)
    with torch.autocast(device, enabled=autocast):
        results = modulated(*(data[name] for name in NAMES), data["grad_output"])
    assert_as_recorded(results, [data["output"], *(data[f"grad_{name}"] for name in NAMES)])


def test_each_image_reads_the_start_of_offsets_that_are_too_large(device):
    """As in DyHead, where they are slices of one tensor and were predicted for a finer level."""
    maps, weight, bias = random(2, 4, 8, 10, device=device), random(5, 4, 3, 3, device=device), random(0, device=device)
    large, grad_output = random(2, 27, 8, 10, device=device).split([18, 9], 1), random(2, 5, 4, 5, device=device)
    read = [each.flatten(1)[:, : each.shape[1] * 20].reshape(2, -1, 4, 5) for each in large]
    got, wanted = (modulated(maps, weight, bias, *samples, grad_output, stride=2) for samples in (large, read))
    assert_close(got[:4], wanted[:4], rtol=0, atol=0)
    for padded, gradient in zip(got[4:], wanted[4:], strict=True):
        assert_close(padded.flatten(1)[:, : gradient[0].numel()], gradient.flatten(1), rtol=0, atol=0)
        assert not padded.flatten(1)[:, gradient[0].numel() :].any()


def test_offsets_that_are_too_small_are_refused():
    data, _ = recorded("mmcv_conv_modulated_zero_offsets", "cpu")
    data["offset"] = data["offset"][:, :, 1:]
    with pytest.raises(ValueError, match=r"modulated_deform_conv_forward: offset must have shape .* or be larger"):
        modulated(*(data[name] for name in NAMES), data["grad_output"])


@pytest.mark.parametrize("name", ["basic", "borders", "whole_cells"])
def test_attention_as_recorded(name, device):
    data, _ = recorded(f"mmcv_attention_{name}", device)
    names, shapes = ("value", "sampling_locations", "attention_weights"), data["value_spatial_shapes"]
    value, *samples = (data[each] for each in names)
    inputs = value, shapes, shapes.prod(1).cumsum(0) - shapes.prod(1), *samples
    gradients = [torch.zeros_like(data[each]) for each in names]
    assert_as_recorded(ext.ms_deform_attn_forward(*inputs, im2col_step=64), data["output"])
    assert ext.ms_deform_attn_backward(*inputs, data["grad_output"], *gradients, im2col_step=64) is None
    assert_as_recorded(gradients, [data[f"grad_{each}"] for each in names])
