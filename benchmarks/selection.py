"""The rows for NMS and proposals."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torchvision
from torch import Tensor
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers

import regionops
from benchmarks import runtimes
from benchmarks.measure import Call, Row
from benchmarks.workloads import Workload
from regionops.compat.mxnet import MultiProposal
from regionops.ops.proposal.shapes import mxnet_anchors

FIRST_CALLS = {
    "nms": "boxes[:, 1:], boxes[:, 0], 0.7",
    "soft_nms": "boxes[:, 1:], boxes[:, 0]",
    "proposal": "maps[:, :1], maps[:, :4], maps[0, :4, :, :, None].permute(1, 2, 3, 0), (512, 512)",
}

THRESHOLD = 0.7
IMAGE_SIZE = 800, 1216
RPN_MAPS = {"rpn": (8, 38, 50), "rpn14": (20, 14, 14)}
RPN = {"rpn_pre_nms_top_n": 12000, "rpn_post_nms_top_n": 2000, "scales": (8, 16, 32), "ratios": (0.5, 1, 2)}


def rows(device: str) -> Iterator[Callable[[], Row]]:
    for count in 1000, 12_000, 100_000, 1_000_000:
        yield partial(_nms_row, "nms", "clusters", count, device)
    for arrangement in "identical", "disjoint", "chain", "giant":
        yield partial(_nms_row, "nms", arrangement, 12_000, device)
    if device == "cuda":
        yield partial(_nms_row, "nms", "clusters", 1000, device, host_time=True)
        yield partial(_changing_row, "nms", device)
    yield partial(_batched_row, "batched_nms", 12_000, device)
    yield partial(_padded_row, "padded_nms", 12_000, device)
    for count in 1000, 12_000:
        yield partial(_soft_row, "soft_nms", count, device)
    yield partial(_pyramid_row, "proposal", device)
    for workload in RPN_MAPS:
        yield partial(_mxnet_row, "MultiProposal", workload, device)


def boxes_and_scores(arrangement: str, count: int, device: str) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(2)
    scores, steps = torch.rand(count, generator=generator), torch.arange(count)
    if arrangement == "clusters":
        centres = Workload((1, 1, *IMAGE_SIZE), 1, count // 20, (16, 400), 1).boxes("cpu")[:, 1:].repeat(20, 1)
        sizes = (centres[:, 2:] - centres[:, :2]).repeat(1, 2)
        boxes = centres + 0.08 * sizes * torch.randn(count, 4, generator=generator)
    elif arrangement == "identical":
        boxes = torch.tensor([10.0, 10, 50, 50]).repeat(count, 1)
    elif arrangement == "chain":
        boxes, scores = steps[:, None] * torch.tensor([1.0, 0, 1, 0]) + torch.tensor([0, 0, 10, 10]), 1 - steps / count
    else:
        corners = 3.0 * torch.stack([steps % 1000, steps // 1000], 1)
        boxes = torch.cat([corners, corners + 2], 1)
        if arrangement == "giant":
            boxes[scores.argmax()] = torch.tensor([-1e6, -1e6, 1e6, 1e6])
    return boxes.to(device), scores.to(device)


def _row(operator: str, workload: str, variant: str, ours: Call, peers: dict[str, list[Call]], **fields) -> Row:
    fields = {"passes": "forward", "expected": next(iter(peers.values()), [None])[0], "tolerance": 0.0} | fields
    return Row(operator, workload, variant, ours=ours, moved_bytes=0, peers=peers, compare=_share_missed, **fields)


def _share_missed(found: Tensor, expected: Tensor) -> float:
    """Of the indices, or of the scores, that only one side selected."""
    found, expected = found.flatten(), expected.flatten()
    return float((~torch.isin(found, expected)).sum() + (~torch.isin(expected, found)).sum()) / len(expected)


def _nms_row(operator: str, arrangement: str, count: int, device: str, host_time: bool = False) -> Row:
    boxes, scores = boxes_and_scores(arrangement, count, device)
    peers = {}
    # torchvision's time, and on the GPU its memory, grow with the square.
    if count <= 100_000:
        peers["torchvision"] = [partial(torchvision.ops.nms, boxes, scores, THRESHOLD)]
    if count <= 100_000 and device == "cpu":
        inputs = {"boxes": boxes[None].numpy(), "scores": scores[None, None].numpy(), "most": np.array([count])}
        inputs["threshold"] = np.array([THRESHOLD], np.float32)
        for name, (call,) in runtimes.peers(
            "NonMaxSuppression", inputs, torch.get_num_threads(), result=np.int64
        ).items():
            peers[name] = [lambda call=call: call()[:, 2]]
    ours = partial(regionops.nms, boxes, scores, THRESHOLD)
    passes = "host time" if host_time else "forward"
    return _row(operator, arrangement, f"{count:,} boxes", ours, peers, passes=passes, host_time=host_time)


def _changing_row(operator: str, device: str) -> Row:
    """As in a detector."""
    boxes, scores = boxes_and_scores("clusters", 3000, device)
    inputs = [(boxes[:count], scores[:count], THRESHOLD) for count in range(600, 3000)]

    def call(function: Callable[..., Tensor]) -> Call:
        return partial(next, itertools.starmap(function, itertools.cycle(inputs)))

    peers, fields = {"torchvision": [call(torchvision.ops.nms)]}, {"passes": "host time", "host_time": True}
    return _row(operator, "clusters", "a new count each call", call(regionops.nms), peers, expected=None, **fields)


def _batched_row(operator: str, count: int, device: str) -> Row:
    boxes, scores = boxes_and_scores("clusters", count, device)
    classes = torch.randint(80, (count,), generator=torch.Generator().manual_seed(3)).to(device)
    ours, theirs = (
        partial(each.batched_nms, boxes, scores, classes, THRESHOLD) for each in (regionops, torchvision.ops)
    )
    # torchvision adds the classes to the coordinates, which rounds them.
    return _row(operator, "clusters", f"{count:,} boxes, 80 classes", ours, {"torchvision": [theirs]}, tolerance=1e-3)


def _padded_row(operator: str, count: int, device: str) -> Row:
    boxes, scores = boxes_and_scores("clusters", count, device)
    boxes, scores = boxes.repeat(8, 1, 1), torch.stack([scores.roll(image) for image in range(8)])

    def ours() -> Tensor:
        return regionops.padded_nms(boxes, scores, THRESHOLD, 300).indices

    def theirs() -> Tensor:
        return torch.stack([torchvision.ops.nms(*image, THRESHOLD)[:300] for image in zip(boxes, scores, strict=True)])

    return _row(operator, "clusters", f"8 × {count:,} boxes, 300 kept", ours, {"torchvision": [theirs]})


def _soft_row(operator: str, count: int, device: str) -> Row:
    arrays = boxes_and_scores("clusters", count, device)

    def call(backend: str) -> Tensor:
        return regionops.soft_nms(*arrays, backend=backend).indices

    return _row(
        operator, "clusters", f"{count:,} boxes", partial(call, "kernel"), {}, expected=partial(call, "portable")
    )


def _pyramid_row(operator: str, device: str) -> Row:
    """Against the steps of torchvision's RPN between its head and its losses, in training."""
    generator, strides = torch.Generator().manual_seed(4), (4, 8, 16, 32, 64)
    sides = [tuple(math.ceil(side / stride) for side in IMAGE_SIZE) for stride in strides]
    scores = [torch.randn(2, 3, *side, generator=generator).to(device) for side in sides]
    deltas = [0.2 * torch.randn(2, 12, *side, generator=generator).to(device) for side in sides]
    anchors = [
        regionops.anchor_grid(side, stride, 8 * stride, like=scores[0])
        for side, stride in zip(sides, strides, strict=True)
    ]
    top_n, flat = {"training": 2000}, torch.cat([level.flatten(0, 2) for level in anchors])
    network = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, top_n, top_n, THRESHOLD)
    options = {"pre_nms_top_n": 2000, "post_nms_top_n": 2000, "min_size": network.min_size}

    def ours() -> Tensor:
        return regionops.proposal(scores, deltas, anchors, [IMAGE_SIZE] * 2, **options).scores.sigmoid()

    def theirs() -> Tensor:
        logits, codes = concat_box_prediction_layers(scores, deltas)
        boxes = network.box_coder.decode(codes, [flat] * 2).view(2, -1, 4)
        counts = [level[0].numel() for level in scores]
        return torch.stack(network.filter_proposals(boxes, logits, [IMAGE_SIZE] * 2, counts)[1])

    return _row(operator, "fpn", "2 images", ours, {"torchvision": [theirs]}, tolerance=0.02)


