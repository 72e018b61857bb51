"""Active rotating filters (Zhou et al., 2017), in stock PyTorch: a filter's entries, permuted once for each rotation.

Filters are `(O, I, A, kh, kw)` for `A` orientations. `indices` is `(A, kh, kw, T)`, and says where each entry goes in
each of `T` rotations, counting from 1. The rotated filters are `(O * T, I * A, kh, kw)`.
"""

import math

from torch import Tensor
from torch.nn import functional

from regionops.compat._tensors import check_tensor, fill


def active_rotated_filter_forward(input: Tensor, indices: Tensor, output: Tensor) -> None:
    places, shape = _places("active_rotated_filter_forward", input, indices)
    rotated = input.new_zeros(*places.shape[:3], places.shape[3] + 2)
    rotated.scatter_(3, places, input.detach().flatten(2)[:, None].expand(places.shape))
    fill(output, rotated[..., 1:-1].reshape(shape))


def active_rotated_filter_backward(grad_output: Tensor, indices: Tensor, grad_input: Tensor) -> None:
    name = "active_rotated_filter_backward"
    places, shape = _places(name, grad_input, indices)
    check_tensor(name, "grad_output", grad_output, *shape)
    grad_rotated = functional.pad(grad_output.reshape(places.shape), [1, 1])
    grad_input.copy_(grad_rotated.gather(3, places).sum(1).reshape(grad_input.shape))


def _places(operator: str, filters: Tensor, indices: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`(O, T, I, entries)`, and the rotated filters' shape. A spare place at each end takes indices out of range."""
    check_tensor(operator, "the filters", filters, "O", "I", "A", "kh", "kw")
    check_tensor(operator, "indices", indices, *filters.shape[2:], "T")
    (outputs, inputs, orientations, *window), rotations = filters.shape, indices.shape[3]
    entries = orientations * math.prod(window)
    places = indices.flatten(0, 2).T.long().clamp(0, entries + 1)[None, :, None]
    return places.expand(outputs, rotations, inputs, entries), (outputs * rotations, inputs * orientations, *window)
