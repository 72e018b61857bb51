"""mmdetection's own models on mmcv-lite. `make test-mmdet` has an environment with those."""

import importlib.util

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("mmdet"), reason="needs mmdet")]

MODELS = {
    "dcn/mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py": "deform_conv2d nms roi_align",
    "carafe/faster-rcnn_r50_fpn-carafe_1x_coco.py": "nms roi_align",
    "dyhead/atss_r50_fpn_dyhead_1x_coco.py": "deform_conv2d nms",
    "guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py": "deform_conv2d nms",
    "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py": "nms roi_align soft_nms",
    "dino/dino-4scale_r50_8xb2-12e_coco.py": "ms_deform_attn",
}


@pytest.mark.parametrize("config", MODELS)
def test_a_model_trains_and_predicts_on_the_kernels(config, device, fresh_process):
    printed = fresh_process(f"""
        import regionops.compat
        regionops.compat.install()
        from tests.compat.mmdet_models import operators_of
        print(*operators_of({config!r}, {device!r}))
    """)
    assert printed.splitlines()[-1] == MODELS[config]


def test_mmcvs_differentiable_iou_is_recognised_and_agrees_with_its_python(fresh_process):
    """The 3D form is still mmcv's, and sorts its vertices in the extension."""
    fresh_process("""
        import regionops.compat
        regionops.compat.install()
        import torch
        from mmcv.ops import diff_iou_rotated_2d, diff_iou_rotated_3d
        from tests.compat.mmcv_calls import assert_as_recorded, recorded

        data, _ = recorded("mmcv_diff_iou_basic", "cpu")
        boxes = data["box1"], data["box2"]
        prisms = [torch.cat([each, torch.ones_like(each)], 2)[..., [0, 1, 5, 2, 3, 5, 4]] for each in boxes]
        assert diff_iou_rotated_2d.__module__.startswith("regionops.")
        assert_as_recorded(diff_iou_rotated_3d(*prisms), data["output"])
    """)
