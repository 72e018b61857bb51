"""What holds for the export to ONNX of any operator. Each family's own `test_onnx.py` checks its values."""

import io

import pytest
import torch

import regionops
import regionops.torch
from tests.ops.common.pooling import maps_and_boxes
from tests.ops.nms.cases import clustered
from tests.support.exporting import Exported

pytestmark = pytest.mark.onnx


def saved_and_loaded(*arguments, **keywords):
    stored = io.BytesIO()
    torch.export.save(torch.export.export(*arguments, **keywords, strict=True), stored)
    return torch.export.load(stored)


@pytest.mark.slow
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


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_torchscript_exporter_for_onnx_is_refused():
    arguments = tuple(map(torch.tensor, maps_and_boxes(0)))
    with pytest.raises(NotImplementedError, match=r"roi_align: cannot be exported .* use dynamo=True"):
        torch.onnx.export(regionops.torch.RoIAlign(2), arguments, io.BytesIO(), dynamo=False)
