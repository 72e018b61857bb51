"""Deformable convolution exported to ONNX."""

import numpy as np
import pytest
import torch

import regionops
import regionops.torch
from tests.support.exporting import Exported
from tests.support.marks import only
from tests.support.versions import is_older, since

pytestmark = pytest.mark.onnx


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [(None, 0 if is_older("torch", "2.9") else 4), pytest.param(17, 0, marks=since("torch", "2.9", "a set below 18"))],
)
@only(opset=[None])
def test_onnx_convolution(device, opset, nodes):
    """`DeformConv` came with operator set 19, and the default of PyTorch 2.8 is 18."""

    def arrays(seed, images, height, width):
        random, sides = np.random.default_rng(seed), ((height + 1) // 2, width)
        shapes = (images, 6, height, width), (images, 36, *sides), (4, 3, 3, 2), (4,), (images, 18, *sides)
        maps, offset, *others = (random.normal(size=shape).astype(np.float32) for shape in shapes)
        offset[0] = offset[0].round() * 2  # on the border, and beyond
        return maps, offset, *others

    def convolve(maps, offset, weight, bias, mask):
        geometry = (2, 1), (1, 1), (1, 2)
        last = [array.permute(0, 2, 3, 1) for array in (maps, offset, mask)]
        return [
            regionops.deform_conv2d(maps, offset, weight, bias, *geometry, mask),
            regionops.deform_conv2d(maps, offset[:, :12], weight[:, :1].repeat(3, 1, 1, 1), None, *geometry),
            regionops.deform_conv2d(*last[:2], weight, None, *geometry, last[2], layout="NHWC"),
            layer(maps.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1).view(-1, 4),
        ]

    layer = regionops.torch.SelfDeformConv2d(6, 4, 3, padding=(2, 1), device=device)
    torch.nn.init.normal_(layer.offset_bias)
    free = [(0, 2, 3), (0, 2, 3), (), (), (0, 2, 3)]
    exported = Exported(convolve, device, arrays(0, 2, 9, 7), free, opset_version=opset)
    assert exported.nodes["DeformConv"] == nodes
    maps, offset, *others = arrays(1, 3, 6, 11)
    offset[1, 0, 1, 2] = offset[2, 7, 0, 0] = np.nan
    exported.check(maps, offset, *others)
    exported.check(*arrays(2, 1, 1, 1))
