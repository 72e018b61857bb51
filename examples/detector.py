"""Train a small two-stage detector to find discs, squares and triangles in generated scenes.

A backbone with a deformable layer makes one feature map. The first stage proposes boxes from anchors, and the second
pools each proposal, names its shape and moves it. Two runs with the same seed on the same machine end with the same
weights, bit for bit.
"""

import argparse
import hashlib

import torch
from torch import nn
from torch.nn import functional

import regionops
from regionops.torch import RoIAlign, SelfDeformConv2d

SIDE, STRIDE, CHANNELS = 96, 8, 48
SHAPES = "disc", "square", "triangle"
OBJECTS = 3  # in each scene
ANCHOR_SIZES = 18, 26, 36
PROPOSALS = 24  # for each scene


def make_scenes(count):
    """Images `(count, 3, SIDE, SIDE)`, boxes `(count, OBJECTS, 4)`, and labels that count the shapes from 1."""
    # Each object has a quarter of the image to itself.
    quarters = torch.rand(count, 4).argsort()[:, :OBJECTS]
    sizes = torch.empty(count, OBJECTS, 2).uniform_(16, 38)
    corners = SIDE / 2 * torch.stack([quarters % 2, quarters // 2], -1) + torch.rand_like(sizes) * (SIDE / 2 - sizes)
    labels = torch.randint(1, len(SHAPES) + 1, (count, OBJECTS))

    # Coordinates that run from -1 to 1 across each box.
    across = 2 * (torch.arange(SIDE) + 0.5 - corners[..., None]) / sizes[..., None] - 1
    x, y = across[:, :, 0, None, :], across[:, :, 1, :, None]
    disc, square, triangle = x**2 + y**2 < 1, (x.abs() < 1) & (y.abs() < 1), (2 * x.abs() < y + 1) & (y < 1)
    label = labels[..., None, None]
    masks = torch.where(label == 1, disc, torch.where(label == 2, square, triangle))
    colours = torch.empty(count, OBJECTS, 3).uniform_(0.3, 1)
    images = torch.einsum("nohw,noc->nchw", masks.float(), colours) + 0.15 * torch.randn(count, 3, SIDE, SIDE)
    return images, torch.cat([corners, corners + sizes], -1), labels


def centres_and_sizes(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)


def encode(boxes, targets):
    """The deltas that move boxes onto targets, as `regionops.proposal` reads them."""
    (centres, sizes), (target_centres, target_sizes) = centres_and_sizes(boxes), centres_and_sizes(targets)
    return torch.cat([(target_centres - centres) / sizes, (target_sizes / sizes).log()], -1)


def decode(boxes, deltas):
    centres, sizes = centres_and_sizes(boxes)
    centres, sizes = centres + deltas[..., :2] * sizes, sizes * deltas[..., 2:].exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def match(boxes, truth, labels):
    """For boxes `(N, n, 4)`: the IoU, box and label of the object that each overlaps most."""
    first, second = boxes[:, :, None], truth[:, None]
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    shared = sides.clamp(min=0).prod(-1)
    areas = centres_and_sizes(first)[1].prod(-1) + centres_and_sizes(second)[1].prod(-1)
    iou, nearest = (shared / (areas - shared)).max(-1)
    return iou, truth.take_along_dim(nearest[..., None], 1), labels.take_along_dim(nearest, 1)


def box_loss(deltas, boxes, targets, chosen):
    errors = functional.smooth_l1_loss(deltas[chosen], encode(boxes, targets)[chosen], reduction="sum", beta=0.1)
    return errors / chosen.sum().clamp(min=1)


def block(convolution):
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU())


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            block(nn.Conv2d(3, 16, 3, stride=2, padding=1, bias=False)),
            block(nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False)),
            block(nn.Conv2d(32, CHANNELS, 3, stride=2, padding=1, bias=False)),
            block(SelfDeformConv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)),
        )
        self.anchors = regionops.anchor_grid(SIDE // STRIDE, STRIDE, ANCHOR_SIZES, 1, like=torch.empty(0))
        self.anchor_scores = nn.Conv2d(CHANNELS, len(ANCHOR_SIZES), 1)
        self.anchor_deltas = nn.Conv2d(CHANNELS, 4 * len(ANCHOR_SIZES), 1)
        self.pool = RoIAlign(5, 1 / STRIDE, sampling_ratio=2, aligned=True)
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(CHANNELS * 5 * 5, 128), nn.ReLU(), nn.Linear(128, 1 + len(SHAPES) + 4)
        )

    def first_stage(self, maps):
        """Each anchor's score and deltas, in the order of the flattened anchors, and the proposals."""
        scores, deltas = self.anchor_scores(maps), self.anchor_deltas(maps)
        proposals = regionops.proposal(scores, deltas, self.anchors, (SIDE, SIDE), post_nms_top_n=PROPOSALS, min_size=2)
        return scores.movedim(1, -1).flatten(1), deltas.movedim(1, -1).reshape(len(maps), -1, 4), proposals

    def second_stage(self, maps, proposals):
        """Each proposal's logits, with the background first, and deltas; and which proposals are not padding."""
        rois = regionops.to_rois(proposals.boxes, proposals.counts)
        logits, deltas = self.head(self.pool(maps, rois)).unflatten(0, (-1, PROPOSALS)).split([1 + len(SHAPES), 4], -1)
        return logits, deltas, rois[:, 0].reshape(-1, PROPOSALS) >= 0

    def loss(self, images, truth, labels):
        maps = self.backbone(images)
        scores, deltas, proposals = self.first_stage(maps)
        anchors = self.anchors.reshape(1, -1, 4)
        iou, targets, _ = match(anchors, truth, labels)
        is_object, is_background = iou > 0.45, iou < 0.3
        loss = functional.softplus(-scores[is_object]).mean() + functional.softplus(scores[is_background]).mean()
        loss += box_loss(deltas, anchors, targets, is_object)

        logits, deltas, is_real = self.second_stage(maps, proposals)
        iou, targets, target_labels = match(proposals.boxes, truth, labels)
        is_object = iou > 0.5
        loss += functional.cross_entropy(logits[is_real], (target_labels * is_object)[is_real])
        return loss + box_loss(deltas, proposals.boxes, targets, is_object)

    @torch.no_grad()
    def detect(self, images):
        """Boxes and labels `(N, PROPOSALS, ...)` with the best first, and how many of each image's are detections."""
        maps = self.backbone(images)
        *_, proposals = self.first_stage(maps)
        logits, deltas, is_real = self.second_stage(maps, proposals)
        scores, shapes = logits.softmax(-1)[..., 1:].max(-1)
        boxes = decode(proposals.boxes, deltas)
        kept, counts = regionops.padded_nms(boxes, scores * is_real, 0.3, PROPOSALS, idxs=shapes, score_threshold=0.5)
        kept = kept.clamp(min=0)
        return boxes.take_along_dim(kept[..., None], 1), shapes.take_along_dim(kept, 1) + 1, counts


def train(model, steps):
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    losses = []
    for step in range(1, steps + 1):
        loss = model.loss(*make_scenes(8))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if len(losses) >= steps / 10 or step == steps:
            print(f"step {step:4}  loss {sum(losses) / len(losses):.3f}", flush=True)
            losses.clear()


def evaluate(model):
    images, truth, labels = make_scenes(100)
    boxes, found_labels, counts = model.eval().detect(images)
    is_detection = torch.arange(PROPOSALS) < counts[:, None]
    iou, _, nearest_labels = match(truth, boxes * is_detection[..., None], found_labels)
    found = int(((iou > 0.5) & (nearest_labels == labels)).sum())
    print(f"found {found} of {labels.numel()} objects in new scenes, with {int(counts.sum()) - found} false detections")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="batches to train on (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the scenes (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be positive")

    torch.set_num_threads(1)  # in layers this small, threads on a busy machine mostly wait for each other
    torch.manual_seed(arguments.seed)
    model = Detector()
    train(model, arguments.steps)
    evaluate(model)
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"SHA-256 of the weights: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
