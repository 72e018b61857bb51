"""Tensors with the same values at other strides."""

import numpy as np
import torch


def _sliced(tensor):
    padded = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return padded[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def _misaligned_channels_last(tensor):
    order = (0, *range(2, tensor.ndim), 1)
    dense = tensor.permute(order)
    moved = tensor.new_empty(tensor.numel() + 1)[1:].view(dense.shape).copy_(dense)
    return moved.permute(*np.argsort(order))


REARRANGEMENTS = {
    "sliced": _sliced,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "channels-last": lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1),
    "misaligned": _misaligned_channels_last,
    "expanded": lambda tensor: tensor[:, :1].expand_as(tensor) if tensor.ndim == 4 else tensor,
}
