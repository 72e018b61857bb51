"""The two copies around the matrix product of a masked convolution, in stock PyTorch. They serve a single image."""

import torch
from torch import Tensor
from torch.nn import functional

from regionops.compat._tensors import check_tensor, fill


def masked_im2col_forward(
    im: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    col: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    """Each column of `col`, `(C * kernel_h * kernel_w, n)`, gets the window of one of the `n` pixels."""
    _check("masked_im2col_forward", im, mask_h_idx, mask_w_idx)
    rows = _taps(mask_h_idx - pad_h, kernel_h, im.shape[2])
    columns = _taps(mask_w_idx - pad_w, kernel_w, im.shape[3])
    fill(col, functional.pad(im.detach()[0], [1] * 4)[:, rows[:, None], columns[None]].flatten(0, 2))


def masked_col2im_forward(
    col: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, im: Tensor, height: int, width: int, channels: int
) -> None:
    """Each of the `n` pixels gets a column of `col`, `(channels, n)`. One that lies off the map is left out."""
    name = "masked_col2im_forward"
    _check(name, im, mask_h_idx, mask_w_idx)
    check_tensor(name, "im", im, 1, channels, height, width)
    check_tensor(name, "col", col, channels, len(mask_h_idx))
    framed = functional.pad(im[0], [1] * 4)
    framed[:, _taps(mask_h_idx, 1, height)[0], _taps(mask_w_idx, 1, width)[0]] = col.detach().to(im.dtype)
    im.copy_(framed[None, :, 1:-1, 1:-1])


def _check(operator: str, im: Tensor, rows: Tensor, columns: Tensor) -> None:
    check_tensor(operator, "im", im, 1, "C", "H", "W")
    check_tensor(operator, "mask_h_idx", rows, "n")
    check_tensor(operator, "mask_w_idx", columns, len(rows))


def _taps(starts: Tensor, size: int, length: int) -> Tensor:
    """`(size, n)` indices along one axis of a map with a frame of one pixel, which stands for all that lies off it."""
    return (starts + torch.arange(1, size + 1, device=starts.device)[:, None]).clamp(0, length + 1)
