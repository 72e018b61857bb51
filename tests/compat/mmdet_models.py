"""A training step and a prediction of one of mmdetection's models, with random weights and small images."""

from pathlib import Path

import mmdet
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine import Config, init_default_scope
from mmengine.structures import InstanceData

from tests.support.engines import kernels_used

SIDE = 128
SMALLER = {"num": 16, "nms_pre": 100, "max_per_img": 10, "num_queries": 30, "score_thr": 0, "loc_filter_thr": 0}


def shrink(config):
    for key, value in list(config.items() if isinstance(config, dict) else enumerate(config)):
        if key in SMALLER:
            config[key] = SMALLER[key]
        elif isinstance(value, (dict, list)):
            shrink(value)


def batch(images):
    boxes = torch.tensor([[10.0, 20, 70, 60], [40, 30, 120, 110]])
    masks = torch.zeros(2, SIDE, SIDE, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int(), strict=True):
        mask[top:bottom, left:right] = 1
    sample = DetDataSample(metainfo={"img_shape": (SIDE, SIDE), "ori_shape": (SIDE, SIDE), "scale_factor": (1, 1)})
    sample.gt_instances = InstanceData(
        bboxes=boxes, labels=torch.tensor([0, 1]), masks=BitmapMasks(masks.numpy(), SIDE, SIDE)
    )
    sample.ignored_instances = InstanceData(bboxes=boxes[:0])
    pixels = torch.randint(256, (images, 3, SIDE, SIDE))
    return {"inputs": list(pixels), "data_samples": [sample.clone() for _ in pixels]}


def operators_of(name, device):
    """Those whose kernels run. The weights keep their first values, since `init_weights` would download others."""
    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / name).model
    shrink(config)
    init_default_scope("mmdet")
    torch.manual_seed(0)
    model = MODELS.build(config).to(device)
    if hasattr(model, "level_embed"):  # DINO leaves it to `init_weights`, as memory that was never written
        torch.nn.init.normal_(model.level_embed)
    with kernels_used() as used:
        loss, _ = model.parse_losses(model(**model.data_preprocessor(batch(2), training=True), mode="loss"))
        loss.backward()
        with torch.no_grad():
            found = model.eval().test_step(batch(1))[0].pred_instances
    assert loss.isfinite() and all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None)
    assert len(found) > 0 and found.bboxes.isfinite().all()
    return sorted({each.operator for each in used})
