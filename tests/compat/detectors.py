"""Small versions of torchvision's detectors, photographs for them, and a probe that tells whose kernels ran."""

import contextlib
import functools
from types import SimpleNamespace

import torch
from skimage import data
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from regionops.compat import torchvision as stand_ins
from tests.support.engines import kernels_used

CHANNELS, CLASSES = 16, 5
SIZES = {"min_size": 192, "max_size": 320}


@contextlib.contextmanager
def patched():
    stand_ins.patch()
    try:
        yield
    finally:
        stand_ins.unpatch()


@contextlib.contextmanager
def kernels():
    """Gives the names of `theirs` and `ours` that ran. Unlike a dispatch mode, it does not change a call's path."""
    ran = SimpleNamespace(theirs=set(), ours=set())
    with kernels_used() as used, torch.autograd.profiler.profile() as profile:
        yield ran
    ran.ours.update(kernel.operator for kernel in used)
    names = {event.name() for event in profile.kineto_results.events()}
    for library, found in ("torchvision::", ran.theirs), ("regionops::", ran.ours):
        found.update(name.removeprefix(library) for name in names if name.startswith(library))


class Backbone(nn.Module):
    """Its activation is smooth, so that a difference in the last bit cannot switch a gradient on or off."""

    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 3, 2, 1)
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1), nn.GroupNorm(4, CHANNELS), nn.SiLU()) for _ in "0123"
        )
        self.pyramid = FeaturePyramidNetwork([CHANNELS] * 4, CHANNELS, LastLevelMaxPool())

    def forward(self, images):
        features = self.stem(images)
        maps: dict[str, torch.Tensor] = {}
        for level, stage in enumerate(self.stages):
            features = stage(features)
            maps[str(level)] = features
        return self.pyramid(maps)


def detector(name, device="cpu"):
    torch.manual_seed(0)
    model = {"faster": _faster, "mask": _mask, "retina": _retina}[name]()
    # torchvision's initial heads give nearly the same score and box everywhere.
    for path, layer in model.named_modules():
        if path.startswith(("rpn", "roi_heads", "head")) and isinstance(layer, (nn.Conv2d, nn.Linear)):
            is_regression = path.endswith(("bbox_pred", "bbox_reg"))
            nn.init.normal_(layer.weight, std=(0.2 if is_regression else 1.4) * layer.weight[0].numel() ** -0.5)
    return model.to(device).eval()


def _pooler(size):
    # With these small images, a smaller canonical box puts boxes on all four levels.
    return MultiScaleRoIAlign(["0", "1", "2", "3"], size, 2, canonical_scale=72)


def _two_stages():
    return SIZES | {
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(
            ((16,), (32,), (64,), (128,), (192,)), ((0.5, 1, 2),) * 5
        ),
        "rpn_pre_nms_top_n_train": 60,
        "rpn_pre_nms_top_n_test": 40,
        "rpn_post_nms_top_n_train": 200,
        "rpn_post_nms_top_n_test": 140,
        "box_roi_pool": _pooler(7),
        "box_head": TwoMLPHead(CHANNELS * 49, 32),
        "box_predictor": FastRCNNPredictor(32, CLASSES),
        "box_batch_size_per_image": 64,
        "box_detections_per_img": 20,
    }


def _faster():
    return detection.FasterRCNN(Backbone(), **_two_stages())


def _mask():
    heads = {
        "mask_head": MaskRCNNHeads(CHANNELS, [CHANNELS], 1),
        "mask_predictor": MaskRCNNPredictor(CHANNELS, 8, CLASSES),
    }
    return detection.MaskRCNN(Backbone(), mask_roi_pool=_pooler(14), **heads, **_two_stages())


def _retina():
    return detection.RetinaNet(Backbone(), CLASSES, **SIZES, topk_candidates=100, detections_per_img=20)


@functools.cache
def _photographs():
    return [torch.tensor(pixels[::2, ::2]).permute(2, 0, 1) / 255 for pixels in (data.astronaut(), data.chelsea())]


def photographs(device="cpu"):
    return [image.to(device) for image in _photographs()]


def targets(device="cpu"):
    """A few boxes on each photograph, whose masks are the pixels that are brighter than the box's mean."""
    corners = [[10, 8, 180, 250], [85, 30, 140, 90], [140, 170, 250, 255]], [[20, 5, 180, 145], [65, 40, 105, 75]]
    found = []
    for image, boxes in zip(_photographs(), corners, strict=True):
        masks = torch.zeros(len(boxes), *image.shape[1:], dtype=torch.uint8)
        for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
            grey = image[:, y1:y2, x1:x2].mean(0)
            mask[y1:y2, x1:x2] = grey > grey.mean()
        target = {"boxes": torch.tensor(boxes).float(), "labels": torch.arange(len(boxes)) + 1, "masks": masks}
        found.append({key: value.to(device) for key, value in target.items()})
    return found
