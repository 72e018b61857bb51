"""Multi-scale deformable attention as a module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from regionops.core.check import Check
from regionops.frameworks.torch import TORCH
from regionops.ops.common import arguments
from regionops.ops.ms_deform_attn.api import attend_around, initial_offsets
from regionops.ops.ms_deform_attn.shapes import Names, check_layer_inputs

_INPUTS = "query", "reference_points", "input_flatten", "input_padding_mask"
_NAMES = Names("input_flatten", "input_spatial_shapes")


class MSDeformAttn(nn.Module):
    """Multi-scale deformable attention with its four linear layers.

    This is the attention module of "Deformable DETR" (Zhu et al., 2020). It projects the feature pyramid, predicts
    sampling offsets and attention weights from each query, calls [`regionops.ms_deform_attn`][], and projects the
    result. The arguments, parameters and initial values are those of the original module, so the original's checkpoints
    load.

    Offsets, sampling locations and the softmax are computed in float32, even under autocast or with half-precision
    parameters.

    Args:
        d_model: The number of channels of the queries, the feature maps and the output.
        n_levels: The number of levels in the feature pyramid.
        n_heads: The number of attention heads. It must divide `d_model`.
        n_points: The number of points that each head samples on each level.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        backend: `"kernel"`, `"portable"`, or `None` for the fastest backend that can run.

    Shape:
        - `query`: `(N, Q, d_model)`.
        - `reference_points`: `(N, Q, n_levels, 2)` points `(x, y)`, or `(N, Q, n_levels, 4)` boxes `(cx, cy, w, h)`, as
          fractions of a level's width and height. Any of the first three sizes may be 1.
        - `input_flatten`: `(N, S, d_model)`, the pixels of all levels, each level in row-major order.
        - `input_spatial_shapes`: each level's `(height, width)`, as a list or as an `(n_levels, 2)` tensor.
        - `input_level_start_index`: ignored, since it follows from the shapes.
        - `input_padding_mask`: optional `(N, S)` bools, true for the pixels that count as zero.
        - Output: `(N, Q, d_model)`.

    Attributes:
        sampling_offsets: Maps `d_model` to `2 * n_heads * n_levels * n_points` channels. Its weight starts at zero. Its
            initial bias gives each head its own direction, and puts point `p` at `p + 1` steps in that direction.
        attention_weights: Maps `d_model` to `n_heads * n_levels * n_points` channels. Its weight and bias start at
            zero, so all points start with equal attention.
        value_proj: Maps `d_model` to `d_model` channels. Its weight starts Xavier-uniform, and its bias at zero.
        output_proj: Has the shape and initialisation of `value_proj`.

    Examples:
        >>> import torch
        >>> from regionops.torch import MSDeformAttn
        >>> attention = MSDeformAttn(d_model=32, n_levels=2, n_heads=4)
        >>> query, reference_points = torch.randn(1, 10, 32), torch.rand(1, 10, 2, 2)
        >>> pyramid = torch.randn(1, 8 * 8 + 4 * 4, 32)
        >>> attention(query, reference_points, pyramid, [(8, 8), (4, 4)]).shape
        torch.Size([1, 10, 32])
    """

    class _UnroundedLinear(nn.Linear):
        """Computes in float32 at least. It is a layer, so that hooks and adapters still see the call."""

        __module__ = "regionops.torch"  # as pickles name it

        def forward(self, input: Tensor) -> Tensor:
            dtype, kind = torch.promote_types(self.weight.dtype, torch.float32), input.device.type
            operands = input.to(dtype), self.weight.to(dtype), self.bias.to(dtype)
            if kind == "meta" or not torch.is_autocast_enabled(kind):
                return functional.linear(*operands)
            with torch.autocast(kind, enabled=False):
                return functional.linear(*operands)

    def __init__(
        self,
        d_model: int = 256,
        n_levels: int = 4,
        n_heads: int = 8,
        n_points: int = 4,
        *,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.d_model = arguments.count(name, "d_model", d_model)
        self.n_levels = arguments.count(name, "n_levels", n_levels)
        self.n_heads = arguments.count(name, "n_heads", n_heads)
        self.n_points = arguments.count(name, "n_points", n_points)
        if self.d_model % self.n_heads:
            raise ValueError(f"{name}: n_heads must divide d_model, {self.d_model}, got {self.n_heads}")
        self.backend = backend

        samples = self.n_heads * self.n_levels * self.n_points
        self.sampling_offsets = self._UnroundedLinear(self.d_model, 2 * samples, device=device, dtype=dtype)
        self.attention_weights = nn.Linear(self.d_model, samples, device=device, dtype=dtype)
        self.value_proj = nn.Linear(self.d_model, self.d_model, device=device, dtype=dtype)
        self.output_proj = nn.Linear(self.d_model, self.d_model, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for projection in self.value_proj, self.output_proj:
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)
        for parameter in self.sampling_offsets.weight, self.attention_weights.weight, self.attention_weights.bias:
            nn.init.zeros_(parameter)
        bias = self.sampling_offsets.bias
        with torch.no_grad():
            bias.copy_(bias.new_tensor(initial_offsets(self.n_heads, self.n_levels, self.n_points)))

    def _reset_parameters(self) -> None:
        """The name by which Deformable DETR's transformer and its descendants call it."""
        self.reset_parameters()

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor | Sequence[Sequence[int]],
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend to the pyramid from each query. The class's docstring gives the shapes."""
        name, given = type(self).__name__, (query, reference_points, input_flatten, input_padding_mask)
        for argument, tensor in zip(_INPUTS, given, strict=True):
            if tensor is not None or argument != "input_padding_mask":
                arguments.array(name, argument, tensor, TORCH, "the parameters")
                arguments.check_device(name, argument, tensor, TORCH, "query", query)
        check_layer_inputs(Check(name), _INPUTS, given, self.n_levels, self.d_model)

        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            if input_padding_mask.dtype != torch.bool:
                raise TypeError(f"{name}: input_padding_mask must hold bools, got {input_padding_mask.dtype}")
            value = value.masked_fill(input_padding_mask.unsqueeze(2), 0)
        value = value.unflatten(2, (self.n_heads, self.d_model // self.n_heads))
        dtype = torch.promote_types(value.dtype, torch.float32)
        offsets = self.sampling_offsets(query).to(dtype).unflatten(2, (self.n_heads, self.n_levels, 2 * self.n_points))
        logits = self.attention_weights(query).unflatten(2, (self.n_heads, self.n_levels * self.n_points))
        weights = logits.softmax(3, dtype).unflatten(3, (self.n_levels, self.n_points))
        attended = attend_around(
            name, value, input_spatial_shapes, reference_points, offsets, weights, self.backend, _NAMES
        )
        output: Tensor = self.output_proj(attended)
        return output

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, n_levels={self.n_levels}, n_heads={self.n_heads}, n_points={self.n_points}"