def rpn_outputs(workload: str, device: str) -> tuple[Tensor, Tensor, Tensor]:
    (images, height, width), generator = RPN_MAPS[workload], torch.Generator().manual_seed(5)
    scores = torch.rand(images, 18, height, width, generator=generator)
    deltas = 0.2 * torch.randn(images, 36, height, width, generator=generator)
    im_info = torch.tensor([16.0 * height, 16.0 * width, 1.0]).repeat(images, 1)
    return scores.to(device), deltas.to(device), im_info.to(device)


def _mxnet_row(operator: str, workload: str, device: str) -> Row:
    arrays = rpn_outputs(workload, device)
    images, height, width = RPN_MAPS[workload]
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    base = torch.tensor(mxnet_anchors(16, RPN["scales"], RPN["ratios"]))
    anchors = (16 * torch.stack([x, y, x, y], 2)[:, :, None] + base).view(-1, 4).to(device)

    def ours() -> Tensor:
        return MultiProposal(*arrays, output_score=True, **RPN)[1]

    # Its `exp` and its +1 round differently, which flips a box that lies on the threshold.
    peers = {"torchvision": [lambda: _mxnet_in_pytorch(*arrays, anchors)[1]]}
    return _row(operator, workload, f"{images} images", ours, peers, tolerance=2e-3)


