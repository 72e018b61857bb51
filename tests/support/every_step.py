"""Every operator and every gradient once, in PyTorch, for tests of what they all do to memory and to the process."""

import torch

import regionops
from regionops.compat.mxnet import MultiProposal
from tests.support import every_operator

CALLS_IN_A_STEP = 14


def tensors(seed, device="cpu", **sizes):
    return [torch.tensor(array, device=device) for array in every_operator.arrays(seed, **sizes)]


def step(given):
    """All results and gradients for some `tensors`, as one array of bytes, in which NaN equals NaN."""
    variables = every_operator.Arrays(*(tensor.detach().requires_grad_() for tensor in given))
    outputs = every_operator.results(variables, torch.reshape)
    gradients = torch.autograd.grad(every_operator.loss(outputs, torch.sum), variables)

    boxes, scores = variables.boxes.flatten(0, 1), variables.shifts[..., 0, 0, 0].flatten()
    sizes = variables.boxes[:, 0, 1:].detach() * 16
    rpn = variables.mask.permute(0, 3, 1, 2), variables.offset.permute(0, 3, 1, 2), sizes
    selected = (
        regionops.nms(boxes, scores, 0.5),
        regionops.batched_nms(boxes, scores, (scores > 0).long(), 0.5),
        *regionops.soft_nms(boxes, scores.abs()),
        MultiProposal(*rpn, rpn_post_nms_top_n=5, rpn_min_size=1, scales=(2,), ratios=(1,)),
    )
    results = *outputs.values(), *gradients, *selected
    return torch.cat([result.detach().reshape(-1).clone().view(torch.uint8) for result in results])
