"""What holds for the export to ONNX of any operator. Each family's own `test_onnx.py` checks its values."""

import io

import pytest
import torch

import regionops
import regionops.torch
from tests.ops.common.pooling import maps_and_boxes
from tests.ops.nms.cases import clustered
from tests.support.exporting import Exported, Model
from tests.support.torch_calls import CALLS, tensors

pytestmark = pytest.mark.onnx


def saved_and_loaded(*arguments, **keywords):
    stored = io.BytesIO()
    torch.export.save(torch.export.export(*arguments, **keywords, strict=True), stored)
    return torch.export.load(stored)


def test_onnx_of_a_saved_program_with_direct_calls_and_box_lists_whose_length_depends_on_the_data(device):
    def detect(maps, boxes, scores):
        indices, count = torch.ops.regionops.nms(boxes, scores, 0.5, None, None, 0, "auto")
        kept = boxes[regionops.nms(boxes, scores, 0.3, score_threshold=0.5)]
        rois = torch.nn.functional.pad(kept, (1, 0))
        pooled = torch.ops.regionops.roi_pool(maps, rois, 2, 2, 1 / 64, "NCHW", "auto")
        return indices, count, pooled, regionops.roi_align(maps, [boxes[::2], kept], 2, 1 / 64, 2)

    maps = maps_and_boxes(0)[0]
    exported = Exported(detect, device, (maps, *clustered(0, 20)), [(), (0,), (0,)], saved_and_loaded, optimize=False)
    boxes, scores = clustered(1, 300)
    exported.check(maps, boxes, scores)
    exported.check(maps, boxes, 0 * scores)


REFUSED = {
    "prroi_pool": (CALLS["prroi_pool"], "it has no standard operator"),
    "ps_roi_pool": (CALLS["ps_roi_pool"], "it has no standard operator"),
    "deform_ps_roi_pool": (CALLS["deform_ps_roi_pool"], "it has no standard operator"),
    "soft_nms": (CALLS["soft_nms"], "it has no standard operator"),
    "roi_pool": (CALLS["roi_pool-indices"], "return_indices must be False"),
    "nms": (lambda given: regionops.nms(given["boxes"][0].double(), given["scores"][0], 0.5), "boxes must be float32"),
    "padded_nms": (
        lambda given: regionops.padded_nms(given["boxes"], given["scores"], -0.1, 3),
        "iou_threshold must not be negative, got -0.1",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_onnx_cannot_express_is_refused(name):
    call, reason = REFUSED[name]
    message = f"{name}: cannot be exported to ONNX: {reason}"
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        torch.onnx.export(Model(call), ((tensors("cpu"),),), verbose=False)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_torchscript_exporter_for_onnx_is_refused():
    arguments = tuple(map(torch.tensor, maps_and_boxes(0)))
    with pytest.raises(NotImplementedError, match=r"roi_align: cannot be exported .* use dynamo=True"):
        torch.onnx.export(regionops.torch.RoIAlign(2), arguments, io.BytesIO(), dynamo=False)
