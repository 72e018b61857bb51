"""Follow a target that moves and changes size through a generated video, by the gradient of its box alone.

As in the ATOM and DiMP trackers, each frame starts from a few guesses around the last box, and gradient ascent through
`PrRoIPool2D` refines them. Those trackers climb a learnt estimate of the overlap with the target. To need no training,
this one climbs the likeness of the pooled pixels to those of the first frame.
"""

import argparse
import math

import torch
from torch.nn import functional

from regionops.compat.prroi_pool import PrRoIPool2D  # was: from prroi_pool import PrRoIPool2D

SIDE, FRAMES = 160, 30
GUESSES, STEPS = 6, 25

pool = PrRoIPool2D(8, 8, 1.0)


def make_video():
    """Noisy frames `(1, 3, SIDE, SIDE)` of one pattern moving over another, each with the true `(x1, y1, x2, y2)`."""
    background = functional.interpolate(torch.rand(1, 3, 12, 12), SIDE, mode="bicubic")
    pattern, pixels = torch.rand(1, 3, 5, 5), torch.arange(SIDE)
    for angle in torch.linspace(0, 2 * math.pi, FRAMES):
        centre = SIDE / 2 + torch.stack([22 * angle.cos(), 14 * (2 * angle).sin()])
        reach = torch.stack([24 + 7 * angle.sin(), 20 - 6 * angle.sin()])
        x, y = (pixels - centre[:, None]) / reach[:, None]
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)[None]
        target = functional.grid_sample(pattern, grid, align_corners=True)
        frame = torch.where(grid.abs().amax(-1) <= 1, target, background)
        yield frame + 0.1 * torch.randn_like(frame), torch.cat([centre - reach, centre + reach])


def appearance(frame, boxes):
    pooled = pool(frame, functional.pad(boxes, (1, 0))).flatten(1)  # all boxes are in image 0
    return functional.normalize(pooled - pooled.mean(1, keepdim=True))


def refine(frame, box, template):
    """The best of several guesses around the box, after each has climbed towards the template."""
    guesses = (box + 2 * torch.randn(GUESSES, 4)).requires_grad_()
    for pixels in torch.linspace(1.5, 0.05, STEPS):
        (slopes,) = torch.autograd.grad((appearance(frame, guesses) @ template).sum(), guesses)
        guesses = guesses + pixels * functional.normalize(slopes)
    return guesses[(appearance(frame, guesses) @ template).argmax()].detach()


def iou(first, second):
    shared = (torch.minimum(first[2:], second[2:]) - torch.maximum(first[:2], second[:2])).clamp(min=0).prod()
    return float(shared / ((first[2:] - first[:2]).prod() + (second[2:] - second[:2]).prod() - shared))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the video and the guesses (default: %(default)s)")
    torch.manual_seed(parser.parse_args().seed)

    video = make_video()
    frame, box = next(video)
    (template,) = appearance(frame, box[None])
    before, after = [], []
    for frame, truth in video:
        before.append(iou(box, truth))
        box = refine(frame, box, template)
        after.append(iou(box, truth))
    for name, overlaps in ("the last frame's box", before), ("the refined box", after):
        print(f"IoU of {name}: mean {sum(overlaps) / len(overlaps):.3f}, worst {min(overlaps):.3f}")


if __name__ == "__main__":
    main()
