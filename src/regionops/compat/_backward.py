"""An operator's backward pass as a plain call, which is how the PyTorch extensions offer it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from regionops.core.op import Op
from regionops.core.primitive import Options
from regionops.frameworks.settings import resolve_backend
from regionops.frameworks.torch import autograd
from regionops.frameworks.torch.namespace import DTYPE_NAMES, DTYPES
from regionops.runtime.spec import Spec, arithmetic_type


def backward(
    op: Op[Options, Any, Any],
    options: Options,
    grad_output: Tensor,
    tensors: Sequence[Tensor],
    needs_grad: Sequence[bool],
) -> list[Tensor]:
    """The needed gradients of the op's inputs. The op must save none of its outputs."""
    specs = tuple(Spec(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]) for tensor in tensors)
    run = partial(autograd.run_backward, resolve_backend(op.forward.operator, None))
    pack = op.forward.inputs.pack  # `saved_arrays` would do, but older releases of `torch.compile` cannot trace it
    saved = op.save(pack(needs_grad), pack(tensors), op.forward.outputs.pack([None] * op.output_count))
    gradients = op.gradients(run, options, needs_grad, specs, saved, grad_output)
    return [gradient for gradient in gradients if gradient is not None]


def as_geometry(tensor: Tensor, maps: Tensor) -> Tensor:
    """Boxes, offsets or a mask in the type that the kernels compute with for these maps."""
    return tensor.to(DTYPES[arithmetic_type(DTYPE_NAMES[maps.dtype])])
