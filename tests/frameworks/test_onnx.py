"""Models exported to ONNX, run by ONNX Runtime on other inputs than they were exported with."""

import collections
import io

import numpy as np
import pytest
import torch
from cases import assert_close, problem
from selection_cases import awkward, chain, clustered, rpn_outputs, spoilt
from torch.utils._pytree import tree_leaves, tree_map
from torch_cases import CALLS, tensors

import regionops
import regionops.torch

FREE = torch.export.Dim.DYNAMIC


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, arguments):
        return self.function(*arguments)


class Exported:
    """`function`, exported for the arrays `example`. `free` lists the axes of each that may change."""

    def __init__(self, function, device, example, free, capture=None, **settings):
        import onnx
        import onnxruntime

        self.model, self.device = Model(function), device
        model, arguments = self.model, (self.tensors(example),)
        shapes = (tuple(dict.fromkeys(axes, FREE) for axes in free),)
        if capture is not None:
            model, arguments, shapes = capture(model, arguments, dynamic_shapes=shapes), (), None
        proto = torch.onnx.export(model, arguments, dynamic_shapes=shapes, verbose=False, **settings).model_proto
        onnx.checker.check_model(proto, full_check=True)
        assert {node.domain for node in proto.graph.node} == {""}
        self.nodes = collections.Counter(node.op_type for node in proto.graph.node)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])

    def tensors(self, arrays):
        """They want gradients, for which an eager `roi_pool` would run the kernel that ONNX cannot express."""
        return tuple(torch.tensor(array, device=self.device, requires_grad=array.dtype.kind == "f") for array in arrays)

    def run(self, *arrays):
        names = [each.name for each in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))

    def check(self, *arrays):
        expected = tree_leaves(tree_map(lambda result: result.numpy(force=True), self.model(self.tensors(arrays))))
        for ours, theirs in zip(expected, self.run(*arrays), strict=True):
            assert theirs.dtype == ours.dtype
            if ours.dtype.kind == "i":
                np.testing.assert_array_equal(theirs, ours, strict=True)
            else:
                assert_close([theirs], [ours])


def maps_and_boxes(seed, images=2, sides=(9, 11), count=30, scale=0.3):
    """With reversed, empty and huge boxes, a padding row, and rows that are not finite."""
    maps, boxes, _ = problem(seed, (images, 6, *sides), (1, 1), scale, count=count, awkward=True)
    boxes[0, 0], boxes[1, 2], boxes[2, 3] = -1, np.nan, np.inf
    return maps, boxes


def test_onnx_pooling(device):
    def pool(maps, boxes):
        last = maps.permute(0, 2, 3, 1)
        return [
            regionops.roi_align(maps, boxes, (3, 2), 0.3),
            regionops.roi_align(maps, boxes, 7, 0.3, 0, True),
            regionops.roi_align(maps.half(), boxes, 2, 0.3, 3),
            regionops.roi_align(last, boxes, (3, 2), 0.3, 2, True, layout="NHWC"),
            regionops.roi_pool(maps, boxes, 7, 0.3),
            regionops.roi_pool(last, boxes, (3, 2), 0.5, layout="NHWC"),
            regionops.ps_roi_align(last, boxes, (3, 1), 0.3, layout="NHWC"),
        ]

    exported = Exported(pool, device, maps_and_boxes(0), [(0, 2, 3), (0,)])
    assert (exported.nodes["RoiAlign"], exported.nodes["MaxRoiPool"]) == (5, 2)
    maps, boxes = maps_and_boxes(1, 3, (40, 23), 200)
    for rows in boxes, boxes.round(), boxes[:1], boxes[5:6], boxes[:0]:
        exported.check(maps, rows)
    exported.check(*maps_and_boxes(2, 1, (1, 2)))


def test_onnx_pyramid(device):
    def arrays(seed, sides, count):
        maps, boxes = maps_and_boxes(seed, 2, sides, count, 0.5)
        boxes[3:5, 1:] = (1, 2, 10, 6), (3, 4, 15, 16)  # on the boundaries between the levels
        return maps, maps[:, ::-1, ::2, ::2].copy(), -maps[:, :, ::4, ::4], boxes

    def pool(*arrays):
        *levels, boxes = arrays
        last, scales = [level.permute(0, 2, 3, 1) for level in levels], (1 / 2, 1 / 4, 1 / 8)
        return [
            regionops.multiscale_roi_align(levels, boxes, (3, 2), scales, canonical_scale=24),
            regionops.multiscale_roi_align(last[1:], boxes, 2, scales[1:], 0, True, canonical_scale=24, layout="NHWC"),
        ]

    with torch.inference_mode():
        exported = Exported(pool, device, arrays(0, (13, 18), 9), [(2, 3)] * 3 + [(0,)])
    *levels, boxes = arrays(1, (21, 15), 200)
    for rows in boxes, boxes[:2], boxes[4:5], boxes[:0]:
        exported.check(*levels, rows)


