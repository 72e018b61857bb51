"""Exports a function to ONNX, and runs it in ONNX Runtime on other inputs than it was exported with."""

import collections

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.tolerances import assert_close
from tests.support.torch_calls import tensors
from tests.support.versions import is_older


def _skip_on_old_releases():
    if is_older("torch", "2.8"):
        pytest.skip("the export to ONNX needs torch 2.8")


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
        _skip_on_old_releases()
        import onnx
        import onnxruntime

        self.model, self.device = Model(function), device
        model, arguments = self.model, (self.tensors(example),)
        shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free),)
        if capture is not None:
            model, arguments, shapes = capture(model, arguments, dynamic_shapes=shapes), (), None
        proto = torch.onnx.export(
            model, arguments, dynamic_shapes=shapes, dynamo=True, verbose=False, **settings
        ).model_proto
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


def assert_refused(case, reason):
    _skip_on_old_releases()
    message = f"{case.name.split('-')[0]}: cannot be exported to ONNX: {reason}"
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        torch.onnx.export(Model(case), ((tensors(case, "cpu"),),), dynamo=True, verbose=False)
