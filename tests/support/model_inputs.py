"""Tensors as a model has them, for the calls that `regionops warmup` must have compiled."""

from dataclasses import dataclass

import torch

import regionops
from regionops.ops.common.warmup import Setting


@dataclass
class ModelInputs:
    setting: Setting
    device: str
    height: int
    width: int
    count: int

    def __post_init__(self):
        self.dtype, self.layout = getattr(torch, self.setting.dtype), self.setting.layout
        self.size = self.setting.output_size
        self.corners, self.scores = self.rand(self.count, 4).cumsum(1) * 5, self.rand(self.count)
        self.rotated = (self.rand(self.count, 5) * 5).requires_grad_()
        self.rois = regionops.to_rois(self.corners[None]).requires_grad_()

    def rand(self, *shape):
        return torch.rand(shape, device=self.device)

    def maps(self, channels=None):
        values = self.rand(3, channels or self.setting.channels, self.height, self.width).to(self.dtype)
        if self.setting.memory != "NCHW":
            values = values.contiguous(memory_format=torch.channels_last)
        return (values.permute(0, 2, 3, 1) if self.layout == "NHWC" else values).requires_grad_()

    def pool(self, operator, channels=None):
        return operator(self.maps(channels), self.rois, self.size, 0.5, layout=self.layout)