def test_onnx_pooling_gives_nan_for_an_image_that_is_not_there(device):
    maps, boxes = maps_and_boxes(0)
    exported = Exported(lambda *arrays: regionops.roi_pool(*arrays, 2), device, (maps, boxes), [(), ()])
    boxes[3:6, 0] = 2, -2, 0.5
    (pooled,) = exported.run(maps, boxes)
    assert np.flatnonzero(np.isnan(pooled).all((1, 2, 3))).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("opset", "nodes"), [(None, 4), (17, 0)])
def test_onnx_convolution(device, opset, nodes):
    def arrays(seed, images, height, width):
        random, sides = np.random.default_rng(seed), ((height + 1) // 2, width)
        shapes = (images, 6, height, width), (images, 36, *sides), (4, 3, 3, 2), (4,), (images, 18, *sides)
        maps, offset, *others = (random.normal(size=shape).astype(np.float32) for shape in shapes)
        offset[0] = offset[0].round() * 2  # on the border, and beyond
        return maps, offset, *others

    def convolve(maps, offset, weight, bias, mask):
        geometry = (2, 1), (1, 1), (1, 2)
        last = [array.permute(0, 2, 3, 1) for array in (maps, offset, mask)]
        return [
            regionops.deform_conv2d(maps, offset, weight, bias, *geometry, mask),
            regionops.deform_conv2d(maps, offset[:, :12], weight[:, :1].repeat(3, 1, 1, 1), None, *geometry),
            regionops.deform_conv2d(*last[:2], weight, None, *geometry, last[2], layout="NHWC"),
            layer(maps.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1).view(-1, 4),
        ]

    layer = regionops.torch.SelfDeformConv2d(6, 4, 3, padding=(2, 1), device=device)
    torch.nn.init.normal_(layer.offset_bias)
    free = [(0, 2, 3), (0, 2, 3), (), (), (0, 2, 3)]
    exported = Exported(convolve, device, arrays(0, 2, 9, 7), free, opset_version=opset)
    assert exported.nodes["DeformConv"] == nodes
    maps, offset, *others = arrays(1, 3, 6, 11)
    offset[1, 0, 1, 2] = offset[2, 7, 0, 0] = np.nan
    exported.check(maps, offset, *others)
    exported.check(*arrays(2, 1, 1, 1))


def classes(count):
    return np.random.default_rng(count).choice([-5, 0, 3, 2**40], count)


def test_onnx_nms(device):
    def select(boxes, scores, idxs):
        pair = [torch.stack([array, array.flip(0)]) for array in (boxes, scores, idxs)]
        return [
            regionops.nms(boxes, scores, 0.5),
            regionops.nms(boxes, scores.half(), 0.0, max_output=7, score_threshold=0.25),
            regionops.nms(boxes, scores, 1.5, max_output=0),
            regionops.nms(boxes.round(), scores, 0.3, pixel_offset=1),
            regionops.batched_nms(boxes, scores, idxs, 0.3),
            regionops.batched_nms(
                boxes, scores, (idxs.double() / 7).sqrt() * torch.where(scores > 0.5, 1, -1), 0.3
            ),  # with NaN and -0
            regionops.padded_nms(*pair[:2], 0.25, 40, idxs=pair[2], counts=(pair[1][:, ::2] > 0).sum(1)),
        ]

    exported = Exported(select, device, (*clustered(0, 20), classes(20)), [(0,)] * 3)
    assert exported.nodes["NonMaxSuppression"] == 7
    for boxes, scores in clustered(1, 3000), awkward(2, 500), spoilt(3, 500), chain(50), awkward(4, 1), awkward(5, 0):
        exported.check(boxes, scores, classes(len(boxes)))


def test_onnx_proposals_and_the_pooling_of_them(device):
    def arrays(seed, images, sides):
        scores, deltas, _, sizes = rpn_outputs(seed, images, sides)
        return sizes, *scores, *deltas

    def detect(sizes, *maps):
        scores, deltas = maps[:2], maps[2:]
        anchors = [
            regionops.anchor_grid(each.shape[2:], 8 << level, 32 << level, like=each)
            for level, each in enumerate(scores)
        ]
        found = regionops.proposal(scores, deltas, anchors, sizes, pre_nms_top_n=90, post_nms_top_n=70, min_size=4)
        return found, regionops.roi_pool(deltas[0], regionops.to_rois(found.boxes, found.counts), 2, 1 / 8)

    # The exporter's optimiser is slow on large graphs. The other tests run it.
    exported = Exported(detect, device, arrays(0, 2, [(9, 11), (5, 6)]), [(0,), *[(0, 2, 3)] * 4], optimize=False)
    exported.check(*arrays(1, 3, [(20, 14), (10, 7)]))
    exported.check(*arrays(2, 1, [(3, 4), (2, 2)]))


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
