"""The values of `roi_pool`. Those that `roi_align` is checked for too are in `ops/common`."""

import json

import numpy as np
import pytest

import regionops
from tests.ops.common.pooling import problem
from tests.ops.roi_pool import reference
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.engines import ENGINES, name_of
from tests.support.marks import slow_in_the_interpreter
from tests.support.paths import DATA
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.parametrize("engine", ENGINES, ids=name_of)


def test_roi_pool_indices_with_ties_nans_and_infinities(engine):
    _, boxes, _ = problem(6, (2, 9, 11, 19), (3, 5), 0.25, awkward=True)
    maps = np.random.default_rng(6).choice([-1.0, -0.0, 0.0, 1.0], (2, 9, 11, 19), p=[0.3, 0.3, 0.3, 0.1]).astype("f4")
    maps[0, 0], maps[0, 1], maps[1, 2, ::3, ::4], maps[1, 3, 2:, 5] = np.nan, -np.inf, np.nan, np.inf
    output, indices = engine(MAXIMUM, maps, boxes, (3, 5), 0.25, return_indices=True)
    expected = reference.roi_pool_with_indices(maps, boxes, (3, 5), 0.25)
    np.testing.assert_array_equal(indices, expected[1])
    assert indices.dtype == (np.int32 if "jax" in engine.name else np.int64)
    planes = maps[boxes[:, 0].astype(int)].reshape(len(boxes), 9, -1)
    chosen = np.take_along_axis(planes, indices.reshape(len(boxes), 9, -1), 2).reshape(indices.shape)
    for values in output, engine(MAXIMUM, maps, boxes, (3, 5), 0.25)[0]:
        np.testing.assert_array_equal(values, expected[0])
        assert (np.signbit(values) == np.signbit(chosen))[(indices >= 0) & (values == 0)].all()


def test_roi_pool_bin_edges_round_as_float32_does(engine):
    widths = np.arange(1, 120) if "interpreter" not in engine.name else np.array([21, 29, 57, 114])
    maps = np.tile(np.arange(130, dtype=np.float32), (1, 1, 1, 1))
    boxes = np.array([[0, 0, 0, width - 1, 0] for width in widths], np.float32)
    for ramp in maps, -maps:
        (output,) = engine(MAXIMUM, ramp, boxes, (1, 7))
        np.testing.assert_array_equal(output, reference.roi_pool_with_indices(ramp, boxes, (1, 7), 1.0)[0])


@pytest.mark.parametrize("case", ["basic", "edges", "float_edges", "ties"])
@slow_in_the_interpreter
def test_mxnet_roi_pooling(engine, case):
    record = np.load(DATA / f"mxnet_roi_pooling_{case}.npz")
    options, maps, boxes = json.loads(str(record["params"])), record["data"], record["rois"]
    boxes[(boxes[:, 0] < 0) | (boxes[:, 0] >= len(maps)), 0] = -1  # MXNet takes any such box for padding
    arguments = maps, boxes, options["pooled_size"], options["spatial_scale"]
    if case == "float_edges" and "interpreter" in engine.name:
        pytest.skip("takes a minute in the interpreter, where the test of bin edges above covers the same")
    results = engine(regionops.roi_pool, *arguments, gradient=record["grad_output"])
    np.testing.assert_array_equal(results[0], record["output"])
    assert_close(results, (record["output"], record["grad_data"]))
