"""`RegionProposalNetwork.forward`, with one call of `proposal` for its decoding and filtering."""

import math
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import rpn

import regionops
from regionops.compat.torchvision._arguments import as_geometry, overlap_limit
from regionops.compat.torchvision._layout import has_own_methods


def can_fuse(network: Any) -> bool:
    """Whether `proposal` does what this network's own steps would."""
    return (
        not torch.jit.is_tracing()  # which would take the numbers of boxes for constants
        and has_own_methods(network, "RegionProposalNetwork", "filter_proposals", "_get_top_n_idx")
        and has_own_methods(network.box_coder, "BoxCoder", "decode", "decode_single")
        and tuple(network.box_coder.weights) == (1, 1, 1, 1)
        # Any other generator, or a hook, may give each image anchors of its own.
        and has_own_methods(network.anchor_generator, "AnchorGenerator", "forward")
        and not network.anchor_generator._forward_hooks
        and network.score_thresh < 1
    )


def forward(
    network: Any, images: Any, features: dict[str, Tensor], targets: list[dict[str, Tensor]] | None
) -> tuple[list[Tensor], dict[str, Tensor]]:
    maps = list(features.values())
    logits, deltas = network.head(maps)
    anchors = network.anchor_generator(images, maps)
    boxes = propose(network, logits, deltas, anchors[0], images.image_sizes)
    return boxes, _losses(network, logits, deltas, anchors, targets) if network.training else {}


def propose(
    network: Any, logits: list[Tensor], deltas: list[Tensor], anchors: Tensor, image_sizes: list[tuple[int, int]]
) -> list[Tensor]:
    """Each image's boxes. Their numbers are all that the host waits for."""
    grids = [(height, width, depth) for _, depth, height, width in (level.shape for level in logits)]
    anchors = as_geometry(anchors, deltas[0])
    levels = anchors.split_with_sizes([height * width * depth for height, width, depth in grids])
    least = network.score_thresh
    boxes, _, counts = regionops.proposal(
        logits,
        deltas,
        [level.view(*grid, 4) for level, grid in zip(levels, grids, strict=True)],
        [(size[0], size[1]) for size in image_sizes],  # torchvision takes tensors for these too
        pre_nms_top_n=network.pre_nms_top_n(),
        post_nms_top_n=min(network.post_nms_top_n(), anchors.shape[0]),
        iou_threshold=overlap_limit(network.nms_thresh, anchors),
        min_size=network.min_size,
        score_threshold=math.log(least / (1 - least)) if least > 0 else -math.inf,
        max_log_scale=network.box_coder.bbox_xform_clip,
    )
    if boxes.dtype != deltas[0].dtype and not torch.is_autocast_enabled(boxes.device.type):
        boxes = boxes.to(deltas[0].dtype)  # the losses of a model that is all in a half type need that type
    return [boxes[image, :count] for image, count in enumerate(counts.tolist())]


def _losses(
    network: Any,
    logits: list[Tensor],
    deltas: list[Tensor],
    anchors: list[Tensor],
    targets: list[dict[str, Tensor]] | None,
) -> dict[str, Tensor]:
    if targets is None:
        raise ValueError("RegionProposalNetwork: targets must be given in training, got None")
    labels, matches = network.assign_targets_to_anchors(anchors, targets)
    predicted = rpn.concat_box_prediction_layers(logits, deltas)
    losses = network.compute_loss(*predicted, labels, network.box_coder.encode(matches, anchors))
    return dict(zip(("loss_objectness", "loss_rpn_box_reg"), losses, strict=True))
