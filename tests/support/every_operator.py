"""The families' cases together, for tests of a framework's own machinery and of what calls do to the process.

Arrays come as `{case name: {array name: array}}`. Maps are NHWC.
"""

import numpy as np
import torch

import regionops
from tests.support.case import Inputs, collect

CASES = {case.name: case for case in collect("CASES")}
PLAIN = [case for case in CASES.values() if not case.is_variant]
WITH_KERNELS = [case for case in PLAIN if case.has_kernel]
TRACEABLE = [case for case in PLAIN if case.name in regionops.__all__ and not case.varies]
DIFFERENTIABLE = [case.name for case in TRACEABLE if case.variables]


def arrays(seed, cases=TRACEABLE, inputs=Inputs, **sizes):
    return {case.name: case.arrays(inputs(seed, **{"count": 3, "channels": 8} | sizes), "NHWC") for case in cases}


def map_arrays(function, *trees):
    """`function` of the arrays that have the same names in each tree."""
    return {
        case: {name: function(*(tree[case][name] for tree in trees)) for name in own} for case, own in trees[0].items()
    }


def floats(given):
    """The arrays with respect to which a gradient can be asked for."""
    return {
        case: {name: each for name, each in own.items() if "float" in str(each.dtype)} for case, own in given.items()
    }


def results(given):
    """Each case's first result, in any framework."""
    return {name: CASES[name](own, "NHWC")[0] for name, own in given.items()}


def loss(outputs, total):
    """`total` is the framework's sum. A power would not do: on a GPU, TensorFlow's gradient of it is off by a bit."""
    return sum(total(outputs[name] * outputs[name]) for name in DIFFERENTIABLE if name in outputs) / 2


def tensors(seed, device="cpu", **keywords):
    """For `step`."""
    return map_arrays(lambda array: torch.tensor(array, device=device), arrays(seed, PLAIN, **keywords))


def _in_pytorch(case, given):
    """The results, and the gradients of `loss` by name."""
    given = {name: tensor.detach().requires_grad_(tensor.is_floating_point()) for name, tensor in given.items()}
    found, variables = case(given, "NHWC"), floats({case.name: given})[case.name]
    if case.variables:
        gradients = torch.autograd.grad(found[0], [*variables.values()], found[0].detach(), materialize_grads=True)
    else:
        gradients = map(torch.zeros_like, variables.values())
    return [result.detach() for result in found], dict(zip(variables, map(torch.detach, gradients), strict=True))


def step(given):
    """All results and gradients for some `tensors`, as one array of bytes, in which NaN equals NaN."""
    parts = []
    for name, own in given.items():
        found, gradients = _in_pytorch(CASES[name], own)
        parts += [*found, *(gradients[variable] for variable in CASES[name].variables)]
    return torch.cat([part.reshape(-1).clone().view(torch.uint8) for part in parts])


def assert_as_in_pytorch(outputs, gradients, given, device="cpu", tolerance=1e-5):
    """`results(given)`, and the gradients of their `loss` for `floats(given)`. `given` holds NumPy's arrays."""
    for case, own in map_arrays(lambda array: torch.tensor(array, device=device), given).items():
        (output, *_), expected = _in_pytorch(CASES[case], own)
        pairs = [
            ("output", outputs[case], output),
            *((name, gradients[case][name], expected[name]) for name in expected),
        ]
        for name, found, wanted in pairs:
            bound = tolerance * wanted.abs().max().item()
            np.testing.assert_allclose(found, wanted.cpu().numpy(), rtol=0, atol=bound, err_msg=f"{case}: {name}")
