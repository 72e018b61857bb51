"""Deformable attention exported to ONNX."""

import numpy as np
import pytest

from regionops import ms_deform_attn
from tests.ops.ms_deform_attn.cases import flattened, problem, trained_module
from tests.support.exporting import Exported
from tests.support.marks import only
from tests.support.versions import since

pytestmark = pytest.mark.onnx

each_opset = pytest.mark.parametrize("opset", [None, pytest.param(16, marks=since("torch", "2.9", "a set below 18"))])
POINTS = 2, 0, 3


@each_opset
@pytest.mark.parametrize("mode", ["bilinear", "discrete"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@only(opset=[None], mode=["bilinear"], dtype=["float32"])
def test_onnx_with_shapes_as_an_input(device, opset, mode, dtype):
    def arrays(shapes, **sizes):
        case = problem(shapes, POINTS, dtype, **sizes)
        return case.value, np.array(shapes), case.locations, case.weights

    def function(*given):
        return ms_deform_attn(*given, points_per_level=POINTS, mode=mode)

    free = [(0, 1), (), (0, 1), (0, 1)]
    exported = Exported(function, device, arrays([(3, 5), (1, 1), (4, 2)]), free, opset_version=opset)
    assert exported.nodes["GridSample"] == (2 if mode == "bilinear" else 0)
    exported.check(*arrays([(1, 1)] * 3, images=1, queries=1))
    value, shapes, locations, weights = arrays([(7, 3), (2, 2), (6, 11)], images=3, queries=5)
    locations[0, 1, 0, 3, 1], locations[1, :, 0, 0, 0] = np.nan, [np.inf, -np.inf, 3e38, 0, 1]
    exported.check(value, shapes, locations, weights)
    for wrong in shapes + 1, -shapes, shapes + 2**32:
        assert np.isnan(exported.run(value, wrong, locations, weights)[0]).all()


@each_opset
@only(opset=[16])
def test_onnx_of_the_module_with_the_sizes_of_its_maps(device, opset):
    def arrays(images, queries, height, width):
        random = np.random.default_rng(0)
        shapes = (images, 4, height, width), (images, queries, 4), (images, queries, 2, 2)
        return [random.random(shape, np.float32) for shape in shapes]

    def function(maps, query, points):
        pyramid, shapes = flattened(maps)
        return module(query, points, pyramid, shapes, None, pyramid[..., 0] > 0.8)

    module = trained_module().to(device)
    exported = Exported(function, device, arrays(3, 5, 6, 7), [(0, 2, 3), (0, 1), (0, 1)], opset_version=opset)
    exported.check(*arrays(2, 9, 11, 4))
