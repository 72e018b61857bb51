"""An operator's backward pass as a plain call, which is how the PyTorch extensions offer it."""

from collections.abc import Sequence

from torch import Tensor

import regionops.torch  # noqa: F401  (registers the kernels, for a backward pass that is being traced)
from regionops.frameworks.contract import Operator, Options
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.torch import autograd
from regionops.frameworks.torch.namespace import DTYPE_NAMES, DTYPES
from regionops.runtime.spec import Spec, arithmetic_type


def backward(
    operator: Operator, options: Options, grad_output: Tensor, tensors: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    """The wanted gradients of the forward kernel's tensors. The operator must keep none of its results."""
    specs = tuple(Spec(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]) for tensor in tensors)
    backend, kept = resolve_backend(operator.forward.operator, None), dict(operator.keep(wanted, tensors, ()))
    gradients = autograd.gradients(operator, options, backend, wanted, specs, grad_output, kept)
    return [gradient for gradient in gradients if gradient is not None]


def as_geometry(tensor: Tensor, maps: Tensor) -> Tensor:
    """Boxes, offsets or a mask in the type that the kernels compute with for these maps."""
    return tensor.to(DTYPES[arithmetic_type(DTYPE_NAMES[maps.dtype])])