def _mxnet_in_pytorch(scores: Tensor, deltas: Tensor, im_info: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """The whole batch at once wherever PyTorch can. The images fill their maps, so no pixel is padding."""
    scores, deltas = (
        scores[:, 9:].permute(0, 2, 3, 1).flatten(1),
        deltas.permute(0, 2, 3, 1).reshape(len(deltas), -1, 4),
    )
    extents = anchors[:, 2:] - anchors[:, :2] + 1
    centres = deltas[..., :2] * extents + (anchors[:, :2] + 0.5 * (extents - 1))
    halves = 0.5 * (deltas[..., 2:].exp() * extents - 1)
    last = im_info[:, None, :2].flip(2).repeat(1, 1, 2) - 1
    boxes = torch.cat([centres - halves, centres + halves], 2).minimum(last).clamp(min=0)
    least = 16 * im_info[:, None, 2:]
    is_small = (boxes[..., 2:] - boxes[..., :2] + 1 < least).any(2, keepdim=True)
    boxes = boxes + is_small * torch.cat([-least, -least, least, least], 2) / 2
    scores, order = scores.masked_fill(is_small[..., 0], -1).sort(descending=True, stable=True)
    scores, order = scores[:, : RPN["rpn_pre_nms_top_n"]], order[:, : RPN["rpn_pre_nms_top_n"]]
    boxes = boxes.take_along_dim(order[..., None], 1)
    widened, slots = torch.cat([boxes[..., :2], boxes[..., 2:] + 1], 2), torch.arange(2000, device=boxes.device)
    kept = [torchvision.ops.nms(*image, THRESHOLD) for image in zip(widened, scores, strict=True)]
    kept = torch.stack([indices[slots % len(indices)] for indices in kept])
    return boxes.take_along_dim(kept[..., None], 1), scores.take_along_dim(kept, 1)
