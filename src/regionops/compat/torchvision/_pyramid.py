"""`MultiScaleRoIAlign`. What its `forward` calls is also TorchScript."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import regionops
from regionops.compat.torchvision._arguments import as_rois, for_every_image, widened
from regionops.compat.torchvision._functions import roi_align
from regionops.ops.common.arguments import height_and_width

if TYPE_CHECKING:
    _Base = nn.Module
else:
    try:
        # The constructors of torchvision's detectors take no other type.
        from torchvision.ops import MultiScaleRoIAlign as _Base
    except (ImportError, RuntimeError):  # the second, if it was built for another PyTorch
        _Base = nn.Module


class LevelMapper:
    """Equation 1 of "Feature Pyramid Networks" (Lin et al., 2017), with torchvision's names for its constants."""

    def __init__(self, k_min: int, k_max: int, s0: int, lvl0: int, eps: float) -> None:
        self.k_min, self.k_max, self.s0, self.lvl0, self.eps = k_min, k_max, s0, lvl0, eps

    def __call__(self, boxlists: list[Tensor]) -> Tensor:
        """Each box's level, counted from the finest."""
        x1, y1, x2, y2 = widened(torch.cat(boxlists)).unbind(1)
        octaves = (((x2 - x1) * (y2 - y1)).sqrt() / self.s0).log2()
        return (octaves + self.lvl0 + self.eps).floor().clamp(self.k_min, self.k_max).long() - self.k_min


@torch.fx.wrap
def pool(
    maps: list[Tensor],
    boxes: list[Tensor],
    output_size: list[int],
    sampling_ratio: int,
    scales: list[float],
    mapper: LevelMapper,
) -> Tensor:
    if len(maps) == 1:
        return roi_align(maps[0], boxes, output_size, scales[0], sampling_ratio)
    if not _is_regular(maps, scales, mapper):
        return _pool_each_level(maps, as_rois(boxes, maps[0]), mapper(boxes), output_size, sampling_ratio, scales)
    if not torch.jit.is_scripting():
        boxes = for_every_image(boxes, maps[0])
        return regionops.multiscale_roi_align(
            maps, boxes, output_size, scales, sampling_ratio, canonical_scale=mapper.s0, canonical_level=mapper.lvl0
        )
    rois, (height, width) = as_rois(boxes, maps[0]), output_size
    return torch.ops.regionops.multiscale_roi_align(
        maps, rois, height, width, scales, "NCHW", sampling_ratio, False, float(mapper.s0), mapper.lvl0, "auto"
    )


def _is_regular(maps: list[Tensor], scales: list[float], mapper: LevelMapper) -> bool:
    """Whether the mapper is the usual one, and the maps are of one type and are its levels: all, and each once."""
    if not isinstance(mapper, LevelMapper):
        return False
    levels = [math.ldexp(1.0, -level) for level in range(mapper.k_min, mapper.k_max + 1)]
    return mapper.eps == 1e-6 and scales == levels and all([each.dtype == maps[0].dtype for each in maps])  # noqa: C419


def _pool_each_level(
    maps: list[Tensor], rois: Tensor, levels: Tensor, output_size: list[int], sampling_ratio: int, scales: list[float]
) -> Tensor:
    """Every map gets all the boxes, with those of other levels as padding, so that no step waits for the GPU."""
    pooled = maps[0].new_zeros(())
    for level, (features, scale) in enumerate(zip(maps, scales)):  # noqa: B905 (TorchScript has no `strict`)
        own = torch.where((levels == level)[:, None], rois, -1.0)
        pooled = pooled + roi_align(features, own, output_size, scale, sampling_ratio).to(pooled.dtype)
    return pooled


class MultiScaleRoIAlign(_Base):
    """`torchvision.ops.MultiScaleRoIAlign`. If torchvision is installed, this is a subclass of the original.

    The first call sets `scales`. Each scale is the ratio of a feature map's size to the images' size, rounded to a
    power of two. The ratio is taken along the side that padding has changed less.
    """

    scales: list[float] | None
    map_levels: LevelMapper | None

    def __init__(
        self,
        featmap_names: list[str],
        output_size: int | Sequence[int],
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ) -> None:
        nn.Module.__init__(self)
        self.featmap_names, self.sampling_ratio = featmap_names, sampling_ratio
        self.output_size = height_and_width("MultiScaleRoIAlign", "output_size", output_size)
        self.canonical_scale, self.canonical_level = canonical_scale, canonical_level
        self.scales = self.map_levels = None

    def forward(self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]) -> Tensor:
        maps = _chosen(x, self.featmap_names)
        scales, mapper = self.scales, self.map_levels
        if scales is None or mapper is None:
            scales, mapper = _infer_levels(maps, image_shapes, self.canonical_scale, self.canonical_level)
            self.scales, self.map_levels = scales, mapper
        return pool(maps, boxes, list(self.output_size), self.sampling_ratio, scales, mapper)

    def extra_repr(self) -> str:
        return (
            f"featmap_names={self.featmap_names}, output_size={self.output_size}, sampling_ratio={self.sampling_ratio}"
        )


@torch.fx.wrap
def _chosen(x: dict[str, Tensor], names: list[str]) -> list[Tensor]:
    maps: list[Tensor] = []
    for name, features in x.items():
        if name in names:
            maps.append(features)
    if len(maps) == 0:
        raise ValueError(f"MultiScaleRoIAlign: x must have one of {names}, got {list(x.keys())}")
    return maps


@torch.fx.wrap
def _infer_levels(
    maps: list[Tensor], image_shapes: list[tuple[int, int]], canonical_scale: int, canonical_level: int
) -> tuple[list[float], LevelMapper]:
    if len(image_shapes) == 0:
        raise ValueError("MultiScaleRoIAlign: image_shapes must have a (height, width) for each image, got none")
    height, width = max([shape[0] for shape in image_shapes]), max([shape[1] for shape in image_shapes])
    levels = [level_of(features, height, width) for features in maps]
    scales = [math.ldexp(1.0, -level) for level in levels]
    return scales, LevelMapper(levels[0], levels[-1], canonical_scale, canonical_level, 1e-6)


def level_of(features: Tensor, height: int, width: int) -> int:
    """The base-2 logarithm of a map's stride. Padding makes it seem smaller, so the less padded side counts."""
    stride = max(height / features.shape[-2], width / features.shape[-1])
    return math.floor(math.log(stride) / math.log(2.0) + 0.5)
