"""DCNv2's deformable pooling, and the parts that openseg's shares with it."""

import itertools
from typing import cast

from torch import Tensor, nn

from regionops.compat._tensors import check_tensor, read_as, with_whole_indices
from regionops.compat.dcn_v2._convolution import offset_and_mask, zeroed
from regionops.ops.common.arguments import count, flag, number
from regionops.ops.ps_roi_pool.api import deform_ps_roi_pool


def dcn_v2_pooling(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
) -> Tensor:
    """`regionops.deform_ps_roi_pool`.

    Args:
        input: The maps, `(N, output_dim * group_size**2, H, W)`.
        rois: `(K, 5)` rows of `(image index, x1, y1, x2, y2)`. The index is truncated to an integer.
        offset: `(K, 2 * classes, part_size, part_size)`. Ignored with `no_trans`. Of a larger tensor, such as one
            with spare rows, the first numbers are read as if they had this shape.
        spatial_scale: Map pixels for each unit of the boxes' coordinates.
        pooled_size: The number of bins on each axis.
        output_dim: The number of output channels.
        no_trans: Whether to pool without offsets.
        group_size: The number of positions on each axis.
        part_size: The number of offsets on each axis, if it is not that of the bins.
        sample_per_part: Samples for each bin and axis.
        trans_std: How far an offset of 1 shifts a bin, as a fraction of the box. The default shifts nothing.

    Returns:
        `(K, output_dim, pooled_size, pooled_size)`.
    """
    settings = spatial_scale, pooled_size, output_dim, no_trans, group_size, part_size, sample_per_part, trans_std
    return _pool_as("dcn_v2_pooling", input, rois, offset, *settings)


def _pool_as(
    operator: str,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    group_size: int,
    part_size: int | None,
    sample_per_part: int,
    trans_std: float,
) -> Tensor:
    channels = count(operator, "output_dim", output_dim) * count(operator, "group_size", group_size) ** 2
    check_tensor(operator, "input", input, "N", channels, "H", "W")
    rois, pooled_size = with_whole_indices(operator, rois), count(operator, "pooled_size", pooled_size)
    is_rigid = flag(operator, "no_trans", no_trans)
    return deform_ps_roi_pool(
        input,
        rois,
        None if is_rigid else offset_as_read(operator, offset, rois, part_size or pooled_size),
        pooled_size,
        spatial_scale,
        group_size=group_size,
        part_size=part_size or None,
        sample_per_part=sample_per_part,
        trans_std=trans_std,
    )


def offset_as_read(operator: str, offset: Tensor | None, rois: Tensor, part_size: int) -> Tensor:
    """The originals take the number of classes from the offsets' shape, and nothing else."""
    check_tensor(operator, "offset", offset, "K", "2 * classes", "part_size", "part_size")
    offset, parts = cast(Tensor, offset), count(operator, "part_size", part_size)
    return read_as(operator, "offset", offset, (rois.shape[0], offset.shape[1] // 2 * 2, parts, parts), by_row=False)


def channels_as_read(data: Tensor, output_dim: int, group_size: int) -> Tensor:
    """openseg and DCNv2 for PyTorch 0.4 pass over spare channels, which later versions of DCNv2 refuse."""
    channels = output_dim * group_size**2
    return data[:, :channels] if isinstance(data, Tensor) and data.ndim == 4 and data.shape[1] > channels else data


class Pooling(nn.Module):
    """The settings of `dcn_v2_pooling`, for layers that differ in their arguments and in where offsets come from."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.spatial_scale = number(name, "spatial_scale", spatial_scale)
        self.pooled_size = count(name, "pooled_size", pooled_size)
        self.output_dim = count(name, "output_dim", output_dim)
        self.no_trans = flag(name, "no_trans", no_trans)
        self.group_size = count(name, "group_size", group_size)
        self.part_size = count(name, "part_size", part_size or pooled_size)
        self.sample_per_part = count(name, "sample_per_part", sample_per_part)
        self.trans_std = number(name, "trans_std", trans_std)

    def _pool(self, input: Tensor, rois: Tensor, offset: Tensor | None, no_trans: bool) -> Tensor:
        sizes = self.spatial_scale, self.pooled_size, self.output_dim
        settings = *sizes, no_trans, self.group_size, self.part_size, self.sample_per_part, self.trans_std
        return _pool_as(type(self).__name__, input, rois, offset, *settings)

    def _predictor(self, width: int, hidden_layers: int, channels: int) -> nn.Sequential:
        """Linear layers from a box's flattened bins to `channels` values for each bin, which start at zero."""
        name, bins = type(self).__name__, self.pooled_size**2
        if self.part_size > self.pooled_size:
            raise ValueError(f"{name}: part_size must be at most pooled_size, {self.pooled_size}, got {self.part_size}")
        widths = [self.output_dim * bins] + [count(name, "deform_fc_dim", width)] * hidden_layers
        layers = nn.Sequential()
        for inputs, outputs in itertools.pairwise(widths):
            layers.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
        return layers.append(zeroed(nn.Linear(widths[-1], channels * bins)))

    def _predict(self, predictor: nn.Module, pooled: Tensor) -> Tensor:
        predicted: Tensor = predictor(pooled.flatten(1))
        return predicted.reshape(pooled.shape[0], predicted.shape[1] // self.pooled_size**2, *pooled.shape[2:])

    def extra_repr(self) -> str:
        return (
            f"spatial_scale={self.spatial_scale}, pooled_size={self.pooled_size}, output_dim={self.output_dim}, "
            f"no_trans={self.no_trans}, group_size={self.group_size}, part_size={self.part_size}, "
            f"sample_per_part={self.sample_per_part}, trans_std={self.trans_std}"
        )


class DCNv2Pooling(Pooling):
    """`dcn_v2_pooling` as a module, called as `(input, rois, offset)`."""

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        return self._pool(input, rois, offset, self.no_trans)


class DCNPooling(DCNv2Pooling):
    """Pools without offsets, predicts offsets and a mask from the result, and pools again. Called as `(input, rois)`.

    The offsets start at zero and the mask at one half. With `no_trans` it has no parameters, and pools once.
    """

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
        deform_fc_dim: int = 1024,
    ) -> None:
        super().__init__(
            spatial_scale, pooled_size, output_dim, no_trans, group_size, part_size, sample_per_part, trans_std
        )
        self.deform_fc_dim = deform_fc_dim
        if not no_trans:
            self.offset_mask_fc = self._predictor(deform_fc_dim, hidden_layers=2, channels=3)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        plain = self._pool(input, rois, None, no_trans=True)
        if self.no_trans:
            return plain
        offset, mask = offset_and_mask(self._predict(self.offset_mask_fc, plain))
        return self._pool(input, rois, offset, no_trans=False) * mask
