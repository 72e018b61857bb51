"""torchvision's detectors give the same results patched and unpatched, and then run none of its kernels."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection import rpn
from torchvision.models.detection._utils import BoxCoder

from regionops.compat import torchvision as stand_ins
from tests.compat.detectors import detector, kernels, patched, photographs, targets

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated", "ignore:RCNN always returns")

TWO_STAGES = {"proposal", "multiscale_roi_align"}


@pytest.fixture(autouse=True)
def true_float32(monkeypatch):
    """TF32 convolutions would make a thousandth of a difference in the last bit."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_same_detections(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert len(theirs["boxes"]) == 20 and theirs["scores"].std() > 1e-3
        assert ours.keys() == theirs.keys()
        assert_close(ours["labels"], theirs["labels"])
        assert_close(ours["scores"], theirs["scores"])
        assert_close(ours["boxes"], theirs["boxes"], rtol=0, atol=2e-4)  # a few last places of a coordinate of 256
        if "masks" in theirs:
            assert theirs["masks"].std() > 0.01
            assert_close(ours["masks"], theirs["masks"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["faster", "mask", "retina"])
@torch.no_grad()
def test_detections(name, device):
    model, images = detector(name, device), photographs(device)
    with kernels() as before:
        expected = model(images)
    with patched(), kernels() as after:
        found = model(images)
    assert_same_detections(found, expected)
    assert before.theirs == ({"nms"} if name == "retina" else {"nms", "roi_align"}) and not before.ours
    assert after.ours == {"batched_nms"} | (set() if name == "retina" else TWO_STAGES) and not after.theirs


def training_step(model, images, wanted):
    torch.manual_seed(1)  # for the sampling of anchors and proposals
    losses = model.train()(images, wanted)
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(sum(losses.values()), list(parameters.values()))
    return losses, dict(zip(parameters, gradients, strict=True))


def assert_same_training(found, expected):
    assert_close(found[0], expected[0])
    for name, gradient in expected[1].items():
        assert (found[1][name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("name", ["faster", "mask", "retina"])
def test_losses_and_gradients(name, device):
    step = detector(name, device), photographs(device), targets(device)
    with kernels() as before:
        losses, gradients = expected = training_step(*step)
    with patched(), kernels() as after:
        found = training_step(*step)
    assert all(0.001 < loss < 100 for loss in losses.values()) and all(each.any() for each in gradients.values())
    assert_same_training(found, expected)
    # RetinaNet trains without pooling or NMS.
    assert before.theirs == (set() if name == "retina" else {"nms", "roi_align", "_roi_align_backward"})
    assert after.ours == {"box_iou"} | {"faster": TWO_STAGES, "mask": TWO_STAGES | {"roi_align"}, "retina": set()}[name]
    assert not after.theirs


def test_an_image_without_objects(device):
    wanted = targets(device)
    wanted[1] = {key: value[:0] for key, value in wanted[1].items()}
    step = detector("mask", device), photographs(device), wanted
    expected = training_step(*step)
    with patched():
        assert_same_training(training_step(*step), expected)


@torch.no_grad()
def test_no_proposal_is_good_enough(device):
    model = detector("mask", device)
    model.rpn.min_size = 1000.0
    expected = model(photographs(device))
    with patched():
        assert_close(model(photographs(device)), expected)
    assert not len(expected[0]["boxes"])


@pytest.mark.slow
def test_autocast(device):
    """torchvision decodes proposals in the half type and we do not, so other boxes are sampled for the second stage."""
    step = detector("mask", device), photographs(device), targets(device)
    with torch.autocast(device):
        expected, _ = training_step(*step)
        with patched(), kernels() as ran:
            losses, gradients = training_step(*step)
            detections = step[0].eval()(step[1])
    assert not ran.theirs and ran.ours == TWO_STAGES | {"roi_align", "batched_nms", "box_iou"}
    for name in "loss_objectness", "loss_rpn_box_reg":
        assert_close(losses[name], expected[name])
    assert all(each.isfinite().all() for each in (*losses.values(), *gradients.values()))
    assert [len(each["boxes"]) for each in detections] == [20, 20]


@torch.no_grad()
def test_scripting(device):
    model, images = detector("mask", device), photographs(device)

    def run_scripted():
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(model), file)
        file.seek(0)
        with kernels() as ran, torch.jit.optimized_execution(False):
            return torch.jit.load(file)(images)[1], ran

    expected, before = run_scripted()
    with patched():
        found, during = run_scripted()
    assert_same_detections(found, expected)
    assert during.ours == {"multiscale_roi_align", "batched_nms"} and not during.theirs
    assert before.theirs == {"nms", "roi_align"} and run_scripted()[1] == before


@torch.no_grad()
def test_copies_made_under_the_patch_hold_nothing_of_it():
    images = photographs()
    with patched():
        model = detector("mask")
        expected = model(images)
        pickled, twin = pickle.dumps(model), copy.deepcopy(model)
        assert_close(pickle.loads(pickled)(images), expected, rtol=0, atol=0)
    assert b"regionops" not in pickled
    with kernels() as ran:
        assert_same_detections(twin(images), expected)
    assert ran.theirs and not ran.ours


@torch.no_grad()
def test_a_detector_takes_our_pooler():
    model = detector("faster")
    expected = model(photographs())
    pooler = stand_ins.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2, canonical_scale=72)
    model.roi_heads.box_roi_pool = type(model)(model.backbone, 2, box_roi_pool=pooler).roi_heads.box_roi_pool
    assert_same_detections(model(photographs()), expected)


class FewerProposals(rpn.RegionProposalNetwork):
    def filter_proposals(self, *arguments):
        boxes, scores = super().filter_proposals(*arguments)
        return [each[::2] for each in boxes], [each[::2] for each in scores]


class OwnTopN(rpn.RegionProposalNetwork):
    def post_nms_top_n(self):
        return 17


class ShiftingCoder(BoxCoder):
    def decode_single(self, deltas, boxes):
        return super().decode_single(deltas, boxes) + 3


def shift_by_image(generator, arguments, anchors):
    return [each + 5 * image for image, each in enumerate(anchors)]


def setting(name, value):
    return lambda network: setattr(network, name, value)


FUSED = {
    "training": lambda network: network.train(),
    "score_thresh": setting("score_thresh", 0.8),
    "nms_thresh": setting("nms_thresh", 0.3),
    "min_size": setting("min_size", 24.0),
    "no limits": lambda network: [
        top.update(testing=10**9) for top in (network._pre_nms_top_n, network._post_nms_top_n)
    ],
    "clip": setting("box_coder", BoxCoder((1.0, 1.0, 1.0, 1.0), 0.05)),
    "subclass": setting("__class__", OwnTopN),
}
UNFUSED = {
    "overridden filter": setting("__class__", FewerProposals),
    "assigned method": setting("_get_top_n_idx", lambda scores, _: scores.topk(50).indices),
    "weights": setting("box_coder", BoxCoder((2.0, 2.0, 0.5, 0.5))),
    "coder": setting("box_coder", ShiftingCoder((1.0, 1.0, 1.0, 1.0))),
    "anchors for each image": lambda network: network.anchor_generator.register_forward_hook(shift_by_image),
}


@torch.no_grad()
def proposals(model, device):
    """In float64, where no two scores have the same sigmoid, so that torchvision's order is defined."""
    images, wanted = model.transform([image.double() for image in photographs(device)], targets(device))
    return model.rpn(images, model.backbone(images.tensors), wanted)[0]


@pytest.mark.parametrize("change", [*FUSED, *UNFUSED])
def test_proposals_follow_the_network(change, device):
    model = detector("faster", device).double()
    plain = proposals(model, device)
    (FUSED | UNFUSED)[change](model.rpn)
    expected = proposals(model, device)
    with patched(), kernels() as ran:
        assert_close(proposals(model, device), expected, rtol=0, atol=1e-10)
    assert len(expected[1]) and not torch.equal(expected[1], plain[1])
    assert ran.ours == {"proposal" if change in FUSED else "batched_nms"} and not ran.theirs


@pytest.mark.parametrize("form", [torch.tensor, lambda sizes: [*map(torch.tensor, sizes)]], ids=["one", "a list"])
@torch.no_grad()
def test_image_sizes_in_host_tensors(form, device):
    model = detector("faster", device).double()
    images, _ = model.transform([image.double() for image in photographs(device)])
    images.image_sizes, maps = form(images.image_sizes), model.backbone(images.tensors)
    expected = model.rpn(images, maps)
    with patched():
        assert_close(model.rpn(images, maps), expected, rtol=0, atol=1e-10)


def test_a_method_replaced_on_torchvisions_own_class_is_called():
    model = detector("faster").double()
    plain, method = proposals(model, "cpu"), rpn.RegionProposalNetwork.filter_proposals

    def reversed_filter(*arguments):
        return [[each.flip(0) for each in result] for result in method(*arguments)]

    with mock.patch.object(rpn.RegionProposalNetwork, "filter_proposals", reversed_filter), patched():
        assert_close(proposals(model, "cpu"), [each.flip(0) for each in plain])


@torch.no_grad()
def test_a_model_all_in_half_keeps_its_type(device):
    model = detector("faster", device).half()
    with patched():
        detections = model([image.half() for image in photographs(device)])
    assert [(len(each["boxes"]), each["boxes"].dtype) for each in detections] == [(20, torch.float16)] * 2


def test_training_needs_targets():
    model = detector("faster")
    images, _ = model.transform(photographs())
    with patched(), pytest.raises(ValueError, match="targets must be given in training"):
        model.rpn.train()(images, model.backbone(images.tensors))
