"""The `lib.extensions.dcn` package of openseg.pytorch: its names, arguments, initial values and checkpoints.

It computes what `regionops.compat.dcn_v2` does on the CPU, whose functions describe the arguments.
"""

from torch import Tensor, nn

from regionops.compat._convolution import deform
from regionops.compat.dcn_v2._convolution import Convolution, DCNv2, offset_and_mask, predictor, zeroed
from regionops.compat.dcn_v2._pooling import Pooling, channels_as_read
from regionops.ops.common.arguments import flag
from regionops.ops.deform_conv.api import Pair

__all__ = [
    "DeformConv",
    "DeformConvFunction",
    "DeformRoIPooling",
    "DeformRoIPoolingFunction",
    "ModulatedDeformConv",
    "ModulatedDeformConvFunction",
    "ModulatedDeformConvPack",
    "ModulatedDeformRoIPoolingPack",
    "deform_conv_function",
]


def deform_conv_function(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    deform_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    """`dcn_v2_conv` with neither mask nor bias. `im2col_step` is ignored."""
    return deform("deform_conv_function", input, offset, None, weight, None, stride, padding, dilation, deform_groups)


class DeformConvFunction:
    """`deform_conv_function`, made with its settings and then called as `(input, offset, weight)`."""

    def __init__(
        self, stride: Pair, padding: Pair, dilation: Pair, deformable_groups: int = 1, im2col_step: int = 64
    ) -> None:
        self.stride, self.padding, self.dilation, self.deformable_groups = stride, padding, dilation, deformable_groups
        self.im2col_step = im2col_step

    def __call__(self, input: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.deformable_groups
        return deform(type(self).__name__, input, offset, None, weight, None, *settings)


class DeformConv(Convolution):
    """`deform_conv_function` with its weight, called as `(input, offset)`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        num_deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, num_deformable_groups)
        self.num_deformable_groups = int(num_deformable_groups)
        self.reset_parameters()

    def forward(self, input: Tensor, offset: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.num_deformable_groups
        return deform(type(self).__name__, input, offset, None, self.weight, None, *settings)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_deformable_groups={self.num_deformable_groups}"


class ModulatedDeformConvFunction:
    """`dcn_v2_conv`, made with its settings and then called as `(input, offset, mask, weight, bias)`."""

    def __init__(self, stride: Pair, padding: Pair, dilation: Pair = 1, deformable_groups: int = 1) -> None:
        self.stride, self.padding, self.dilation, self.deformable_groups = stride, padding, dilation, deformable_groups

    def __call__(self, input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.deformable_groups
        return deform(type(self).__name__, input, offset, mask, weight, bias, *settings)


class ModulatedDeformConv(DCNv2):
    """`DCNv2`, called as `(input, offset, mask)`. With `no_bias` the bias is still there and added, but not trained."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair = 1,
        deformable_groups: int = 1,
        no_bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups)
        self.stride, self.padding, self.dilation = map(_as_one_int, (self.stride, self.padding, self.dilation))
        self.no_bias = flag(type(self).__name__, "no_bias", no_bias)
        self.bias.requires_grad_(not self.no_bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.deformable_groups
        return deform(type(self).__name__, input, offset, mask, self.weight, self.bias, *settings)


class ModulatedDeformConvPack(ModulatedDeformConv):
    """A `ModulatedDeformConv` that predicts its own offsets and mask as `DCN` does. Called as `(input)`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair = 1,
        deformable_groups: int = 1,
        no_bias: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups, no_bias)
        self.conv_offset_mask = predictor(self)
        self.init_offset()

    def init_offset(self) -> None:
        zeroed(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input, *offset_and_mask(self.conv_offset_mask(input)))


class DeformRoIPooling(Pooling):
    """`dcn_v2_pooling` as a module, called as `(data, rois, offset)`."""

    def forward(self, data: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        return self._pool(data, rois, offset, self.no_trans)

    def _pool(self, input: Tensor, rois: Tensor, offset: Tensor | None, no_trans: bool) -> Tensor:
        return super()._pool(channels_as_read(input, self.output_dim, self.group_size), rois, offset, no_trans)


class DeformRoIPoolingFunction(DeformRoIPooling):
    """`dcn_v2_pooling`, made with its settings and then called as `(data, rois, offset)`, just as the module is."""


class ModulatedDeformRoIPoolingPack(DeformRoIPooling):
    """`DCNPooling` with one network for the offsets and another for the mask. Called as `(data, rois)`."""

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
            self.offset_fc = self._predictor(deform_fc_dim, hidden_layers=2, channels=2)
            self.mask_fc = self._predictor(deform_fc_dim, hidden_layers=1, channels=1).append(nn.Sigmoid())

    def forward(self, data: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        plain = self._pool(data, rois, None, no_trans=True)
        if self.no_trans:
            return plain
        offset, mask = self._predict(self.offset_fc, plain), self._predict(self.mask_fc, plain)
        return self._pool(data, rois, offset, no_trans=False) * mask


def _as_one_int(sizes: Pair) -> Pair:
    """The original's modulated layers hold ints, which callers may read. It has no unequal pairs."""
    return sizes if isinstance(sizes, int) or sizes[0] != sizes[1] else sizes[0]
