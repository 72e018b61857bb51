"""Python written as the projects with deformable attention write theirs, and inputs for it."""

import ast

import torch

from regionops.compat._install import sources, table

BY_GRID_SAMPLE = """
import torch

def by_grid_sample(value, shapes, locations, weights):
    images, _, heads, channels = value.shape
    locations = locations.reshape(images, locations.size(1), heads, len(shapes), -1, 2)
    samples: list[torch.Tensor] = []
    start = 0
    for level in range(len(shapes)):
        height, width = int(shapes[level][0]), int(shapes[level][1])
        maps = value[:, start : start + height * width].permute(0, 2, 3, 1).reshape(-1, channels, height, width)
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples.append(torch.nn.functional.grid_sample(maps, grid, align_corners=False))
        start += height * width
    stacked = torch.cat(samples, 3).unflatten(0, [images, heads])
    return torch.einsum("nmdqp,nqmp->nqmd", [stacked, weights.flatten(3)]).flatten(2)
"""

FUNCTION = """
class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *arguments):
        ctx.save_for_backward(*arguments[:5])
        return compiled.ms_deform_attn_forward(*arguments)

    @staticmethod
    def backward(ctx, grad_output):
        grad_value, grad_locations, grad_weights = compiled.ms_deform_attn_backward(*ctx.saved_tensors, grad_output, 64)
        return grad_value, None, None, grad_locations, grad_weights, None
"""

BYPASS = """
def layer(value, shapes, starts, locations, weights):
    if torch.cuda.is_available() and value.is_cuda:
        output = Attend.apply(value, shapes, starts, locations, weights, 64)
    else:
        output = by_grid_sample(value, shapes, locations, weights)
    return output
"""


def make_known(monkeypatch, replacement):
    digest = sources.function_digest(ast.parse(BY_GRID_SAMPLE).body[-1])
    monkeypatch.setitem(table.GRID_SAMPLE_ATTENTION, digest, replacement)


def by_grid_sample(*arguments):
    exec(BY_GRID_SAMPLE, names := {})
    return names["by_grid_sample"](*arguments)


def arguments_on(device="cpu"):
    """Value, shapes, starts, locations and weights."""
    torch.manual_seed(0)
    value, locations, weights = torch.randn(3, 26, 2, 16), torch.rand(3, 5, 2, 2, 4, 2), torch.rand(3, 5, 2, 2, 4)
    tensors = value, torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20]), locations * 1.4 - 0.2, weights
    return [each.to(device).requires_grad_(each.is_floating_point()) for each in tensors]


def with_gradients(output, arguments):
    return output, torch.autograd.grad(output.sin().sum(), [each for each in arguments if each.requires_grad])
