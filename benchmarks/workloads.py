"""The shapes that are measured, taken from real detectors and trackers."""

import math
from typing import NamedTuple

import torch


class Workload(NamedTuple):
    map_shape: tuple[int, int, int, int]
    stride: int
    box_count: int
    box_sides: tuple[int, int]
    """The range of the square root of a box's area, in pixels."""
    output_size: int
    sampling_ratio: int = -1

    def maps(self, dtype: torch.dtype, channels_last: bool, device: str) -> torch.Tensor:
        values = torch.randn(self.map_shape, generator=torch.Generator(device).manual_seed(0), device=device)
        return values.to(dtype, memory_format=torch.channels_last if channels_last else torch.contiguous_format)

    def boxes(self, device: str) -> torch.Tensor:
        """Log-uniform in size and in aspect (0.5 to 2), uniform in position, and shared equally by the images."""
        images, _, height, width = self.map_shape
        generator = torch.Generator().manual_seed(1)

        def log_uniform(low: float, high: float) -> torch.Tensor:
            return torch.empty(self.box_count).uniform_(math.log(low), math.log(high), generator=generator).exp()

        side, stretch = log_uniform(*self.box_sides), log_uniform(0.5, 2).sqrt()
        image_size = torch.tensor([width, height]) * self.stride
        size = torch.stack([side * stretch, side / stretch], 1).minimum(image_size)
        corner = torch.rand(self.box_count, 2, generator=generator) * (image_size - size)
        image = torch.arange(self.box_count) * images // self.box_count
        return torch.cat([image[:, None], corner, corner + size], 1).to(device)


WORKLOADS = {
    "box": Workload((2, 256, 200, 304), 4, 1024, (16, 112), 7, sampling_ratio=2),
    "c4": Workload((1, 1024, 50, 76), 16, 300, (32, 512), 14),
    "pyramid": Workload((2, 256, 200, 304), 4, 2000, (16, 700), 7, sampling_ratio=2),
    "masks": Workload((8, 1, 800, 1066), 1, 128, (16, 700), 28),
    "vgg": Workload((1, 512, 38, 50), 16, 300, (32, 512), 7),
    "rfcn": Workload((1, 1029, 38, 50), 16, 300, (32, 512), 7),
    "dcn": Workload((1, 256, 38, 50), 16, 300, (32, 512), 7),
    "tracker": Workload((1, 256, 36, 36), 8, 10, (40, 120), 5),
    "tiny": Workload((1, 8, 16, 16), 4, 4, (16, 32), 2, sampling_ratio=2),
}
