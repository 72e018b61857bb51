"""What the functions that pool RoIs have in common."""

from typing import Any

from torch import Tensor

from regionops.compat._backward import as_geometry, backward
from regionops.compat._tensors import check_tensor, with_whole_indices
from regionops.core.op import Op
from regionops.core.primitive import Options


def as_boxes(operator: str, rois: Tensor, maps: Tensor, columns: int = 5) -> Tensor:
    """The RoIs with their image indices truncated, in the type that the kernels compute with for these maps."""
    check_tensor(operator, "the maps", maps, "N", "C", "H", "W")
    return as_geometry(with_whole_indices(operator, rois, columns).detach(), maps)


def fill_grad_input(
    op: Op[Options, Any, Any], options: Options, grad_output: Tensor, boxes: Tensor, grad_input: Tensor
) -> None:
    """mmcv does not keep the maps. Their gradient needs only their shape and type, which `grad_input` has too."""
    (gradient,) = backward(op, options, grad_output.to(grad_input.dtype), (grad_input, boxes), (True, False))
    grad_input.copy_(gradient)
